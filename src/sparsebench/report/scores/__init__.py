"""Imports the scores of other codebases from a CSV file or an xlsx workbook, as docs/scores.md specifies."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from sparsebench.errors import SparsebenchError
from sparsebench.report.model import CellKey, ResultTable, TableCell, index_cells
from sparsebench.report.scores.headers import Header, find_headers
from sparsebench.report.scores.labels import normalise_name, parse_seed
from sparsebench.report.scores.rows import Run, SheetContents, read_runs
from sparsebench.report.scores.sheets import Sheet, read_sheets

MAX_SCORES = 20_000
MAX_METHODS = 50
MAX_TASKS = 500
MAX_LISTED_ITEMS = 12
MAX_LISTED_LENGTH = 40


def read_scores_table(path: Path) -> ResultTable:
    try:
        scores, notes = _read_scores(path)
    except SparsebenchError as error:
        raise SparsebenchError(f"scores file {path}: {error}") from error
    tasks = sorted({task for task, _ in scores})
    methods = sorted({method for _, method in scores})
    if len(methods) > MAX_METHODS or len(tasks) > MAX_TASKS:
        raise SparsebenchError(
            f"scores file {path}: the limits are {MAX_METHODS} methods and {MAX_TASKS} tasks; "
            f"got {len(methods)} and {len(tasks)}"
        )
    seed_count = max(map(len, scores.values()))
    cells = [_make_cell(task, method, scores.get((task, method)), seed_count) for task in tasks for method in methods]
    statistic = f"Mean ± standard deviation over {seed_count} seeds" if seed_count > 1 else "One seed"
    return ResultTable(
        name="scores",
        title="Imported scores",
        metric="score",
        cells=index_cells(cells),
        notes=[f"{statistic}, without normalisation. Not measured by sparsebench.", *notes],
    )


def _make_cell(task: str, method: str, scores: dict[str, float] | None, max_seed_count: int) -> TableCell:
    if not scores:
        return TableCell(task, method, "missing")
    notes = [f"only {len(scores)} of {max_seed_count} seeds"] if len(scores) < max_seed_count else []
    return TableCell(task, method, "ok", scores, notes=notes)


def _read_scores(path: Path) -> tuple[dict[CellKey, dict[str, float]], list[str]]:
    """Return the scores by cell and seed, and the notes on how the file was read."""
    sheets = read_sheets(path)
    headers = find_headers(sheets)
    contents = [read_runs(sheet, header) for sheet, header in zip(sheets, headers, strict=True) if header]
    runs = [run for sheet_contents in contents for run in sheet_contents.runs]
    notes = _list_notes(sheets, headers, contents)
    if not 0 < len(runs) <= MAX_SCORES:
        raise SparsebenchError(" ".join([f"it has {len(runs)} scores; the limits are 1 and {MAX_SCORES}.", *notes]))
    _validate_spellings(runs)
    runs_by_cell = _group_runs(runs)
    for sheet_contents in contents:
        for row, method, task, _, seed in sheet_contents.seed_summaries:
            if method and task and (task, method) not in runs_by_cell:
                raise SparsebenchError(
                    f"{row.location}: method {method!r} on task {task!r} has the summary {seed!r} but no seed; "
                    "give each seed's score, or remove the row"
                )
    scores = {
        cell_key: {seed: cell_runs[seed].score for seed in sorted(cell_runs, key=lambda seed: (len(seed), seed))}
        for cell_key, cell_runs in runs_by_cell.items()
    }
    return scores, notes


def _validate_spellings(runs: list[Run]) -> None:
    for column in "method", "task":
        first_locations = {getattr(run, column): run.location for run in reversed(runs)}
        spellings: dict[str, str] = {}
        for name in dict.fromkeys(getattr(run, column) for run in runs):
            if (spelling := spellings.setdefault(normalise_name(name), name)) != name:
                raise SparsebenchError(
                    f"{first_locations[name]}: {column} {name!r} is spelled {spelling!r} on "
                    f"{first_locations[spelling]}; use one spelling, or names that differ in a letter or digit"
                )


def _group_runs(runs: list[Run]) -> dict[CellKey, dict[str, Run]]:
    """Group `runs` by cell and seed. Reject duplicates, and a label among numbered seeds."""
    runs_by_cell: dict[CellKey, dict[str, Run]] = defaultdict(dict)
    for run in runs:
        first_run = runs_by_cell[run.task, run.method].setdefault(run.seed, run)
        if first_run is not run:
            raise SparsebenchError(f"{run.location}: it repeats the method, task and seed of {first_run.location}")
    for cell_runs in runs_by_cell.values():
        labelled_runs = [run for run in cell_runs.values() if parse_seed(run.seed) is None]
        if 0 < len(labelled_runs) < len(cell_runs):
            raise SparsebenchError(
                f"{labelled_runs[0].location}: {labelled_runs[0].seed!r} may be a summary or a seed, because the "
                "other seeds are numbers; remove the row if it is a summary, or number the seed"
            )
    return dict(runs_by_cell)


def _list_notes(sheets: list[Sheet], headers: list[Header | None], contents: list[SheetContents]) -> list[str]:
    tables = [(sheet, header) for sheet, header in zip(sheets, headers, strict=True) if header]
    skipped_sheets = [sheet for sheet, header in zip(sheets, headers, strict=True) if not header]
    labels_by_caption: dict[str, Iterable[str | None]] = {
        "Seed columns": [header.row.get_text(index) for _, header in tables for index in header.seeds],
        "Methods from sheet names": [sheet.name for sheet, header in tables if "method" in header.missing_columns],
        "Tasks from sheet names": [sheet.name for sheet, header in tables if "task" in header.missing_columns],
        "Ignored summary rows": [label for sheet_contents in contents for label in sheet_contents.summary_labels],
        "Ignored columns": [label for _, header in tables for label in header.unused_labels],
        "Ignored rows without scores": [
            location for sheet_contents in contents for location in sheet_contents.unscored_locations
        ],
        "Ignored sheets without a header of seeds": [sheet.name for sheet in skipped_sheets if sheet.rows],
        "Ignored hidden sheets": [sheet.name for sheet in skipped_sheets if sheet.is_hidden],
    }
    return [f"{caption}: {_format_labels(labels)}." for caption, labels in labels_by_caption.items() if labels]


def _format_labels(labels: Iterable[str | None]) -> str:
    unique_labels = list(dict.fromkeys(filter(None, labels)))
    listed_labels = [
        "".join(filter(str.isprintable, label[:MAX_LISTED_LENGTH])) for label in unique_labels[:MAX_LISTED_ITEMS]
    ]
    omitted_count = len(unique_labels) - len(listed_labels)
    return "; ".join(listed_labels) + (f"; and {omitted_count} more" if omitted_count else "")
