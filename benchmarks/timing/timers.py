"""Timers for the comparisons with peer libraries. d3rlpy's environment imports this, so it needs no packages."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

ROUND_SECONDS = 0.6
RESPONSE_PREFIX = "seconds "

Workload = Callable[[], int]  # returns the number of items (updates or environment steps) that it processed
Timer = Callable[[float], float]  # maps a minimum duration in seconds to the measured seconds per item


def measure_seconds_per_item(workload: Workload, min_seconds: float) -> float:
    """Call `workload` at least once and for at least `min_seconds`."""
    start_time = time.perf_counter()
    item_count = workload()
    while time.perf_counter() - start_time < min_seconds:
        item_count += workload()
    return (time.perf_counter() - start_time) / item_count


def measure_median_milliseconds(timers: dict[str, Timer], round_count: int = 7) -> dict[str, float]:
    """Return each timer's median milliseconds per item. The timers are interleaved: each runs once per round."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(round_count):
        for name, timer in timers.items():
            samples[name].append(timer(ROUND_SECONDS))
    return {name: round(1000 * statistics.median(seconds), 5) for name, seconds in samples.items()}


def serve_timing_requests(workload: Workload) -> None:
    """Answer each line of stdin, a minimum duration, with the seconds per item of `workload`.

    The process stays alive between rounds, so it loads its data and compiles only once.
    """
    for _ in range(2):  # warm-up, including compilation
        workload()
    for line in sys.stdin:
        seconds_per_item = measure_seconds_per_item(workload, float(line))
        os.write(1, f"\n{RESPONSE_PREFIX}{seconds_per_item}\n".encode())


def request_timing(process: subprocess.Popen[str], min_seconds: float) -> float:
    """Return the seconds per item from a `process` that runs `serve_timing_requests`. Skip its other output."""
    print(min_seconds, file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith(RESPONSE_PREFIX):
            return float(line.removeprefix(RESPONSE_PREFIX))
    sys.exit(f"{process.args} exited with code {process.wait()} before it returned a timing")
