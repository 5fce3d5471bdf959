"""The parts `simulators`, `cores`, `start_up`, `loading` and `events` of peers.py, which need no peer library."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import psutil
import workloads
from timers import measure_median_milliseconds, measure_seconds_per_item
from workloads import HALFCHEETAH, count_steps

import sparsebench.training.events  # noqa: F401  # as a worker does when it starts
from sparsebench.api.check import plan_check
from sparsebench.contract.data import Episode, RawDataset
from sparsebench.data.minari_format import write_minari
from sparsebench.execution.local import ignore_progress
from sparsebench.storage.store import RunStore
from sparsebench.tasks import get_task
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import Policy
from sparsebench.tasks.rollout import evaluate_policy, run_episodes
from sparsebench.training.run_writer import StoreWriter
from sparsebench.training.worker import run_seeds

AVAILABLE_CORES = os.sched_getaffinity(0)  # at import, before any part restricts the affinity
MEMORY_POLL_INTERVAL_SECONDS = 0.05
SUITES_WITH_POLICY_FILES = ("adroit", "mujoco", "control")
PIXEL_HORIZON = 30
PIXEL_MIN_SECONDS = 10
SCALING_ARGUMENTS = ["reproduce", "maze2d"]
START_UP_COMMANDS = ["--help", "list tasks", f"train iql {HALFCHEETAH.name} --updates 1 --episodes 1 --json"]
START_UP_RUN_COUNT = 5
EVENT_LOGGING_RUNS = {"bc": {"updates": 10_000}, "sac": {"steps": 5_000}}  # small networks on the probe
LOADING_STEP_COUNTS = {"1M": 1_000_000, "10M": 10_000_000}
LOADING_DISTINCT_STEP_COUNT = 32_000  # the episodes of these steps are repeated to fill a dataset


class ResourceUsage(NamedTuple):
    seconds: float
    peak_gigabytes: float  # of the process and its descendants; 0 unless memory was tracked


def get_resident_bytes(process_id: int) -> int:
    """Return the resident memory of a process and its descendants, or 0 if one of them exits during the call."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process_id)
        return sum(process.memory_info().rss for process in [parent, *parent.children(recursive=True)])
    return 0


def run_cli(arguments: Sequence[object], temporary_directory: Path, track_memory: bool = False) -> ResourceUsage:
    """Run `sparsebench` with `arguments` in a new working directory, so that it reuses no earlier run."""
    command = [sys.executable, "-m", "sparsebench", *map(str, arguments)]
    working_directory = Path(tempfile.mkdtemp(dir=temporary_directory))
    log_path = working_directory / "stderr.log"
    peak_bytes = 0
    with log_path.open("w") as log_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, cwd=working_directory, stdout=subprocess.DEVNULL, stderr=log_file)
        while track_memory and process.poll() is None:
            peak_bytes = max(peak_bytes, get_resident_bytes(process.pid))
            time.sleep(MEMORY_POLL_INTERVAL_SECONDS)
        exit_code = process.wait()
        elapsed_seconds = time.perf_counter() - start_time
    if exit_code:
        sys.exit(f"{log_path.read_text()}\n`{' '.join(command)}` exited with code {exit_code}")
    return ResourceUsage(round(elapsed_seconds, 2), round(peak_bytes / 1e9, 2))


def measure_task_overhead(task: Task, temporary_directory: Path) -> dict[str, float]:
    """Return the milliseconds per step of evaluation and collection, and of replaying their actions (`bare`).

    `share` is the replay's time as a fraction of the full time.
    """
    seeds = list(range(2 * task.environment_count))
    simulator = task.create_simulator()
    untrained_policy = workloads.make_untrained_policy(task)

    def make_collection_policy() -> Policy:
        """A new behaviour policy repeats its action noise, so every collection has the same episodes."""
        has_policy_file = task.name.startswith(SUITES_WITH_POLICY_FILES)
        return workloads.load_behaviour_policy(task) if has_policy_file else untrained_policy

    evaluation_episodes = list(run_episodes(task, untrained_policy, seeds))
    collection_episodes = list(run_episodes(task, make_collection_policy(), seeds))
    fitted_task = task.fit(RawDataset(collection_episodes))  # scoring may need a success threshold from data

    def replay_episodes(episodes: list[Episode]) -> int:
        for seed, episode in zip(seeds, episodes, strict=True):
            simulator.reset(seed)
            for action in episode.actions:
                simulator.env.step(action)
        return count_steps(episodes)

    def run_evaluation() -> int:
        evaluate_policy(fitted_task, untrained_policy, seeds)
        return count_steps(evaluation_episodes)

    def run_collection() -> int:
        episodes = list(run_episodes(fitted_task, make_collection_policy(), seeds))
        write_minari(Path(tempfile.mkdtemp(dir=temporary_directory)), fitted_task, episodes, {})
        return count_steps(episodes)

    workloads_by_name = {
        "evaluation": run_evaluation,
        "bare evaluation": partial(replay_episodes, evaluation_episodes),
        "collection": run_collection,
        "bare collection": partial(replay_episodes, collection_episodes),
    }
    timers = {name: partial(measure_seconds_per_item, workload) for name, workload in workloads_by_name.items()}
    results = measure_median_milliseconds(timers, round_count=3)
    for name in ("evaluation", "collection"):
        results[f"{name} share"] = round(results[f"bare {name}"] / results[name], 3)
    return results


