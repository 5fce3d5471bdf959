"""Resource and cache paths, atomic file writes, and cache entries."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]
PACKAGE_DIRECTORY = Path(__file__).resolve().parent
CHECKOUT_DIRECTORY = PACKAGE_DIRECTORY.parents[1] if PACKAGE_DIRECTORY.parent.name == "src" else None
PARTIAL_PREFIX = ".partial-"


def get_resource_directory(name: str) -> Path:
    """Return a top-level directory of the checkout. A wheel has it inside the package."""
    return (CHECKOUT_DIRECTORY or PACKAGE_DIRECTORY) / name


def get_cache_directory(name: str) -> Path:
    """Create and return a directory for files that can be rebuilt."""
    root = os.environ.get("SPARSEBENCH_CACHE") or platformdirs.user_cache_dir("sparsebench")
    path = Path(root).expanduser().absolute() / name
    path.mkdir(parents=True, exist_ok=True)
    return path


def to_unique_list(values: PathLike | Iterable[PathLike]) -> list[str]:
    """Convert one name or path, or several, to a list of strings without duplicates."""
    items = [values] if isinstance(values, str | os.PathLike) else values
    return list(dict.fromkeys(os.fspath(item) for item in items))


def compute_digest(*buffers: bytes | memoryview) -> str:
    """Return a SHA-256 digest that depends on the content and the boundaries of `buffers`."""
    return hashlib.sha256(b"".join(hashlib.sha256(buffer).digest() for buffer in buffers)).hexdigest()


@contextmanager
def _lock_partial_directory(directory: Path) -> Iterator[None]:
    """Hold the lock of `directory`, then remove both. Raise `filelock.Timeout` if another process holds it."""
    from filelock import FileLock

    lock_path = Path(f"{directory}.lock")
    with FileLock(lock_path, blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            with suppress(OSError):  # Windows cannot unlink an open file
                lock_path.unlink()


def remove_abandoned_writes(directory: Path) -> None:
    """Remove the temporary directories that killed processes left in `directory`. Active writers hold a lock."""
    for path in directory.glob(f"{PARTIAL_PREFIX}*/"):
        with suppress(OSError), _lock_partial_directory(path):  # filelock.Timeout is an OSError
            pass


@contextmanager
def atomic_write_path(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` on success."""
    parent = target.parent.absolute()  # Minari needs an absolute path
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_writes(parent)
    partial_directory = parent / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"
    with _lock_partial_directory(partial_directory):
        partial_directory.mkdir()
        partial_path = partial_directory / f"content{target.suffix.lower()}"  # some writers choose the format by it
        yield partial_path
        partial_path.replace(target)


def write_atomically(target: Path, content: bytes) -> None:
    with atomic_write_path(target) as partial_path, partial_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def load_cache_entry[Value](path: Path, build: Callable[[Path], object], read: Callable[[Path], Value]) -> Value:
    """Return `read(path)`, after building the entry if it is missing or damaged. Other processes wait for the build.

    Args:
        path: the entry's file or directory.
        build: writes the entry at the temporary path that it is given.
        read: validates and loads the entry. Any exception but `MemoryError` marks an existing entry as damaged.
    """
    from filelock import FileLock

    with FileLock(f"{path}.lock"):
        if path.exists():
            try:
                return read(path)
            except MemoryError:
                raise
            except Exception:
                if path.is_dir():
                    shutil.rmtree(path)
        with atomic_write_path(path) as partial_path:
            build(partial_path)
        return read(path)
