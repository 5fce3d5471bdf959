"""Samples tuning trials from a method's declared ranges, on seeds that no table reports."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from sparsebench.contract.data import Reward
from sparsebench.contract.settings import resolve_settings
from sparsebench.errors import SparsebenchError, validate_integer
from sparsebench.files import PathLike
from sparsebench.methods.loading import load_method
from sparsebench.studies.requests import RunRequest, Skipped, make_request, merge_run_length
from sparsebench.studies.task_references import resolve_task

FIRST_TRIAL_SEED = 2**31
MAX_TRIAL_COUNT = 10_000


class SampledTrials(NamedTuple):
    ranges: dict[str, list[Any]]
    fixed_names: list[str]  # of the settings that the user gave, and of the run length
    requests: list[RunRequest]


def sample_trials(
    method: PathLike,
    task: str,
    *,
    trials: int = 20,
    updates: int | None = None,
    steps: int | None = None,
    episodes: int = 100,
    settings: Mapping[str, Any] | None = None,
    source: str | None = None,
    dataset: PathLike | None = None,
    reward: Reward = "sparse",
) -> SampledTrials:
    """The arguments are those of `sparsebench tune`. A larger `trials` starts with the same trials."""
    fixed = merge_run_length(settings, updates, steps)
    resolved_task = resolve_task(task)
    data_request = resolved_task.make_data_request(source, dataset)
    loaded = load_method(method)
    base = make_request(
        loaded, resolved_task, data_request, settings=fixed, seeds=[0], episodes=episodes, evaluations=1, reward=reward
    )
    if base.inapplicable_reason:
        raise Skipped("not applicable", base.inapplicable_reason).to_error(base)
    ranges = {field.name: list(field.metadata.get("search", ())) for field in fields(base.method)}
    ranges = {name: values for name, values in ranges.items() if values and name not in fixed}
    if not ranges:
        raise SparsebenchError(f"{loaded.name} has nothing to tune; give a setting `search=(...)`, and do not fix it")
    requests = []
    for index in range(validate_integer("trials", trials, maximum=MAX_TRIAL_COUNT)):
        seed = FIRST_TRIAL_SEED + index
        rng = np.random.default_rng(seed)
        sampled = {name: values[rng.integers(len(values))] for name, values in sorted(ranges.items())}
        trial_method = resolve_settings(
            loaded.method_class, loaded.name, resolved_task.task.name, fixed | sampled, base.reward
        )
        requests.append(replace(base, method=trial_method, seeds=[seed], tuning=True))
    return SampledTrials(ranges, sorted({*fixed, "steps" if base.is_online else "updates"}), requests)
