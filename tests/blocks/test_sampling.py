"""Properties of the samplers on seeded random data."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import load_arrays, make_flat_arrays

from sparsebench.blocks.sampling import Steps, Trajectories, Transitions, sample_sorted_indices
from sparsebench.contract.method import Normaliser

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)
IDENTITY = Normaliser(0.0, 1.0)


def make_random_episodes(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([1, 2, 3, 7, 8, 9, 20, 40])
    return make_flat_arrays(lengths=lengths, successful=range(5), terminated=(0, 3, 6), seed=seed)


def find_file_rows(actions, arrays):
    """Return the row of `arrays` that each action came from. The random actions are distinct."""
    return np.abs(2 * np.asarray(actions)[..., None, :] - arrays["actions"]).sum(axis=-1).argmin(axis=-1)


@pytest.mark.parametrize("seed", range(3))
def test_samples_match_file_rows_and_continues_is_zero_only_at_terminations(seed):
    arrays = make_random_episodes(seed)
    dataset = load_arrays(arrays)
    batch = jax.device_put(Transitions.of(dataset)).sample(KEY, 2000)
    rows = find_file_rows(batch.actions, arrays)
    is_last_step = arrays["terminals"] | arrays["timeouts"]
    assert set(rows) == set(range(90))
    for field in ("observations", "next_observations", "rewards"):
        np.testing.assert_array_equal(getattr(batch, field), arrays[field][rows])
    np.testing.assert_array_equal(batch.continues, ~arrays["terminals"][rows])
    np.testing.assert_array_equal(batch.has_next_action, ~is_last_step[rows])
    np.testing.assert_array_equal(
        find_file_rows(batch.next_actions, arrays)[~is_last_step[rows]], rows[~is_last_step[rows]] + 1
    )
    np.testing.assert_array_equal(batch.successful, (np.cumsum(is_last_step) - is_last_step)[rows] < 5)

    observations, actions = jax.device_put(Steps.of(dataset)).sample(KEY, 2000, IDENTITY)
    np.testing.assert_array_equal(observations, arrays["observations"][find_file_rows(actions, arrays)])
    initial_observations = jax.device_put(Transitions.of(dataset)).sample_initial_observations(KEY, 2000, IDENTITY)
    assert set(map(tuple, initial_observations.tolist())) == set(
        map(tuple, arrays["observations"][np.roll(is_last_step, 1)].tolist())
    )


def test_only_timeout_steps_are_excluded_without_next_observations():
    arrays = make_random_episodes(0)
    next_observations = arrays.pop("next_observations")
    batch = jax.device_put(Transitions.of(load_arrays(arrays))).sample(KEY, 2000)
    rows = find_file_rows(batch.actions, arrays)
    continues = np.asarray(batch.continues, bool)
    assert set(rows) == set(np.flatnonzero(~arrays["timeouts"]))
    np.testing.assert_array_equal(batch.next_observations[continues], next_observations[rows][continues])


@pytest.mark.parametrize("sampler_name", ["sample_subsequences", "sample_windows"])
@pytest.mark.parametrize("seed", range(3))
def test_segments_are_time_ordered_within_one_masked_episode(sampler_name, seed):
    arrays = make_random_episodes(seed)
    dataset = load_arrays(arrays)
    trajectories = jax.device_put(Trajectories.of(dataset, dataset.successful))
    segments = getattr(trajectories, sampler_name)(KEY, 1000, 8, IDENTITY)
    rows = find_file_rows(segments.actions, arrays)
    masks = np.asarray(segments.mask, bool)
    np.testing.assert_array_equal(segments.observations, arrays["observations"][rows])
    np.testing.assert_array_equal(segments.step_indices, rows)
    strides = set()
    for steps, mask in zip(rows, masks, strict=True):
        (episode,) = set(dataset.episode_of_step[steps])
        assert mask.tolist() == [index < dataset.lengths[episode] for index in range(8)]
        strides |= set(np.diff(steps[mask]))
    assert min(strides) == 1
    assert (max(strides) == 1) == (sampler_name == "sample_windows")
    assert set(rows[masks]) == set(np.flatnonzero(dataset.episode_of_step < 5))
    assert np.bincount(dataset.episode_of_step[rows[:, 0]]) == pytest.approx([200] * 5, abs=50)


def test_sorted_indices_are_uniform_over_subsets():
    counts = Counter(map(tuple, sample_sorted_indices(KEY, jnp.full(20_000, 6), 3).tolist()))
    assert len(counts) == 20
    chi_square = sum((count - 1000) ** 2 / 1000 for count in counts.values())
    assert chi_square < 43.8  # 19 degrees of freedom, p = 0.001
