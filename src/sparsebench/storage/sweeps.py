"""The file that `tune` writes: each trial's settings and episode scores."""

import re
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from sparsebench.contract.data import Reward
from sparsebench.files import compute_digest
from sparsebench.storage.config import KEY_LENGTH
from sparsebench.storage.documents import find_documents, read_document, write_document

FORMAT_VERSION = 1
SWEEP_GLOB = "*-sweep.json"
SWEEP_NAME = re.compile(r"[0-9a-f]{12}(-\d+)?-sweep\.json")


class Trial(msgspec.Struct):
    seed: int
    settings: dict[str, Any]  # the sampled ones
    scores: list[float]  # empty if the run failed
    error: str | None

    @property
    def score(self) -> float | None:
        return fmean(self.scores) if self.scores else None


class Sweep(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    method: str
    shipped: bool  # whether the method is built in
    task: str
    metric: str
    data_source: str
    checksum: str | None
    reward: Reward
    episodes: int
    fixed: dict[str, Any]  # the settings that the user gave, and the run length
    ranges: dict[str, list[Any]]
    trials: list[Trial]
    method_path: str | msgspec.UnsetType = msgspec.UNSET  # portable; only for a user's file
    code_digest: str | msgspec.UnsetType = msgspec.UNSET  # `MethodIdentity.digest`

    @property
    def best(self) -> Trial | None:
        finished_trials = [trial for trial in self.trials if trial.scores]
        return max(finished_trials, key=lambda trial: fmean(trial.scores), default=None)


def read_sweep(path: Path) -> Sweep:
    return read_document(path, "sweep", {FORMAT_VERSION: Sweep})


def find_sweep_files(directory: Path) -> list[Path]:
    return find_documents(directory, SWEEP_GLOB, SWEEP_NAME)


def read_sweeps(directory: Path) -> list[Sweep]:
    return [read_sweep(path) for path in find_sweep_files(directory)]


def save_sweep(tuning_directory: Path, sweep: Sweep) -> None:
    """Store `sweep` in place of an earlier one with the same options, without losing trials of the same code."""
    options = msgspec.structs.replace(sweep, trials=[], code_digest=msgspec.UNSET)
    name = compute_digest(msgspec.json.encode(options))[:KEY_LENGTH]
    path = tuning_directory / sweep.task / sweep.method / f"{name}-sweep.json"
    stored = read_sweep(path) if path.exists() else None
    if stored and len(stored.trials) > len(sweep.trials):
        if stored.trials[: len(sweep.trials)] == sweep.trials:
            return
        if stored.code_digest in (sweep.code_digest, msgspec.UNSET):  # another processor or precision
            path = path.with_name(f"{name}-{len(sweep.trials)}-sweep.json")
    write_document(path, sweep)
