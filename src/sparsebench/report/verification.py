"""Compares a retrained run with its stored record."""

import math
from statistics import stdev
from typing import Literal

import scipy.special

from sparsebench.report.decision_rule import ERROR_RATE
from sparsebench.storage.records import Record

VerificationOutcome = Literal["identical", "within seed noise", "different"]


def compare_records(
    stored: Record, retrained: Record, other_scores: list[float], run_count: int
) -> tuple[VerificationOutcome, str]:
    """Return the outcome and its reason. Another processor rounds differently, which has the effect of a new seed.

    Args:
        other_scores: of the other seeds of the stored configuration. The stored score cannot widen its own tolerance.
        run_count: the number of runs that are verified together, which share the error rate.
    """
    if retrained.score is None or stored.score is None:
        return "different", retrained.failure_message
    if (stored.returns, stored.successes) == (retrained.returns, retrained.successes):
        if math.isclose(stored.score, retrained.score, abs_tol=1e-9):
            return "identical", "every episode has the same return"
        return "different", "the episode returns are identical, but the stored score differs from the retrained score"
    if len(other_scores) < 2:
        return "different", "the episodes differ, and seed noise is unknown without two other seeds beside the record"
    std = stdev(other_scores)
    if "%" in stored.metric:  # seeds that agree by chance must not make one episode a difference
        std = max(std, 100 / stored.episodes)
    tolerance = scipy.special.stdtrit(len(other_scores) - 1, 1 - ERROR_RATE / 2 / run_count) * math.sqrt(2) * std
    is_within_noise = abs(stored.score - retrained.score) <= tolerance
    return "within seed noise" if is_within_noise else "different", f"the tolerance is {tolerance:.3g}"
