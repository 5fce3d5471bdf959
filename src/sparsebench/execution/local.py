"""Runs jobs in single-threaded worker processes on this machine.

Each worker has a loky executor of its own, because a process that dies breaks its whole executor.
"""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import loky
import psutil

from sparsebench.errors import SparsebenchError, format_exception
from sparsebench.execution.executor import (
    CPU_ENVIRONMENT,
    SAFE_PATH_VARIABLE,
    SINGLE_THREAD_ENVIRONMENT,
    Job,
    configure_garbage_collector,
)

PARENT_POLL_SECONDS = 0.1
# loky restarts a worker whose memory grows, which here only means that it has loaded a dataset.
LOKY_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}

_progress_connection: Connection  # set in each worker


def _exit_when_orphaned(parent_pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)  # on Windows, `getppid` does not change when the parent exits
        while parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)


def _refuse_breakpoint(*arguments: Any, **options: Any) -> None:
    raise SparsebenchError("a worker process has no terminal for breakpoint(); use `sparsebench train --debug`")


def _initialise_worker(progress_connection: Connection, parent_pid: int) -> None:
    global _progress_connection
    _progress_connection = progress_connection
    configure_garbage_collector()
    os.environ.pop(SAFE_PATH_VARIABLE, None)  # for the scripts that an environment may start
    os.dup2(2, 1)  # standard output belongs to the parent, and may be JSON
    sys.breakpointhook = _refuse_breakpoint
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_when_orphaned, args=(parent_pid,), daemon=True).start()


def _import_training() -> None:
    import_module("sparsebench.training.worker")
    import_module("sparsebench.training.events")


def _send_progress(*arguments: Any) -> None:
    try:
        _progress_connection.send(arguments)
    except OSError:
        os._exit(1)  # the parent has died, which must not be recorded as a failure of the run


def _run_job(function: Callable[..., Any], cores: list[int], thread_count: int) -> Any:
    from sparsebench.tasks.simulators import set_thread_count

    if cores:  # JAX creates its threads later, and they inherit the cores
        os.sched_setaffinity(0, cores)
    set_thread_count(thread_count)
    try:
        return function(_send_progress)
    except SparsebenchError:
        raise
    except BaseException as error:  # the parent may be unable to unpickle it, and must not exit on a SystemExit
        raise SparsebenchError(format_exception(error)) from None


@contextmanager
def _use_safe_path() -> Iterator[None]:
    """Set the variable in this process, because loky's `env` does not reach the resource trackers that it starts."""
    previous_value = os.environ.get(SAFE_PATH_VARIABLE)
    os.environ[SAFE_PATH_VARIABLE] = previous_value or "1"
    try:
        yield
    finally:
        if not previous_value:
            del os.environ[SAFE_PATH_VARIABLE]


class _Worker:
    @_use_safe_path()
    def __init__(self, environment: dict[str, str]) -> None:
        self.reader, self._writer = multiprocessing.Pipe(duplex=False)
        # Unlike multiprocessing's "spawn", loky does not run the user's script again.
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_initialise_worker, initargs=(self._writer, os.getpid()), env=environment | LOKY_ENVIRONMENT
        )
        self._executor.submit(_import_training)  # starts the process
        self.affinity: Hashable = None

    def submit(self, job: Job, cores: list[int], thread_count: int) -> Future[Any]:
        """`reader` receives the job's progress, and then None."""
        future = self._executor.submit(_run_job, job.function, cores, thread_count)
        future.add_done_callback(self._notify_done)
        self.affinity = job.affinity
        return future

    def _notify_done(self, future: Future[Any]) -> None:
        with suppress(OSError):  # the worker was stopped
            self._writer.send(None)

    def stop(self) -> None:
        self.reader.close()
        self._executor.shutdown(kill_workers=True)
        self._writer.close()


def _make_crash_future(error: loky.BrokenProcessPool) -> Future[Any]:
    match = re.search(r"exit codes of the workers are \{(\w+)\((-?\d+)\)", str(error))
    cause = format_exception(error)
    if match:
        cause = match[1] if match[2].startswith("-") else f"exit code {match[2]}"
    future: Future[Any] = Future()
    future.set_exception(SparsebenchError(f"the worker process died ({cause})"))
    return future


