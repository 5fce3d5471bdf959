"""The schema of a study file: the methods and tasks of one table, its budgets, and the claims that it tests."""

import json
import math
from collections.abc import Mapping
from itertools import product
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from sparsebench.contract.data import Precision
from sparsebench.errors import SparsebenchError
from sparsebench.tasks.custom import CustomTaskConfig

MAX_GRID_SIZE = 1000


class Budget(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    seeds: list[int]
    episodes: int
    source: str = "bundled"
    evaluations: int = 4
    reward: str = "sparse"
    precision: Precision | None = None  # unless the command gives one
    tasks: list[str] | None = None  # replaces the study's
    methods: list[str] | None = None  # replaces the study's
    sources: dict[str, str] = {}  # by task; replaces `source`
    datasets: dict[str, str] = {}  # by task, for the custom source; relative to the study file
    notes: dict[str, str] = {}  # by task; printed under the table
    settings: dict[str, dict[str, Any]] = {}  # by method; those under "all" apply to every method that has them
    comparable: bool = False  # whether it follows the protocol of the study's `published` source
    archived: bool = False  # whether only the report of the committed results shows it


class Claim(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`method` beats, matches or equals each baseline in `against`, whose name replaces `{}` in `text`."""

    text: str
    method: str
    against: Annotated[list[str], msgspec.Meta(min_length=1)]
    relation: Literal["beats", "matches", "equals"] = "beats"
    margin: Annotated[float, msgspec.Meta(gt=0, le=100)] = 5.0  # the normalised difference that counts as none
    per_task: bool = True  # whether `equals` must hold on every task, or only for the mean over tasks
    tasks: list[str] | None = None  # replaces the study's


class StudyConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    methods: list[str]  # the columns: names, files, or keys of `variants` and `grids`
    tasks: list[str]
    budgets: Annotated[dict[str, Budget], msgspec.Meta(min_length=1)]  # in order of increasing cost
    settings: dict[str, dict[str, Any]] = {}  # as in a budget, whose own take precedence
    variants: dict[str, dict[str, Any]] = {}  # a `method`, and the settings of this column
    grids: dict[str, dict[str, Any]] = {}  # a `method`, and for each setting the values to combine
    new_tasks: dict[str, CustomTaskConfig] = {}
    claims: list[Claim] = []
    published: str | None = None  # the source in published.csv to show beside the measurements
    caveat: str | None = None  # what differs from the paper at every budget
    methods_as_rows: bool = False
    aggregates: bool = True  # and their figures
    position: int = 0  # in a report of all studies


def format_setting_value(value: Any) -> str:
    """Format a setting's value as `--set` parses it."""
    if isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, str | int | float) else json.dumps(value)


def format_settings(settings: Mapping[str, Any]) -> str:
    """Return space-separated `name=value` pairs, as `--set` takes them."""
    return " ".join(f"{name}={format_setting_value(value)}" for name, value in settings.items())


def _expand_grid(name: str, grid: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return a variant for each combination. Its label has values in place of `{setting}` in `name`, or appended."""
    axes = {setting: values for setting, values in grid.items() if isinstance(values, list)}
    if not 1 <= (size := math.prod(map(len, axes.values()))) <= MAX_GRID_SIZE:
        raise SparsebenchError(f"grids.{name!r} must have from 1 to {MAX_GRID_SIZE} combinations; got {size}")
    variants = {}
    for values in product(*axes.values()):
        label = name
        overrides = dict(zip(axes, values, strict=True))
        for setting, value in overrides.items():
            placeholder, text = f"{{{setting}}}", format_setting_value(value)
            label = label.replace(placeholder, text) if placeholder in name else f"{label} {setting}={text}"
        variants[label] = grid | overrides
    return variants


def merge_shared_settings(config: StudyConfig) -> StudyConfig:
    """Return `config` with its `settings` moved into each budget that runs their method."""

    def merge_settings(budget: Budget) -> Budget:
        names = [name for name in config.settings if name not in config.methods or name in (budget.methods or [name])]
        merged = {name: config.settings[name] | budget.settings.get(name, {}) for name in names}
        return replace(budget, settings=budget.settings | merged)

    return replace(
        config, settings={}, budgets={name: merge_settings(budget) for name, budget in config.budgets.items()}
    )


def expand_grids(config: StudyConfig) -> StudyConfig:
    """Return `config` with each grid replaced by its variants."""
    grids = {name: _expand_grid(name, grid) for name, grid in config.grids.items()}
    variants = dict(config.variants)
    for grid_variants in grids.values():
        for label, variant in grid_variants.items():
            if variants.setdefault(label, variant) != variant:
                raise SparsebenchError(f"two variants are called {label!r}")

    def expand_labels(names: list[str]) -> list[str]:
        return [label for name in names for label in grids.get(name, [name])]

    return replace(
        config,
        grids={},
        variants=variants,
        methods=expand_labels(config.methods),
        claims=[replace(claim, against=expand_labels(claim.against)) for claim in config.claims],
        budgets={
            name: replace(budget, methods=expand_labels(budget.methods)) if budget.methods else budget
            for name, budget in config.budgets.items()
        },
    )
