"""The data model of a report, independent of the output format."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

from sparsebench.storage.config import Conditions
from sparsebench.storage.records import Record
from sparsebench.storage.sweeps import Sweep

MIN_IMPROVEMENT_FRACTION = 0.05  # of a learning curve's largest absolute score

CellKey = tuple[str, str]  # task, method
CellStatus = Literal["ok", "failed", "missing", "outdated", "not applicable"]
ClaimOutcome = Literal["supported", "contradicted", "inconclusive", "not run"]
AgreementOutcome = Literal["identical", "within seed noise", "different", "too few seeds", "not comparable"]


class Estimate(NamedTuple):
    """A point estimate with its 95% confidence interval. `low` and `high` are None for a single seed."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class TableCell:
    """The runs of one method on one task."""

    task: str
    method: str
    status: CellStatus
    # By seed. Empty unless `status` is "ok", because a mean over the successful seeds alone would be biased.
    scores: dict[Any, float] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    command: str | None = None  # the shell command that trains the cell's runs
    notes: list[str] = field(default_factory=list)
    needs_download: bool = False  # the cell is missing, and no run in its row has read the official dataset
    has_other_conditions: bool = False  # its MuJoCo version, protocol or data differs from the newest in its row
    reference_task: str | None = None  # the task's name, if `task` is a longer row label

    @classmethod
    def from_records(
        cls, task: str, method: str, records: list[Record], expected_seed_count: int, command: str | None = None
    ) -> TableCell:
        if reasons := [record.error for record in records if record.status == "not applicable"]:
            return cls(task, method, "not applicable", notes=[f"n/a, {reasons[0]}"])
        notes = records[0].notes if records else []
        if any(record.status == "failed" for record in records):
            return cls(task, method, "failed", records=records, command=command, notes=notes)
        if len(records) < expected_seed_count:
            return cls(task, method, "missing", records=records, command=command, notes=notes)
        scores = {record.seed: record.score or 0.0 for record in records}
        return cls(task, method, "ok", scores=scores, records=records, command=command, notes=notes)

    @property
    def task_name(self) -> str:
        return self.reference_task or self.task

    @property
    def conditions(self) -> Conditions | None:
        """None unless the cell is a result of stored runs."""
        return self.records[0].config.conditions if self.records and self.status in ("ok", "failed") else None

    @property
    def needs_training(self) -> bool:
        return self.status in ("missing", "outdated") or self.has_other_conditions

    def is_comparable(self, other: TableCell) -> bool:
        conditions, other_conditions = self.conditions, other.conditions
        return conditions is None or other_conditions is None or conditions.is_comparable(other_conditions)

    @property
    def mean(self) -> float | None:
        return fmean(self.scores.values()) if self.scores else None

    @property
    def std(self) -> float | None:
        return stdev(self.scores.values()) if len(self.scores) > 1 else None

    @property
    def is_still_improving(self) -> bool:
        """Whether every seed improved in the last quarter of its run, on average by `MIN_IMPROVEMENT_FRACTION`."""
        curves = [[point.score for point in record.curve] for record in self.records]
        if self.status != "ok" or not curves or len(curves[0]) < 2:
            return False
        window_size = max(len(curves[0]) // 4, 1)
        gains = [fmean(curve[-window_size:]) - fmean(curve[-2 * window_size : -window_size]) for curve in curves]
        score_scale = fmean(max(map(abs, curve)) for curve in curves)
        return min(gains) > 0 and fmean(gains) > MIN_IMPROVEMENT_FRACTION * score_scale


def index_cells(cells: Iterable[TableCell]) -> dict[CellKey, TableCell]:
    return {(cell.task, cell.method): cell for cell in cells}


@dataclass
class TableSummary:
    """Statistics over the tasks on which all of a table's methods have a score. The dictionaries are by method."""

    tasks: list[str]
    unit: str
    optimum: float
    aggregates: dict[str, dict[str, Estimate]]  # by method, then metric
    thresholds: list[float]
    performance_profiles: dict[str, list[Estimate]]  # one estimate per threshold
    reference_method: str
    improvement_probabilities: dict[str, Estimate]  # that a run of `reference_method` beats a run of the method
    iqm_curves: dict[str, list[Estimate]]  # at equally spaced fractions of the method's run


@dataclass
class ResultTable:
    name: str  # the stem of its files, and its `group` in JSON and CSV
    title: str
    metric: str
    cells: dict[CellKey, TableCell]  # one for every task and method, in display order
    notes: list[str] = field(default_factory=list)
    budget: str | None = None
    fill_commands: list[str] = field(default_factory=list)  # shell commands for the cells that need training
    published: dict[CellKey, tuple[float, float | None]] = field(default_factory=dict)  # mean and std
    methods_as_rows: bool = False
    summary: TableSummary | None = None

    @property
    def heading(self) -> str:
        return f"{self.title}, {self.budget} budget" if self.budget else self.title

    @property
    def has_runs(self) -> bool:
        return any(cell.records or cell.scores for cell in self.cells.values())

    @cached_property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(task for task, _ in self.cells))

    @cached_property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(method for _, method in self.cells))


class Verdict(NamedTuple):
    """The result of testing a claim against one baseline."""

    study: str
    claim: str
    outcome: ClaimOutcome
    basis: str  # the numbers of tasks and seeds, or the reason why there is no effect
    effect: Estimate | None = None  # in normalised points
    budget: str | None = None
    table_name: str | None = None
    is_added: bool = False  # the claim is that of a method from `--add`


class CellAgreement(NamedTuple):
    """The comparison of a cell of the user's runs with the same cell of the committed results."""

    table: ResultTable  # the one that holds `user_cell`
    user_cell: TableCell
    committed_cell: TableCell
    outcome: AgreementOutcome


@dataclass
class TuningComparison:
    """The sweeps on one task, dataset and reward. The dictionaries are by method label."""

    name: str  # the stem of its files, and its `group` in JSON and CSV
    task: str
    description: str
    sweeps: dict[str, Sweep]
    curves: dict[str, list[Estimate]]  # the score of the policy that is selected after 1, 2, ... episodes

    @property
    def heading(self) -> str:
        return f"Tuning on {self.task}"

    @property
    def metric(self) -> str:
        return next(iter(self.sweeps.values())).metric


ReportSection = ResultTable | TuningComparison


@dataclass
class Report:
    title: str
    tables: list[ResultTable]
    verdicts: list[Verdict] = field(default_factory=list)
    agreement: list[CellAgreement] = field(default_factory=list)
    tuning_comparisons: list[TuningComparison] = field(default_factory=list)
    output_directory: Path | None = None  # set by `write_report`

    @property
    def sections(self) -> list[ReportSection]:
        return [*self.tables, *self.tuning_comparisons]

    @property
    def verdicts_by_study(self) -> list[tuple[str, list[Verdict]]]:
        return [(study, list(group)) for study, group in groupby(self.verdicts, lambda verdict: verdict.study)]
