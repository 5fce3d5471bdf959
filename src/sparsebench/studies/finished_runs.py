"""Caches the data summary and the fingerprint that a request resolved to, so that a repeat loads and traces nothing.

It covers only built-in methods on built-in tasks, with data that the project builds or with none. Everything that
determines those runs is in the package, in a library or in the environment. A user's code may read any other file.
"""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from sparsebench.contract.data import DataInfo, Precision
from sparsebench.data.paths import get_bundled_dataset_name, get_rebuilt_dataset_name
from sparsebench.execution.config import may_have_accelerator
from sparsebench.files import PACKAGE_DIRECTORY, compute_digest, get_cache_directory, get_resource_directory
from sparsebench.methods.discovery import is_builtin
from sparsebench.storage.config import compute_key
from sparsebench.storage.provenance import get_processor_name, get_versions
from sparsebench.storage.records import Record
from sparsebench.storage.store import RunStore
from sparsebench.studies.planning import LoadedData, plan_run
from sparsebench.studies.requests import RunRequest, Skipped
from sparsebench.training.plan import RunPlan


class _Resolution(NamedTuple):
    data_info: DataInfo | None
    fingerprint: str


@cache
def _hash_package() -> str:
    paths = [*PACKAGE_DIRECTORY.rglob("*.py"), *get_resource_directory("policies").glob("*.safetensors")]
    paths += get_resource_directory("algorithms").glob("*.py")
    return compute_digest(*(path.read_bytes() for path in sorted(paths)))


def _get_entry_path(request: RunRequest, precision: Precision) -> Path | None:
    """Return None if the request is not covered."""
    loaded, data_request = request.loaded_method, request.data_request
    has_external_data = request.reads_data and data_request.source not in ("bundled", "rebuilt")
    is_builtin_run = is_builtin(loaded.path) and not loaded.module_files and request.resolved_task.study_file is None
    if has_external_data or not is_builtin_run or request.method.library != "jax" or request.is_forced:
        return None
    task = data_request.task
    key = compute_key(
        [loaded.source, asdict(request.method), request.reward, precision],
        [
            task.get_protocol(),
            data_request.source,
            get_bundled_dataset_name(task.name),
            get_rebuilt_dataset_name(task.name),
        ],
        [_hash_package(), get_versions(), get_processor_name(), may_have_accelerator()],
        {name: value for name, value in os.environ.items() if name.startswith(("JAX_", "XLA_"))},
    )
    return get_cache_directory("resolved") / f"{key}.json"


def plan_finished_request(request: RunRequest, store: RunStore, precision: Precision | None) -> RunPlan | None:
    """Return a plan with `finished_fingerprint`, if the cache has the request and `store` has all its seeds."""
    if path := _get_entry_path(request, request.resolve_precision(precision)):
        with suppress(OSError, msgspec.DecodeError):
            data_info, fingerprint = msgspec.json.decode(path.read_bytes(), type=_Resolution)
            plan = plan_run(request, LoadedData(data_info, None) if data_info else None, store, precision)
            if isinstance(plan, Skipped):
                return None
            if all(store.get_result_path(plan.config, fingerprint, seed).exists() for seed in request.seeds):
                return replace(plan, finished_fingerprint=fingerprint)
    return None


def cache_resolution(request: RunRequest, plan: RunPlan, records: list[Record]) -> None:
    fingerprints = {record.fingerprint if record.status == "ok" else None for record in records}
    if (
        (path := _get_entry_path(request, plan.config.precision))
        and len(fingerprints) == 1
        and (fingerprint := fingerprints.pop())
    ):
        path.write_bytes(msgspec.json.encode(_Resolution(plan.data_info, fingerprint)))
