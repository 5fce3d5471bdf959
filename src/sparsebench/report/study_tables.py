"""Builds a study's table at one budget from the run store."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import NamedTuple

from sparsebench.report.cells import build_cell, format_mujoco_versions, label_row
from sparsebench.report.commands import format_reproduce_command, format_train_command, list_fill_commands
from sparsebench.report.model import CellKey, ResultTable, TableCell, index_cells
from sparsebench.report.selection import Selection, select_version
from sparsebench.storage.paths import is_resource
from sparsebench.storage.store import RunStore, StoredRun
from sparsebench.studies.matching import CellMatcher
from sparsebench.studies.schema import format_setting_value
from sparsebench.studies.study import STUDIES_DIRECTORY, CellSpec, Study
from sparsebench.tasks import get_task, list_tasks
from sparsebench.tasks.custom import CustomTask


class RunIndex:
    """Runs by task and method name, in the store's order."""

    def __init__(self, runs: Iterable[StoredRun] = ()) -> None:
        self._runs: dict[tuple[str, str], list[StoredRun]] = defaultdict(list)
        for run in runs:
            self._runs[run.config.task.name, run.config.method.name].append(run)

    def get_runs(self, task: str, method: str) -> list[StoredRun]:
        return self._runs.get((task, method), [])


class StudyTable(NamedTuple):
    table: ResultTable
    claimed_runs: list[StoredRun]  # those that it shows or supersedes, which are not "Other runs"


class _SelectedCell(NamedTuple):
    cell: TableCell
    claimed_runs: list[StoredRun]
    uses_mujoco: bool


def _list_claimed_runs(matches: list[StoredRun], selection: Selection) -> list[StoredRun]:
    """A version that the cell does not show stays visible if it is newer, or ran under other conditions."""
    visible_versions = selection.newer_versions + [
        version
        for version in selection.older_versions
        if version[0].config.conditions != selection.runs[0].config.conditions
    ]
    visible_records = {id(run.record) for version in visible_versions for run in version}
    return [run for run in matches if id(run.record) not in visible_records]


def _select_cell(
    study: Study, budget_name: str, spec: CellSpec, store: RunStore, runs: RunIndex, baseline_runs: RunIndex
) -> _SelectedCell:
    matcher = CellMatcher(study, budget_name, spec)
    name = matcher.method_file.stem
    matches = matcher.select_matches(runs.get_runs(spec.task, name))
    baseline_matches = []
    # Committed runs never stand in for a user's method file, task or dataset.
    if is_resource(matcher.method_file) and (study.is_builtin or spec.source != "custom"):
        baseline_matches = matcher.select_matches(baseline_runs.get_runs(spec.task, name))
    selection = select_version(baseline_matches + matches, matcher.list_outdated_reasons, spec.budget.seeds)
    cell = build_cell(spec.task, spec.label, selection, len(set(spec.budget.seeds)))
    # The path of a built-in study's method file depends on the installation, so only the study can name it.
    has_portable_method = not (spec.method.endswith(".py") and is_resource(matcher.method_file))
    if cell.status == "ok" and has_portable_method:
        command = format_train_command(selection.runs, spec.method, spec.task_reference, spec.dataset)
    else:
        command = format_reproduce_command(study, budget_name, store, [spec.task], [spec.label])
    cell = cell if cell.status == "not applicable" else replace(cell, command=command)
    return _SelectedCell(cell, _list_claimed_runs(matches, selection), any(map(matcher.uses_mujoco, selection.runs)))


def build_study_table(
    study: Study, budget_name: str, store: RunStore, runs: RunIndex, baseline_runs: RunIndex
) -> StudyTable:
    """`baseline_runs` fill the cells that `runs` lack."""
    cells: list[TableCell] = []
    claimed_runs = []
    mujoco_cells = []
    specs = study.get_cells(budget_name)
    for (_, source), row_specs in groupby(specs, lambda spec: (spec.task, spec.source)):
        selected = [_select_cell(study, budget_name, spec, store, runs, baseline_runs) for spec in row_specs]
        claimed_runs += [run for selected_cell in selected for run in selected_cell.claimed_runs]
        mujoco_cells += [selected_cell.cell for selected_cell in selected if selected_cell.uses_mujoco]
        row = label_row([selected_cell.cell for selected_cell in selected])
        if source == "official" and all(cell.status == "missing" and not cell.records for cell in row):
            note = "not run, because the official data must be downloaded"
            row = [replace(cell, needs_download=True, notes=[note]) for cell in row]
        cells += row

    tasks = study.get_tasks(budget_name)
    published = _get_published_scores(study.config.published, tasks)
    metrics = [get_task(task).metric if task in list_tasks() else CustomTask.metric for task in tasks]
    table = ResultTable(
        name=f"{study.name}-{budget_name}",
        title=study.config.title,
        metric=" and ".join(dict.fromkeys(metrics)),
        cells=index_cells(cells),
        notes=_list_notes(study, budget_name, specs, bool(published)) + format_mujoco_versions(mujoco_cells),
        budget=budget_name,
        fill_commands=list_fill_commands(study, budget_name, store, cells),
        published=published,
        methods_as_rows=study.config.methods_as_rows,
    )
    return StudyTable(table, claimed_runs)


@cache
def _read_published_rows() -> list[dict[str, str]]:
    with (STUDIES_DIRECTORY / "published.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _get_published_scores(source: str | None, tasks: list[str]) -> dict[CellKey, tuple[float, float | None]]:
    """A row applies to a task of its name in any suite, because a paper's task may have several protocols here."""
    return {
        (task, row["method"]): (float(row["score"]), float(row["std"]) if row["std"] else None)
        for row in _read_published_rows()
        for task in tasks
        if row["source"] == source and task.partition("/")[2] == row["task"].partition("/")[2]
    }


def _format_sources(specs: list[CellSpec]) -> str:
    """Name the most common data source, and then each other one with its tasks."""
    tasks_by_source = defaultdict(list)
    for task, source in {spec.task: spec.source for spec in specs}.items():
        tasks_by_source[source].append(task)
    main_source, *other_sources = sorted(tasks_by_source, key=lambda source: -len(tasks_by_source[source]))
    return "; ".join([main_source, *(f"{source} for {', '.join(tasks_by_source[source])}" for source in other_sources)])


def _list_notes(study: Study, budget_name: str, specs: list[CellSpec], has_published_scores: bool) -> list[str]:
    config = study.config
    budget = config.budgets[budget_name]
    seed_count = len(set(budget.seeds))
    statistic = f"Mean ± standard deviation over {seed_count} seeds" if seed_count > 1 else "One seed"
    notes = [
        f"{statistic}, {budget.episodes} episodes each, at the final checkpoint. Budget: {budget_name}. "
        f"Data: {_format_sources(specs)}. Reward: {budget.reward}."
    ]
    sentences = []
    if config.published:
        sentences.append(
            "Comparable with the paper." if budget.comparable else "Not comparable with the paper at this budget."
        )
    if config.caveat:
        sentences.append(config.caveat)
    if has_published_scores:
        sentences.append(f"Rows marked published are from {config.published}.")
    if sentences:
        notes.append(" ".join(sentences))
    notes += [f"{task}: {note}" for task, note in budget.notes.items()]
    overrides = [
        f"{method}: {', '.join(f'{name}={format_setting_value(value)}' for name, value in settings.items())}"
        for method, settings in budget.settings.items()
    ]
    if overrides:
        notes.append(f"Settings that the budget changes: {'; '.join(overrides)}.")
    return notes
