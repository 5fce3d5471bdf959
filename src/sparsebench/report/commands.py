"""The shell commands that a report prints. They work when pasted into the directory that it was made from."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from sparsebench.report.model import TableCell
from sparsebench.storage.store import DEFAULT_RESULTS, RunStore, StoredRun
from sparsebench.studies.schema import format_setting_value
from sparsebench.studies.study import Study

MAX_CELL_COMMANDS = 3


def format_path(path: Path) -> str:
    """Return an absolute `path` relative to the working directory, if it is inside that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _escape_path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _format_option(option: str, values: Sequence[str]) -> list[str]:
    """argparse accepts a value that starts with `-` only as `OPTION=VALUE`."""
    if any(value.startswith("-") for value in values):
        return [f"{option}={value}" for value in values]
    return [option, *values] if values else []


def format_train_command(runs: list[StoredRun], method: str, task: str, dataset: str | None) -> str:
    """Return the command that trains `runs` again. `dataset` is used only if they have a custom one."""
    config = runs[0].config
    words = ["sparsebench", "train", _escape_path(method), _escape_path(task)]
    words += ["--seeds", *(str(run.record.seed) for run in runs)]
    words += ["--episodes", str(config.episodes), "--evaluations", str(config.evaluations)]
    if config.data and config.data.source == "custom":
        words += _format_option("--dataset", [dataset or config.data.name])
    elif config.data:
        words += ["--source", config.data.source]
    if config.reward != "sparse":
        words += ["--reward", config.reward]
    words += ["--precision", runs[0].record.precision]
    words += _format_option(
        "--set", [f"{name}={format_setting_value(value)}" for name, value in config.overrides.items()]
    )
    return shlex.join(words)


def format_results_option(store: RunStore) -> list[str]:
    """Runs for a report of the committed results go to the default directory too."""
    if store.is_committed or store == RunStore.open(DEFAULT_RESULTS):
        return []
    return _format_option("--results", [format_path(store.directory)])


def format_reproduce_command(
    study: Study, budget_name: str, store: RunStore, tasks: Sequence[str] = (), labels: Sequence[str] = ()
) -> str:
    words = ["sparsebench", "reproduce", _escape_path(study.reference), *_format_option("--budget", [budget_name])]
    words += _format_option("--add", study.added_methods)
    words += _format_option("--tasks", tasks)
    words += _format_option("--methods", labels)
    return shlex.join([*words, *format_results_option(store)])


def list_fill_commands(study: Study, budget_name: str, store: RunStore, cells: list[TableCell]) -> list[str]:
    """Return a command for each of `cells` that needs training, or one for all if there are many."""
    pending_cells = [cell for cell in cells if cell.needs_training]
    if len(pending_cells) <= MAX_CELL_COMMANDS:
        return [
            format_reproduce_command(study, budget_name, store, [cell.task], [cell.method]) for cell in pending_cells
        ]
    tasks = list(dict.fromkeys(cell.task for cell in pending_cells))
    labels = list(dict.fromkeys(cell.method for cell in pending_cells))
    if set(tasks) == {cell.task for cell in cells}:
        tasks = []
    if set(labels) == {cell.method for cell in cells} and not study.added_methods:  # `--add` alone trains only those
        labels = []
    return [format_reproduce_command(study, budget_name, store, tasks, labels)]
