"""The path from requests to records, which `train`, `tune` and `reproduce` share."""

from collections.abc import Iterable, Sequence
from functools import partial

from sparsebench.contract.data import Precision
from sparsebench.data.loading import DataRequest
from sparsebench.errors import SparsebenchError
from sparsebench.execution.config import ExecutionConfig
from sparsebench.execution.executor import Executor, Job
from sparsebench.execution.local import LocalExecutor
from sparsebench.execution.progress import ProgressReporter
from sparsebench.execution.scheduler import Scheduler
from sparsebench.storage.records import Record
from sparsebench.storage.store import RunStore, StoredRun
from sparsebench.studies.finished_runs import cache_resolution, plan_finished_request
from sparsebench.studies.planning import LoadedData, load_data, plan_run
from sparsebench.studies.requests import RunRequest, Skipped
from sparsebench.training.plan import Activity, ProgressCallback, RunPlan, RunResult
from sparsebench.training.worker import debug_seed


def _load_in_worker(request: DataRequest, on_progress: ProgressCallback) -> LoadedData:
    on_progress("loading", 0)
    return load_data(request)


def _load_datasets(
    requests: Iterable[DataRequest], executor: Executor, reporter: ProgressReporter
) -> dict[DataRequest, LoadedData | Skipped]:
    jobs = {Job(partial(_load_in_worker, request)): request for request in dict.fromkeys(requests)}

    def on_progress(job: Job, activity: Activity, completed: int) -> None:
        reporter.update_task(job, f"{jobs[job].task.name} data", None, activity, completed)

    datasets: dict[DataRequest, LoadedData | Skipped] = {}
    for job, future in executor.run(list(jobs), on_progress):
        reporter.remove_task(job)
        try:
            datasets[jobs[job]] = future.result()
        except SparsebenchError as error:
            datasets[jobs[job]] = Skipped("data", str(error))
    return datasets


def _needs_data(request: RunRequest) -> bool:
    return request.reads_data and not request.inapplicable_reason


def run_requests(
    requests: Sequence[RunRequest], store: RunStore, precision: Precision | None, execution: ExecutionConfig
) -> list[list[Record] | Skipped]:
    """Return each request's records, in the order of its seeds, or why it was skipped. None stops another."""
    finished_plans = [plan_finished_request(request, store, precision) for request in requests]
    pending = [request for request, plan in zip(requests, finished_plans, strict=True) if plan is None]
    run_count = sum(len(request.seeds) for request in pending if not request.inapplicable_reason)
    executor = LocalExecutor(min(execution.local_worker_count, run_count), core_limit=execution.local_worker_count)
    with executor, ProgressReporter(execution.show_progress) as reporter:
        if execution.slurm_options is None:
            executor.start_workers()
        datasets = _load_datasets(
            (request.data_request for request in pending if _needs_data(request)), executor, reporter
        )

        def plan_request(request: RunRequest) -> RunPlan | Skipped:
            data = datasets[request.data_request] if _needs_data(request) else None
            return data if isinstance(data, Skipped) else plan_run(request, data, store, precision)

        plans = [plan or plan_request(request) for request, plan in zip(requests, finished_plans, strict=True)]
        runnable = [(plan, request) for plan, request in zip(plans, requests, strict=True) if isinstance(plan, RunPlan)]
        records = Scheduler(store, execution, executor, reporter).execute(
            [(plan, request.seeds) for plan, request in runnable]
        )
    if execution.slurm_options is None:  # a cluster's nodes may differ from this machine
        for (plan, request), plan_records in zip(runnable, records, strict=True):
            if not plan.finished_fingerprint:
                cache_resolution(request, plan, plan_records)
    remaining_records = iter(records)
    return [next(remaining_records) if isinstance(plan, RunPlan) else plan for plan in plans]


def debug_request(request: RunRequest, store: RunStore, show_progress: bool) -> list[Record] | Skipped:
    """Train in this process. Progress bars would overwrite the debugger's prompt, so it prints lines."""
    with ProgressReporter(show_progress, use_bars=False) as reporter:
        # A worker builds the data, so that the cache gets the same bytes as without debugging.
        with LocalExecutor(1) as executor:
            datasets = _load_datasets([request.data_request] if _needs_data(request) else [], executor, reporter)
        data = datasets.get(request.data_request)
        plan = data if isinstance(data, Skipped) else plan_run(request, data, store, "float32")
        if isinstance(plan, Skipped):
            return plan
        reporter.set_total(len(request.seeds))
        records = []
        for seed in request.seeds:
            on_progress = partial(reporter.update_task, seed, f"{plan.label}, seed {seed}", plan.update_count)
            records.append(debug_seed(plan, seed, on_progress))
            reporter.log_result(RunResult(records[-1], is_reused=False))
    return records


def record_inapplicable(request: RunRequest, skipped: Skipped) -> None:
    """A report cannot load the method, so it needs a record to tell this cell from a missing one."""
    if plan := skipped.plan:
        record = plan.make_record(request.seeds[0], "not applicable", "none", error=skipped.reason)
        record = plan.store.write_record_once(record)
        plan.store.update_index([StoredRun(plan.config, record, plan.store.directory)])
