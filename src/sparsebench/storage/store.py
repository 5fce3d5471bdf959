"""The run store: the paths, locks and index of one results directory.

Each `TASK/METHOD` directory has an `index.jsonl`. It lists, oldest first, the record that each request resolved to,
whether it was trained or reused. A report selects records by it.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from sparsebench.errors import SparsebenchError
from sparsebench.files import PathLike, get_resource_directory, write_atomically
from sparsebench.storage.config import RunConfig, compute_key
from sparsebench.storage.documents import write_document
from sparsebench.storage.records import Record, find_record_files, format_checkpoint_path, format_run_stem, read_record

if TYPE_CHECKING:
    from filelock import BaseFileLock

INDEX_FILE = "index.jsonl"
DEFAULT_RESULTS = "runs"
COMMITTED_RESULTS = get_resource_directory("results")


class _IndexEntry(msgspec.Struct, omit_defaults=True):
    record: str  # a file name in the index's directory
    config: RunConfig | None = None  # None if it is the record's own


@dataclass(frozen=True)
class StoredRun:
    """A record, under the configuration of one request that resolved to it."""

    config: RunConfig
    record: Record
    results: Path  # the directory that the configuration's paths are relative to


def _read_index(directory: Path) -> list[_IndexEntry]:
    path = directory / INDEX_FILE
    try:
        return msgspec.json.Decoder(_IndexEntry).decode_lines(path.read_bytes()) if path.exists() else []
    except msgspec.DecodeError as error:
        raise SparsebenchError(
            f"run index {path} is damaged ({error}); delete it and repeat the commands, which will reuse their runs"
        ) from error


@dataclass(frozen=True)
class RunStore:
    directory: Path  # resolved

    @classmethod
    def open(cls, results: PathLike) -> RunStore:
        """Create nothing until something is written."""
        return cls(Path(results).resolve())

    @property
    def is_committed(self) -> bool:
        return self.directory == COMMITTED_RESULTS

    def _get_stem(self, config: RunConfig, suffix: str, seed: int) -> str:
        return format_run_stem(config.task.name, config.method.name, config.key, suffix, seed)

    def get_result_path(self, config: RunConfig, fingerprint: str, seed: int) -> Path:
        return self.directory / f"{self._get_stem(config, fingerprint, seed)}.json"

    def get_checkpoint_path(self, config: RunConfig, fingerprint: str, seed: int, is_forced: bool = False) -> Path:
        """A forced run has its own path until it ends, so that it does not overwrite the finished run's policy."""
        stem = self._get_stem(config, fingerprint, seed)
        return self.directory / format_checkpoint_path(f"{stem}-forced" if is_forced else stem)

    def create_event_directory(self, config: RunConfig, fingerprint: str, seed: int) -> Path:
        """Return the directory of a run's TensorBoard files."""
        directory = self.directory / "tensorboard" / self._get_stem(config, fingerprint, seed)
        directory.mkdir(parents=True, exist_ok=True)
        self._ignore_in_git("tensorboard")
        return directory

    def _ignore_in_git(self, subdirectory: str) -> None:
        if not (ignore_file := self.directory / subdirectory / ".gitignore").exists():
            ignore_file.write_text("*\n")

    def get_record_path(self, record: Record) -> Path:
        """A run without a result has a path of its own, so it never replaces a result or another file's failure."""
        config = record.config
        if record.status == "ok" and record.fingerprint:
            return self.get_result_path(config, record.fingerprint, record.seed)
        label = "failed" if record.status == "failed" else "inapplicable"
        suffix = f"{compute_key(config.method.digest, config.method.path, config.precision)[:6]}-{label}"
        return self.directory / f"{self._get_stem(config, suffix, record.seed)}.json"

    def _make_lock(self, path: Path, blocking: bool) -> BaseFileLock:
        """Locks are kept with the checkpoints, which git ignores."""
        from filelock import FileLock

        path.parent.mkdir(parents=True, exist_ok=True)
        self._ignore_in_git("checkpoints")
        return FileLock(path, blocking=blocking)

    def lock_run(self, config: RunConfig, fingerprint: str, seed: int, blocking: bool) -> BaseFileLock:
        """Return the lock that a process holds while it trains this run."""
        return self._make_lock(self.get_checkpoint_path(config, fingerprint, seed).with_suffix(".lock"), blocking)

    def write_record(self, record: Record) -> None:
        write_document(self.get_record_path(record), record)

    def write_record_once(self, record: Record) -> Record:
        """Write `record` unless its file exists. Return the stored one."""
        if not (path := self.get_record_path(record)).exists():
            self.write_record(record)
        return read_record(path)

    def _remove_superseded_failures(self, run: StoredRun) -> None:
        """Remove the failures of the same method file and inputs as a finished run."""
        pattern = f"{run.config.key}-*-failed-seed{run.record.seed}.json"
        for path in self.get_record_path(run.record).parent.glob(pattern):
            if read_record(path).config.method.path == run.config.method.path:
                path.unlink()

    def update_index(self, runs: Iterable[StoredRun]) -> None:
        """Note that each run's configuration has just resolved to its record."""
        runs_by_directory = defaultdict(list)
        for run in runs:
            runs_by_directory[self.get_record_path(run.record).parent].append(run)
        for directory, new_runs in runs_by_directory.items():
            lock_path = self.directory / "checkpoints" / directory.relative_to(self.directory) / "index.lock"
            with self._make_lock(lock_path, blocking=True):
                if any(directory.glob("*-failed-seed*.json")):
                    for run in new_runs:
                        if run.record.status == "ok":
                            self._remove_superseded_failures(run)
                self._append_entries(directory, new_runs)

    def _append_entries(self, directory: Path, runs: list[StoredRun]) -> None:
        old_entries = _read_index(directory)
        new_entries = [
            _IndexEntry(self.get_record_path(run.record).name, None if run.config == run.record.config else run.config)
            for run in runs
        ]
        # Of equal entries only the last one matters.
        unique_entries = {msgspec.json.encode(entry): entry for entry in reversed(old_entries + new_entries)}
        entries = [entry for entry in reversed(unique_entries.values()) if (directory / entry.record).exists()]
        if entries != old_entries:
            write_atomically(directory / INDEX_FILE, msgspec.json.Encoder().encode_lines(entries))

    def read_runs(self, subdirectory: str = "") -> list[StoredRun]:
        """Return the runs below `subdirectory`, apart from tuning trials, in the order in which they were resolved.

        The order holds within one task and method. Records that no index lists, such as those of format 1, come first.
        """
        records = {path: read_record(path) for path in find_record_files(self.directory / subdirectory)}
        records = {path: record for path, record in records.items() if not record.config.tuning}
        indexed = [
            (directory / entry.record, entry.config)
            for directory in sorted({path.parent for path in records})
            for entry in _read_index(directory)
            if directory / entry.record in records
        ]
        unindexed_paths = records.keys() - {path for path, config in indexed if config is None}
        unindexed = [
            (path, None) for path in sorted(unindexed_paths, key=lambda path: (records[path].timings.finished, path))
        ]
        return [
            StoredRun(config or records[path].config, records[path], self._get_results_directory(path, records[path]))
            for path, config in [*unindexed, *indexed]
        ]

    def _get_results_directory(self, path: Path, record: Record) -> Path:
        """A record may belong to another results directory that is nested in this one."""
        parts = (*record.task.split("/"), record.method)
        return path.parents[len(parts)] if path.parent.parts[-len(parts) :] == parts else self.directory
