"""Hashes the files that a `RunConfig` refers to, and checks later whether they have changed. It runs none of them."""

import hashlib
import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from sparsebench.contract.data import DataInfo
from sparsebench.data.paths import get_bundled_dataset_name, get_rebuilt_dataset_name
from sparsebench.files import compute_digest, get_cache_directory, load_cache_entry
from sparsebench.methods.code import hash_source
from sparsebench.methods.discovery import ALGORITHMS_DIRECTORY, is_builtin
from sparsebench.storage.config import DataIdentity, MethodIdentity, TaskIdentity
from sparsebench.storage.paths import from_portable_path, to_portable_path
from sparsebench.tasks import get_task, list_tasks

EQUIVALENT_CODE_FILE = ALGORITHMS_DIRECTORY / "equivalent_code.toml"
FORMAT_1_CODE = "format-1"


def hash_modules(module_files: Iterable[Path], base_directory: Path) -> dict[str, str]:
    return {to_portable_path(path, base_directory): hash_source(path.read_bytes()) for path in module_files}


def identify_method(path: Path, source: bytes, module_files: Iterable[Path], results: Path) -> MethodIdentity:
    return MethodIdentity(
        name=path.stem,
        builtin=is_builtin(path),
        path=to_portable_path(path, results),
        code_hash=hash_source(source),
        modules=hash_modules(module_files, path.parent),
    )


def hash_dataset_files(path: Path) -> str:
    """Hash the bytes of a dataset's file, or of a Minari dataset's `data` directory. The result is cached."""
    path = path / "data" if (path / "data").is_dir() else path
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    file_states = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files)]

    def hash_file(file_path: Path) -> bytes:
        with file_path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def write_hash(entry: Path) -> None:
        entry.write_text(compute_digest(*map(hash_file, files)))

    def read_hash(entry: Path) -> str:
        return int(entry.read_text(), 16).to_bytes(32).hex()

    entry_name = compute_digest(repr((files, file_states)).encode())[:24]
    return load_cache_entry(get_cache_directory("file-hashes") / entry_name, write_hash, read_hash)


def find_edited_modules(modules: dict[str, str], base_directory: Path, require_files: bool = False) -> list[Path]:
    """Return the files whose code hash is not the one in `modules`. A missing one counts only with `require_files`."""
    paths = {from_portable_path(path, base_directory): code_hash for path, code_hash in modules.items()}
    return [
        path
        for path, code_hash in paths.items()
        if (hash_source(path.read_bytes()) != code_hash if path.is_file() else require_files)
    ]


@cache
def _read_equivalent_code() -> dict[str, list[str]]:
    return tomllib.loads(EQUIVALENT_CODE_FILE.read_text("utf-8"))


def is_same_code(method: MethodIdentity, code_hash: str) -> bool:
    """Whether `code_hash` is the method's, or that of a refactoring of a built-in method.

    Format 1 has no hash for a user's file, so its runs count as current.
    """
    if not method.builtin:
        return method.code_hash in (code_hash, None)
    equivalent_hashes = _read_equivalent_code().get(method.name)
    if equivalent_hashes is None:
        return method.code_hash in (code_hash, None)
    return method.code_hash == code_hash or {method.code_hash or FORMAT_1_CODE, code_hash} <= set(equivalent_hashes)


def find_edited_method_files(method: MethodIdentity, method_file: Path, require_files: bool = False) -> list[Path]:
    """Return those of `method_file` and its modules that differ from the code that `method` identifies."""
    is_edited = (
        not is_same_code(method, hash_source(method_file.read_bytes())) if method_file.is_file() else require_files
    )
    edited_modules = find_edited_modules(method.modules, method_file.parent, require_files)
    return [method_file, *edited_modules] if is_edited else edited_modules


def get_method_file(method: MethodIdentity, results: Path) -> Path | None:
    """Return where the method's file was. Format 1 does not store that for a user's file."""
    if method.builtin:
        return ALGORITHMS_DIRECTORY / f"{method.name}.py"
    return from_portable_path(method.path, results) if method.path else None


def find_edited_environment_files(task: TaskIdentity, results: Path) -> list[Path]:
    if task.study_path is None:
        return []
    return find_edited_modules(task.modules, from_portable_path(task.study_path, results).parent)


def has_outdated_recipe(data: DataIdentity, task: TaskIdentity) -> bool:
    """Whether the version of the bundled or rebuilt data's recipe has changed since the run."""
    current_names = {"bundled": get_bundled_dataset_name(task.name), "rebuilt": get_rebuilt_dataset_name(task.name)}
    return data.name != current_names.get(data.source, data.name)


def has_outdated_protocol(task: TaskIdentity, data: DataInfo | None) -> bool:
    """Whether a built-in task's rules have changed since the run on `data`."""
    return task.name in list_tasks() and get_task(task.name).is_protocol_outdated(task.protocol, data)
