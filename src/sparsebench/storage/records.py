"""The record of one run: a JSON file with its configuration, scores and provenance."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from sparsebench.contract.data import DataInfo, Precision, Reward
from sparsebench.methods.discovery import list_methods
from sparsebench.storage.config import DataIdentity, MethodIdentity, RunConfig, TaskIdentity
from sparsebench.storage.documents import find_documents, read_document
from sparsebench.tasks import get_task, list_tasks

FORMAT_VERSION = 2
RECORD_GLOB = "*-seed*.json"
RECORD_NAME = re.compile(r"[0-9a-f]{12}-[\w-]+-seed\d+\.json")

RunStatus = Literal["ok", "failed", "not applicable"]


def format_run_stem(task: str, method: str, key: str, suffix: str, seed: int) -> str:
    """Return a run's path in the results directory, without extension. A finished run's `suffix` is its fingerprint."""
    return f"{task}/{method}/{key}-{suffix}-seed{seed}"


def format_checkpoint_path(run_stem: str) -> str:
    return f"checkpoints/{run_stem}.safetensors"


class CurvePoint(msgspec.Struct, frozen=True):
    update: int
    score: float
    episodes: int
    metrics: dict[str, float]  # means over the updates since the previous point


class Timings(msgspec.Struct):
    """Wall-clock seconds, summed over all processes that resumed the run."""

    compile: float = 0.0
    train: float = 0.0
    evaluate: float = 0.0
    finished: str = ""  # an ISO 8601 timestamp in UTC


class _Format1Record(msgspec.Struct, kw_only=True):
    """The fields of format 1, which every later format keeps."""

    format_version: int = FORMAT_VERSION
    method: str
    task: str
    seed: int
    status: RunStatus
    score: float | None = None
    metric: str
    error: str | None = None
    notes: list[str]
    settings: dict[str, Any]
    changed: dict[str, Any]  # `RunConfig.overrides`
    adapted: dict[str, Any] = {}
    shipped: bool  # whether the method is built in
    reward: Reward
    episodes: int
    evaluations: int
    protocol: dict[str, Any]
    data: DataInfo | None
    key: str
    fingerprint: str | None = None  # None if the run failed before its program was built, or in debug mode
    returns: list[float] = []
    successes: list[bool] = []
    curve: list[CurvePoint] = []
    timings: Timings = msgspec.field(default_factory=Timings)
    versions: dict[str, str]
    commit: str | None
    hardware: dict[str, str]
    precision: Precision = "float32"
    traceback: str | None = None
    tuning_scores: list[float] | msgspec.UnsetType = msgspec.UNSET  # per episode; only in a tuning trial


class Record(_Format1Record, kw_only=True):
    config: RunConfig  # of the request that trained it; the run store's index has those that reused it

    @property
    def data_source(self) -> str:
        return self.data.source if self.data else "none"

    @property
    def checkpoint(self) -> str | None:
        """The trained policy's file, relative to the results directory. A debug run has none."""
        if self.status != "ok" or self.fingerprint is None:
            return None
        return format_checkpoint_path(format_run_stem(self.task, self.method, self.key, self.fingerprint, self.seed))

    @property
    def failure_message(self) -> str:
        return f"{self.method} on {self.task}, seed {self.seed}, failed: {self.error}"

    @property
    def train_seconds(self) -> float:
        return self.timings.train


def _convert_format_1(record: _Format1Record) -> Record:
    uses_mujoco = record.task not in list_tasks() or get_task(record.task).uses_mujoco
    config = RunConfig(
        method=MethodIdentity(name=record.method, builtin=record.shipped and record.method in list_methods()),
        task=TaskIdentity(name=record.task, protocol=record.protocol),
        data=DataIdentity.from_info(record.data) if record.data else None,
        settings=record.settings,
        overrides=record.changed,
        adapted=record.adapted,
        reward=record.reward,
        episodes=record.episodes,
        evaluations=record.evaluations,
        precision=record.precision,
        mujoco_version=record.versions.get("mujoco") if uses_mujoco else None,
        tuning=record.tuning_scores is not msgspec.UNSET,
    )
    return Record(**msgspec.structs.asdict(record), config=config)


def read_record(path: Path) -> Record:
    """Read a record of any released format."""
    types: dict[int, type[_Format1Record]] = {1: _Format1Record, FORMAT_VERSION: Record}
    record = read_document(path, "record", types)
    return record if isinstance(record, Record) else _convert_format_1(record)


def find_record_files(directory: Path) -> list[Path]:
    return find_documents(directory, RECORD_GLOB, RECORD_NAME)


def read_records(directory: Path) -> list[Record]:
    """Read the records below `directory`, apart from tuning trials."""
    return [record for record in map(read_record, find_record_files(directory)) if not record.config.tuning]
