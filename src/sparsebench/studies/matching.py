"""Decides whether a stored run is one that a study's cell asks for, and whether it is outdated. It loads no method."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from sparsebench.data.paths import find_custom_dataset, get_minari_root
from sparsebench.errors import DataError, SparsebenchError
from sparsebench.methods.discovery import get_method_path, is_builtin
from sparsebench.storage.identity import (
    find_edited_environment_files,
    find_edited_method_files,
    find_edited_modules,
    get_method_file,
    has_outdated_protocol,
    has_outdated_recipe,
    hash_dataset_files,
)
from sparsebench.storage.paths import from_portable_path
from sparsebench.storage.store import COMMITTED_RESULTS, StoredRun
from sparsebench.studies.study import CellSpec, Study, get_method_name
from sparsebench.studies.task_references import load_custom_task
from sparsebench.tasks.custom import CustomTask


def list_outdated_reasons(run: StoredRun, method_file: Path | None = None) -> list[str]:
    """Describe what has changed in the code, the task or the data's recipe since `run`.

    `method_file` is by default the file that the run's configuration names.
    """
    config = run.config
    method_file = method_file or get_method_file(config.method, run.results)
    edited_files = find_edited_method_files(config.method, method_file) if method_file else []
    edited_files += find_edited_environment_files(config.task, run.results)
    reasons = [f"{path.name} has changed" for path in edited_files]
    if has_outdated_protocol(config.task, run.record.data):
        reasons.append("the task's version has changed")
    if config.data and has_outdated_recipe(config.data, config.task):
        reasons.append("the data's recipe has changed")
    return reasons


class CellMatcher:
    def __init__(self, study: Study, budget_name: str, cell: CellSpec) -> None:
        self.study = study
        self.budget_name = budget_name
        self.cell = cell
        self.method_file = get_method_path(cell.method)

    def select_matches(self, runs: list[StoredRun]) -> list[StoredRun]:
        """Return those of `runs` that the cell asks for, outdated or not. All have its task and method name."""
        matches = [
            run
            for run in runs
            if self._matches_options(run)
            and self._matches_method(run)
            and self._matches_task(run)
            and self._matches_data(run)
        ]
        # Format 1 has only the name of a custom dataset, which is ambiguous if several datasets had it.
        format_1_ids = {run.config.data.id for run in matches if self._has_unlocated_dataset(run) and run.config.data}
        if len(format_1_ids) > 1:
            return [run for run in matches if not self._has_unlocated_dataset(run)]
        return matches

    def list_outdated_reasons(self, run: StoredRun) -> list[str]:
        reasons = list_outdated_reasons(run, self.method_file)
        data = run.config.data
        is_checked = data and data.file_hash and run.results != COMMITTED_RESULTS
        if data and is_checked and self._dataset_hash not in (None, data.file_hash):
            reasons.append(f"dataset {data.name} has changed")
        if self._is_format_1_custom_run(run):
            if self._custom_task is None:
                reasons.append("its environment, whose action bounds must be checked, cannot be created")
            elif self._custom_task.action_ranges:
                reasons.append("actions are now scaled per dimension")
        return reasons

    def uses_mujoco(self, run: StoredRun) -> bool:
        if self._is_format_1_custom_run(run) and self._custom_task:
            return self._custom_task.uses_mujoco
        return run.config.mujoco_version is not None

    def _is_format_1_custom_run(self, run: StoredRun) -> bool:
        return self.cell.custom_task is not None and run.config.task.study_path is None

    @cached_property
    def _custom_task(self) -> CustomTask | None:
        """Creates the environment, because format 1 stores neither its action bounds nor whether it uses MuJoCo."""
        with suppress(SparsebenchError):
            return load_custom_task(self.study, self.cell.task)[0]
        return None

    def _matches_options(self, run: StoredRun) -> bool:
        """The run must have the cell's overrides, and the method's defaults for all other settings."""
        config, budget = run.config, self.cell.budget
        overrides = self.cell.get_settings(config.settings)
        return (
            config.overrides.keys() <= overrides.keys()
            and overrides.items() <= config.requested_settings.items()
            and (config.reward, config.episodes, config.evaluations)
            == (budget.reward, budget.episodes, budget.evaluations)
            and run.record.seed in budget.seeds
        )

    def _matches_method(self, run: StoredRun) -> bool:
        """A user's file matches by its path, or by its content if it was moved or copied."""
        method = run.config.method
        if method.builtin or is_builtin(self.method_file):
            return method.builtin and is_builtin(self.method_file)
        if method.path is None:  # format 1 has only the file's name
            return not self._has_namesake
        if get_method_file(method, run.results) == self.method_file:
            return True
        return not find_edited_method_files(method, self.method_file, require_files=True)

    @cached_property
    def _has_namesake(self) -> bool:
        """Whether another column of the table is a different file with the same name."""
        methods = {
            column.method for column in self.study.get_columns(self.budget_name) if column.method.endswith(".py")
        }
        return sum(get_method_name(method) == self.method_file.stem for method in methods) > 1

    def _matches_task(self, run: StoredRun) -> bool:
        task = run.config.task
        if self.cell.custom_task is None:
            return True
        definition = self.cell.custom_task.to_task_fields()
        if task.study_path is None:  # format 1
            return definition.items() <= task.protocol.items()
        study_directory = self.study.path.resolve().parent
        return task.definition == definition and (
            from_portable_path(task.study_path, run.results).parent == study_directory
            or not find_edited_modules(task.modules, study_directory, require_files=True)
        )

    def _matches_data(self, run: StoredRun) -> bool:
        """A custom dataset matches by its path, or by its content if it was moved or copied."""
        data = run.config.data
        if data is None:
            return True
        if data.source != "custom" or self.cell.source != "custom":
            return data.source == self.cell.source
        if self.cell.dataset is None:
            return False
        # The committed results name their datasets uniquely, and their paths are of another machine.
        if data.path is None or run.results == COMMITTED_RESULTS:
            return data.name in (self.cell.dataset, self._dataset[0] if self._dataset else Path(self.cell.dataset).name)
        return (
            from_portable_path(data.path, run.results) in self._dataset_locations
            or data.file_hash == self._dataset_hash
        )

    @staticmethod
    def _has_unlocated_dataset(run: StoredRun) -> bool:
        data = run.config.data
        return data is not None and data.source == "custom" and data.path is None

    @cached_property
    def _dataset(self) -> tuple[str, Path] | None:
        """The name and path of the cell's custom dataset, if it exists."""
        with suppress(DataError):
            return find_custom_dataset(self.cell.dataset) if self.cell.dataset else None
        return None

    @cached_property
    def _dataset_locations(self) -> list[Path]:
        """A dataset that no longer exists may have been in any of the directories that are searched."""
        if self._dataset:
            return [self._dataset[1]]
        directories = [self.study.path.parent, Path(), get_minari_root()]
        return [(directory / Path(self.cell.dataset or "").expanduser()).resolve() for directory in directories]

    @cached_property
    def _dataset_hash(self) -> str | None:
        return hash_dataset_files(self._dataset[1]) if self._dataset else None
