"""The method files in benchmarks/methods, on data with known answers."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import NUDGED_BC_FILE, init_state_and_data, load_arrays, make_flat_arrays, make_method

from sparsebench.contract.method import Normaliser, Rollout

KEY = jax.random.key(0)
STANDARDISED_BONUS_FILE = NUDGED_BC_FILE.with_name("standardised_bonus.py")


def test_standardised_bonus_is_failure_ppo_with_standardised_advantages():
    method = make_method(STANDARDISED_BONUS_FILE, hidden=(4,), environments=1, epochs=1)
    assert vars(method) == vars(make_method("failure_ppo", hidden=(4,), environments=1, epochs=1))
    state, _ = init_state_and_data(method, load_arrays(make_flat_arrays()))
    vectors = np.zeros((8, 1, 2), np.float32)
    flags = np.zeros((8, 1), np.float32)
    rollout = Rollout(vectors, vectors, flags + 5, vectors, terminated=flags, ended=flags)
    _, advantages, _ = jax.jit(method.update_critic)(state.shaped_critic, state.agent.normalise, rollout, KEY, 0)
    assert [advantages.mean(), advantages.std()] == pytest.approx([0, 1], abs=1e-5)


@pytest.mark.parametrize("lookahead", [1, 5])
def test_future_observations_are_later_in_the_same_episode(lookahead):
    lengths = (300, 1, 2, 200, 7)
    arrays = make_flat_arrays(lengths=lengths, successful=(0, 2))
    arrays["timeouts"][-1] = False  # the last episode is incomplete: neither successful nor failed
    # Each observation is (episode index, step index).
    arrays["observations"] = np.stack([np.repeat(np.arange(5), lengths), np.arange(510)], axis=1).astype(np.float32)
    arrays["next_observations"] = arrays["observations"] + np.float32([0, 1])
    _, data = init_state_and_data(make_method(NUDGED_BC_FILE), load_arrays(arrays))
    batch = data.complete_episodes.sample(KEY, 4000, 3, lookahead, Normaliser(0.0, 1.0))
    episodes, steps = np.int32(batch.observations).T
    np.testing.assert_array_equal(2 * batch.actions, arrays["actions"][steps])
    np.testing.assert_array_equal(batch.successful, np.isin(episodes, (0, 2)))
    assert set(episodes) == {0, 1, 2, 3}
    episode_offsets, step_offsets = np.moveaxis(np.asarray(batch.future_observations - batch.observations), -1, 0)
    assert not episode_offsets.any()
    assert step_offsets.min() == 1
    assert step_offsets[:, steps < 250].mean() == pytest.approx(lookahead, rel=0.05)


def test_nudged_bc_residual_follows_success_gradient_and_ignores_off_policy_failures():
    """A random walk succeeds if its final x is positive. The last 1000 episodes fail, and also drift in +y."""
    actions = np.random.default_rng(0).normal(0, 0.2, (3000, 10, 2)).astype(np.float32)
    actions[2000:, :, 1] += 1.5
    positions = np.concatenate([np.zeros((3000, 1, 2), np.float32), actions.cumsum(axis=1)], axis=1)
    successful = np.flatnonzero(positions[:2000, -1, 0] > 0)
    walks = {"observations": positions[:, :-1], "next_observations": positions[:, 1:], "actions": actions}
    arrays = make_flat_arrays(lengths=[10] * 3000, successful=successful, terminated=())
    dataset = load_arrays(arrays | {name: values.reshape(-1, 2) for name, values in walks.items()})
    method = make_method(
        NUDGED_BC_FILE, hidden=(16,), guide_hidden=(16,), learning_rate=3e-3, lookahead=1, updates=1500
    )
    state, data = init_state_and_data(method, dataset)

    def run_update(step, state):
        return method.update(state, data, jax.random.fold_in(KEY, step), step)[0]

    state = jax.lax.fori_loop(0, method.updates, run_update, state)
    observations = positions[:500, 5]
    residuals = np.asarray(method.act(state, observations) - replace(method, nudge=0).act(state, observations))
    action_std = 0.2 / 2  # the probe's actions are scaled from [-2, 2]
    assert residuals.mean(axis=0) == pytest.approx([2**0.5 * method.nudge * action_std, 0], abs=0.004)
    assert np.abs(residuals).max() <= 3 * method.nudge * action_std
