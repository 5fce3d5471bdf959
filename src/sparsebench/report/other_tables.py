"""Builds the "Other runs" tables, of the runs that no study's cell claims."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from sparsebench.report.cells import build_cell, format_mujoco_versions
from sparsebench.report.commands import format_path, format_results_option, format_train_command
from sparsebench.report.model import CellKey, ResultTable, TableCell
from sparsebench.report.selection import Selection, get_seeds, select_version
from sparsebench.storage.config import compute_key
from sparsebench.storage.identity import get_method_file, hash_dataset_files
from sparsebench.storage.paths import from_portable_path
from sparsebench.storage.store import COMMITTED_RESULTS, RunStore, StoredRun
from sparsebench.studies.matching import list_outdated_reasons
from sparsebench.studies.schema import format_setting_value
from sparsebench.tasks import list_tasks


def _group_runs[Key: Hashable](
    runs: list[StoredRun], get_key: Callable[[StoredRun], Key]
) -> dict[Key, list[StoredRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[get_key(run)].append(run)
    return groups


def _list_unclaimed_runs(runs: list[StoredRun], claimed_runs: list[StoredRun]) -> list[StoredRun]:
    """Return each unclaimed record under its current configurations or, if it has none, under its latest."""
    claimed_records = {id(run.record) for run in claimed_runs}
    runs = [run for run in runs if id(run.record) not in claimed_records and run.record.status != "not applicable"]
    kept_runs: set[int] = set()
    for record_runs in _group_runs(runs, lambda run: id(run.record)).values():
        current_runs = [run for run in record_runs if not list_outdated_reasons(run)]
        kept_runs.update(map(id, current_runs or record_runs[-1:]))
    return [run for run in runs if id(run) in kept_runs]


def build_other_tables(runs: list[StoredRun], claimed_runs: list[StoredRun]) -> list[ResultTable]:
    """Return a table for each suite, data source and reward."""
    runs = _list_unclaimed_runs(runs, claimed_runs)
    task_sources = {run.config.task.name: run.config.data.source for run in runs if run.config.data}

    def get_table_key(run: StoredRun) -> tuple[str, str, str]:
        config = run.config
        # A run without data is comparable with runs on any source.
        source = config.data.source if config.data else task_sources.get(config.task.name, "none")
        return config.task.name.partition("/")[0], source, config.reward

    return [_build_table(table_runs, *key) for key, table_runs in sorted(_group_runs(runs, get_table_key).items())]


def _describe_conditions(run: StoredRun) -> list[str | None]:
    config = run.config
    is_custom_task = config.task.name not in list_tasks()
    return [
        f"{config.data.name}, {config.data.id[:6]}" if config.data else None,
        f"MuJoCo {config.mujoco_version}" if config.mujoco_version else None,
        f"definition {compute_key(config.task.protocol)[:6]}" if is_custom_task else None,
    ]


def _get_row_labels(task_runs: list[StoredRun]) -> Iterator[str]:
    """Yield each run's task, with those of its conditions that vary among `task_runs`."""
    descriptions = [_describe_conditions(run) for run in task_runs]
    is_varying = [len(set(values) - {None}) > 1 for values in zip(*descriptions, strict=True)]
    for run, description in zip(task_runs, descriptions, strict=True):
        details = [detail for detail, varies in zip(description, is_varying, strict=True) if detail and varies]
        yield f"{run.config.task.name} ({', '.join(details)})" if details else run.config.task.name


def _describe_request(run: StoredRun) -> list[str]:
    config = run.config
    options = config.overrides | {"episodes": config.episodes, "evaluations": config.evaluations}
    description = [f"{name}={format_setting_value(value)}" for name, value in options.items()]
    if not config.method.builtin:
        method_file = get_method_file(config.method, run.results)
        is_located = method_file and run.results != COMMITTED_RESULTS
        description.append(
            f"from {format_path(method_file) if method_file and is_located else f'{config.method.name}.py'}"
        )
    return description


