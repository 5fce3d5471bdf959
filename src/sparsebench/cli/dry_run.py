"""Prints what `--dry-run` finds: the runs and their estimated cost."""

import json
from dataclasses import asdict

from sparsebench.api.dry_run import PlannedCell, PlannedGroup, count_runs
from sparsebench.contract.method import OnlineMethod
from sparsebench.studies.requests import RunRequest, Skipped


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _format_cell(cell: PlannedCell) -> str:
    request = cell.request
    if isinstance(request, Skipped):
        return "n/a" if request.cause == "not applicable" else request.reason
    method, seed_count = request.method, len(request.seeds)
    length = f"{method.steps} steps" if isinstance(method, OnlineMethod) else f"{method.updates} updates"
    source = request.data_request.source if request.reads_data else "no"
    condition = ", if it has failures" if "failures" in method.needs() else ""
    cost = f"about {_format_duration(cell.run_seconds * seed_count)}" if cell.run_seconds else "cost unknown"
    return f"{seed_count} seed{'s' * (seed_count > 1)} x {length}, {source} data{condition}; {cost}"


def _format_total(groups: list[PlannedGroup]) -> str:
    run_count, seconds = count_runs(groups)
    return f"{run_count} runs, about {_format_duration(seconds)} of one core"


def _print_group(group: PlannedGroup) -> None:
    print(group.title if group.cells else f"{group.title}: nothing to run")
    for cell in group.cells:
        print(f"  {cell.label}: {_format_cell(cell)}")


def print_plan(groups: list[PlannedGroup]) -> None:
    own_groups = [group for group in groups if group.command is None]
    for group in own_groups:
        _print_group(group)
    print(f"{_format_total(own_groups)}, including those already done.")
    for group in groups:
        if group.command is not None:
            _print_group(group)
            print(f"A further {_format_total([group])}: {group.command}")


def print_plan_json(groups: list[PlannedGroup]) -> None:
    runs = [
        {"seed": seed, "settings": asdict(cell.request.method), "seconds": cell.run_seconds}
        for group in groups
        for cell in group.cells
        if isinstance(cell.request, RunRequest)
        for seed in cell.request.seeds
    ]
    print(json.dumps({"runs": runs, "seconds": count_runs(groups)[1]}))
