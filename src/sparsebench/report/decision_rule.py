"""The interval that decides a claim, from each task's normalised scores. docs/reports.md explains the rule."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.special

from sparsebench.contract.data import Array
from sparsebench.report.model import ClaimOutcome, Estimate
from sparsebench.report.statistics import TaskScores

MIN_SEED_COUNT = 3  # with two seeds each, the scores of equal methods are fully separated with probability 1/6
ERROR_RATE = 0.05
CANDIDATE_SEED_COUNTS = (3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100, 200, 500, 1000)


class Samples(NamedTuple):
    """Arrays of shape (2, tasks): the method's row, then the baseline's."""

    means: Array
    variances: Array
    seed_counts: Array

    @classmethod
    def of(cls, method_scores: TaskScores, baseline_scores: TaskScores) -> Samples:
        rows = [
            [(scores.mean(), scores.var(ddof=min(len(scores) - 1, 1)), len(scores)) for scores in task_scores]
            for task_scores in (method_scores, baseline_scores)
        ]
        return cls(*np.moveaxis(np.array(rows), -1, 0))

    def select_tasks(self, indices: list[int]) -> Samples:
        return Samples(*(array[:, indices] for array in self))


@dataclass(frozen=True)
class DecisionRule:
    relation: str = "beats"
    margin: float = 0
    claim_count: int = 1  # the claims that share `ERROR_RATE` (Bonferroni's correction)
    max_effect: float = math.inf  # the largest possible difference of scores
    allows_collapse: bool = True

    def compute_effect(self, samples: Samples) -> Estimate:
        """Return the mean over tasks of the difference in means, with Welch's interval.

        With `allows_collapse`, each bound allows for one unseen run that scores 0, of the method that it favours. A few
        seeds can all miss a rare collapse, and then their variance does not show it.
        """
        means = samples.means.mean(axis=1)
        effect = float(means[0] - means[1])
        if samples.seed_counts.min() < 2:
            return Estimate(effect)
        variances = samples.variances / samples.seed_counts / samples.means.shape[1] ** 2
        variance = variances.sum()
        degrees_of_freedom = np.sum(samples.seed_counts - 1)
        if variance:
            degrees_of_freedom = 1 / np.sum((variances / variance) ** 2 / (samples.seed_counts - 1))
        quantile = scipy.special.stdtrit(degrees_of_freedom, 1 - ERROR_RATE / 2 / self.claim_count)
        allowances = self.allows_collapse * np.maximum(means, 0) / (samples.seed_counts.sum(axis=1) + 1)
        below, above = allowances + quantile * np.sqrt(variance + allowances**2)
        return Estimate(effect, *np.clip([effect - below, effect + above], -self.max_effect, self.max_effect).tolist())

    def decide(self, samples: Samples) -> tuple[ClaimOutcome, Estimate]:
        """The claim is supported if the interval is inside the claimed range, and contradicted if entirely outside."""
        effect = self.compute_effect(samples)
        if effect.low is None or effect.high is None or samples.seed_counts.min() < MIN_SEED_COUNT:
            return "inconclusive", effect
        lower_bound = 0 if self.relation == "beats" else -self.margin
        upper_bound = self.margin if self.relation == "equals" else math.inf
        if lower_bound < effect.low and effect.high < upper_bound:
            return "supported", effect
        if effect.high < lower_bound or effect.low > upper_bound:
            return "contradicted", effect
        return "inconclusive", effect
