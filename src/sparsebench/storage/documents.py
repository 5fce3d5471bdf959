"""Versioned JSON files: records and sweeps."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from sparsebench.errors import SparsebenchError
from sparsebench.files import write_atomically


class _Header(msgspec.Struct):
    """The fields that tell a record or sweep from an unrelated JSON file."""

    format_version: int
    method: str
    task: str


def validate_format_version(description: str, format_version: object, supported_versions: list[int]) -> None:
    if format_version not in supported_versions:
        raise SparsebenchError(
            f"{description} has format {format_version}, but this release reads formats up to "
            f"{max(supported_versions)}; upgrade sparsebench"
        )


def write_document(path: Path, document: msgspec.Struct) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n")


def read_document[Document](path: Path, category: str, types: Mapping[int, type[Document]]) -> Document:
    """Decode `path` as the entry of `types` for its format version. `category` names the file in errors."""
    try:
        content = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if "format_version" not in content:
            raise SparsebenchError(f"{path} is not a {category}: it has no format_version")
        validate_format_version(f"{category} {path}", content["format_version"], list(types))
        return msgspec.convert(content, types[content["format_version"]])
    except msgspec.DecodeError as error:
        raise SparsebenchError(f"{category} {path} is damaged ({error}); delete it to have it made again") from error


def _has_header(path: Path) -> bool:
    try:
        msgspec.json.decode(path.read_bytes(), type=_Header)
    except msgspec.DecodeError, UnicodeDecodeError, OSError:
        return False
    return True


def find_documents(directory: Path, glob: str, generated_name: re.Pattern[str]) -> list[Path]:
    """Return the matches of `glob` that have a generated name or, if they were renamed, a document's header."""
    return sorted(path for path in directory.rglob(glob) if generated_name.fullmatch(path.name) or _has_header(path))
