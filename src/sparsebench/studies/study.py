"""Loads and validates a study file, and lists the cells of its table at a budget."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from sparsebench.errors import SparsebenchError, make_unknown_name_error, validate_names
from sparsebench.files import PathLike, get_resource_directory, to_unique_list
from sparsebench.methods.discovery import resolve_method_reference
from sparsebench.studies.decoding import decode_study, resolve_claim_labels
from sparsebench.studies.schema import Budget, Claim, StudyConfig, expand_grids, merge_shared_settings
from sparsebench.tasks.custom import CustomTaskConfig

STUDIES_DIRECTORY = get_resource_directory("benchmarks")
CUSTOM_TASK_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # it becomes a directory


def get_method_name(method: str) -> str:
    """Return the name that records give a method's name or path."""
    return Path(method).stem if method.endswith(".py") else method


class Column(NamedTuple):
    label: str
    method: str  # a name, or a path as the study file has it
    settings: dict[str, Any]  # apart from the budget's `settings.all`


@dataclass(frozen=True, kw_only=True)
class CellSpec:
    """What one cell of a study asks for. The runner trains this, and the report selects the runs that match it."""

    task: str
    label: str
    method: str  # a name or a path, as a command takes it
    task_reference: str  # as a command takes it
    custom_task: CustomTaskConfig | None
    source: str
    dataset: str | None  # as a command takes it
    budget: Budget
    column_settings: dict[str, Any]

    def get_settings(self, setting_names: Collection[str]) -> dict[str, Any]:
        """Return the overrides for a method that declares `setting_names`."""
        shared_settings = self.budget.settings.get("all", {})
        return {name: value for name, value in shared_settings.items() if name in setting_names} | self.column_settings


def list_studies() -> list[str]:
    """Return the names of the built-in studies."""
    return sorted(path.stem for path in STUDIES_DIRECTORY.glob("*.toml"))


def _is_file_reference(reference: str) -> bool:
    return reference.lower().endswith(".toml")


