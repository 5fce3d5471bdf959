"""Assigns planned runs to executors, and notes their results in the run store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from sparsebench.errors import SparsebenchError
from sparsebench.execution.config import ExecutionConfig, may_have_accelerator
from sparsebench.execution.executor import Executor, Job
from sparsebench.execution.local import LocalExecutor, ignore_progress, make_silent_job
from sparsebench.execution.progress import ProgressReporter
from sparsebench.execution.slurm import SlurmExecutor
from sparsebench.storage.changes import explain_new_run
from sparsebench.storage.provenance import get_versions
from sparsebench.storage.records import Record, read_record
from sparsebench.storage.store import RunStore, StoredRun
from sparsebench.training.backends.jax_setup import configure_jax, get_device_memory_bytes
from sparsebench.training.plan import Activity, RunPlan, RunResult
from sparsebench.training.worker import run_seeds

DEVICE_BYTES_PER_WORKER = 8 * 2**30


@dataclass(eq=False)
class _PendingRuns:
    """The seeds that any request needs of one plan. Studies share runs."""

    plan: RunPlan
    seeds: list[int] = field(default_factory=list)
    records: dict[int, Record] = field(default_factory=dict)
    is_explained: bool = False  # whether the log has said why no earlier run was reused

    @property
    def remaining_seeds(self) -> list[int]:
        return [seed for seed in dict.fromkeys(self.seeds) if seed not in self.records]


def detect_platform(executor: Executor) -> str:
    """A worker asks JAX, so that the caller's process never claims the accelerator."""
    ((_, future),) = executor.run([make_silent_job(configure_jax)], ignore_progress)
    return future.result()


