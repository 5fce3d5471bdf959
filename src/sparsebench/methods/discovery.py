"""Finds method files without running them. The built-in ones are in the top-level `algorithms/` directory."""

import os
from pathlib import Path

from sparsebench.errors import SparsebenchError, make_unknown_name_error
from sparsebench.files import PathLike, get_resource_directory

ALGORITHMS_DIRECTORY = get_resource_directory("algorithms")


def list_methods() -> list[str]:
    """Return the names of the built-in methods."""
    return sorted(path.stem for path in ALGORITHMS_DIRECTORY.glob("[!_.]*.py"))


def is_builtin(method_file: Path) -> bool:
    return method_file.parent == ALGORITHMS_DIRECTORY


def resolve_method_reference(reference: str) -> str:
    """Return `NAME.py` if `reference` is not a built-in name and that file exists, else `reference`."""
    return f"{reference}.py" if reference not in list_methods() and Path(f"{reference}.py").is_file() else reference


def get_method_path(method: PathLike) -> Path:
    """Return the absolute path that a method's name or path refers to. The file may not exist."""
    reference = resolve_method_reference(os.fspath(method))
    return Path(reference).resolve() if reference.endswith(".py") else ALGORITHMS_DIRECTORY / f"{reference}.py"


def find_method_file(method: PathLike) -> Path:
    """Return the file of a method given by name or by path. Raise `SparsebenchError` if there is none."""
    reference = resolve_method_reference(os.fspath(method))
    if not reference.endswith(".py") and reference not in list_methods():
        raise make_unknown_name_error("method", reference, list_methods())
    if not (path := get_method_path(reference)).is_file():
        raise SparsebenchError(f"method file {reference} does not exist")
    return path
