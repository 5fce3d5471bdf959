"""The state of a run between two chunks of updates, and its safetensors file."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from sparsebench.contract.data import Array
from sparsebench.errors import SparsebenchError
from sparsebench.files import write_atomically
from sparsebench.storage import replay_files
from sparsebench.storage.documents import validate_format_version
from sparsebench.storage.records import CurvePoint, Timings

FORMAT_VERSION = 2
SUPPORTED_VERSIONS = [1, FORMAT_VERSION]
# The last leaves of an off-policy run. The file has only the shape of the rows, which `replay_files` stores.
REPLAY_LEAF_NAMES = ["@replay/count", "@replay/rows"]


class TrainingProgress(msgspec.Struct):
    step: int = 0
    curve: list[CurvePoint] = []
    timings: Timings = msgspec.field(default_factory=Timings)


@dataclass
class RunState:
    seed: int
    leaves: list[Any]
    metric_sums: Any  # see `TrainingBackend.zero_metric_sums`
    progress: TrainingProgress = field(default_factory=TrainingProgress)


class CheckpointMetadata(msgspec.Struct):
    """What is needed to rebuild the policy."""

    method: str
    shipped: bool  # whether the method is built in
    task: str
    settings: dict[str, Any]
    protocol: dict[str, Any] = {}
    seed: int | None = None
    code_digest: str | None = None  # `MethodIdentity.digest`; None in format 1


class PolicySample(NamedTuple):
    """Actions of the saved policy in [-1, 1], which show whether edited code restores the same policy."""

    observations: Array
    actions: Array


@dataclass(frozen=True)
class Checkpoint:
    metadata: CheckpointMetadata
    state: RunState
    leaf_names: list[str]
    policy_sample: PolicySample | None  # None in format 1


def _get_replay_directory(path: Path) -> Path:
    return path.with_suffix(".replay")


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    leaves = checkpoint.state.leaves
    if checkpoint.leaf_names[-2:] != REPLAY_LEAF_NAMES:
        _write_checkpoint_file(path, checkpoint, leaves)
        return
    directory, count, rows = _get_replay_directory(path), int(leaves[-2]), leaves[-1]
    replay_files.write_new_blocks(directory, count, rows)
    _write_checkpoint_file(path, checkpoint, [*leaves[:-1], np.array(rows.shape)])
    replay_files.remove_other_blocks(directory, count, rows.shape)


def remove_checkpoint(path: Path) -> None:
    path.unlink(missing_ok=True)
    shutil.rmtree(_get_replay_directory(path), ignore_errors=True)


def _write_checkpoint_file(path: Path, checkpoint: Checkpoint, leaves: list[Any]) -> None:
    state = checkpoint.state
    # The index keeps the order of the leaves, so a checkpoint still loads after a field of the state is renamed.
    named_leaves = enumerate(zip(checkpoint.leaf_names, leaves, strict=True))
    tensors = {f"state/{index:04}/{name}": leaf for index, (name, leaf) in named_leaves}
    tensors["totals"] = state.metric_sums
    if checkpoint.policy_sample:
        tensors |= {f"sample/{name}": array for name, array in checkpoint.policy_sample._asdict().items()}
    header = {
        "format_version": str(FORMAT_VERSION),
        "position": msgspec.json.encode(state.progress).decode(),
        "origin": msgspec.json.encode(checkpoint.metadata).decode(),
    }
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    write_atomically(path, safetensors.numpy.save(arrays, header))


def _decode_metadata(path: Path, header: dict[str, str]) -> CheckpointMetadata:
    validate_format_version(f"checkpoint {path}", msgspec.json.decode(header["format_version"]), SUPPORTED_VERSIONS)
    return msgspec.json.decode(header["origin"], type=CheckpointMetadata)


@contextmanager
def _report_damage(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    error_types += safetensors.SafetensorError, KeyError, ValueError
    try:
        yield
    except error_types as error:
        raise SparsebenchError(f"checkpoint {path} is damaged ({error}); delete it to start the run again") from error


def load_checkpoint(path: Path) -> Checkpoint:
    """Load all but the replay buffer."""
    with _report_damage(path):
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            metadata = _decode_metadata(path, header)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        progress = msgspec.json.decode(header["position"], type=TrainingProgress)
        keys = sorted((key for key in tensors if key.startswith("state/")), key=lambda key: int(key.split("/")[1]))
        state = RunState(metadata.seed or 0, [tensors[key] for key in keys], tensors["totals"], progress)
    sample = None
    if "sample/actions" in tensors:
        sample = PolicySample(tensors["sample/observations"], tensors["sample/actions"])
    return Checkpoint(metadata, state, [key.split("/", 2)[2] for key in keys], sample)


def resume_run(path: Path) -> RunState:
    """Load a run with its replay buffer, and remove any blocks that an interrupted save wrote after it."""
    checkpoint = load_checkpoint(path)
    leaves = checkpoint.state.leaves
    if checkpoint.leaf_names[-2:] == REPLAY_LEAF_NAMES:
        directory, count, shape = _get_replay_directory(path), int(leaves[-2]), tuple(leaves[-1].tolist())
        with _report_damage(path, FileNotFoundError):
            leaves[-1] = replay_files.read_blocks(directory, count, shape)
        replay_files.remove_other_blocks(directory, count, shape)
    return checkpoint.state


def read_checkpoint_metadata(path: Path) -> CheckpointMetadata | None:
    """Return None if `path` is not a checkpoint."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            return _decode_metadata(path, header) if "origin" in header else None
    except safetensors.SafetensorError, KeyError, msgspec.DecodeError, OSError:
        return None
