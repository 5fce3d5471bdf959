"""The runs that `train`, `reproduce` or `tune` would train, with their estimated cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparsebench.api.train import make_train_request
from sparsebench.execution.config import validate_precision
from sparsebench.files import PathLike
from sparsebench.report.building import read_baseline_runs
from sparsebench.report.commands import format_reproduce_command
from sparsebench.report.study_tables import RunIndex, build_study_table
from sparsebench.storage.provenance import get_versions
from sparsebench.storage.store import DEFAULT_RESULTS, RunStore
from sparsebench.studies.cell_requests import CellRequest, filter_cell_requests, make_cell_requests
from sparsebench.studies.costs import estimate_run_seconds
from sparsebench.studies.requests import RunRequest, Skipped
from sparsebench.studies.schema import format_settings
from sparsebench.studies.study import Study, get_method_name, load_studies
from sparsebench.studies.trials import sample_trials


@dataclass(frozen=True)
class PlannedCell:
    label: str
    request: RunRequest | Skipped
    run_seconds: float | None  # for one seed; None if it cannot be estimated


@dataclass(frozen=True)
class PlannedGroup:
    title: str
    cells: list[PlannedCell]
    command: str | None = None  # set if the cells are trained by another command than the one that was given


class _RequestGroup(NamedTuple):
    title: str
    requests: list[tuple[str, RunRequest | Skipped]]  # with their labels
    command: str | None = None


def _skip_inapplicable(request: RunRequest | Skipped) -> RunRequest | Skipped:
    if isinstance(request, RunRequest) and request.inapplicable_reason:
        return Skipped("not applicable", request.inapplicable_reason)
    return request


def _estimate_groups(groups: list[_RequestGroup], precision: str | None) -> list[PlannedGroup]:
    requests = [request for group in groups for _, request in group.requests]
    runnable = [request for request in map(_skip_inapplicable, requests) if isinstance(request, RunRequest)]
    seconds = dict(zip(map(id, runnable), estimate_run_seconds(runnable, validate_precision(precision)), strict=True))
    return [
        PlannedGroup(
            group.title,
            [
                PlannedCell(label, _skip_inapplicable(request), seconds.get(id(request)))
                for label, request in group.requests
            ],
            group.command,
        )
        for group in groups
    ]


def count_runs(groups: list[PlannedGroup]) -> tuple[int, float]:
    """Return the number of distinct runs, which studies may share, and their seconds on one core."""
    seconds_by_run = {
        (
            request.loaded_method.path,
            repr(request.method),
            request.data_request,
            request.episodes,
            seed,
        ): cell.run_seconds or 0
        for group in groups
        for cell in group.cells
        if isinstance(request := cell.request, RunRequest)
        for seed in request.seeds
    }
    return len(seconds_by_run), sum(seconds_by_run.values())


def _label_requests(cell_requests: list[CellRequest], study: Study) -> list[tuple[str, RunRequest | Skipped]]:
    return [
        (f"{cell.task} {cell.label}", request) for cell_study, cell, request in cell_requests if cell_study is study
    ]


def _list_lacking_baselines(
    study: Study, budget: str, store: RunStore, all_requests: list[CellRequest], selected: list[CellRequest]
) -> list[_RequestGroup]:
    """Return the baselines of `--add` that have no runs to compare a new one with."""
    selected_keys = {(cell.task, cell.label) for cell_study, cell, _ in selected if cell_study is study}
    selected_tasks = {task for task, _ in selected_keys}
    added_labels = set(map(get_method_name, study.added_methods))
    table, _ = build_study_table(study, budget, store, RunIndex(store.read_runs()), read_baseline_runs([study]))
    lacking_keys = [
        key
        for key, cell in table.cells.items()
        if cell.task in selected_tasks and cell.method not in added_labels and key not in selected_keys
        if cell.needs_training
        or (cell.conditions and cell.conditions.mujoco_version not in (None, get_versions()["mujoco"]))
    ]
    if not lacking_keys:
        return []
    tasks, labels = (list(dict.fromkeys(names)) for names in zip(*lacking_keys, strict=True))
    requests = [request for request in all_requests if request.cell.task in tasks and request.cell.label in labels]
    title = f"{study.config.title}, baselines without comparable runs"
    return [
        _RequestGroup(
            title, _label_requests(requests, study), format_reproduce_command(study, budget, store, tasks, labels)
        )
    ]


def plan_reproduce(
    studies: Sequence[PathLike] = (),
    *,
    budget: str = "quick",
    tasks: Sequence[str] = (),
    methods: Sequence[str] = (),
    add: Sequence[PathLike] = (),
    results: PathLike = DEFAULT_RESULTS,
    precision: str | None = None,
) -> list[PlannedGroup]:
    loaded_studies = load_studies(studies, add)
    all_requests = make_cell_requests(loaded_studies, budget, require_budget=bool(studies))
    selected = filter_cell_requests(all_requests, tasks, methods)
    groups = [_RequestGroup(study.config.title, _label_requests(selected, study)) for study in loaded_studies]
    for study in loaded_studies:
        if add and budget in study.config.budgets:
            groups += _list_lacking_baselines(study, budget, RunStore.open(results), all_requests, selected)
    return _estimate_groups(groups, precision)


def plan_train(method: PathLike, task: str, *, precision: str | None = None, **options: Any) -> list[PlannedGroup]:
    request = make_train_request(method, task, **options)
    if request.inapplicable_reason:
        raise Skipped("not applicable", request.inapplicable_reason).to_error(request)
    return _estimate_groups([_RequestGroup(request.label, [(request.loaded_method.name, request)])], precision)


def plan_tune(method: PathLike, task: str, *, precision: str | None = None, **options: Any) -> list[PlannedGroup]:
    ranges, _, requests = sample_trials(method, task, **options)
    labels = [format_settings({name: getattr(request.method, name) for name in ranges}) for request in requests]
    return _estimate_groups([_RequestGroup(requests[0].label, list(zip(labels, requests, strict=True)))], precision)
