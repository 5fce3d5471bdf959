"""Reads a CSV file or an xlsx workbook into sheets of rows, within the size limits."""

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from sparsebench.errors import SparsebenchError, format_exception
from sparsebench.report.scores.labels import COLUMNS

DELIMITERS = ",;\t|"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_BYTES = 10_000_000
MAX_ROWS = 100_000
MAX_WORKBOOK_CELLS = 5_000_000  # including the blank cells to the left of a row's last cell


class Field(NamedTuple):
    text: str
    number: float | None = None  # the value of a workbook's numeric cell
    error: str | None = None  # why a workbook's cell has no value


class Row(NamedTuple):
    location: str  # for error messages
    fields: dict[int, Field]  # by column index, without the blank ones
    length: int  # including blank fields

    def get_text(self, column_index: int | None) -> str:
        return self.fields[column_index].text if column_index in self.fields else ""


class Sheet(NamedTuple):
    rows: list[Row]  # without the blank ones
    name: str | None = None  # None for a CSV file
    delimiter: str | None = None  # None for a workbook
    is_hidden: bool = False


def read_sheets(path: Path) -> list[Sheet]:
    _validate_size(path.stat().st_size, "its size")
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        return [_read_csv(path)]
    content = path.read_bytes()
    try:
        # openpyxl warns about each feature that it would not save, such as conditional formatting.
        with warnings.catch_warnings(action="ignore"):
            return _read_workbook(io.BytesIO(content))
    except SparsebenchError:
        raise
    except Exception as error:  # openpyxl has no exception class for a damaged workbook
        raise SparsebenchError(
            f"it is not an xlsx workbook, or is damaged or encrypted ({format_exception(error)})"
        ) from error


def _validate_size(byte_count: int, quantity: str) -> None:
    if byte_count > MAX_BYTES:
        raise SparsebenchError(f"{quantity} of {byte_count} bytes exceeds the limit of {MAX_BYTES // 10**6} MB")


def _normalise_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _collect_rows(rows: Iterator[Row]) -> list[Row]:
    non_blank_rows = []
    for row in rows:
        if row.fields:
            non_blank_rows.append(row)
        if len(non_blank_rows) > MAX_ROWS:
            raise SparsebenchError(f"{row.location}: the limit is {MAX_ROWS} rows")
    return non_blank_rows


def _read_csv(path: Path) -> Sheet:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SparsebenchError("it is not UTF-8 text; save it as CSV UTF-8 or as xlsx") from error
    delimiter = _select_delimiter(text)
    return Sheet(_collect_rows(_split_rows(text, delimiter)), delimiter=delimiter)


def _select_delimiter(text: str) -> str:
    """Return the delimiter that separates the most names of `COLUMNS` on one line."""
    lines = [line for line in text.lower().split("\n") if any(name in line for name in COLUMNS)]

    def count_column_names(delimiter: str) -> int:
        headers = ({field.strip().strip('"').strip() for field in line.split(delimiter)} for line in lines)
        return max((len(header.intersection(COLUMNS)) for header in headers), default=0)

    return max(DELIMITERS, key=count_column_names)


def _split_rows(text: str, delimiter: str) -> Iterator[Row]:
    # Without `strict`, an unclosed quote would make all later rows part of one field.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for values in reader:
            fields = {index: Field(_normalise_text(value)) for index, value in enumerate(values) if value.strip()}
            yield Row(f"line {line_number}", fields, len(values))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise SparsebenchError(f"line {line_number}: a quotation mark is unclosed or misplaced ({error})") from error


def _read_workbook(file: io.BytesIO) -> list[Sheet]:
    import openpyxl  # slow to import

    with zipfile.ZipFile(file) as archive:
        _validate_size(sum(member.file_size for member in archive.infolist()), "its uncompressed size")
        # XlsxWriter caches 0 for every formula and sets this attribute. openpyxl reports an absent one as true.
        needs_calculation = bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))
    # openpyxl loads either the formulas or their cached values, and a formula without a value looks blank.
    with (
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as values,
        closing(openpyxl.load_workbook(file, read_only=True)) as formulas,
    ):
        return [
            Sheet(
                _collect_rows(_read_worksheet(value_sheet, formula_sheet, needs_calculation)),
                _normalise_text(value_sheet.title),
            )
            if value_sheet.sheet_state == "visible"
            else Sheet([], value_sheet.title, is_hidden=True)
            for value_sheet, formula_sheet in zip(values.worksheets, formulas.worksheets, strict=True)
        ]


def _read_worksheet(value_sheet: Any, formula_sheet: Any, needs_calculation: bool) -> Iterator[Row]:
    for sheet in value_sheet, formula_sheet:
        sheet.reset_dimensions()  # some writers declare too small a range, which would drop rows
    cell_count = 0
    for row_number, (value_cells, formula_cells) in enumerate(zip(value_sheet, formula_sheet, strict=True), start=1):
        location = f"sheet {value_sheet.title!r}, row {row_number}"
        if (cell_count := cell_count + max(len(value_cells), 1)) > MAX_WORKBOOK_CELLS:
            raise SparsebenchError(f"{location}: the limit is {MAX_WORKBOOK_CELLS} cells, including formatted ones")
        fields = {
            index: field
            for index, (cell, formula_cell) in enumerate(zip(value_cells, formula_cells, strict=True))
            if formula_cell.value is not None
            and (field := _convert_cell(cell, formula_cell.data_type == "f", needs_calculation)).text
        }
        yield Row(location, fields, len(value_cells))


def _convert_cell(cell: Any, is_formula: bool, needs_calculation: bool) -> Field:
    value = cell.value
    if is_formula and cell.data_type == "n" and (value is None or (needs_calculation and value == 0)):
        error = f"the formula in {cell.coordinate} has no calculated value; recalculate and save the workbook"
        return Field("=", error=error)
    if cell.data_type == "e":
        return Field(str(value), error=f"{cell.coordinate} has the error value {value}")
    text = "" if value is None else _normalise_text(str(value))
    return Field(text, float(value) if type(value) in (int, float) else None)
