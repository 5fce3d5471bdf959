"""N-step transitions and action chunks against a loop over the steps, for datasets and replay buffers."""

import jax
import numpy as np
import pytest
from helpers import load_arrays, make_flat_arrays

from sparsebench.blocks.replay import ReplayBuffer, pack_rows
from sparsebench.blocks.sampling import Steps, Transitions
from sparsebench.contract.method import Normaliser, Rollout

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)
LENGTH, DISCOUNT, SIZE = 4, 0.7, 1500
NORMALISE = Normaliser(1.0, 2.0)


def make_episodes(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([1, 2, 3, 4, 5, 9, 20])
    arrays = make_flat_arrays(lengths=lengths, successful=range(4), terminated=(0, 3, 5), seed=seed)
    return arrays | {"rewards": rng.uniform(0.1, 1, 44).astype(np.float32)}


def get_window(arrays, first_row, is_usable):
    """Return the usable rows from `first_row` to at most the end of its episode."""
    rows = []
    for row in range(first_row, min(first_row + LENGTH, len(is_usable))):
        if is_usable[row]:
            rows.append(row)
        if arrays["terminals"][row] or arrays["timeouts"][row]:
            break
    return rows


def find_rows(observations, arrays):
    """Return the row of each normalised observation, or -1. The random observations are distinct."""
    distances = np.abs(np.asarray(observations)[:, None] - NORMALISE(arrays["observations"])).sum(axis=-1)
    return np.where(distances.min(axis=1) < 1e-6, distances.argmin(axis=1), -1)


def assert_matches_loop(sampler, arrays, is_usable, action_scale=1):
    """Check the samples that come from `arrays`, and return their number."""
    n_step, (chunks, masks) = jax.device_get(sample_both(sampler))
    first_rows = find_rows(n_step.observations, arrays)
    assert set(first_rows) - {-1} == set(np.flatnonzero(is_usable))
    for index in np.flatnonzero(first_rows >= 0):
        rows = get_window(arrays, first_rows[index], is_usable)
        is_terminated = arrays["terminals"][rows[-1]]
        expected_target = sum(DISCOUNT**time * arrays["rewards"][row] for time, row in enumerate(rows))
        expected_target += 0 if is_terminated else DISCOUNT ** len(rows) * 10
        for batch in n_step, chunks:
            target = batch.rewards[index] + DISCOUNT * batch.continues[index] * 10
            assert target == pytest.approx(expected_target, rel=1e-5)
            if not is_terminated:
                assert batch.next_observations[index] == pytest.approx(NORMALISE(arrays["next_observations"][rows[-1]]))
        padded_rows = rows + rows[-1:] * (LENGTH - len(rows))
        assert (action_scale * chunks.actions[index] == arrays["actions"][padded_rows]).all()
        assert (n_step.actions[index] == chunks.actions[index, 0]).all()
        assert masks[index].tolist() == [time < len(rows) for time in range(LENGTH)]
        has_next_action = not (is_terminated or arrays["timeouts"][rows[-1]]) and rows[-1] + 1 < len(is_usable)
        assert n_step.has_next_action[index] == has_next_action
        if has_next_action:
            assert (action_scale * n_step.next_actions[index] == arrays["actions"][rows[-1] + 1]).all()
    return np.sum(first_rows >= 0)


@jax.jit
def sample_both(sampler):
    arguments = KEY, SIZE, LENGTH, DISCOUNT, NORMALISE
    return sampler.sample_n_step(*arguments), sampler.sample_chunks(*arguments)


@pytest.mark.parametrize("has_next_observations", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_dataset_windows_stop_at_the_last_usable_step(seed, has_next_observations):
    arrays = make_episodes(seed)
    stored = {name: array for name, array in arrays.items() if has_next_observations or name != "next_observations"}
    sampler = Transitions.of(load_arrays(stored, reward="dense"))
    assert assert_matches_loop(sampler, arrays, ~arrays["timeouts"] | has_next_observations, action_scale=2) == SIZE


@pytest.mark.parametrize("seed", range(3))
def test_step_chunks_stay_in_one_selected_episode(seed):
    arrays = make_episodes(seed)
    dataset = load_arrays(arrays)
    episode_mask = np.arange(7) % 3 != 1
    chunks = jax.jit(lambda steps: steps.sample_chunks(KEY, SIZE, LENGTH, NORMALISE))(Steps.of(dataset, episode_mask))
    first_rows = find_rows(chunks.observations, arrays)
    assert set(first_rows) == set(np.flatnonzero(episode_mask[dataset.episode_of_step]))
    for first_row, actions, mask in zip(first_rows, *jax.device_get(chunks[1:]), strict=True):
        rows = get_window(arrays, first_row, np.ones(44, bool))
        assert mask.tolist() == [time < len(rows) for time in range(LENGTH)]
        assert (2 * actions == arrays["actions"][rows + rows[-1:] * (LENGTH - len(rows))]).all()


@pytest.mark.parametrize(("capacity", "step_count"), [(100, 30), (25, 38), (25, 43)])
def test_replay_windows_follow_one_environment_and_skip_overwritten_rows(capacity, step_count):
    environments = [
        {name: array[:step_count] / (2 if name == "actions" else 1) for name, array in make_episodes(seed).items()}
        for seed in (0, 1)
    ]
    fields = {name: np.stack([arrays[name] for arrays in environments], axis=1) for name in environments[0]}
    terminated, ended = fields.pop("terminals"), fields.pop("timeouts")
    ring = np.full((capacity, 9), np.nan, np.float32)
    for index, row in enumerate(pack_rows(Rollout(**fields, terminated=terminated, ended=terminated + ended))):
        ring[index % capacity] = row
    buffer = ReplayBuffer(ring, np.int32(2 * step_count), observation_size=2, environment_count=2)
    is_stored = np.arange(2 * step_count).reshape(-1, 2) >= 2 * step_count - capacity
    assert sum(assert_matches_loop(buffer, environments[index], is_stored[:, index]) for index in (0, 1)) == SIZE

    offline_batch = jax.device_put(Transitions.of(load_arrays(make_episodes(0)))).sample(KEY, 3)
    mixed_batch = offline_batch.concatenate(buffer.sample(KEY, 5))
    assert (mixed_batch.actions.shape, mixed_batch.successful) == ((8, 2), None)
