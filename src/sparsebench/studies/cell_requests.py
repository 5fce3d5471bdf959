"""Turns the cells of studies at one budget into run requests."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sparsebench.errors import SparsebenchError, validate_names
from sparsebench.methods.discovery import find_method_file
from sparsebench.methods.loading import LoadedMethod, load_method
from sparsebench.storage.config import json_round_trip
from sparsebench.studies.requests import RunRequest, Skipped, make_request
from sparsebench.studies.study import CellSpec, Study, get_method_name
from sparsebench.studies.task_references import ResolvedTask, resolve_task


class CellRequest(NamedTuple):
    study: Study
    cell: CellSpec
    request: RunRequest | Skipped  # skipped if the method's file does not load, which stops no other method


def _make_cell_request(cell: CellSpec, loaded_method: LoadedMethod, resolved_task: ResolvedTask) -> RunRequest:
    settings = cell.get_settings(loaded_method.setting_names)
    request = make_request(
        loaded_method,
        resolved_task,
        resolved_task.make_data_request(cell.source, cell.dataset, required=False),
        settings=settings,
        seeds=cell.budget.seeds,
        episodes=cell.budget.episodes,
        evaluations=cell.budget.evaluations,
        reward=cell.budget.reward,
    )
    resolved_settings = json_round_trip(asdict(request.method))
    for name, value in settings.items():
        # A report compares the study's values with stored ones, and cannot load the method to convert them.
        if resolved_settings[name] != value:
            raise SparsebenchError(
                f"setting {name} of {cell.label} must have its TOML type: "
                f"expected {json.dumps(resolved_settings[name])}, got {value!r}"
            )
    return replace(request, precision=cell.budget.precision)


def _make_budget_requests(study: Study, budget_name: str) -> list[CellRequest]:
    cells = study.get_cells(budget_name)
    method_files = {method: find_method_file(method) for method in dict.fromkeys(cell.method for cell in cells)}
    loaded_methods: dict[Path, LoadedMethod] = {}
    skipped_methods: dict[Path, Skipped] = {}
    for path in dict.fromkeys(method_files.values()):
        try:
            loaded_methods[path] = load_method(path)
        except SparsebenchError as error:
            skipped_methods[path] = Skipped("method", str(error))
    if not skipped_methods:
        setting_names = {name for loaded in loaded_methods.values() for name in loaded.setting_names}
        validate_names("setting", study.config.budgets[budget_name].settings.get("all", {}), setting_names)

    get_resolved_task = cache(resolve_task)
    requests = []
    for cell in cells:
        path, resolved_task = method_files[cell.method], get_resolved_task(cell.task_reference)
        request = skipped_methods.get(path) or _make_cell_request(cell, loaded_methods[path], resolved_task)
        requests.append(CellRequest(study, cell, request))
    return requests


def make_cell_requests(studies: Sequence[Study], budget_name: str, require_budget: bool = True) -> list[CellRequest]:
    """Return a request for every cell. Without `require_budget`, a study that lacks the budget has none."""
    validate_names("budget", [budget_name], {name for study in studies for name in study.config.budgets})
    requests = []
    for study in studies:
        try:
            if require_budget:
                validate_names("budget", [budget_name], study.config.budgets)
            if budget_name in study.config.budgets:
                requests += _make_budget_requests(study, budget_name)
        except SparsebenchError as error:
            raise SparsebenchError(f"study file {study.path}: {error}") from error
    return requests


def filter_cell_requests(
    requests: list[CellRequest], tasks: Sequence[str], methods: Sequence[str]
) -> list[CellRequest]:
    """Keep the rows in `tasks` and the columns in `methods`. The default is all, or the columns of `--add`."""
    methods = methods or [get_method_name(method) for method in requests[0].study.added_methods]
    validate_names("task", tasks, {request.cell.task for request in requests})
    requests = [request for request in requests if not tasks or request.cell.task in tasks]
    validate_names("method", methods, {request.cell.label for request in requests})
    return [request for request in requests if not methods or request.cell.label in methods]