def count_accelerator_workers(executor: Executor) -> int:
    ((_, future),) = executor.run([make_silent_job(get_device_memory_bytes)], ignore_progress)
    return max(future.result() // DEVICE_BYTES_PER_WORKER, 1)


class Scheduler:
    def __init__(
        self, store: RunStore, config: ExecutionConfig, local_executor: LocalExecutor, reporter: ProgressReporter
    ) -> None:
        self.store = store
        self.config = config
        self.local_executor = local_executor
        self.reporter = reporter
        self._read_earlier_runs = cache(store.read_runs)

    def execute(self, requests: Sequence[tuple[RunPlan, Sequence[int]]]) -> list[list[Record]]:
        """Return the records of each plan's seeds. A failure of one run stops no other."""
        pending_by_identity: dict[object, _PendingRuns] = {}
        assignments = []
        for plan, seeds in requests:
            identity = plan.method_file, plan.config.task.name, plan.config.key
            pending = pending_by_identity.setdefault(identity, _PendingRuns(plan))
            pending.seeds += seeds
            assignments.append((plan, seeds, pending))
            if not plan.finished_fingerprint:
                self._get_earlier_runs(plan)  # before this command adds any
        self.reporter.set_total(sum(len(pending.remaining_seeds) for pending in pending_by_identity.values()))
        try:
            for plan, seeds, pending in assignments:
                if plan.finished_fingerprint:
                    self._reuse_records(pending, plan.finished_fingerprint, seeds)
            if unfinished := [pending for pending in pending_by_identity.values() if pending.remaining_seeds]:
                self._train(unfinished)
        finally:
            self.store.update_index(
                StoredRun(plan.config, pending.records[seed], self.store.directory)
                for plan, seeds, pending in assignments
                for seed in seeds
                if seed in pending.records and not plan.config.tuning
            )
        return [[pending.records[seed] for seed in seeds] for _, seeds, pending in assignments]

    def _reuse_records(self, pending: _PendingRuns, fingerprint: str, seeds: Sequence[int]) -> None:
        for seed in seeds:
            if seed not in pending.records:
                pending.records[seed] = read_record(self.store.get_result_path(pending.plan.config, fingerprint, seed))
                self.reporter.log_result(RunResult(pending.records[seed], is_reused=True))

    def _get_earlier_runs(self, plan: RunPlan) -> list[StoredRun]:
        config = plan.config
        return [] if config.tuning else self._read_earlier_runs(f"{config.task.name}/{config.method.name}")

    def _train(self, all_pending: list[_PendingRuns]) -> None:
        if self.config.slurm_options is not None:
            self.local_executor.stop_workers()
            log_directory = self.store.directory / "slurm"
            slurm = SlurmExecutor(self.config.slurm_options, self.config.workers, log_directory, self.reporter.log)
            self._run_jobs(slurm, all_pending)
            return
        # Other runs wait for simulators or for Python, so they are faster with a CPU core each.
        vectorisable = [pending for pending in all_pending if pending.plan.is_vectorisable]
        if vectorisable and may_have_accelerator():
            self._train_on_accelerator(vectorisable)
        # Runs that another command is training come last, when they are probably finished.
        self._run_jobs(self.local_executor, all_pending, wait=False)
        self._run_jobs(self.local_executor, all_pending)

    def _train_on_accelerator(self, all_pending: list[_PendingRuns]) -> None:
        """Several workers share the device, so that it trains one cell while others compile or evaluate on the CPU."""
        with LocalExecutor(1, use_accelerator=True) as executor:
            if (platform := detect_platform(executor)) == "cpu":
                return
            worker_count = min(count_accelerator_workers(executor), self.config.local_worker_count)
            # One run with an image encoder can need most of the device's memory.
            exclusive = [pending for pending in all_pending if pending.plan.data_request.task.image_shape]
            self._run_jobs(executor, exclusive, platform)
        with LocalExecutor(worker_count, use_accelerator=True) as executor:
            self._run_jobs(executor, [pending for pending in all_pending if pending.remaining_seeds], platform)

    def _run_jobs(
        self, executor: Executor, all_pending: list[_PendingRuns], platform: str = "cpu", wait: bool = True
    ) -> None:
        """On a CPU each seed is a job. On an accelerator, the seeds of a plan share one, unless it has images."""
        jobs: dict[Job, tuple[_PendingRuns, list[int]]] = {}
        for index, pending in enumerate(all_pending):
            is_grouped = platform != "cpu" and not pending.plan.data_request.task.image_shape
            seed_groups = [pending.remaining_seeds] if is_grouped else [[seed] for seed in pending.remaining_seeds]
            for seeds in seed_groups:
                jobs[Job(partial(run_seeds, pending.plan, seeds, wait=wait), affinity=index)] = pending, seeds

        def on_progress(job: Job, activity: Activity, *details: Any) -> None:
            pending, seeds = jobs[job]
            if activity == "compiling":
                self._explain_new_run(pending, seeds)
            label = f"{pending.plan.label}, seed {' '.join(map(str, seeds))}"
            self.reporter.update_task(job, label, pending.plan.update_count, activity, *details)

        for job, future in executor.run(list(jobs), on_progress):
            pending, seeds = jobs[job]
            try:
                results = future.result()
            except SparsebenchError as error:
                results = list(self._record_crash(pending.plan, seeds, platform, str(error)))
            self.reporter.remove_task(job)
            for result in results:
                result = self._prefer_success(pending.plan, result)
                if not result.is_reused and result.record.status == "ok":  # Slurm sends no progress
                    self._explain_new_run(pending, seeds)
                self.reporter.log_result(result)
                pending.records[result.record.seed] = result.record

    def _record_crash(self, plan: RunPlan, seeds: list[int], platform: str, message: str) -> Iterator[RunResult]:
        for seed in seeds:
            record = plan.make_record(seed, "failed", platform, error=message)
            self.store.write_record(record)
            yield RunResult(record, is_reused=False)

    def _prefer_success(self, plan: RunPlan, result: RunResult) -> RunResult:
        """Replace a failure that has no fingerprint by an earlier success of the same configuration and libraries."""
        failure = result.record
        if failure.status == "failed" and failure.fingerprint is None and not plan.is_forced:
            for run in reversed(self._get_earlier_runs(plan)):
                record = run.record
                is_same_run = run.config == plan.config and (record.seed, record.versions) == (
                    failure.seed,
                    get_versions(),
                )
                if is_same_run and record.status == "ok":
                    self.reporter.log(f"{failure.failure_message}; the finished run of this configuration is kept")
                    return RunResult(record, is_reused=True)
        return result

    def _explain_new_run(self, pending: _PendingRuns, seeds: list[int]) -> None:
        if pending.is_explained or pending.plan.is_forced:
            return
        plan = pending.plan
        earlier_runs = [run for run in self._get_earlier_runs(plan) if run.record.seed in seeds]
        if reason := explain_new_run(plan.config, plan.data_info.checksum if plan.data_info else None, earlier_runs):
            self.reporter.log(f"{plan.label}: not reusing the earlier run, because {reason}")
            pending.is_explained = True
