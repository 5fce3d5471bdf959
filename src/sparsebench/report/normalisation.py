"""Score normalisation: each task's reference scores map to 0 and 100 points, which makes tasks comparable."""

from statistics import fmean

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.report.model import TableCell
from sparsebench.tasks import get_task, list_tasks

DEFAULT_REFERENCE_SCORES = (0.0, 100.0)  # of a custom task, whose score is a success rate
MAX_POINTS = 150  # above every published Adroit score


def get_reference_scores(task: str) -> tuple[float, float]:
    """Return the scores that map to 0 and 100 points."""
    return get_task(task).reference_scores if task in list_tasks() else DEFAULT_REFERENCE_SCORES


def compute_normalised_returns(cell: TableCell) -> list[float]:
    """Return each seed's mean dense return on D4RL's scale, if the cell has scores and its task has that scale."""
    reference_returns = get_task(cell.task_name).reference_returns if cell.task_name in list_tasks() else None
    if not (cell.scores and reference_returns):
        return []
    low, high = reference_returns
    return [100 * (fmean(record.returns) - low) / (high - low) for record in cell.records if record.returns]


def normalise_scores(task: str, scores: object) -> Array:
    low, high = get_reference_scores(task)
    return (np.asarray(scores, float) - low) * (100 / (high - low))


def get_score_cap(task: str) -> float:
    """Return the most points that a run counts for in a verdict."""
    return 100 if task not in list_tasks() or "%" in get_task(task).metric else MAX_POINTS


def normalise_and_cap_scores(task: str, scores: object) -> Array:
    """The limits keep one task from outweighing the others."""
    return normalise_scores(task, scores).clip(0, get_score_cap(task))
