"""The schedules and samplers of the offline methods."""

import jax
import numpy as np
import pytest
from helpers import HOPPER, init_state_and_data, load_arrays, make_flat_arrays, make_method
from oracle import flatten_to_vector
from sparsebench.algorithms.cde import sample_ood_actions
from sparsebench.algorithms.preforl import build_negative_actions

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", ["cql", "cde"])
def test_update_is_finite_with_actions_on_the_bounds(name):
    arrays = make_flat_arrays()
    method = make_method(name, hidden=(8,), batch_size=16, updates=1)
    state, data = init_state_and_data(method, load_arrays(arrays | {"actions": 2 * np.sign(arrays["actions"])}))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.jit(method.update)(state, data, KEY, 0)))


def measure_actor_steps(name, **settings):
    """Return the largest change of an actor parameter in each of ten updates, divided by the learning rate."""
    method = make_method(name, hidden=(8,), updates=10, learning_rate=1e-3, **settings)
    state, data = init_state_and_data(method, load_arrays(make_flat_arrays()))
    update = jax.jit(method.update)
    max_changes = []
    for step in range(10):
        old_params = flatten_to_vector(state.actor.params)
        state, _ = update(state, data, KEY, step)
        max_changes.append(np.abs(flatten_to_vector(state.actor.params) - old_params).max())
    return np.array(max_changes) / method.learning_rate


@pytest.mark.parametrize(
    ("name", "expected_steps"), [("td3_bc", [1, 3, 5, 7, 9]), ("rebrac", [1, 3, 5, 7, 9]), ("cde", list(range(2, 10)))]
)
def test_actor_is_updated_only_on_scheduled_steps(name, expected_steps):
    assert np.flatnonzero(measure_actor_steps(name)).tolist() == expected_steps


def test_learning_rate_schedules():
    """On a repeated batch, Adam's largest parameter change is approximately the learning rate."""
    cosine_decay = (1 + np.cos(np.pi * np.arange(10) / 10)) / 2
    assert measure_actor_steps("iql") == pytest.approx(cosine_decay, rel=0.1)
    warmup_after_cloning = [1, 1, 1, 1, 0.25, 0.5, 0.75, 1, 1, 1]
    assert measure_actor_steps("cpl", ramp_fraction=0.4) == pytest.approx(warmup_after_cloning, rel=0.1)


@pytest.mark.parametrize(
    ("negatives", "action_count", "state_count"), [("both", 3, 3), ("action", 3, 0), ("state", 0, 3)]
)
def test_preforl_negatives_are_noisy_actions_then_nearest_failed_actions(negatives, action_count, state_count):
    method = make_method(
        "preforl", negatives=negatives, ratio=3, noise=0.05, state_rule="nearest_failure", degradation_probability=1
    )
    dataset = load_arrays(make_flat_arrays())
    state, data = init_state_and_data(method, dataset)
    segments = data.successes.sample_subsequences(KEY, 100, 4, state.normalise)
    negative_actions = np.asarray(build_negative_actions(data, segments, KEY, method))
    assert negative_actions.shape == (action_count + state_count, 100, 4, 2)
    for actions in negative_actions[:action_count]:
        assert np.std(actions - segments.actions) == pytest.approx(0.05, rel=0.1)
    is_failed = dataset.failed[dataset.episode_of_step]
    failed_observations = state.normalise(dataset.observations[dataset.observation_rows][is_failed])
    order = np.linalg.norm(segments.observations[:, :, None] - failed_observations, axis=-1).argsort(axis=-1)
    for rank, actions in enumerate(negative_actions[action_count:]):
        np.testing.assert_array_equal(actions, dataset.actions[is_failed][order[..., rank]])


def test_preforl_degrades_whole_steps_independently_and_clips_the_noise():
    arrays = make_flat_arrays()
    method = make_method("preforl", noise=0.1, ratio=2)
    state, data = init_state_and_data(method, load_arrays(arrays))
    data = data._replace(successes=data.successes._replace(actions=data.successes.actions * 0 + np.array([0, 0.9])))
    segments = data.successes.sample_subsequences(KEY, 2000, 5, state.normalise)
    changes = np.asarray(build_negative_actions(data, segments, KEY, method) - segments.actions)
    is_degraded = changes[..., 0] != 0
    np.testing.assert_array_equal(is_degraded, changes[..., 1] != 0)
    assert is_degraded.mean() == pytest.approx(0.4, abs=0.015)
    for axis in 0, 2:  # between negatives, and between steps
        assert (is_degraded.take(0, axis) & is_degraded.take(1, axis)).mean() == pytest.approx(0.4**2, abs=0.02)
    assert changes[is_degraded, 0].std() == pytest.approx(0.1, rel=0.03)
    assert changes[..., 1].max() == pytest.approx(0.1, abs=1e-6)
    assert np.isclose(changes[is_degraded, 1], 0.1).mean() == pytest.approx(0.1587, abs=0.015)  # P(z > 1)


@pytest.mark.parametrize(
    ("task", "expected"),
    [("adroit/pen-human", (0.25, 64, "both")), (HOPPER, (0.5, 100, "action")), ("maze2d/large", (0.5, 100, "action"))],
)
def test_preforl_defaults_are_the_preprints(task, expected):
    method = make_method("preforl", task)
    assert (method.bias, method.segment_length, method.negatives) == expected
    assert (method.discount, method.temperature, method.noise, method.learning_rate) == (1, 0.1, 0.01, 3e-4)


def test_cde_ood_actions_are_uniform_outside_the_margin():
    samples = np.asarray(sample_ood_actions(KEY, np.array([0.5, -0.95]), 0.1, 20_000))
    assert np.abs(samples).max() <= 1
    assert np.abs(samples - [0.5, -0.95]).min() >= 0.1 - 1e-6
    assert samples.mean(axis=0) == pytest.approx([-0.1 / 1.8, 0.075], abs=0.015)


def test_filtered_bc_is_preforl_without_its_contrastive_gradient():
    dataset = load_arrays(make_flat_arrays())
    parameters = []
    for name, settings in ("filtered_bc", {}), ("preforl", {"temperature": 1e-12}):
        method = make_method(name, hidden=(8,), segment_length=4, learning_rate=0.01, **settings)
        state, data = init_state_and_data(method, dataset)
        update = jax.jit(method.update)
        for step in range(3):
            state, _ = update(state, data, jax.random.key(step), step)
        parameters.append(flatten_to_vector(state.actor.params))
    np.testing.assert_allclose(*parameters, atol=1e-6)


def test_chunked_bc_executes_each_chunk_open_loop():
    method = make_method("chunked_bc", hidden=(8,), chunk_length=3)
    state, _ = init_state_and_data(method, load_arrays(make_flat_arrays()))
    observations = np.random.default_rng(0).normal(size=(7, 2)).astype(np.float32)
    _, actions = jax.lax.scan(
        lambda carry, observation: method.act_with_carry(state, carry, observation, None),
        method.init_carry(state, None),
        observations,
    )
    expected = state.actor(state.normalise(observations[::3])).reshape(9, 2)[:7]
    np.testing.assert_allclose(actions, expected, atol=1e-6)
