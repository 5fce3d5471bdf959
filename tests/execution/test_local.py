"""The local executor isolates jobs from each other and from the caller."""

import os
import signal
import sys

import pytest

from sparsebench import SparsebenchError
from sparsebench.execution.executor import Job
from sparsebench.execution.local import LocalExecutor, count_cores
from sparsebench.tasks.simulators import get_thread_count


def test_each_failure_affects_only_its_own_job(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # a worker must override it

    def report_and_return(on_progress):
        on_progress("training", 1)
        return os.environ["OMP_NUM_THREADS"]

    failures = {
        Job(lambda _: os.kill(os.getpid(), signal.SIGKILL)): r"the worker process died \(SIGKILL\)",
        Job(lambda _: os._exit(3)): r"the worker process died \(exit code 3\)",
        Job(lambda _: sys.exit(4)): "SystemExit: 4",
        Job(lambda _: 1 / 0): "ZeroDivisionError",
    }
    last_job, events = Job(report_and_return), []
    with LocalExecutor(2) as executor:
        futures = dict(executor.run([*failures, last_job], lambda *arguments: events.append(arguments)))
    assert (futures[last_job].result(), events) == ("1", [(last_job, "training", 1)])
    for job, message in failures.items():
        with pytest.raises(SparsebenchError, match=message):
            futures[job].result()


def test_single_job_gets_the_idle_cores_for_its_simulators():
    def get_resources(on_progress):
        return get_thread_count(), len(os.sched_getaffinity(0))

    if count_cores() < 2:
        pytest.skip("needs two cores")
    with LocalExecutor(2, core_limit=2) as executor:
        results = [
            [future.result() for _, future in executor.run([Job(get_resources) for _ in range(count)], print)]
            for count in (2, 1)
        ]
    assert [[thread_count for thread_count, _ in rows] for rows in results] == [[1, 1], [2]]
    assert results[1][0][1] >= 2
