"""The curve of score against tuning budget has known answers."""

import numpy as np
import pytest

from sparsebench.report.tuning import compute_budget_curve, simulate_ucb_selection


def test_noiseless_curve_is_the_expected_maximum_of_the_tried_arms():
    """The maximum of k of the numbers 1 to 20 has the mean 21 k / (k + 1). Negative scores expose untried arms."""
    curve = compute_budget_curve(np.repeat(np.arange(1.0, 21)[:, None], 5, axis=1) - 30)
    tried_counts = np.minimum(np.arange(1, 201), 8)
    assert [point.value + 30 for point in curve] == pytest.approx(21 * tried_counts / (tried_counts + 1), abs=0.4)
    # The interval is that of a mean of 20 trials, for any number of simulated bandits.
    assert curve[0].high - curve[0].low == pytest.approx(2 * 1.96 * np.std(range(20)) / 20**0.5, rel=0.3)


def test_vectorised_bandit_agrees_with_a_scalar_loop():
    rng = np.random.default_rng(0)
    scores = (rng.random((8, 50)) < np.linspace(0.2, 0.8, 8)[:, None]).astype(float)

    def simulate_bandit():
        samples = {arm: [rng.choice(scores[arm])] for arm in rng.permutation(8)}
        for pull in range(9, 61):
            bounds = {
                arm: sum(values) / len(values) + (2 * np.log(pull) / len(values)) ** 0.5
                for arm, values in samples.items()
            }
            arm = max(bounds, key=bounds.get)
            samples[arm].append(rng.choice(scores[arm]))
        return scores[max(samples, key=lambda arm: np.mean(samples[arm]))].mean()

    actual = simulate_ucb_selection(scores, rng.permuted(np.tile(np.arange(8), (2000, 1)), axis=1), rng)[:, 59]
    assert actual.mean() == pytest.approx(np.mean([simulate_bandit() for _ in range(400)]), abs=0.02)