@dataclass(frozen=True)
class Study:
    reference: str  # a name or a path, as the user gave it
    path: Path
    config: StudyConfig
    added_methods: tuple[str, ...] = ()  # from `--add`, as the user gave them

    @classmethod
    def load(cls, study: PathLike) -> Study:
        reference = os.fspath(study)
        if not _is_file_reference(reference) and reference not in list_studies():
            raise make_unknown_name_error("study", reference, list_studies())
        path = Path(reference) if _is_file_reference(reference) else STUDIES_DIRECTORY / f"{reference}.toml"
        try:
            loaded = cls(
                reference, path, merge_shared_settings(expand_grids(decode_study(path)))
            )._with_resolved_claims()
            loaded._validate()
        except (OSError, SparsebenchError) as error:
            raise SparsebenchError(f"study file {path}: {error}") from error
        return loaded

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def is_builtin(self) -> bool:
        return self.path.resolve().parent == STUDIES_DIRECTORY

    def get_tasks(self, budget_name: str) -> list[str]:
        tasks = self.config.budgets[budget_name].tasks
        return self.config.tasks if tasks is None else tasks

    def get_columns(self, budget_name: str) -> list[Column]:
        budget = self.config.budgets[budget_name]
        columns = []
        for label in self.config.methods if budget.methods is None else budget.methods:
            settings = dict(self.config.variants.get(label, {"method": label}))
            if not isinstance(method := settings.pop("method", None), str):
                raise SparsebenchError(f"variants.{label!r} must have a method")
            settings = budget.settings.get(get_method_name(method), {}) | settings
            columns.append(Column(get_method_name(label), method, settings))
        return columns

    def get_cells(self, budget_name: str) -> list[CellSpec]:
        """Return the cells row by row."""
        budget, columns = self.config.budgets[budget_name], self.get_columns(budget_name)
        cells = []
        for task in self.get_tasks(budget_name):
            custom_task = self.config.new_tasks.get(task)
            dataset = budget.datasets.get(task, custom_task.dataset if custom_task else None)
            cells += [
                CellSpec(
                    task=task,
                    label=column.label,
                    method=self.resolve_path(column.method) if column.method.endswith(".py") else column.method,
                    task_reference=f"{self._get_file_reference()}:{task}" if custom_task else task,
                    custom_task=custom_task,
                    source="custom" if custom_task else budget.sources.get(task, budget.source),
                    dataset=self.resolve_path(dataset) if dataset else None,
                    budget=budget,
                    column_settings=column.settings,
                )
                for column in columns
            ]
        return cells

    def _get_file_reference(self) -> str:
        return self.reference if _is_file_reference(self.reference) else str(self.path)

    def resolve_path(self, path: str) -> str:
        """Return `path` relative to the study file if it exists there, else as it is."""
        resolved = self.path.parent / path
        return str(resolved) if resolved.exists() else path

    def with_added_methods(self, methods: Sequence[str]) -> Study:
        """Return the study with a column for each of `methods`, and the claim that it beats the other columns."""
        config = self.config
        baselines = list(dict.fromkeys(column.label for name in config.budgets for column in self.get_columns(name)))
        names = [get_method_name(method) for method in methods]
        for index, name in enumerate(names):
            if name in baselines or name in names[:index]:
                raise SparsebenchError(f"study {self.reference} already has a method called {name}")
        labels = [str(Path(method).absolute()) if method.endswith(".py") else method for method in methods]
        config = replace(
            config,
            methods=config.methods + labels,
            claims=config.claims + [Claim(f"{name} beats {{}}", name, baselines) for name in names],
            budgets={
                name: budget if budget.methods is None else replace(budget, methods=budget.methods + labels)
                for name, budget in config.budgets.items()
            },
        )
        return Study(self.reference, self.path, config, tuple(methods))

    def _with_resolved_claims(self) -> Study:
        labels = {column.label for name in self.config.budgets for column in self.get_columns(name)}
        claims = [resolve_claim_labels(claim, labels) for claim in self.config.claims]
        return Study(self.reference, self.path, replace(self.config, claims=claims))

    def _validate(self) -> None:
        all_labels, all_tasks = set(), set()
        for name, budget in self.config.budgets.items():
            columns, tasks = self.get_columns(name), self.get_tasks(name)
            labels = [column.label for column in columns]
            for field, names in ("methods", labels), ("tasks", tasks):
                if not names or len(set(names)) < len(names):
                    raise SparsebenchError(f"budgets.{name}.{field} must be non-empty and unique; got {names!r}")
            if not name.replace("-", "_").isidentifier():
                raise SparsebenchError(f"a budget's name must be one word; got {name!r}")
            if not budget.seeds:
                raise SparsebenchError(f"budgets.{name}.seeds must have at least one seed")
            validate_names("method", budget.settings, {"all", *(get_method_name(column.method) for column in columns)})
            validate_names("task", [*budget.sources, *budget.datasets, *budget.notes], tasks)
            all_labels.update(labels)
            all_tasks.update(tasks)
        for name in self.config.new_tasks:
            if not CUSTOM_TASK_NAME.fullmatch(name):
                raise SparsebenchError(f"a key of new_tasks must be a plain name such as mine/reach; got {name!r}")
        for claim in self.config.claims:
            validate_names("method", [claim.method, *claim.against], all_labels)
            validate_names("task", claim.tasks or [], all_tasks)


def load_studies(studies: PathLike | Iterable[PathLike], add: PathLike | Iterable[PathLike] = ()) -> list[Study]:
    """Load `studies`, or every built-in one if it is empty, with a column for each method in `add`."""
    references = to_unique_list(studies)
    methods = [resolve_method_reference(method) for method in to_unique_list(add)]
    loaded = [Study.load(reference).with_added_methods(methods) for reference in references or list_studies()]
    if len({study.name for study in loaded}) < len(loaded):
        raise SparsebenchError("two studies have the same file name, so their tables would overwrite each other")
    return loaded if references else sorted(loaded, key=lambda study: study.config.position)
