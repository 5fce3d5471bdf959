"""Resolves what a command calls a task: a built-in name, or `STUDY.toml:NAME` for a study's custom task."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sparsebench.data.loading import DataRequest
from sparsebench.errors import SparsebenchError, make_unknown_name_error
from sparsebench.files import PathLike
from sparsebench.methods.code import find_user_modules, hash_source, unload_edited_modules
from sparsebench.siblings import resolve_module_name
from sparsebench.storage.config import compute_key
from sparsebench.storage.saved_runs import SavedRun
from sparsebench.studies.study import Study
from sparsebench.tasks import get_task, list_tasks
from sparsebench.tasks.base import Task
from sparsebench.tasks.custom import CustomTask
from sparsebench.tasks.global_random import GLOBAL_RANDOM_PATTERN


@dataclass(frozen=True)
class ResolvedTask:
    """All fields but `task` are set only for a custom task."""

    task: Task
    study_file: Path | None = None
    definition: dict[str, Any] | None = None
    default_dataset: str | None = None
    module_files: tuple[Path, ...] = ()  # the environment's code

    def make_data_request(
        self, source: str | None = None, dataset: PathLike | None = None, required: bool = True
    ) -> DataRequest:
        return DataRequest.of(self.task, source, self.default_dataset if dataset is None else dataset, required)


def load_custom_task(study: Study, name: str) -> tuple[CustomTask, tuple[Path, ...]]:
    """Return a task of `study`, and the files of its environment's code. This imports and runs that code."""
    config, directory = study.config.new_tasks[name], study.path.resolve().parent
    if module := config.environment.rpartition(":")[0]:
        unload_edited_modules(find_user_modules(root_modules=[resolve_module_name(module, directory)]))
    task = CustomTask.of(name, config, directory)
    module_files = tuple(find_user_modules(root_modules=task.environment_modules).values())
    sources = [path.read_bytes() for path in module_files]
    task = replace(
        task,
        code_digest=compute_key(*map(hash_source, sources)),
        may_use_global_random=any(map(GLOBAL_RANDOM_PATTERN.search, sources)),
    )
    return task, module_files


def resolve_task(reference: str) -> ResolvedTask:
    study_file, _, name = reference.rpartition(":")
    if not study_file.lower().endswith(".toml"):
        return ResolvedTask(get_task(reference))
    study = Study.load(study_file)
    if name not in study.config.new_tasks:
        raise make_unknown_name_error("new task", name, study.config.new_tasks)
    if name in list_tasks():
        raise SparsebenchError(f"{name} is a built-in task; give yours another name")
    config = study.config.new_tasks[name]
    task, module_files = load_custom_task(study, name)
    return ResolvedTask(
        task,
        study_file=study.path.resolve(),
        definition=config.to_task_fields(),
        default_dataset=study.resolve_path(config.dataset) if config.dataset else None,
        module_files=module_files,
    )


def resolve_saved_task(saved: SavedRun, reference: str | None = None) -> Task:
    """Return the task of `reference`, by default the run's own, with what the run's protocol took from its data."""
    name = saved.metadata.task
    if reference is None and name not in list_tasks():  # a checkpoint never chooses which module is imported
        raise SparsebenchError(f"{name} is your own task; give it as --task STUDY.toml:{name}")
    task = resolve_task(reference or name).task
    if not task.requires_dataset:
        return task
    protocol = saved.record.protocol if saved.record else saved.metadata.protocol
    if task.name != name or protocol.keys() != task.get_protocol().keys():
        raise SparsebenchError(
            f"the success threshold of {task.name} comes from a dataset; give the record of a run on it"
        )
    return replace(task, **protocol)
