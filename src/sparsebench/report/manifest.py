"""Tracks the files that a report wrote, so that the next report overwrites or removes no others.

The manifest maps each relative path to the SHA-256 of its content. A file is owned while it still has that hash.
Two other forms of entry exist:

- A list of hashes, during a write: the old and the new content are both owned, in case the process is killed.
- A hash with `NO_DELETE_PREFIX`: the file may be overwritten, but is never removed.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

import msgspec
from filelock import FileLock

from sparsebench.errors import MAX_LISTED_NAMES, SparsebenchError
from sparsebench.files import remove_abandoned_writes, write_atomically
from sparsebench.report.legacy import find_legacy_files

MANIFEST_NAME = ".sparsebench-report.json"
LOCK_NAME = ".sparsebench-report.lock"
NO_DELETE_PREFIX = "no-delete:"

Manifest = Mapping[str, str | list[str]]


def validate_paths(directory: Path, paths: Iterable[str]) -> None:
    """Raise `SparsebenchError` if one of `paths` exists in `directory` and is not owned. Create nothing."""
    _validate_directory(directory)
    if directory.is_dir():
        with _lock_directory(directory):
            _raise_on_conflicts(directory, paths, _find_owned_files(directory))


def sync_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` by relative path, and remove the other owned files. On a conflict, change nothing."""
    if invalid_paths := [path for path in files if not _is_relative_path(path)]:
        raise SparsebenchError(f"report file {invalid_paths[0]!r} must be inside the output directory {directory}")
    _validate_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    new_hashes = {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}
    with _lock_directory(directory):
        owned = _find_owned_files(directory)
        changed_paths = [path for path in files if _hash_file(directory / path) != new_hashes[path]]
        _raise_on_conflicts(directory, changed_paths, owned)

        both_hashes = {path: [owned[path], new_hashes[path]] for path in changed_paths if path in owned}
        _write_manifest(directory, {**owned, **new_hashes, **both_hashes})
        for path in changed_paths:
            write_atomically(directory / path, files[path])
        retained = {}
        for path in owned.keys() - files.keys():
            if owned[path].startswith(NO_DELETE_PREFIX) or not _resolves_inside(directory, path):
                retained[path] = owned[path]
            else:
                _remove_file(directory, path)
        _write_manifest(directory, retained | new_hashes)


def _validate_directory(directory: Path) -> None:
    for path in directory, *directory.parents:
        if os.path.lexists(path) and not path.is_dir():
            raise SparsebenchError(f"{path} is not a directory; move it or choose another --out")


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Wait for other writers of `directory`, and leave no lock file behind."""
    lock_path = directory / LOCK_NAME
    with FileLock(lock_path):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot unlink an open file
                lock_path.unlink()  # safe while the lock is held: filelock retries if it locked an unlinked file


def _hash_file(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _is_relative_path(path: str) -> bool:
    windows_path = PureWindowsPath(path)  # recognises drives and both separators
    return not windows_path.anchor and ".." not in windows_path.parts


def _resolves_inside(directory: Path, path: str) -> bool:
    """Return False if a symbolic link leads `path` out of `directory`."""
    return (directory / path).resolve().is_relative_to(directory.resolve())


def _read_manifest(path: Path) -> Manifest:
    try:
        manifest = msgspec.json.decode(path.read_bytes(), type=dict[str, str | list[str]])
        if invalid_paths := [entry for entry in manifest if not _is_relative_path(entry)]:
            raise ValueError(f"entry {invalid_paths[0]!r} is outside the directory")
    except (msgspec.DecodeError, ValueError) as error:
        raise SparsebenchError(
            f"report manifest {path} is damaged ({error}); delete it with the report's files or choose another --out"
        ) from error
    return manifest


def _write_manifest(directory: Path, manifest: Manifest) -> None:
    write_atomically(directory / MANIFEST_NAME, f"{json.dumps(manifest, indent=1, sort_keys=True)}\n".encode())


def _adopt_legacy_files(directory: Path) -> Manifest:
    current_paths, leftover_paths = find_legacy_files(directory)
    manifest = {path: f"{_hash_file(directory / path)}" for path in current_paths}
    return manifest | {path: f"{NO_DELETE_PREFIX}{_hash_file(directory / path)}" for path in leftover_paths}


def _find_owned_files(directory: Path) -> dict[str, str]:
    """Return the manifest entries that match a regular file's current content."""
    manifest_path = directory / MANIFEST_NAME
    manifest = _read_manifest(manifest_path) if manifest_path.exists() else _adopt_legacy_files(directory)
    owned = {}
    for path, entry in manifest.items():
        actual_hash = None if (directory / path).is_symlink() else _hash_file(directory / path)
        for expected_hash in [entry] if isinstance(entry, str) else entry:
            if expected_hash.removeprefix(NO_DELETE_PREFIX) == actual_hash:
                owned[path] = expected_hash
    return owned


def _raise_on_conflicts(directory: Path, paths: Iterable[str], owned: Mapping[str, str]) -> None:
    conflicts = set()
    for path in paths:
        if path not in owned and os.path.lexists(directory / path):
            conflicts.add(path)
        for parent in PurePosixPath(path).parents:
            if os.path.lexists(directory / parent) and not (directory / parent).is_dir():
                conflicts.add(str(parent))
    if conflicts:
        names = ", ".join(sorted(conflicts)[:MAX_LISTED_NAMES])
        if len(conflicts) > MAX_LISTED_NAMES:
            names += f" and {len(conflicts) - MAX_LISTED_NAMES} more"
        raise SparsebenchError(
            f"the report would overwrite files in {directory} that it did not write, or that were edited since: "
            f"{names}; move them or choose another --out"
        )


def _remove_file(directory: Path, path: str) -> None:
    """Remove `path`, and the subdirectories of `directory` that this leaves empty."""
    (directory / path).unlink(missing_ok=True)
    for parent in PurePosixPath(path).parents[:-1]:
        remove_abandoned_writes(directory / parent)
        with suppress(OSError):  # not empty
            (directory / parent).rmdir()
