"""rliable's statistics (Agarwal et al., 2021) with stratified bootstrap intervals.

SciPy resamples the seeds within each task, in batches of resamples. Every call seeds its own random number
generator, so an interval does not depend on which other methods are in the report.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.stats
from numpy.typing import ArrayLike
from rliable import metrics

from sparsebench.contract.data import Array
from sparsebench.report.model import Estimate

AGGREGATE_METRICS = ("iqm", "mean", "median", "optimality_gap")
AGGREGATE_RESAMPLE_COUNT = 50_000
CURVE_RESAMPLE_COUNT = 2000  # for performance profiles, the probability of improvement and IQM curves, as in rliable
VALUES_PER_BATCH = 250_000  # small enough for a batch of resamples to fit in the CPU cache
MIN_BATCH_SIZE = 100

TaskScores = Sequence[Array]  # one array per task, with seeds on the last axis


def _bootstrap_estimates(
    point_estimates: ArrayLike, scores: TaskScores, statistic: Callable[[TaskScores], Array], resample_count: int
) -> list[Estimate]:
    """Attach the percentile intervals of `statistic` to `point_estimates`, unless a task has only one seed."""
    values = np.ravel(point_estimates)
    if min(sample.shape[-1] for sample in scores) < 2:
        return [Estimate(float(value)) for value in values]
    interval = scipy.stats.bootstrap(
        scores,
        lambda *resampled_scores, axis: statistic(resampled_scores),
        n_resamples=resample_count,
        batch=max(VALUES_PER_BATCH // sum(sample.size for sample in scores), MIN_BATCH_SIZE),
        vectorized=True,
        axis=-1,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    # Rounded, so that a bound such as 93.35 prints the same regardless of the CPU's summation order.
    lows, highs = np.round(interval, 10).reshape(2, -1)
    return [Estimate(*map(float, fields)) for fields in zip(values, lows, highs, strict=True)]


def _compute_iqm(scores: TaskScores) -> Array:
    sorted_scores = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    run_count = sorted_scores.shape[-1]
    trim_count = run_count // 4
    return np.asarray(sorted_scores[..., trim_count : run_count - trim_count].mean(axis=-1))


def compute_aggregates(scores: TaskScores, optimum: float) -> dict[str, Estimate]:
    """Return the mean and median of the task means, and the IQM and the gap to `optimum` over all runs."""

    def compute_statistic(samples: TaskScores) -> Array:
        means = [sample @ np.full(sample.shape[-1], 1 / sample.shape[-1]) for sample in samples]
        sorted_means = np.sort(np.stack(means, axis=-1))
        median = (sorted_means[..., len(samples) // 2] + sorted_means[..., (len(samples) - 1) // 2]) / 2
        optimality_gap = optimum - np.minimum(np.concatenate(samples, axis=-1), optimum).mean(axis=-1)
        return np.stack([_compute_iqm(samples), sorted_means.mean(axis=-1), median, optimality_gap])

    run_scores = np.concatenate(scores)
    task_means = np.array([[sample.mean() for sample in scores]])
    point_estimates = [
        metrics.aggregate_iqm(run_scores),
        metrics.aggregate_mean(task_means),
        metrics.aggregate_median(task_means),
        metrics.aggregate_optimality_gap(run_scores, optimum),
    ]
    estimates = _bootstrap_estimates(point_estimates, scores, compute_statistic, AGGREGATE_RESAMPLE_COUNT)
    return dict(zip(AGGREGATE_METRICS, estimates, strict=True))


def compute_performance_profile(scores: TaskScores, thresholds: Array) -> list[Estimate]:
    """Return the fraction of runs above each threshold."""

    def compute_statistic(samples: TaskScores) -> Array:
        run_scores = np.concatenate(samples, axis=-1)
        counts = [np.count_nonzero(run_scores > threshold, axis=-1) for threshold in thresholds]
        return np.stack(counts) / run_scores.shape[-1]

    return _bootstrap_estimates(compute_statistic(scores), scores, compute_statistic, CURVE_RESAMPLE_COUNT)


def _compute_win_probability(first: Array, second: Array) -> Array:
    """Return the Mann-Whitney U statistic of `first`, divided by the number of pairs."""
    first_ranks = scipy.stats.rankdata(np.concatenate([first, second], axis=-1), axis=-1)[..., : first.shape[-1]]
    return np.asarray((first_ranks.mean(axis=-1) - (first.shape[-1] + 1) / 2) / second.shape[-1])


def compute_improvement_probability(first: TaskScores, second: TaskScores) -> Estimate:
    """Return the probability that a run of `first` beats a run of `second` on a random task. A tie counts half."""
    task_count = len(first)

    def compute_statistic(samples: TaskScores) -> Array:
        probabilities = map(_compute_win_probability, samples[:task_count], samples[task_count:], strict=True)
        return np.asarray(np.mean(list(probabilities), axis=0))

    scores = [*first, *second]
    return _bootstrap_estimates(compute_statistic(scores), scores, compute_statistic, CURVE_RESAMPLE_COUNT)[0]


def compute_iqm_curve(curves: TaskScores) -> list[Estimate]:
    """Return the IQM at each point of the learning curves. Each task's array has shape (points, seeds)."""
    return _bootstrap_estimates(_compute_iqm(curves), curves, _compute_iqm, CURVE_RESAMPLE_COUNT)
