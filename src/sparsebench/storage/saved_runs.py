"""Finds a run's checkpoint from its record, or its record from its checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from sparsebench.errors import SparsebenchError
from sparsebench.files import PathLike
from sparsebench.storage.checkpoints import CheckpointMetadata, read_checkpoint_metadata
from sparsebench.storage.records import Record, read_record


@dataclass(frozen=True)
class SavedRun:
    checkpoint_path: Path
    metadata: CheckpointMetadata
    record: Record | None  # None if the checkpoint was moved or its run is unfinished


def _find_checkpoint(record_path: Path, record: Record) -> Path:
    if not record.checkpoint:
        raise SparsebenchError(f"{record_path} has no policy: its status is {record.status}")
    for directory in record_path.parents:
        if (directory / record.checkpoint).exists():
            return directory / record.checkpoint
    raise SparsebenchError(f"the checkpoint of {record_path} is not in its results directory; train the run again")


def _find_record(checkpoint_path: Path) -> Record | None:
    for directory in checkpoint_path.parents:
        record_path = directory.parent / checkpoint_path.relative_to(directory).with_suffix(".json")
        if directory.name == "checkpoints" and record_path.exists():
            return read_record(record_path)
    return None


def find_saved_run(run: PathLike) -> SavedRun:
    """`run` is the path of a record or a checkpoint."""
    path = Path(run).absolute()
    if not path.is_file():
        raise SparsebenchError(f"{run} is not a file; give a run's record or checkpoint")
    record = read_record(path) if path.suffix == ".json" else None
    checkpoint_path = _find_checkpoint(path, record) if record else path
    if not (metadata := read_checkpoint_metadata(checkpoint_path)):
        raise SparsebenchError(f"{checkpoint_path} is not a checkpoint, or is damaged")
    return SavedRun(checkpoint_path, metadata, record or _find_record(checkpoint_path))
