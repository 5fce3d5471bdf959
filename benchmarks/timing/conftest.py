"""Fixtures that time a case in rounds on one core. Under gate.py, two pytest processes alternate their rounds."""

import json
import os
import socket
import time
from pathlib import Path

import pytest

from sparsebench.execution.executor import CPU_ENVIRONMENT

os.environ |= CPU_ENVIRONMENT  # a worker's variables, which must be set before JAX is imported
ROUND_SECONDS = 0.02  # a shorter workload is repeated within a round
ROUND_START, FIRST_PROCESS_DONE, ROUND_END = range(3)
PEER_EXITED = ("~",)  # sorts after the position of every case


class RoundBarrier:
    """Synchronises two pytest processes over a socket, so that they never run a timed round at the same time.

    A position is `(case id, round index, phase)`. Both processes pass positions in ascending order, so either may skip
    cases or exit. The other process runs another commit's copy of this class: do not change the message format.
    """

    def __init__(self, file_descriptor, process_index):
        self.connection = socket.socket(fileno=file_descriptor).makefile("rw")
        self.process_index = process_index
        self.peer_position = ()

    def wait(self, *position):
        """Send `position` as a line of JSON, and block until the other process has reached or passed it."""
        try:
            print(json.dumps(position), file=self.connection, flush=True)
            while self.peer_position < position:
                message = self.connection.readline()
                self.peer_position = tuple(json.loads(message)) if message else PEER_EXITED
        except OSError:
            self.peer_position = PEER_EXITED

    def _runs_first(self, round_index):
        return (round_index + self.process_index) % 2 == 0

    def start_round(self, case_id, round_index):
        self.wait(case_id, round_index, ROUND_START)
        if not self._runs_first(round_index):
            self.wait(case_id, round_index, FIRST_PROCESS_DONE)

    def end_round(self, case_id, round_index):
        if self._runs_first(round_index):
            self.wait(case_id, round_index, FIRST_PROCESS_DONE)
        self.wait(case_id, round_index, ROUND_END)


def set_thread_affinities(cores):
    """Restrict every thread of this process to `cores`."""
    for thread_directory in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread_directory.name), cores)


def calibrate_repeat_count(workload):
    """Call `workload` once to warm it up. Return how many further calls take about `ROUND_SECONDS`."""
    workload()
    start_time = time.perf_counter()
    workload()
    elapsed_seconds = time.perf_counter() - start_time
    return max(round(ROUND_SECONDS / elapsed_seconds), 1)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.nodeid)  # the order that `RoundBarrier` requires


def pytest_addoption(parser):
    # gate.py passes this option to the base commit's conftest.py too, so its name must not change.
    parser.addoption(
        "--turns",
        nargs=2,
        type=int,
        metavar=("FILE_DESCRIPTOR", "PROCESS_INDEX"),
        help="set by gate.py: the socket to the other pytest process, and this process's index (0 or 1)",
    )


@pytest.fixture(scope="session")
def round_barrier(request):
    """The barrier shared with the other process, or None outside the gate."""
    arguments = request.config.getoption("turns")
    return RoundBarrier(*arguments) if arguments else None


@pytest.fixture(params=["small", pytest.param("large", marks=pytest.mark.large)])
def select_by_size(request):
    """Parametrises a case as small and large. It is a function that returns the argument for the current size."""
    return lambda small, large: small if request.param == "small" else large


@pytest.fixture
def time_workload(benchmark, request, round_barrier):
    """A function that records the seconds per call of a workload, once per round."""
    case_id = request.node.nodeid
    available_cores = os.sched_getaffinity(0)

    def run_rounds(workload, round_count=10, warm_up=True):
        repeat_count = calibrate_repeat_count(workload) if warm_up else 1
        round_index = 0

        def start_round():
            if round_barrier:
                round_barrier.start_round(case_id, round_index)

        def repeat_workload():
            for _ in range(repeat_count):
                workload()

        def end_round():
            nonlocal round_index
            if round_barrier:
                round_barrier.end_round(case_id, round_index)
            round_index += 1

        set_thread_affinities({max(available_cores)})
        try:
            benchmark.pedantic(repeat_workload, setup=start_round, teardown=end_round, rounds=round_count)
        finally:
            set_thread_affinities(available_cores)
        # `pedantic` rejects `iterations` together with `setup`, so the samples are divided here.
        if benchmark.stats:
            samples = benchmark.stats.stats.data
            samples[:] = [seconds / repeat_count for seconds in samples]

    return run_rounds
