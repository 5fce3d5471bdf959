"""Explains why a request did not reuse an earlier run."""

from pathlib import PurePosixPath
from typing import Any

from msgspec.structs import replace

from sparsebench.storage.config import RunConfig
from sparsebench.storage.identity import is_same_code
from sparsebench.storage.provenance import get_versions
from sparsebench.storage.store import StoredRun


def _compare_values(previous: dict[str, Any], current: dict[str, Any]) -> list[str]:
    return [
        f"{name} changed from {previous.get(name, 'unset')} to {current.get(name, 'unset')}"
        for name in previous | current
        if previous.get(name) != current.get(name)
    ]


def _compare_modules(previous: dict[str, str], current: dict[str, str]) -> list[str]:
    edited_paths = [path for path in previous | current if previous.get(path) != current.get(path)]
    return [f"the code of {PurePosixPath(path).name} changed" for path in edited_paths]


def _get_run_options(config: RunConfig) -> dict[str, Any]:
    return {
        "the reward": config.reward,
        "episodes": config.episodes,
        "evaluations": config.evaluations,
        "the precision": config.precision,
        "MuJoCo": config.mujoco_version,
        "the data source": config.data.source if config.data else "none",
    }


def list_changes(previous: RunConfig, current: RunConfig) -> list[str]:
    """Describe each difference between two configurations of one method and task."""
    changes = _compare_values(previous.settings, current.settings)
    if current.mujoco_version is None:  # format 1 states one for every custom task
        previous = replace(previous, mujoco_version=None)
    changes += _compare_values(_get_run_options(previous), _get_run_options(current))
    if not is_same_code(previous.method, current.method.code_hash or ""):
        changes.append(f"the code of {current.method.name}.py changed")
    if previous.method.code_hash:
        changes += _compare_modules(previous.method.modules, current.method.modules)
        changes += _compare_modules(previous.task.modules, current.task.modules)
    if previous.data and current.data and previous.data.id != current.data.id:
        changes.append("the dataset changed")
    return changes + [
        f"the task's {change}" for change in _compare_values(previous.task.protocol, current.task.protocol)
    ]


def explain_new_run(config: RunConfig, checksum: str | None, earlier_runs: list[StoredRun]) -> str | None:
    """Say what differs from the closest of `earlier_runs`. Return None if the method's file has no finished run."""
    finished_runs = [
        run
        for run in reversed(earlier_runs)
        if run.record.status == "ok"
        and run.config.method.builtin == config.method.builtin
        and run.config.method.path in (config.method.path, None)
    ]
    if not finished_runs:
        return None
    closest = min(finished_runs, key=lambda run: len(list_changes(run.config, config)))
    record = closest.record
    changes = list_changes(closest.config, config)
    if not changes and record.format_version == 1:
        changes = ["it has format 1, whose fingerprints differ"]
    if not changes and record.data and record.data.checksum != checksum:
        changes = ["the data was rebuilt with another checksum"]
    changes = changes or _compare_values(record.versions, get_versions())
    return "; ".join(changes) or "the compiled program or its inputs changed"
