"""What a worker is given, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from sparsebench.contract.data import DataInfo
from sparsebench.data.loading import DataRequest
from sparsebench.storage import provenance
from sparsebench.storage.config import RunConfig
from sparsebench.storage.records import Record, RunStatus
from sparsebench.storage.store import RunStore

Activity = Literal["loading", "preparing", "compiling", "resuming", "training", "evaluating"]


class ProgressCallback(Protocol):
    def __call__(self, activity: Activity, update_count: int, metrics: Mapping[str, float] = ..., /) -> None: ...


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """A `RunConfig`, with what a worker needs to train it."""

    config: RunConfig
    store: RunStore
    method_file: Path
    method_source: bytes  # as it was hashed, so that an edit does not affect runs in the queue
    settings: dict[str, Any]  # `config.settings` with their Python types
    notes: list[str]
    data_request: DataRequest
    data_info: DataInfo | None
    update_count: int
    is_vectorisable: bool  # whether its seeds can train together on an accelerator
    is_forced: bool = False  # whether finished runs are trained again
    finished_fingerprint: str | None = None  # set if all requested seeds are known to have a result with it

    @property
    def label(self) -> str:
        return f"{self.config.method.name} on {self.config.task.name}"

    def make_record(self, seed: int, status: RunStatus, device: str, **fields: Any) -> Record:
        """`fields` are further fields of `Record`."""
        config = self.config
        if config.tuning:
            fields.setdefault("tuning_scores", [])
        record = Record(
            config=config,
            method=config.method.name,
            shipped=config.method.builtin,
            task=config.task.name,
            protocol=config.task.protocol,
            settings=config.settings,
            changed=config.overrides,
            adapted=config.adapted,
            reward=config.reward,
            episodes=config.episodes,
            evaluations=config.evaluations,
            key=config.key,
            seed=seed,
            status=status,
            metric=self.data_request.task.metric,
            notes=self.notes,
            data=self.data_info,
            versions=provenance.get_versions(),
            commit=provenance.get_commit(),
            hardware={"processor": provenance.get_processor_name(), "device": device},
            **fields,
        )
        record.timings.finished = datetime.now(UTC).isoformat(timespec="milliseconds")
        return record


class RunResult(NamedTuple):
    record: Record
    is_reused: bool
