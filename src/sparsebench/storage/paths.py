"""Portable paths, which stay valid when a project directory is moved or sparsebench is installed elsewhere."""

import os
from pathlib import Path

from sparsebench.files import get_resource_directory

RESOURCE_PREFIX = "sparsebench:"
RESOURCE_DIRECTORIES = ("algorithms", "benchmarks", "examples")


def is_resource(path: Path) -> bool:
    """Whether an absolute `path` is one of the project's own method or study files."""
    return any(path.is_relative_to(get_resource_directory(name)) for name in RESOURCE_DIRECTORIES)


def to_portable_path(path: Path, base_directory: Path) -> str:
    """Return `path` relative to `base_directory`, or as `sparsebench:PATH` for a resource. Both must be resolved."""
    if is_resource(path):
        return RESOURCE_PREFIX + path.relative_to(get_resource_directory("")).as_posix()
    if path.drive != base_directory.drive:
        return path.as_posix()
    return path.relative_to(base_directory, walk_up=True).as_posix()


def from_portable_path(portable_path: str, base_directory: Path) -> Path:
    if portable_path.startswith(RESOURCE_PREFIX):
        return get_resource_directory("") / portable_path.removeprefix(RESOURCE_PREFIX)
    return Path(os.path.normpath(base_directory / portable_path))
