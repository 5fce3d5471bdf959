"""`train`: one method on one task."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from sparsebench.contract.data import Reward
from sparsebench.errors import SparsebenchError
from sparsebench.execution.config import ExecutionConfig, validate_precision
from sparsebench.files import PathLike
from sparsebench.methods.loading import load_method
from sparsebench.storage.records import Record
from sparsebench.storage.store import DEFAULT_RESULTS, RunStore
from sparsebench.studies.requests import RunRequest, Skipped, make_request, merge_run_length
from sparsebench.studies.running import debug_request, run_requests
from sparsebench.studies.task_references import resolve_task

DEFAULT_SEEDS = (0,)
DEFAULT_EPISODES = 50
DEFAULT_EVALUATIONS = 4


def make_train_request(
    method: PathLike,
    task: str,
    *,
    seeds: Iterable[int] = DEFAULT_SEEDS,
    updates: int | None = None,
    steps: int | None = None,
    episodes: int = DEFAULT_EPISODES,
    evaluations: int = DEFAULT_EVALUATIONS,
    settings: Mapping[str, Any] | None = None,
    source: str | None = None,
    dataset: PathLike | None = None,
    reward: Reward = "sparse",
) -> RunRequest:
    resolved_task = resolve_task(task)
    data_request = resolved_task.make_data_request(source, dataset)
    request = make_request(
        load_method(method),
        resolved_task,
        data_request,
        settings=merge_run_length(settings, updates, steps),
        seeds=seeds,
        episodes=episodes,
        evaluations=evaluations,
        reward=reward,
    )
    if dataset is not None and not request.reads_data:
        hint = "; to learn from its failures, set failures=dataset" if request.method.needs() else ""
        raise SparsebenchError(f"{request.loaded_method.name} would not use the dataset{hint}")
    return request


def train(
    method: PathLike,
    task: str,
    *,
    seeds: Iterable[int] = DEFAULT_SEEDS,
    updates: int | None = None,
    steps: int | None = None,
    episodes: int = DEFAULT_EPISODES,
    evaluations: int = DEFAULT_EVALUATIONS,
    settings: Mapping[str, Any] | None = None,
    source: str | None = None,
    dataset: PathLike | None = None,
    reward: Reward = "sparse",
    results: PathLike = DEFAULT_RESULTS,
    workers: int | None = None,
    progress: bool = True,
    precision: str | None = None,
    force: bool = False,
    debug: bool = False,
) -> list[Record]:
    """Train a method on a task and return one record per seed.

    The arguments are those of `sparsebench train`. A run that diverges or crashes gives a record whose status
    is "failed", except that with `debug` its exception propagates. Bad input raises `SparsebenchError` before any
    training.
    """
    request = make_train_request(
        method,
        task,
        seeds=seeds,
        updates=updates,
        steps=steps,
        episodes=episodes,
        evaluations=evaluations,
        settings=settings,
        source=source,
        dataset=dataset,
        reward=reward,
    )
    store, execution = RunStore.open(results), ExecutionConfig(workers, progress)
    if not debug:
        (outcome,) = run_requests([replace(request, is_forced=force)], store, validate_precision(precision), execution)
    elif precision in (None, "float32"):
        outcome = debug_request(request, store, progress)
    else:
        raise SparsebenchError(f"a debug run is always in float32; got the precision {precision!r}")
    if isinstance(outcome, Skipped):
        raise outcome.to_error(request)
    return outcome