def _get_column_labels(method_runs: list[StoredRun]) -> Iterator[str]:
    """Yield each run's method, with the parts of its request that distinguish it among `method_runs`."""
    descriptions = [_describe_request(run) for run in method_runs]
    common_parts = set.intersection(*map(set, descriptions))
    for run, description in zip(method_runs, descriptions, strict=True):
        yield " ".join([run.config.method.name, *(part for part in description if part not in common_parts)])


def _assign_labels(
    runs: list[StoredRun], get_key: Callable[[StoredRun], str], get_labels: Callable[[list[StoredRun]], Iterator[str]]
) -> dict[int, str]:
    """Return a label by `id(run)`."""
    groups = _group_runs(runs, get_key).values()
    return {id(run): label for group in groups for run, label in zip(group, get_labels(group), strict=True)}


def _format_command(runs: list[StoredRun], is_finished: bool) -> str | None:
    """Return None if the location of a file that the command needs is unknown, or if its dataset has changed."""
    config, results = runs[0].config, runs[0].results
    portable_paths = {}
    if not config.method.builtin:
        portable_paths["method"] = config.method.path
    if config.task.name not in list_tasks():
        portable_paths["study"] = config.task.study_path
    if config.data and config.data.source == "custom":
        portable_paths["dataset"] = config.data.path
    paths = {}
    for role, portable_path in portable_paths.items():
        if portable_path is None or results == COMMITTED_RESULTS:
            return None
        if not (path := from_portable_path(portable_path, results)).exists():
            return None
        if role == "dataset" and config.data and hash_dataset_files(path) != config.data.file_hash:
            return None
        paths[role] = format_path(path)
    task = f"{paths['study']}:{config.task.name}" if "study" in paths else config.task.name
    command = format_train_command(runs, paths.get("method", config.method.name), task, paths.get("dataset"))
    results_option = [] if is_finished else format_results_option(RunStore(results))
    return " ".join([command, *map(shlex.quote, results_option)])


def _build_cells(row: str, column: str, runs: list[StoredRun]) -> Iterator[TableCell]:
    """Yield the latest version, and in further columns the earlier current ones that have other seeds."""
    selection = select_version(runs, list_outdated_reasons)
    selections = {column: selection}
    shown_seeds = get_seeds(selection.runs)
    for version in reversed(selection.older_versions):
        if not get_seeds(version) <= shown_seeds:
            shown_seeds |= get_seeds(version)
            selections[f"{column} fingerprint={(version[0].record.fingerprint or 'none')[:6]}"] = Selection(version)
    for label, shown in selections.items():
        cell = build_cell(row, label, shown, len(shown.runs))
        yield replace(
            cell,
            reference_task=shown.runs[0].config.task.name,
            command=_format_command(shown.runs, is_finished=cell.status == "ok"),
            notes=[*cell.notes, " ".join([f"seeds={len(shown.runs)}", *_describe_request(shown.runs[0])])],
        )


def _build_table(runs: list[StoredRun], suite: str, source: str, reward: str) -> ResultTable:
    row_labels = _assign_labels(runs, lambda run: run.config.task.name, _get_row_labels)
    column_labels = _assign_labels(runs, lambda run: run.config.method.name, _get_column_labels)
    cells: dict[CellKey, TableCell] = {}
    for (row, column), cell_runs in _group_runs(
        runs, lambda run: (row_labels[id(run)], column_labels[id(run)])
    ).items():
        cells |= {(cell.task, cell.method): cell for cell in _build_cells(row, column, cell_runs)}
    rows, columns = sorted({row for row, _ in cells}), sorted({column for _, column in cells})
    note = f"Runs outside the studies' budgets. Data: {source}. Reward: {reward}. Not comparable with the papers."
    return ResultTable(
        name=f"other-{suite}-{source}-{reward}",
        title=f"Other runs: {suite}",
        metric=runs[0].record.metric,
        cells={
            (row, column): cells.get((row, column), TableCell(row, column, "missing"))
            for row in rows
            for column in columns
        },
        notes=[note, *format_mujoco_versions(cells.values())],
    )
