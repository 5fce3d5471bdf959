"""Chooses, among the runs that match a cell, the one version that it shows. Versions are never pooled."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from sparsebench.storage.store import StoredRun

Version = list[StoredRun]  # one run per seed, all of the same key and fingerprint


@dataclass(frozen=True)
class Selection:
    runs: Version = field(default_factory=list)
    outdated_reasons: list[str] = field(default_factory=list)
    newer_versions: list[Version] = field(default_factory=list)  # current, but incomplete
    older_versions: list[Version] = field(default_factory=list)  # current
    has_outdated_versions: bool = False  # besides `runs`


def _get_version_key(run: StoredRun) -> tuple[str, str | None]:
    return run.record.key, run.record.fingerprint


def _group_versions(runs: list[StoredRun]) -> list[Version]:
    """Return the versions in the order in which they were last resolved. `runs` are in the store's order."""
    versions: dict[tuple[str, str | None], dict[int, StoredRun]] = {}
    for run in runs:
        runs_by_seed = versions.pop(_get_version_key(run), {})
        previous = runs_by_seed.get(run.record.seed)
        if run.record.status == "ok" or not (previous and previous.record.status == "ok"):  # success outranks failure
            runs_by_seed[run.record.seed] = run
        versions[_get_version_key(run)] = runs_by_seed
    # A run that failed before it had a fingerprint stands for that seed in every version that lacks it.
    fingerprinted_keys = {key for key, fingerprint in versions if fingerprint}
    merged = []
    for (key, fingerprint), runs_by_seed in versions.items():
        is_inapplicable = any(run.record.status == "not applicable" for run in runs_by_seed.values())
        if fingerprint:
            early_failures = {
                seed: run for seed, run in versions.get((key, None), {}).items() if run.record.status == "failed"
            }
            merged.append(early_failures | runs_by_seed)
        elif is_inapplicable or key not in fingerprinted_keys:
            merged.append(runs_by_seed)
    return [[runs_by_seed[seed] for seed in sorted(runs_by_seed)] for runs_by_seed in merged]


def get_seeds(version: Version) -> set[int]:
    return {run.record.seed for run in version}


def _has_status(version: Version, status: str) -> bool:
    return any(run.record.status == status for run in version)


def _is_unverifiable(run: StoredRun) -> bool:
    """Format 1 has no hashes of a user's method, environment or dataset files."""
    config = run.config
    has_custom_data = config.data is not None and config.data.source == "custom"
    return config.method.code_hash is None and (
        not config.method.builtin or has_custom_data or "success" in config.task.protocol
    )


def _find_outdated_reasons(runs: list[StoredRun], list_reasons: Callable[[StoredRun], list[str]]) -> list[list[str]]:
    """Return the reasons of each run, corrected by what the other runs show."""
    reasons = [list_reasons(run) for run in runs]
    # If a later run is outdated, then so is a format 1 run that cannot be checked.
    later_reasons = next(
        (reason for run, reason in zip(runs, reasons, strict=True) if reason and run.config.method.code_hash), []
    )
    reasons = [
        reason or (later_reasons if _is_unverifiable(run) else []) for run, reason in zip(runs, reasons, strict=True)
    ]
    # If today's code resolved one seed to a fingerprint, then all seeds with that fingerprint are current.
    current_keys = {
        _get_version_key(run)
        for run, reason in zip(runs, reasons, strict=True)
        if run.record.fingerprint and not reason
    }
    return [[] if _get_version_key(run) in current_keys else reason for run, reason in zip(runs, reasons, strict=True)]


def select_version(
    runs: list[StoredRun], list_outdated_reasons: Callable[[StoredRun], list[str]], seeds: Collection[int] = ()
) -> Selection:
    """Select the latest current version that has all `seeds`, so that a new run never hides finished ones.

    Without one, select the latest of: a current version with a failure, a complete outdated version, any current
    version, any outdated version.
    """
    if not runs:
        return Selection()
    reasons = _find_outdated_reasons(runs, list_outdated_reasons)
    current = _group_versions([run for run, reason in zip(runs, reasons, strict=True) if not reason])
    outdated = _group_versions([run for run, reason in zip(runs, reasons, strict=True) if reason])

    def is_complete(version: Version) -> bool:
        return get_seeds(version) >= set(seeds) or _has_status(version, "not applicable")

    preferences = [
        [version for version in current if is_complete(version)],
        [version for version in current if _has_status(version, "failed")],
        [version for version in outdated if is_complete(version)],
        current,
        outdated,
    ]
    selected = next(versions[-1] for versions in preferences if versions)
    if selected in current:
        index = current.index(selected)
        return Selection(selected, [], current[index + 1 :], current[:index], has_outdated_versions=bool(outdated))
    selected_reasons = reasons[runs.index(selected[0])]
    return Selection(selected, selected_reasons, newer_versions=current, has_outdated_versions=len(outdated) > 1)
