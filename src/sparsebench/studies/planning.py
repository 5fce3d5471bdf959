"""Turns a request and its data into a `RunConfig`, or into the reason for skipping it."""

from dataclasses import asdict
from typing import NamedTuple

from sparsebench.contract.data import DataInfo, Precision
from sparsebench.contract.method import Method
from sparsebench.contract.settings import resolve_settings
from sparsebench.data.loading import DataRequest
from sparsebench.errors import record_source_location
from sparsebench.methods.errors import format_method_error
from sparsebench.storage.config import DataIdentity, RunConfig, TaskIdentity, json_round_trip
from sparsebench.storage.identity import hash_dataset_files, hash_modules, identify_method
from sparsebench.storage.paths import to_portable_path
from sparsebench.storage.provenance import get_versions
from sparsebench.storage.store import RunStore
from sparsebench.studies.requests import RunRequest, Skipped
from sparsebench.training.plan import RunPlan


class LoadedData(NamedTuple):
    info: DataInfo
    file_hash: str | None  # only for a custom dataset


def load_data(request: DataRequest) -> LoadedData:
    """Build, download or read the data."""
    info = request.load_info()
    return LoadedData(info, hash_dataset_files(request.custom[1]) if request.custom else None)


def _identify_task(request: RunRequest, data: LoadedData | None, store: RunStore) -> TaskIdentity:
    resolved = request.resolved_task
    protocol = data.info.protocol if data else json_round_trip(resolved.task.get_protocol())
    if resolved.study_file is None:
        return TaskIdentity(name=resolved.task.name, protocol=protocol)
    return TaskIdentity(
        name=resolved.task.name,
        protocol=protocol,
        study_path=to_portable_path(resolved.study_file, store.directory),
        definition=resolved.definition,
        modules=hash_modules(resolved.module_files, resolved.study_file.parent),
    )


def _identify_data(request: DataRequest, data: LoadedData, store: RunStore) -> DataIdentity:
    path = to_portable_path(request.custom[1], store.directory) if request.custom else None
    return DataIdentity.from_info(data.info, path, data.file_hash)


def _make_config(
    request: RunRequest, adapted_method: Method, data: LoadedData | None, store: RunStore, precision: Precision
) -> RunConfig:
    loaded, task = request.loaded_method, request.resolved_task.task
    defaults = json_round_trip(
        asdict(resolve_settings(loaded.method_class, loaded.name, task.name, {}, request.reward))
    )
    requested = json_round_trip(asdict(request.method))
    settings = json_round_trip(asdict(adapted_method))
    return RunConfig(
        method=identify_method(loaded.path, loaded.source, loaded.module_files, store.directory),
        task=_identify_task(request, data, store),
        data=_identify_data(request.data_request, data, store) if data else None,
        settings=settings,
        overrides={name: value for name, value in requested.items() if value != defaults[name]},
        adapted={name: value for name, value in requested.items() if value != settings[name]},
        reward=request.reward,
        episodes=request.episodes,
        evaluations=request.evaluations,
        precision=precision,
        mujoco_version=get_versions()["mujoco"] if task.uses_mujoco else None,
        tuning=request.tuning,
    )


def plan_run(
    request: RunRequest, data: LoadedData | None, store: RunStore, precision: Precision | None
) -> RunPlan | Skipped:
    """`data` is None if the request reads none."""
    info = data.info if data else None
    try:
        with record_source_location(request.method.adapt):
            method, note = request.method.adapt(info) if info else (request.method, None)
            needs = method.needs()
    except Exception as error:
        return Skipped("method", format_method_error(request.loaded_method.path, error))
    plan = RunPlan(
        config=_make_config(request, method, data, store, request.resolve_precision(precision)),
        store=store,
        method_file=request.loaded_method.path,
        method_source=request.loaded_method.source,
        settings=asdict(method),
        notes=[note] if note else [],
        data_request=request.data_request,
        data_info=info,
        update_count=method.updates,
        is_vectorisable=method.library == "jax" and not request.is_online,
        is_forced=request.is_forced,
    )
    if request.inapplicable_reason:
        return Skipped("not applicable", request.inapplicable_reason, plan)
    if info and (not request.is_online or "demonstrations" in needs) and not info.successful_episodes:
        reason = f"none of its {info.episodes} episodes earns the sparse rewards of {info.task}"
        return Skipped("data", f"dataset {info.name} has no successes: {reason}")
    if info and "failures" in needs and not info.failed_episodes:
        return Skipped("not applicable", "it needs failed episodes, and the data has none", plan)
    return plan
