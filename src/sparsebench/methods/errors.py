"""Adds the line of a method's file to the errors that its code raises."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparsebench.errors import SparsebenchError, format_exception


def find_error_line(method_file: Path, error: BaseException) -> int | None:
    """Return the innermost line of `method_file` in the traceback, or the line from `record_source_location`."""
    filename = str(method_file)
    if isinstance(error, SyntaxError) and error.filename == filename:
        return error.lineno
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    return lines[-1] if lines else getattr(error, "definition_lines", {}).get(filename)


def format_method_error(method_file: Path, error: BaseException) -> str:
    """Format `error` as one line, with its line in `method_file` if it has one."""
    line = find_error_line(method_file, error)
    return format_exception(error) + (f" ({method_file.name}, line {line})" if line else "")


@contextmanager
def wrap_method_errors(method_file: Path) -> Iterator[None]:
    """Convert any exception to a one-line `SparsebenchError`."""
    try:
        yield
    except Exception as error:
        raise SparsebenchError(format_method_error(method_file, error)) from error
