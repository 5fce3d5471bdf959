"""The interval of a verdict against SciPy and worked values, and its error rates in seeded simulations."""

import numpy as np
import pytest
import scipy.stats

from sparsebench.report.decision_rule import DecisionRule, Samples

WELCH = DecisionRule(allows_collapse=False)


def evaluate_claim(method_scores, baseline_scores):
    return DecisionRule().decide(Samples.of(method_scores, baseline_scores))


def test_welch_interval_matches_scipy_on_one_task():
    first, second = np.array([61.0, 48, 77, 55, 70]), np.array([40.0, 52, 43])
    expected = scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert WELCH.compute_effect(Samples.of([first], [second])) == pytest.approx(
        (first.mean() - second.mean(), *expected)
    )


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(50, 10, shape),
    "skewed": lambda rng, shape: rng.lognormal(0, 1.5, shape),
    "bernoulli": lambda rng, shape: 100.0 * rng.integers(2, size=shape),
    "saturated": lambda rng, shape: 2.0 * rng.binomial(50, 0.98, shape),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("task_count", [1, 6])
@pytest.mark.parametrize("seed_count", [3, 5])
def test_false_positive_rate_is_at_most_five_percent(distribution, task_count, seed_count):
    trials = DISTRIBUTIONS[distribution](np.random.default_rng(0), (500, 2, task_count, seed_count))
    assert np.mean([evaluate_claim(first, second)[0] == "supported" for first, second in trials]) <= 0.05


@pytest.mark.parametrize("collapse_rate", [0.1, 0.25])
@pytest.mark.parametrize(("task_count", "seed_count"), [(1, 3), (1, 10), (3, 5), (6, 5), (12, 5)])
def test_unseen_collapses_give_at_most_five_percent_false_support(collapse_rate, task_count, seed_count):
    rng, shape = np.random.default_rng(0), (600, task_count, seed_count)
    collapsing = 100.0 * (rng.random(shape) > collapse_rate)
    samples = list(map(Samples.of, collapsing, rng.normal(100 * (1 - collapse_rate), 1, shape), strict=True))
    rate, welch_rate = (
        np.mean([rule.decide(sample)[0] == "supported" for sample in samples]) for rule in (DecisionRule(), WELCH)
    )
    assert rate <= 0.05
    assert seed_count > 3 or welch_rate > 0.05


def test_lead_of_twenty_points_is_supported_among_nine_claims():
    trials = DISTRIBUTIONS["normal"](np.random.default_rng(0), (500, 2, 6, 5))
    outcomes = [DecisionRule(claim_count=9).decide(Samples.of(first + 20, second))[0] for first, second in trials]
    assert outcomes.count("supported") >= 0.95 * len(trials)


def test_interval_has_its_worked_value_and_stays_in_range():
    """The variance is 2/3 with 4 degrees of freedom, where t is 3.4954 for two claims. The allowances are 20 and 1."""
    samples = Samples.of([np.array([79.0, 80, 81])], [np.array([3.0, 4, 5])])
    expected = 76, 76 - 20 - 3.4954 * (400 + 2 / 3) ** 0.5, 76 + 1 + 3.4954 * (1 + 2 / 3) ** 0.5
    assert DecisionRule(claim_count=2).compute_effect(samples) == pytest.approx(expected, abs=1e-3)
    assert DecisionRule(claim_count=1000, max_effect=100).compute_effect(samples) == (76, -100, 100)


@pytest.mark.parametrize(
    ("effect", "beats", "matches", "equals"),
    [
        (10, "supported", "supported", "contradicted"),
        (4, "supported", "supported", "inconclusive"),
        (0, "inconclusive", "supported", "supported"),
        (-2.5, "contradicted", "supported", "supported"),
        (-5, "contradicted", "inconclusive", "inconclusive"),
        (-10, "contradicted", "contradicted", "contradicted"),
    ],
)
def test_outcome_depends_on_relation_and_effect(effect, beats, matches, equals):
    scores = np.array([49.0, 50, 51])  # the interval is the effect ± 2.27, and the margin 5
    outcomes = [
        DecisionRule(relation, 5, allows_collapse=False).decide(Samples.of([scores + effect], [scores]))[0]
        for relation in ("beats", "matches", "equals")
    ]
    assert outcomes == [beats, matches, equals]


def test_two_seeds_are_inconclusive():
    assert evaluate_claim([np.array([100.0, 100])], [np.zeros(2)])[0] == "inconclusive"
