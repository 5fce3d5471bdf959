"""`RunConfig`: the one definition of a run's identity, apart from its seed.

Paths in it are portable (see `storage.paths`), and are None in a configuration converted from format 1.
"""

from typing import Any, NamedTuple

import msgspec

from sparsebench.contract.data import DataInfo, Precision, Reward, Source
from sparsebench.files import compute_digest

KEY_LENGTH = 12


def compute_key(*values: Any) -> str:
    """Return a short hash of JSON-compatible values."""
    return compute_digest(msgspec.json.encode(values, order="sorted"))[:KEY_LENGTH]


def json_round_trip(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` as they are after storage: tuples become lists."""
    return msgspec.json.decode(msgspec.json.encode(values))


class MethodIdentity(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    builtin: bool
    path: str | None = None  # relative to the results directory
    code_hash: str | None = None
    modules: dict[str, str] = {}  # code hashes of the user's modules, by path relative to the method's directory

    @property
    def digest(self) -> str:
        """Identifies the code, wherever its files are."""
        return compute_key(self.code_hash, list(self.modules.values()))


class TaskIdentity(msgspec.Struct, frozen=True, kw_only=True):
    """The last three fields are set only for a custom task."""

    name: str
    protocol: dict[str, Any]  # the fields of the `Task`, after it was fitted to the data
    study_path: str | None = None  # relative to the results directory
    definition: dict[str, Any] | None = None  # as the study file states it
    modules: dict[str, str] = {}  # code hashes of the environment's modules, by path relative to the study's directory


class DataIdentity(msgspec.Struct, frozen=True, kw_only=True):
    """The last two fields are set only for a custom dataset."""

    source: Source
    name: str
    id: str
    path: str | None = None  # relative to the results directory
    file_hash: str | None = None  # of the bytes, which a report can check without loading the dataset

    @classmethod
    def from_info(cls, info: DataInfo, path: str | None = None, file_hash: str | None = None) -> DataIdentity:
        """Built data is identified by its recipe, whose version is in its name. Other data, by its checksum."""
        data_id = info.checksum
        if info.source in ("bundled", "rebuilt"):
            data_id = compute_key(info.name, info.recipe.get("policies"), info.protocol)
        return cls(source=info.source, name=info.name, id=data_id, path=path, file_hash=file_hash)


class Conditions(NamedTuple):
    """What two runs on one task must share for their scores to be compared."""

    mujoco_version: str | None
    protocol_hash: str
    data_id: str | None

    def is_comparable(self, other: Conditions) -> bool:
        """A run that reads no dataset is comparable with runs on any, and likewise for MuJoCo's version.

        Format 1 states that version for every custom task, even if its environment does not use MuJoCo.
        """
        has_same_data = None in (self.data_id, other.data_id) or self.data_id == other.data_id
        has_same_engine = len({self.mujoco_version, other.mujoco_version} - {None}) <= 1
        return has_same_data and has_same_engine and self.protocol_hash == other.protocol_hash


class RunConfig(msgspec.Struct, frozen=True, kw_only=True):
    method: MethodIdentity
    task: TaskIdentity
    data: DataIdentity | None  # None if neither the method nor the task reads a dataset
    settings: dict[str, Any]  # every setting, as trained
    overrides: dict[str, Any]  # the requested values that differ from the method's defaults on this task
    adapted: dict[str, Any]  # the requested values that the method's `adapt` replaced
    reward: Reward
    episodes: int
    evaluations: int
    precision: Precision  # the lowest allowed; the record states the one used
    mujoco_version: str | None  # None if the task does not use MuJoCo
    tuning: bool = False

    @property
    def requested_settings(self) -> dict[str, Any]:
        return self.settings | self.adapted

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.mujoco_version, compute_key(self.task.protocol), self.data.id if self.data else None)

    @property
    def key(self) -> str:
        """Hashes the inputs of a run. The method's code and the precision enter through the fingerprint instead."""
        return compute_key(
            self.method.builtin,
            self.settings,
            self.conditions,
            list(self.task.modules.values()),
            self.data.source if self.data else None,
            self.reward,
            self.episodes,
            self.evaluations,
            self.tuning,
        )
