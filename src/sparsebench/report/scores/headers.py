"""Finds the header of each sheet, and assigns its columns to names, seeds and scores."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from sparsebench.errors import SparsebenchError
from sparsebench.report.scores.labels import COLUMNS, has_seed_word, is_seed_summary, parse_seed, resembles_seed
from sparsebench.report.scores.sheets import Row, Sheet

NAME_COLUMNS = ("method", "task")
STEP_COUNT_MULTIPLE = 1000  # columns such as 1000, 2000 and 3000 may be the points of a learning curve
EXPECTED_HEADER = "the columns method and task, and either seed and score or one column per seed (seed0, seed1, ...)"


@dataclass(frozen=True)
class Header:
    row: Row
    body_start: int  # the index of the sheet's first row below the header
    column_indices: dict[str, int]  # of the names in `COLUMNS` that the layout uses
    seeds: dict[int, str]  # by column index; empty if the layout has one row per seed

    @classmethod
    def from_row(cls, row: Row, body_start: int) -> Header:
        indices = {name: index for index, field in row.fields.items() if (name := field.text.lower()) in COLUMNS}
        if "seed" in indices or not indices:
            return cls(row, body_start, indices, {})
        seeds = {index: seed for index, field in row.fields.items() if (seed := parse_seed(field.text))}
        if seeds:
            indices.pop("score", None)
        return cls(row, body_start, indices, seeds)

    @property
    def missing_columns(self) -> list[str]:
        return [name for name in (NAME_COLUMNS if self.seeds else COLUMNS) if name not in self.column_indices]

    @property
    def used_indices(self) -> list[int]:
        return [*self.column_indices.values(), *self.seeds]

    @property
    def unused_labels(self) -> list[str]:
        used_indices = set(self.used_indices)
        return [field.text for index, field in self.row.fields.items() if index not in used_indices]


def find_headers(sheets: list[Sheet]) -> list[Header | None]:
    """Return each sheet's header, or None if it has no scores by seed.

    A header lacks the method or task column only if the workbook has one sheet per method or task.
    """
    candidates = [min(_list_candidates(sheet.rows), key=_rank_header, default=None) for sheet in sheets]
    headers = [header if header and _has_seed_scores(header) else None for header in candidates]
    missing_counts = Counter(name for header in headers if header for name in header.missing_columns)
    for header in filter(None, headers):
        for name in header.missing_columns:
            if name not in NAME_COLUMNS or missing_counts[name] == 1 or _has_unknown_column(header):
                raise SparsebenchError(f"{header.row.location}: the header lacks {name}; expected {EXPECTED_HEADER}")
        _validate_header(header)
    if not any(headers):
        message = f"no row is a header with {EXPECTED_HEADER}"
        if nearest := min(filter(None, candidates), key=_rank_header, default=None):
            message += f"; {nearest.row.location} lacks {' and '.join(nearest.missing_columns)}"
        raise SparsebenchError(message)
    return headers


def _list_candidates(rows: list[Row]) -> Iterator[Header]:
    """Yield a header for each row that names a column. Then join each with the next row, for merged header cells."""
    indices = [i for i, row in enumerate(rows) if any(field.text.lower() in COLUMNS for field in row.fields.values())]
    for index in indices:
        yield Header.from_row(rows[index], index + 1)
    for index in indices:
        if index + 1 < len(rows):
            upper_row, lower_row = rows[index : index + 2]
            fields = dict(sorted((upper_row.fields | lower_row.fields).items()))
            yield Header.from_row(Row(upper_row.location, fields, max(upper_row.length, lower_row.length)), index + 2)


def _rank_header(header: Header) -> tuple[int, bool, int]:
    """The lowest rank is best. A single number, as in the metadata row "task, 3", is weak evidence of a seed."""
    return len(header.missing_columns), len(header.seeds) == 1, header.body_start


def _has_seed_scores(header: Header) -> bool:
    """Whether `header` is complete, or lacks one column other than the seed, which a sheet of summaries lacks."""
    missing_columns = header.missing_columns
    return not missing_columns or (len(missing_columns) == 1 and missing_columns != ["seed"] and len(header.seeds) != 1)


def _has_unknown_column(header: Header) -> bool:
    """Whether a column may be the missing one under another name."""
    return not all(map(is_seed_summary, header.unused_labels))


def _validate_header(header: Header) -> None:
    location = header.row.location
    for field in header.row.fields.values():
        if field.error:
            raise SparsebenchError(f"{location}: {field.error}")
    columns = [name for field in header.row.fields.values() if (name := field.text.lower()) in header.column_indices]
    for column, count in Counter([*columns, *(f"of seed {seed}" for seed in header.seeds.values())]).items():
        if count > 1:
            raise SparsebenchError(f"{location}: the column {column} appears twice")
    if header.seeds and (label := _find_ambiguous_column(header)):
        raise SparsebenchError(
            f"{location}: the column {label!r} may or may not be a seed; "
            "name every seed column like seed0, and remove the column if it is not one"
        )


def _find_ambiguous_column(header: Header) -> str | None:
    seed_labels = [header.row.get_text(index) for index in header.seeds]
    bare_labels = [label for label in seed_labels if not has_seed_word(label)]
    numbers = {int(seed) for seed in header.seeds.values()}
    may_be_steps = any(numbers) and all(number % STEP_COUNT_MULTIPLE == 0 for number in numbers)
    if bare_labels and (may_be_steps or len(bare_labels) < len(seed_labels)):
        return bare_labels[0]
    return next((label for label in header.unused_labels if resembles_seed(label, numbers)), None)
