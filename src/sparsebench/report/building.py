"""Builds a report from a run store, or from a file of scores."""

import math
from dataclasses import replace
from pathlib import Path

from sparsebench.errors import SparsebenchError
from sparsebench.report.claims import compute_verdicts
from sparsebench.report.model import Report, ResultTable, Verdict
from sparsebench.report.other_tables import build_other_tables
from sparsebench.report.scores import read_scores_table
from sparsebench.report.study_tables import RunIndex, build_study_table
from sparsebench.report.summaries import summarise_table
from sparsebench.report.tuning import compare_sweeps
from sparsebench.storage.store import COMMITTED_RESULTS, RunStore
from sparsebench.storage.sweeps import Sweep, read_sweeps
from sparsebench.studies.study import Study

MAX_UNIT_SCALE_SCORE = 2  # imported scores within ± this have an optimum of 1


def read_baseline_runs(studies: list[Study]) -> RunIndex:
    """The committed runs are the baselines of `--add`."""
    return RunIndex(RunStore(COMMITTED_RESULTS).read_runs() if studies[0].added_methods else [])


def _read_sweeps(studies: list[Study], store: RunStore) -> list[Sweep]:
    sweeps = read_sweeps(store.directory)
    if studies[0].added_methods:
        tuned_methods = {sweep.method for sweep in sweeps}
        sweeps += [sweep for sweep in read_sweeps(COMMITTED_RESULTS) if sweep.method not in tuned_methods]
    return sweeps


def _add_summary(table: ResultTable, reference_method: str | None = None) -> ResultTable:
    return replace(table, summary=summarise_table(table, reference_method=reference_method))


def build_report(studies: list[Study], store: RunStore, include_other_runs: bool = False) -> Report:
    """Report each study at every budget that has runs, and always at `standard`, to show what is missing."""
    runs = store.read_runs()
    run_index, baseline_runs = RunIndex(runs), read_baseline_runs(studies)
    tables: list[ResultTable] = []
    verdicts: list[Verdict] = []
    claimed_runs = []
    for study in studies:
        budgets = [name for name, budget in study.config.budgets.items() if store.is_committed or not budget.archived]
        main_budget = "standard" if "standard" in budgets else next(iter(budgets), None)
        reference_method = next((claim.method for claim in study.config.claims), None)
        study_tables = []
        for budget_name in budgets:
            table, table_runs = build_study_table(study, budget_name, store, run_index, baseline_runs)
            claimed_runs += table_runs
            if table.has_runs or budget_name == main_budget:
                study_tables.append(_add_summary(table, reference_method) if study.config.aggregates else table)
        tables += study_tables
        verdicts += compute_verdicts(study, study_tables)

    sweeps = _read_sweeps(studies, store)
    if include_other_runs:
        tables += map(_add_summary, build_other_tables(runs, claimed_runs))
    else:
        tasks = {task for study in studies for name in study.config.budgets for task in study.get_tasks(name)}
        sweeps = [sweep for sweep in sweeps if sweep.task in tasks]
    title = "Committed results" if store.is_committed else "Your runs"
    if studies[0].added_methods:
        title += ", beside the committed baselines"
    return Report(title, tables, verdicts, tuning_comparisons=compare_sweeps(sweeps))


def build_scores_report(path: Path, optimum: float | None) -> Report:
    table = read_scores_table(path)
    if optimum is None:
        scores = [score for cell in table.cells.values() for score in cell.scores.values()]
        optimum = 1.0 if max(map(abs, scores)) <= MAX_UNIT_SCALE_SCORE else 100.0
    if not math.isfinite(optimum):
        raise SparsebenchError(f"--optimum must be finite; got {optimum}")
    return Report("Imported scores", [replace(table, summary=summarise_table(table, optimum))])
