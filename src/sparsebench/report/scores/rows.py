"""Converts the rows below a header to one score per method, task and seed, and separates the summary rows."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from sparsebench.errors import SparsebenchError
from sparsebench.report.scores.decimals import parse_scores
from sparsebench.report.scores.headers import NAME_COLUMNS, Header
from sparsebench.report.scores.labels import COLUMNS, LabelType, classify_label, is_seed_summary, is_total, parse_seed
from sparsebench.report.scores.sheets import Field, Row, Sheet

MAX_FIELD_LENGTH = 200


class Run(NamedTuple):
    location: str
    method: str
    task: str
    seed: str
    score: float


class NamedRow(NamedTuple):
    """A row with its method and task. A blank one is that of the row above, or the sheet's name."""

    row: Row
    method: str
    task: str
    blank_columns: tuple[str, ...]  # those of `NAME_COLUMNS` that the header has and the row omits
    seed: str | None  # None if the layout has one column per seed


class SheetContents(NamedTuple):
    runs: list[Run]
    summary_labels: list[str]
    seed_summaries: list[NamedRow]  # the summary rows that are over the seeds of one method and task
    unscored_locations: list[str]


def read_runs(sheet: Sheet, header: Header) -> SheetContents:
    contents = SheetContents([], [], [], [])
    named_rows = []
    for named_row in _fill_names(sheet, header):
        if _has_scores(named_row.row, header):
            named_rows.append(named_row)
        else:
            contents.unscored_locations.append(named_row.row.location)
    inherits_tasks = _inherits_tasks(named_rows, header)
    run_rows = []
    for named_row in named_rows:
        if label := _find_summary_name(named_row, inherits_tasks):
            contents.summary_labels.append(label)
        elif named_row.seed and is_seed_summary(named_row.seed):
            contents.summary_labels.append(named_row.seed)
            contents.seed_summaries.append(named_row)
        else:
            _validate_row(named_row, header, sheet.delimiter)
            run_rows.append(named_row)
    _validate_blank_names(run_rows)
    entries = [(named_row, *entry) for named_row in run_rows for entry in _list_seed_scores(named_row, header)]
    locations = [named_row.row.location for named_row, _, _ in entries]
    scores = parse_scores([field for _, _, field in entries], locations, sheet.delimiter)
    for (named_row, seed, _), score in zip(entries, scores, strict=True):
        contents.runs.append(Run(named_row.row.location, named_row.method, named_row.task, seed, score))
    return contents


def _fill_names(sheet: Sheet, header: Header) -> Iterator[NamedRow]:
    """Merged cells have their value in the first row only, so they are filled like blank ones."""
    indices = {column: header.column_indices[column] for column in NAME_COLUMNS if column in header.column_indices}
    names = dict.fromkeys(NAME_COLUMNS, "") | dict.fromkeys(header.missing_columns, sheet.name or "")
    for row in sheet.rows[header.body_start :]:
        if {field.text.lower() for field in row.fields.values()} >= indices.keys():
            repeated_header = Header.from_row(row, header.body_start)
            if (repeated_header.column_indices, repeated_header.seeds) == (header.column_indices, header.seeds):
                continue
            raise SparsebenchError(f"{row.location}: this header differs from the one on {header.row.location}")
        if not _is_units_row(row):
            names |= {column: row.get_text(index) for column, index in indices.items() if index in row.fields}
        blank_columns = tuple(column for column, index in indices.items() if index not in row.fields)
        seed = None if header.seeds else row.get_text(header.column_indices["seed"])
        yield NamedRow(row, names["method"], names["task"], blank_columns, seed)


def _is_units_row(row: Row) -> bool:
    return all(re.fullmatch(r"[(\[]\D*[)\]]|[-%]", field.text) for field in row.fields.values())


def _has_scores(row: Row, header: Header) -> bool:
    """False for a heading, a footnote, a row of units, or a method and task whose seeds are all blank."""
    name_indices = [header.column_indices.get(column) for column in NAME_COLUMNS]
    has_values = any(index in row.fields for index in header.used_indices if index not in name_indices)
    is_code_fence = len(row.fields) == 1 and row.get_text(0).startswith("```")
    return has_values and not is_code_fence and not _is_units_row(row)


def _inherits_tasks(named_rows: list[NamedRow], header: Header) -> bool:
    """Whether a blank task beside a method can mean the task above, as opposed to a summary over tasks."""
    indices = header.column_indices
    return indices.get("task", -1) < indices.get("method", -1) or any(
        named_row.blank_columns == ("task",) and classify_label(named_row.method) is LabelType.NAME
        for named_row in named_rows
    )


