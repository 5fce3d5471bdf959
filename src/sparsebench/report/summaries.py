"""Computes a table's statistics across tasks."""

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.report import statistics
from sparsebench.report.model import ResultTable, TableCell, TableSummary
from sparsebench.report.normalisation import get_reference_scores, normalise_scores

THRESHOLD_COUNT = 51
THRESHOLD_PADDING = 0.02  # as a fraction of the score range
NORMALISED_UNIT = "points, where 100 is each task's reference score"


def summarise_table(
    table: ResultTable, optimum: float | None = None, reference_method: str | None = None
) -> TableSummary | None:
    """Return the summary, or None if the methods that have scores share no task.

    Args:
        table: the table to summarise.
        optimum: the target of the optimality gap. If it is given, scores are not normalised.
        reference_method: the method that the others are compared with; by default the one with the highest IQM.
    """
    comparable_methods = {task: _list_comparable_methods(table, task) for task in table.tasks}
    methods = [method for method in table.methods if any(method in names for names in comparable_methods.values())]
    tasks = [task for task in table.tasks if comparable_methods[task] == methods]
    if not methods or not tasks:
        return None
    reference_scores = {get_reference_scores(table.cells[task, methods[0]].task_name) for task in tasks}
    is_normalised = optimum is None and len(reference_scores) > 1
    if optimum is None:
        optimum = 100.0 if is_normalised else reference_scores.pop()[1]

    def to_summary_unit(cell: TableCell, values: object) -> Array:
        return normalise_scores(cell.task_name, values) if is_normalised else np.asarray(values, float)

    # Tasks and scores are sorted, so that the resamples do not depend on the order of records or rows.
    cells_by_method = {method: [table.cells[task, method] for task in sorted(tasks)] for method in methods}
    scores = {
        method: [to_summary_unit(cell, sorted(cell.scores.values())) for cell in cells]
        for method, cells in cells_by_method.items()
    }
    aggregates = {method: statistics.compute_aggregates(scores[method], optimum) for method in methods}
    thresholds = _make_thresholds(np.concatenate([sample for method in methods for sample in scores[method]]))
    if reference_method is None or reference_method not in methods:
        reference_method = max(methods, key=lambda method: aggregates[method]["iqm"].value)

    iqm_curves = {}
    for method, cells in cells_by_method.items():
        curve_lengths = {len(record.curve) for cell in cells for record in cell.records}
        if len(curve_lengths) == 1 and curve_lengths.pop() > 1:
            curves = [to_summary_unit(cell, _get_learning_curves(cell)).T for cell in cells]
            iqm_curves[method] = statistics.compute_iqm_curve(curves)
    return TableSummary(
        tasks=tasks,
        unit=NORMALISED_UNIT if is_normalised else table.metric,
        optimum=optimum,
        aggregates=aggregates,
        thresholds=thresholds.tolist(),
        performance_profiles={
            method: statistics.compute_performance_profile(scores[method], thresholds) for method in methods
        },
        reference_method=reference_method,
        improvement_probabilities={
            method: statistics.compute_improvement_probability(scores[reference_method], scores[method])
            for method in methods
            if method != reference_method
        },
        iqm_curves=iqm_curves,
    )


def _list_comparable_methods(table: ResultTable, task: str) -> list[str]:
    """Return the largest set of methods whose scores on `task` have the same conditions."""
    cells = [cell for method in table.methods if (cell := table.cells[task, method]).scores]
    unmarked_cells = [cell for cell in cells if not cell.has_other_conditions]
    marked_cells = [cell for cell in cells if cell.has_other_conditions]
    groups = [[cell for cell in marked_cells if cell.conditions == other.conditions] for other in marked_cells]
    return [cell.method for cell in max([unmarked_cells, *groups], key=len)]


def _make_thresholds(run_scores: Array) -> Array:
    low = min(run_scores.min(), 0)
    high = run_scores.max()
    padding = THRESHOLD_PADDING * (high - low or 1)
    return np.linspace(low - padding, high + padding, THRESHOLD_COUNT)


def _get_learning_curves(cell: TableCell) -> list[list[float]]:
    return [[point.score for point in record.curve] for record in cell.records]
