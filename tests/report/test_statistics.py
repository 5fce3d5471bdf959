"""The statistics compared with rliable and SciPy, and the simulated error rate of verdicts."""

from unittest.mock import patch

import numpy as np
import pytest

from sparsebench.report import statistics

# rliable's bootstrap needs arch 7, which calls a private decorator with its signature from before pandas 3.
with patch("pandas.util._decorators.deprecate_kwarg", lambda *_, **__: lambda function: function):
    from rliable import library, metrics

FIRST, SECOND = np.random.default_rng(0).gamma(3, [[[20]], [[17]]], (2, 5, 7)).round()  # seeds x tasks, with ties


@pytest.fixture(autouse=True)
def seed_rliable():
    np.random.seed(0)  # rliable ignores its `random_state` argument


def assert_estimates_match(actual, expected_values, expected_bounds, tolerance):
    np.testing.assert_allclose([estimate.value for estimate in actual], np.ravel(expected_values), atol=1e-12)
    actual_bounds = [(estimate.low, estimate.high) for estimate in actual]
    np.testing.assert_allclose(actual_bounds, np.reshape(expected_bounds, (2, -1)).T, atol=tolerance)


@pytest.mark.parametrize("task_count", [6, 7])
def test_aggregates_match_rliable(task_count):
    def compute_rliable_aggregates(scores):
        averages = [metrics.aggregate_iqm(scores), metrics.aggregate_mean(scores), metrics.aggregate_median(scores)]
        return np.array([*averages, metrics.aggregate_optimality_gap(scores, 100)])

    scores = FIRST[:, :task_count]
    values, bounds = library.get_interval_estimates({"a": scores}, compute_rliable_aggregates, reps=5000)
    actual = statistics.compute_aggregates(list(scores.T), 100).values()
    assert_estimates_match(actual, values["a"], bounds["a"], tolerance=1.0)  # the intervals are about 20 wide


def test_performance_profile_matches_rliable():
    thresholds = np.linspace(0, 150, 16)
    values, bounds = library.create_performance_profile({"a": FIRST}, thresholds, reps=2000)
    actual = statistics.compute_performance_profile(list(FIRST.T), thresholds)
    assert_estimates_match(actual, values["a"], bounds["a"], tolerance=1.01 / FIRST.size)


def test_improvement_probability_matches_rliable():
    pair = {"a": (FIRST[:, :3], SECOND[:4, :3])}
    values, bounds = library.get_interval_estimates(pair, metrics.probability_of_improvement, reps=1000)
    actual = [statistics.compute_improvement_probability(*(list(scores.T) for scores in pair["a"]))]
    assert_estimates_match(actual, values["a"], bounds["a"], tolerance=0.035)


def test_iqm_curve_matches_rliable():
    curves = np.stack([SECOND, FIRST], axis=-1)  # seeds x tasks x points
    values, bounds = library.get_interval_estimates(
        {"a": curves}, lambda runs: np.array([metrics.aggregate_iqm(runs[..., point]) for point in (0, 1)]), reps=2000
    )
    actual = statistics.compute_iqm_curve(list(curves.transpose(1, 2, 0)))
    assert_estimates_match(actual, values["a"], bounds["a"], tolerance=1.5)


def test_mean_weights_tasks_equally_and_has_no_interval_with_one_seed():
    estimates = statistics.compute_aggregates([np.array([10.0]), np.array([20.0, 30, 40])], 100)
    assert estimates["mean"] == (20, None, None)
