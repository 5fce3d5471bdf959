"""`tune`: trains sampled settings, on seeds and episodes that no table reports."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from sparsebench.execution.config import ExecutionConfig, validate_precision
from sparsebench.files import PathLike
from sparsebench.storage.config import json_round_trip
from sparsebench.storage.identity import identify_method
from sparsebench.storage.store import DEFAULT_RESULTS, RunStore
from sparsebench.storage.sweeps import Sweep, Trial, save_sweep
from sparsebench.studies.requests import RunRequest, Skipped
from sparsebench.studies.running import run_requests
from sparsebench.studies.trials import sample_trials


def _select_settings(request: RunRequest, names: Iterable[str]) -> dict[str, Any]:
    settings = asdict(request.method)
    return json_round_trip({name: settings[name] for name in names})


def tune(
    method: PathLike,
    task: str,
    *,
    results: PathLike = DEFAULT_RESULTS,
    workers: int | None = None,
    progress: bool = True,
    precision: str | None = None,
    slurm: Mapping[str, Any] | None = None,
    **options: Any,
) -> Sweep:
    """Train and score the trials, and store them for the report. The arguments are those of `sparsebench tune`."""
    ranges, fixed_names, requests = sample_trials(method, task, **options)
    store = RunStore.open(Path(results) / "tuning")
    outcomes = run_requests(requests, store, validate_precision(precision), ExecutionConfig(workers, progress, slurm))
    # A sampled setting may not be applicable to the data.
    trials = [
        (request, outcome[0]) for request, outcome in zip(requests, outcomes, strict=True) if isinstance(outcome, list)
    ]
    if not trials and isinstance(outcomes[0], Skipped):
        raise outcomes[0].to_error(requests[0])

    first_request, first_record = trials[0]
    loaded = first_request.loaded_method
    identity = identify_method(loaded.path, loaded.source, loaded.module_files, store.directory)
    data = next((record.data for _, record in trials if record.data), None)
    sweep = Sweep(
        method=identity.name,
        shipped=identity.builtin,
        method_path=identity.path if identity.path and not identity.builtin else msgspec.UNSET,
        code_digest=identity.digest,
        task=first_record.task,
        metric=first_record.metric,
        data_source=data.source if data else "none",
        checksum=data.checksum if data else None,
        reward=first_record.reward,
        episodes=first_record.episodes,
        fixed=_select_settings(first_request, fixed_names),
        ranges=json_round_trip(ranges),
        trials=[
            Trial(record.seed, _select_settings(request, ranges), record.tuning_scores or [], record.error)
            for request, record in trials
        ],
    )
    save_sweep(store.directory, sweep)
    return sweep