def measure_pixel_frame_rate() -> float:
    """Return the frames per second of evaluation from pixels, including rendering and encoding."""
    task = get_task(workloads.PIXEL_TASK_NAME)
    workload = workloads.make_rollout_workload(task, workloads.make_untrained_policy(task), PIXEL_HORIZON)
    workload()  # creates the simulators and loads the encoder
    return round(1 / measure_seconds_per_item(workload, PIXEL_MIN_SECONDS), 1)


def measure_simulator_overhead(temporary_directory: Path) -> dict[str, object]:
    """Compare evaluation and collection with the environment's own `reset` and `step` on the same seeds and actions."""
    results = {name: measure_task_overhead(get_task(name), temporary_directory) for name in workloads.STATE_TASK_NAMES}
    return results | {"pixel frames per second": measure_pixel_frame_rate()}


def measure_core_scaling(temporary_directory: Path) -> dict[str, object]:
    """Measure the seconds from the start of a study to its written report, on one core and on two."""

    def time_study(core_count: int) -> float:
        os.sched_setaffinity(0, sorted(AVAILABLE_CORES)[-core_count:])
        return run_cli(SCALING_ARGUMENTS, temporary_directory).seconds

    time_study(core_count=2)  # fills the dataset and compilation caches
    one_core_seconds = time_study(core_count=1)
    two_core_seconds = time_study(core_count=2)
    speedup = one_core_seconds / two_core_seconds
    return {"2 cores": two_core_seconds, "1 cores": one_core_seconds, "ratio": round(speedup, 2)}


def measure_start_up(temporary_directory: Path) -> dict[str, object]:
    """Measure the median seconds of each of `START_UP_COMMANDS`, on all available cores."""
    os.sched_setaffinity(0, AVAILABLE_CORES)
    results = {}
    for command in START_UP_COMMANDS:
        run_cli(command.split(), temporary_directory)  # fills the dataset and compilation caches
        samples = [run_cli(command.split(), temporary_directory).seconds for _ in range(START_UP_RUN_COUNT)]
        results[command] = statistics.median(samples)
    return results


def measure_dataset_usage(dataset_path: Path, temporary_directory: Path) -> dict[str, float]:
    """Run `data info` on a dataset without and with its cache entry, and then train IQL on it."""
    info_arguments = ["data", "info", HALFCHEETAH.name, "--dataset", dataset_path]
    train_arguments = ["train", "iql", HALFCHEETAH.name, "--dataset", dataset_path, "--updates", 1000, "--episodes", 1]
    uncached_usage = run_cli(info_arguments, temporary_directory, track_memory=True)
    cached_usage = run_cli(info_arguments, temporary_directory)
    training_usage = run_cli(train_arguments, temporary_directory, track_memory=True)
    return {
        "first seconds": uncached_usage.seconds,
        "first GB": uncached_usage.peak_gigabytes,
        "cached seconds": cached_usage.seconds,
        "training GB": training_usage.peak_gigabytes,
    }


def measure_data_loading(temporary_directory: Path) -> dict[str, object]:
    """Measure the time and memory to load npz and Minari datasets of each size in `LOADING_STEP_COUNTS`."""
    distinct_episodes = workloads.collect_episodes(LOADING_DISTINCT_STEP_COUNT)
    results = {}
    for size_label, step_count in LOADING_STEP_COUNTS.items():
        episodes = list(islice(cycle(distinct_episodes), step_count // HALFCHEETAH.horizon))
        npz_path = workloads.write_flat_file(temporary_directory / "data.npz", episodes)
        minari_directory = temporary_directory / f"minari-{size_label}"
        write_minari(minari_directory, HALFCHEETAH, episodes, {})
        results[f"npz {size_label}"] = measure_dataset_usage(npz_path, temporary_directory)
        results[f"minari {size_label}"] = measure_dataset_usage(minari_directory, temporary_directory)
    return results


def measure_event_logging(temporary_directory: Path) -> dict[str, object]:
    """Measure the time that runs spend on their TensorBoard files, as a percentage of their training time."""
    results = {}
    for method, overrides in EVENT_LOGGING_RUNS.items():
        plan = replace(plan_check(method, overrides), store=RunStore(temporary_directory))
        durations: list[float] = []
        with (
            patch.object(StoreWriter, "__init__", record_durations(StoreWriter.__init__, durations)),
            patch.object(StoreWriter, "write_scalars", record_durations(StoreWriter.write_scalars, durations)),
        ):
            ((record, _),) = run_seeds(plan, [0], ignore_progress)
        percentage = round(100 * sum(durations) / record.train_seconds, 2)
        results[method] = {"train seconds": round(record.train_seconds, 1), "percent": percentage}
    return results


def record_durations(function: Callable[..., None], durations: list[float]) -> Callable[..., None]:
    def call_function(*arguments: object) -> None:
        start_time = time.perf_counter()
        function(*arguments)
        durations.append(time.perf_counter() - start_time)

    return call_function
