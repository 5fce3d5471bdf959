"""Worked examples for GAE, the running normalisers and minibatches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sparsebench.blocks.advantages import compute_gae
from sparsebench.blocks.normalisation import ReturnNormaliser, RunningMeanStd
from sparsebench.blocks.sampling import make_minibatches
from sparsebench.contract.method import Rollout


def make_rollout(rewards, terminated, ended):
    """Return a rollout of one environment, without observations or actions."""
    rewards, terminated, ended = jnp.array([rewards, terminated, ended], float)[..., None]
    return Rollout(None, None, rewards, None, terminated, ended)


def test_gae_bootstraps_at_truncation_and_rollout_end_but_not_at_termination():
    rollout = make_rollout([1, 2, 1, 2, 3], terminated=[0, 1, 0, 0, 0], ended=[0, 1, 0, 1, 0])
    values, next_values = jnp.array([[4.0, 6, 4, 6, 2], [6, 10, 6, 10, 8]])[..., None]
    # With discount 0.5 the TD errors are 0, -4 (no bootstrap), 0, 1 (bootstrapped from 10) and 5.
    # Only the first step of an episode adds 0.5 x 0.8 of the next advantage.
    advantages = compute_gae(rollout, values, next_values, discount=0.5, gae_lambda=0.8)
    assert advantages[:, 0].tolist() == pytest.approx([-1.6, -4, 0.4, 1, 5])


def test_running_statistics_equal_statistics_of_all_samples():
    samples = np.random.default_rng(0).normal(50, 3, (700, 4))
    statistics = RunningMeanStd.create(4)
    for batch in np.split(samples, [10, 300]):
        statistics = statistics.update(jnp.array(batch))
    np.testing.assert_allclose([statistics.mean, statistics.variance], [samples.mean(0), samples.var(0)], rtol=1e-4)


def test_running_return_continues_across_rollouts_and_resets_at_episode_end():
    normaliser = ReturnNormaliser.create(environment_count=1)
    normaliser = normaliser.update(make_rollout([4, 4], terminated=[0, 0], ended=[1, 0]), discount=0.5)
    normaliser = normaliser.update(make_rollout([4], terminated=[0], ended=[0]), discount=0.5)
    assert normaliser.statistics.variance == pytest.approx(np.var([4, 4, 6]))


def test_each_epoch_uses_each_row_once():
    minibatches = make_minibatches(jax.random.key(0), jnp.arange(12), batch_size=4, epochs=2)
    first_epoch, second_epoch = np.reshape(minibatches, (2, 12)).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(12))
    assert first_epoch != second_epoch
