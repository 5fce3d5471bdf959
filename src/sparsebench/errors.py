"""Errors caused by user input. The command line prints them as one line."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

MAX_LISTED_NAMES = 20
MAX_SUGGESTIONS = 4


class SparsebenchError(Exception):
    """A request that cannot be carried out, with its cause."""


class DataError(SparsebenchError):
    """A dataset or policy file is missing or invalid."""


@contextmanager
def record_source_location(function: Any) -> Iterator[None]:
    """Attach the definition line of `function` to exceptions whose traceback has no frame in its file."""
    try:
        yield
    except Exception as error:
        if code := getattr(function, "__code__", None):
            vars(error).setdefault("definition_lines", {}).setdefault(code.co_filename, code.co_firstlineno)
        raise


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> SparsebenchError:
    """Return the error for a `name` that is not in `valid_names`, with the closest matches."""
    candidates = list(valid_names)
    query = name.lower()
    superstrings = [candidate for candidate in candidates if query and query in candidate]
    matches = list(dict.fromkeys(superstrings + difflib.get_close_matches(query, candidates, cutoff=0.5)))
    if not matches and len(candidates) <= MAX_LISTED_NAMES:
        return SparsebenchError(f"unknown {category} {name!r}; choose from {', '.join(candidates)}")
    matches = matches or difflib.get_close_matches(query, candidates, cutoff=0)
    return SparsebenchError(f"unknown {category} {name!r}; nearest: {', '.join(matches[:MAX_SUGGESTIONS])}")


def validate_names(category: str, names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise `SparsebenchError` for the first of `names` that is not in `valid_names`."""
    if unknown_names := [name for name in names if name not in valid_names]:
        raise make_unknown_name_error(category, unknown_names[0], sorted(valid_names))


def validate_integer(name: str, value: object, minimum: int = 1, maximum: int = 10**9) -> int:
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise SparsebenchError(f"{name} must be an integer from {minimum} to {maximum}; got {value!r}")
    return int(value)


def format_exception(error: BaseException) -> str:
    """Format an exception as one line."""
    message = " ".join(str(error).split())
    return message if isinstance(error, SparsebenchError) else f"{type(error).__name__}: {message}"