_prestarted_workers: list[_Worker] = []


@contextmanager
def prestart_worker() -> Iterator[None]:
    """Start the next executor's first worker now, so that it imports JAX while the caller does."""
    _prestarted_workers.append(_Worker(CPU_ENVIRONMENT))
    try:
        yield
    finally:
        while _prestarted_workers:
            _prestarted_workers.pop().stop()


def count_cores() -> int:
    return int(loky.cpu_count())


class LocalExecutor:
    """A context manager. Workers start when they get a job, or with `start_workers`."""

    def __init__(self, worker_count: int, use_accelerator: bool = False, core_limit: int = 1) -> None:
        """If there are fewer jobs than `core_limit`, their batched simulators use the remaining cores."""
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        # Fewer workers than cores are not pinned, because two commands would choose the same cores.
        self._pinned_cores = cores if worker_count == len(cores) else []
        self._worker_count = worker_count
        self._core_limit = min(core_limit, count_cores())
        self._use_accelerator = use_accelerator
        self._workers: dict[int, _Worker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_workers()

    def start_workers(self) -> None:
        for slot in range(self._worker_count):
            self._get_worker(slot)

    def stop_workers(self) -> None:
        while self._workers:
            self._workers.popitem()[1].stop()

    def _get_worker(self, slot: int) -> _Worker:
        if slot not in self._workers:
            if self._use_accelerator:
                self._workers[slot] = _Worker(SINGLE_THREAD_ENVIRONMENT)
            else:
                self._workers[slot] = _prestarted_workers.pop() if _prestarted_workers else _Worker(CPU_ENVIRONMENT)
        return self._workers[slot]

    def _submit(self, slot: int, job: Job, job_count: int) -> Future[Any]:
        thread_count = max(self._core_limit // job_count, 1)
        cores = self._pinned_cores[slot * thread_count : (slot + 1) * thread_count]
        try:
            return self._get_worker(slot).submit(job, cores, thread_count)
        except loky.BrokenProcessPool:  # the worker died in its last job, or while idle
            self._workers.pop(slot).stop()
            return self._get_worker(slot).submit(job, cores, thread_count)

    def _choose_job(self, slot: int, pending: list[Job], running: list[Job]) -> Job:
        """Prefer a job with the worker's affinity, and then one with an affinity that no other worker has."""
        own_affinity = self._get_worker(slot).affinity
        busy_affinities = {job.affinity for job in running}
        return min(pending, key=lambda job: (job.affinity != own_affinity, job.affinity in busy_affinities))

    def run(self, jobs: Sequence[Job], on_progress: Callable[..., None]) -> Iterator[tuple[Job, Future[Any]]]:
        pending = list(jobs)
        running: dict[int, tuple[Job, Future[Any]]] = {}
        while pending or running:
            for slot in range(self._worker_count):
                if pending and slot not in running:
                    job = self._choose_job(slot, pending, [job for job, _ in running.values()])
                    pending.remove(job)
                    running[slot] = job, self._submit(slot, job, len(jobs))
            slots_by_reader: dict[Any, int] = {self._workers[slot].reader: slot for slot in running}
            for reader in wait(list(slots_by_reader)):
                slot = slots_by_reader[reader]
                job, future = running[slot]
                if (arguments := self._workers[slot].reader.recv()) is not None:
                    on_progress(job, *arguments)
                    continue
                del running[slot]
                error = future.exception()
                yield job, _make_crash_future(error) if isinstance(error, loky.BrokenProcessPool) else future


def ignore_progress(*arguments: Any) -> None:
    pass


def _call_without_progress[Result](function: Callable[[], Result], on_progress: Callable[..., None]) -> Result:
    return function()


def make_silent_job(function: Callable[[], Any]) -> Job:
    return Job(partial(_call_without_progress, function))


def run_in_subprocess[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in a CPU worker, where it rounds as training does and cannot crash the caller."""
    with LocalExecutor(1) as executor:
        ((_, future),) = executor.run([make_silent_job(function)], ignore_progress)
    return future.result()
