"""Runs jobs as Slurm arrays, one core each. A job that is preempted or reaches its time limit is requeued."""

import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from typing import Any

from sparsebench.errors import SparsebenchError
from sparsebench.execution.executor import CPU_ENVIRONMENT, SAFE_PATH_VARIABLE, Job
from sparsebench.files import get_cache_directory

MAX_ARRAY_SIZE = 1000  # Slurm's default limit
MAX_REQUEUE_COUNT = 100
DEFAULT_OPTIONS = {"job-name": "sparsebench", "time": "240", "mem": "4G", "requeue": True}
MAX_POLL_INTERVAL_SECONDS = 30
RESULT_TIMEOUT_SECONDS = 60  # for a network file system to show a finished job's result
CONTROLLER_TIMEOUT_SECONDS = 3600  # for squeue to succeed again


def validate_slurm_installation() -> None:
    if not find_spec("submitit"):
        raise SparsebenchError('--slurm needs the slurm extra: pip install ".[slurm]"')
    if not (shutil.which("sbatch") and shutil.which("squeue")):
        raise SparsebenchError("--slurm needs sbatch and squeue; run it on the cluster's login node")


def _log_resume(activity: str, update_count: int, *metrics: object) -> None:
    if activity == "resuming":
        print(f"resuming from update {update_count}")


@dataclass
class _ResumableJob:
    function: Callable[..., Any]
    module_path: list[str]  # the submitting process's `sys.path`, which a local worker also gets

    def __call__(self) -> Any:
        sys.path += [entry for entry in self.module_path if entry not in sys.path]
        return self.function(_log_resume)

    def checkpoint(self) -> Any:
        """submitit's hook before a requeue. The run has its own recent checkpoint, so the job only has to restart."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _list_queued_ids() -> set[str] | None:
    """Return None if the controller does not answer. Unlike submitit's `sacct`, this needs no accounting database."""
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if process.returncode else set(process.stdout.split())


def _get_array_id(array_task: Any) -> str:
    return str(array_task.job_id).partition("_")[0]


class SlurmExecutor:
    """It reports no progress within a job."""

    def __init__(
        self, options: Mapping[str, Any], max_parallel_jobs: int | None, log_directory: Path, log: Callable[[str], None]
    ) -> None:
        """`options` are sbatch's long options."""
        self.options = DEFAULT_OPTIONS | {name.replace("_", "-"): value for name, value in options.items()}
        if "mem-per-cpu" in self.options:
            del self.options["mem"]
        self.max_parallel_jobs = max_parallel_jobs
        self.log_directory = log_directory
        self.log = log

    def run(self, jobs: Sequence[Job], on_progress: Callable[..., None]) -> Iterator[tuple[Job, Future[Any]]]:
        unfinished: dict[Any, Job] = {}  # by submitit's handle of the array task
        try:
            options = self.options
            for batch in batched(jobs, MAX_ARRAY_SIZE, strict=False):
                array_tasks = self._submit_array(batch, options)
                unfinished |= dict(zip(array_tasks, batch, strict=True))
                array_id = _get_array_id(array_tasks[0])
                self.log(f"submitted {len(batch)} runs as Slurm job {array_id}; logs are in {self.log_directory}")
                if self.max_parallel_jobs:  # Slurm applies the limit to each array, so they run one after another
                    options = self.options | {"dependency": f"afterany:{array_id}"}
            for array_task in self._wait_for_tasks(list(unfinished)):
                yield unfinished.pop(array_task), self._read_result(array_task)
        finally:
            if unfinished:
                job_ids = [array_task.job_id for array_task in unfinished]
                subprocess.run(["scancel", "--signal=KILL", *job_ids], check=False)

    def _submit_array(self, jobs: Sequence[Job], options: dict[str, Any]) -> list[Any]:
        import submitit

        self.log_directory.mkdir(parents=True, exist_ok=True)
        (self.log_directory / ".gitignore").write_text("*\n")
        environment = CPU_ENVIRONMENT | {"SPARSEBENCH_CACHE": str(get_cache_directory("")), SAFE_PATH_VARIABLE: "1"}
        executor = submitit.SlurmExecutor(self.log_directory, max_num_timeout=MAX_REQUEUE_COUNT)
        executor.update_parameters(
            job_name=options["job-name"],
            cpus_per_task=1,
            array_parallelism=self.max_parallel_jobs or MAX_ARRAY_SIZE,
            stderr_to_stdout=True,
            setup=[f"export {name}={shlex.quote(value)}" for name, value in environment.items()],
            additional_parameters={name: value for name, value in options.items() if name != "job-name"},
        )
        try:
            return executor.submit_array([_ResumableJob(job.function, sys.path) for job in jobs])
        except submitit.core.utils.FailedJobError as error:
            raise SparsebenchError(f"Slurm refused the jobs: {error}") from error

    def _wait_for_tasks(self, array_tasks: list[Any]) -> Iterator[Any]:
        """Yield each task once it has left the queue, and has a result or has had time to show one."""
        start_time = last_answer_time = time.monotonic()
        last_queued_times = dict.fromkeys(array_tasks, start_time)
        while last_queued_times:
            time.sleep(min(1 + (time.monotonic() - start_time) / 50, MAX_POLL_INTERVAL_SECONDS))
            queued_ids = _list_queued_ids()
            now = time.monotonic()
            if queued_ids is not None:
                last_answer_time = now
            elif now - last_answer_time > CONTROLLER_TIMEOUT_SECONDS:
                raise SparsebenchError(
                    f"squeue has failed for {CONTROLLER_TIMEOUT_SECONDS} seconds; repeat the command to resume"
                )
            for array_task, last_queued_time in list(last_queued_times.items()):
                if queued_ids is None or array_task.job_id in queued_ids:
                    last_queued_times[array_task] = now
                elif array_task.paths.result_pickle.exists() or now - last_queued_time > RESULT_TIMEOUT_SECONDS:
                    del last_queued_times[array_task]
                    yield array_task

    def _read_result(self, array_task: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if not array_task.paths.result_pickle.exists():
            future.set_exception(SparsebenchError(f"Slurm job {array_task.job_id} was cancelled or killed"))
            return future
        try:
            future.set_result(array_task.result())
        except RuntimeError:
            message = f"Slurm job {array_task.job_id} failed; its log is in the results directory, under slurm/"
            future.set_exception(SparsebenchError(message))
        return future
