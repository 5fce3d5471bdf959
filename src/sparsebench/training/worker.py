"""Runs the seeds of a plan in a worker: reuses finished runs, resumes interrupted ones and starts the rest."""

import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from filelock import Timeout

from sparsebench.contract.data import Dataset, Precision, Reward
from sparsebench.contract.method import Method, OnlineMethod, OnPolicyMethod
from sparsebench.data.loading import load_random_failures
from sparsebench.errors import DataError, SparsebenchError
from sparsebench.methods.errors import format_method_error
from sparsebench.methods.loading import execute_method_source
from sparsebench.storage.checkpoints import RunState, remove_checkpoint, resume_run
from sparsebench.storage.identity import find_edited_environment_files, find_edited_modules
from sparsebench.storage.records import Record, read_record
from sparsebench.tasks.base import Task
from sparsebench.training.backends.base import TrainingBackend
from sparsebench.training.backends.jax_offline import JaxOfflineBackend
from sparsebench.training.backends.jax_online import JaxOnlineBackend
from sparsebench.training.backends.jax_setup import configure_jax, get_device_name
from sparsebench.training.debugging import debug_numerics
from sparsebench.training.loop import TrainingLoop
from sparsebench.training.plan import ProgressCallback, RunPlan, RunResult
from sparsebench.training.run_writer import RunWriter, StoreWriter


class _PreparedPlan(NamedTuple):
    plan: RunPlan
    backend: TrainingBackend
    fingerprint: str


_last_prepared: _PreparedPlan | None = None  # a worker's next job is usually another seed of the same plan


def create_backend(
    method: Method,
    task: Task,
    dataset: Dataset | None,
    reward: Reward = "sparse",
    precision: Precision = "float32",
    debug: bool = False,
) -> TrainingBackend:
    configure_jax()
    if isinstance(method, OnlineMethod) and not method.needs():
        dataset = None
    if method.library == "torch":
        from sparsebench.training.backends.torch_backend import TorchBackend

        return TorchBackend(method, task, dataset, reward, debug)
    if isinstance(method, OnlineMethod):
        # An on-policy update compares log-probabilities with those of the float32 policy that acted.
        precision = "float32" if isinstance(method, OnPolicyMethod) else precision
        return JaxOnlineBackend(method, task, dataset, reward, precision, debug)
    return JaxOfflineBackend(method, task, dataset, precision, debug)


def build_backend(plan: RunPlan, debug: bool = False) -> TrainingBackend:
    """Load the plan's data and method. Raise if a file no longer has the content that its configuration states."""
    config = plan.config
    dataset = plan.data_request.load(config.reward) if plan.data_info else None
    if dataset and dataset.info != plan.data_info:
        raise DataError(f"dataset {dataset.info.name} changed while the run was queued; repeat the command")
    edited_files = find_edited_modules(config.method.modules, plan.method_file.parent)
    edited_files += find_edited_environment_files(config.task, plan.store.directory)
    if edited_files:
        raise SparsebenchError(f"{edited_files[0].name} changed while the run was queued; repeat the command")
    method = execute_method_source(plan.method_file, plan.method_source)(**plan.settings)
    task = replace(plan.data_request.task, **config.task.protocol)
    if isinstance(method, OnlineMethod) and "random failures" in method.needs():
        dataset = load_random_failures(task)
    return create_backend(method, task, dataset, config.reward, config.precision, debug)


def _prepare_plan(plan: RunPlan) -> _PreparedPlan:
    global _last_prepared
    if _last_prepared is None or _last_prepared.plan != plan:
        _last_prepared = None  # frees its data first
        backend = build_backend(plan)
        _last_prepared = _PreparedPlan(plan, backend, backend.compute_fingerprint(plan.config.method.digest))
    return _last_prepared


def run_seeds(plan: RunPlan, seeds: list[int], on_progress: ProgressCallback, wait: bool = True) -> list[RunResult]:
    """Return one result per seed. An exception becomes a failed record for each seed that has no result yet.

    Without `wait`, a seed that another process is training is left out.
    """
    results: dict[int, RunResult] = {}
    fingerprint = None
    try:
        on_progress("preparing", 0)
        _, backend, fingerprint = _prepare_plan(plan)
        for result in _reuse_or_train(plan, backend, fingerprint, seeds, on_progress, wait):
            results[result.record.seed] = result
    except Exception as error:
        message = format_method_error(plan.method_file, error)
        for seed in set(seeds) - set(results):
            record = plan.make_record(
                seed,
                "failed",
                get_device_name(),
                error=message,
                fingerprint=fingerprint,
                traceback=traceback.format_exc(),
            )
            plan.store.write_record(record)
            results[seed] = RunResult(record, is_reused=False)
    return [results[seed] for seed in seeds if seed in results]


def _reuse_or_train(
    plan: RunPlan,
    backend: TrainingBackend,
    fingerprint: str,
    seeds: list[int],
    on_progress: ProgressCallback,
    wait: bool,
) -> Iterator[RunResult]:
    config, store = plan.config, plan.store
    with ExitStack() as locks:
        runs_by_progress: dict[tuple[int, int], list[RunState]] = defaultdict(list)
        for seed in sorted(seeds):
            result_path = store.get_result_path(config, fingerprint, seed)
            if plan.is_forced or not result_path.exists():
                try:
                    locks.enter_context(store.lock_run(config, fingerprint, seed, blocking=wait))
                except Timeout:
                    continue
            if result_path.exists() and not plan.is_forced:  # the process that held the lock may have finished the run
                yield RunResult(read_record(result_path), is_reused=True)
                continue
            if (checkpoint_path := store.get_checkpoint_path(config, fingerprint, seed, plan.is_forced)).exists():
                run = resume_run(checkpoint_path)
            else:
                remove_checkpoint(checkpoint_path)  # its replay buffer may be left
                run = RunState(seed, [], backend.zero_metric_sums())
            runs_by_progress[run.progress.step, len(run.progress.curve)].append(run)

        for (step, _), runs in runs_by_progress.items():
            on_progress("resuming" if step else "compiling", step)
            start_time = time.perf_counter()
            backend.compile(len(runs))
            compile_seconds = time.perf_counter() - start_time
            for run in runs:
                run.progress.timings.compile += compile_seconds / len(runs)
                run.leaves = run.leaves or backend.init(run.seed)
            writer = StoreWriter(plan, backend, fingerprint, runs)
            for record in TrainingLoop(plan, backend, writer, runs, on_progress).run():
                yield RunResult(record, is_reused=False)


def debug_seed(plan: RunPlan, seed: int, on_progress: ProgressCallback) -> Record:
    """Train from the start without compilation, and store nothing. Exceptions propagate."""
    backend = build_backend(plan, debug=True)
    with debug_numerics(backend.method.library):
        run = RunState(seed, backend.init(seed), backend.zero_metric_sums())
        (record,) = TrainingLoop(plan, backend, RunWriter(), [run], on_progress).run()
    return record
