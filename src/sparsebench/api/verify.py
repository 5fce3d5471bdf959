"""`verify`: trains stored runs again, and compares their scores."""

import random
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparsebench.api.train import make_train_request
from sparsebench.errors import SparsebenchError, validate_integer
from sparsebench.execution.config import ExecutionConfig
from sparsebench.files import PathLike, to_unique_list
from sparsebench.report.study_tables import RunIndex, build_study_table
from sparsebench.report.verification import VerificationOutcome, compare_records
from sparsebench.storage.provenance import get_versions
from sparsebench.storage.records import RECORD_GLOB, Record, read_record
from sparsebench.storage.store import COMMITTED_RESULTS, RunStore, StoredRun
from sparsebench.studies.matching import list_outdated_reasons
from sparsebench.studies.requests import RunRequest, Skipped
from sparsebench.studies.running import run_requests
from sparsebench.studies.study import load_studies

SAMPLE_SECONDS = 600  # on one core, by the records' timings
BUILD_SECONDS_PER_STEP = 2e-4  # of a bundled dataset


@dataclass(frozen=True)
class VerifiedRun:
    path: str
    outcome: VerificationOutcome
    stored_score: float | None
    retrained_score: float | None  # None if the run failed
    detail: str


@dataclass(frozen=True)
class Verification:
    runs: list[VerifiedRun]
    sample_seed: int | None  # None if the caller chose the records


def _has_current_engine(record: Record) -> bool:
    return record.config.mujoco_version in (None, get_versions()["mujoco"])


def _sample_records(seed: int, count: int | None) -> list[Path]:
    """Sample `count` committed `standard` runs that need no download, or as many as fit `SAMPLE_SECONDS`."""
    store = RunStore(COMMITTED_RESULTS)
    run_index = RunIndex(store.read_runs())
    records = {
        store.get_record_path(record): record
        for study in load_studies([])
        if "standard" in study.config.budgets
        for cell in build_study_table(study, "standard", store, run_index, RunIndex()).table.cells.values()
        for record in cell.records
        if cell.scores and record.shipped and record.data_source in ("bundled", "none") and _has_current_engine(record)
    }
    paths = random.Random(seed).sample(sorted(records), len(records))
    if count is not None:
        return paths[:count]
    sample, remaining_seconds = [], float(SAMPLE_SECONDS)
    for path in paths:
        timings, data = records[path].timings, records[path].data
        seconds = (
            timings.compile + timings.train + timings.evaluate + BUILD_SECONDS_PER_STEP * (data.steps if data else 0)
        )
        if seconds <= remaining_seconds:
            sample.append(path)
            remaining_seconds -= seconds
    return sample


def _make_request(path: Path, record: Record, method: PathLike | None, dataset: PathLike | None) -> RunRequest:
    """A record never chooses the code that is run or the file that is read."""
    config = record.config
    if record.status != "ok" or config.tuning:
        raise SparsebenchError(f"{path} is not the record of a finished, reported run")
    if not config.method.builtin and method is None:
        raise SparsebenchError(
            f"{path} is of the method {record.method}, which is not built in; give its file with --method"
        )
    is_custom = record.data_source == "custom"
    if is_custom and dataset is None:
        raise SparsebenchError(f"{path} was trained on a custom dataset; give it with --dataset")
    reasons = list_outdated_reasons(
        StoredRun(config, record, path.parent), Path(method) if method and not config.method.builtin else None
    )
    if not _has_current_engine(record):
        reasons.append(f"it used MuJoCo {config.mujoco_version}")
    if reasons:
        raise SparsebenchError(f"{path} cannot be trained again, because {' and '.join(reasons)}")
    request = make_train_request(
        record.method if config.method.builtin or method is None else method,
        record.task,
        seeds=[record.seed],
        episodes=record.episodes,
        evaluations=record.evaluations,
        settings=config.requested_settings,
        source=record.data_source if record.data and not is_custom else None,
        dataset=dataset if is_custom else None,
        reward=record.reward,
    )
    return replace(request, precision=record.precision)


def _read_other_scores(path: Path, record: Record) -> list[float]:
    others = (
        other
        for other in map(read_record, path.parent.glob(f"{record.key}-{RECORD_GLOB}"))
        if other.seed != record.seed
    )
    return [other.score for other in others if other.fingerprint == record.fingerprint and other.score is not None]


def verify(
    records: PathLike | Sequence[PathLike] = (),
    *,
    count: int | None = None,
    seed: int | None = None,
    method: PathLike | None = None,
    dataset: PathLike | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Verification:
    """Retrain `records`, or a sample of the committed ones. The arguments are those of `sparsebench verify`."""
    paths = [Path(path) for path in to_unique_list(records)]
    if paths and (count, seed) != (None, None):
        raise SparsebenchError("--count and --seed choose a sample, so give either those or records")
    if not paths:
        seed = random.randrange(10**6) if seed is None else seed
        paths = _sample_records(seed, None if count is None else validate_integer("count", count))
    if not paths:
        raise SparsebenchError("no committed standard run is current and needs no download; give the records to verify")
    stored_records = list(map(read_record, paths))
    requests = [
        _make_request(path, record, method, dataset) for path, record in zip(paths, stored_records, strict=True)
    ]
    with tempfile.TemporaryDirectory() as directory:
        outcomes = run_requests(requests, RunStore.open(directory), None, ExecutionConfig(workers, progress))
    runs = []
    for path, stored, request, outcome in zip(paths, stored_records, requests, outcomes, strict=True):
        if isinstance(outcome, Skipped):
            raise outcome.to_error(request)
        verdict, detail = compare_records(stored, outcome[0], _read_other_scores(path, stored), len(paths))
        runs.append(VerifiedRun(str(path), verdict, stored.score, outcome[0].score, detail))
    return Verification(runs, seed)