def _find_summary_name(named_row: NamedRow, inherits_tasks: bool) -> str | None:
    """Return the label that makes the row a summary over tasks or methods. Raise if it may be a real name."""
    row, method, task, blank_columns, seed = named_row
    method_type, task_type = classify_label(method), classify_label(task)
    first_text = row.get_text(min(row.fields))
    if blank_columns == NAME_COLUMNS and first_text != seed and classify_label(first_text) is LabelType.SUMMARY:
        return first_text
    lacks_seed = seed is not None and (not seed or is_seed_summary(seed))
    lacks_task = "task" in blank_columns and not inherits_tasks
    if task_type is LabelType.SUMMARY or (task_type is not LabelType.NAME and lacks_seed):
        return task
    is_statistic = method_type in (LabelType.SUMMARY, LabelType.AMBIGUOUS)
    if is_statistic and (lacks_seed or lacks_task or is_total(method)):
        return method
    if is_total(method) and blank_columns == ("task",) and not (inherits_tasks and seed):
        return method
    if task_type is not LabelType.NAME:
        raise _make_ambiguity_error(row, "task", task)
    if is_statistic or (method_type is LabelType.COMPOUND and lacks_task and "method" not in blank_columns):
        raise _make_ambiguity_error(row, "method", method)
    return None


def _make_ambiguity_error(row: Row, column: str, label: str) -> SparsebenchError:
    return SparsebenchError(
        f"{row.location}: {label!r} may be a summary or a {column}; "
        f"remove its rows if it is a summary, or rename the {column} without the statistic's name"
    )


def _validate_row(named_row: NamedRow, header: Header, delimiter: str | None) -> None:
    row = named_row.row
    if delimiter:
        # An unquoted decimal comma shifts later fields, possibly a blank one, beyond the header.
        can_shift_blank = bool(header.seeds) or header.row.length > len(COLUMNS)
        if max(row.fields) > max(header.row.fields) or (can_shift_blank and row.length > header.row.length):
            raise SparsebenchError(f"{row.location}: it has more fields than the header; is a decimal comma unquoted?")
    if header.seeds:
        first_index = min(header.used_indices)  # pandas writes its index before this column, without a label
        for index, field in row.fields.items():
            if index > first_index and index not in header.row.fields and re.fullmatch(r"[-+\d., eE]+", field.text):
                raise SparsebenchError(
                    f"{row.location}: column {index + 1} has no header, so {field.text!r} may be a seed or a summary"
                )
    for index in header.used_indices:
        if index in row.fields and (error := row.fields[index].error):
            raise SparsebenchError(f"{row.location}: {error}")
    values = [("method", named_row.method), ("task", named_row.task)]
    if named_row.seed is not None:
        values += [("seed", named_row.seed), ("score", row.get_text(header.column_indices["score"]))]
        if classify_label(named_row.seed) is LabelType.COMPOUND:
            raise _make_ambiguity_error(row, "seed", named_row.seed)
    values += [("score", row.get_text(index)) for index in header.seeds if index in row.fields]
    for column, value in values:
        if not value:
            raise SparsebenchError(f"{row.location}: {column} is empty")
        if len(value) > MAX_FIELD_LENGTH or "Cc" in map(unicodedata.category, value):
            raise SparsebenchError(
                f"{row.location}: {column} must be at most {MAX_FIELD_LENGTH} printable characters; got {value[:40]!r}"
            )


def _validate_blank_names(run_rows: list[NamedRow]) -> None:
    """A blank name means the name above only in a sheet that does not also write repeated names out."""
    repeats: dict[tuple[str, ...], Row] = {}  # by the columns whose names it repeats
    for above, below in pairwise(run_rows):
        for column in NAME_COLUMNS:
            is_written = column not in above.blank_columns + below.blank_columns
            if is_written and getattr(above, column) == getattr(below, column):
                repeats.setdefault((column,), below.row)
    first_rows: dict[tuple[str, str], Row] = {}
    for row, method, task, blank_columns, _ in run_rows:
        if not blank_columns and first_rows.setdefault((method, task), row) is not row:
            repeats.setdefault(NAME_COLUMNS, row)
    for named_row in run_rows:
        if repeat := repeats.get(named_row.blank_columns):
            raise SparsebenchError(
                f"{named_row.row.location}: {named_row.blank_columns[0]} is empty, but {repeat.location} repeats "
                "its name, so the name above may not apply; fill it in"
            )


def _list_seed_scores(named_row: NamedRow, header: Header) -> list[tuple[str, Field]]:
    fields = named_row.row.fields
    if named_row.seed is None:
        return [(seed, fields[index]) for index, seed in header.seeds.items() if index in fields]
    return [(parse_seed(named_row.seed) or named_row.seed, fields[header.column_indices["score"]])]
