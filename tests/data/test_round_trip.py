"""Property test: random episodes in any layout, with random quirks, are read back unchanged or are rejected.

Each function in `LAYOUTS` returns what it wrote, and the episodes that its layout can represent.
"""

import shutil
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from data.layouts import (
    TASK,
    assert_same_episodes,
    make_episode,
    omit_keys,
    read_episodes,
    remove_last_observations,
    to_autoreset_arrays,
    to_d3rlpy1_arrays,
    to_d3rlpy2_arrays,
    to_d4rl_arrays,
    to_ogbench_arrays,
    to_qlearning_arrays,
    to_replay_buffer_arrays,
    write_minari_dataset,
    write_robomimic,
)
from helpers import save_arrays

from sparsebench import DataError

SEED_COUNT = 60
MAX_REJECTED_FRACTION = 0.25


def sample_episodes(rng, horizon, step_count=None):
    """Sample episodes, of which the second reaches the time limit. The last is interrupted at `step_count` steps."""
    terminal_probability = rng.choice([0, 0.3, 0.8])
    options = {"is_sparse": rng.random() < 0.5, "step_size": rng.choice([0.002, 0.02])}
    lengths = [rng.integers(1, horizon) if rng.random() < terminal_probability else horizon for _ in range(200)]
    lengths[1] = horizon
    if step_count is None:
        step_count = sum(lengths[: rng.integers(4, 12)]) + rng.choice([0, rng.integers(1, horizon - 2)])
    episodes = []
    for length in lengths:
        ending = "interrupted" if length > step_count else "truncated" if length == horizon else "terminated"
        episodes.append(make_episode(rng, min(length, step_count), ending, **options))
        if (step_count := step_count - length) <= 0:
            break
    return episodes


def remove_last_step(episode):
    return replace(
        episode, observations=episode.observations[:-1], actions=episode.actions[:-1], rewards=episode.rewards[:-1]
    )


def maybe_omit_next_observations(rng, arrays, episodes):
    if rng.random() < 0.5:
        return omit_keys(arrays, "next_observations"), remove_last_observations(episodes)
    return arrays, episodes


def make_d4rl_case(rng, horizon):
    episodes = sample_episodes(rng, horizon)
    arrays, episodes = maybe_omit_next_observations(rng, to_d4rl_arrays(episodes), episodes)
    terminals, timeouts = arrays.pop("terminals"), arrays.pop("timeouts")
    timeouts[-1] |= rng.random() < 0.5 and not terminals[-1]  # a collector that flags its last row
    is_end = terminals | timeouts
    flag_sets = [
        {"terminals": terminals, "timeouts": timeouts},
        {"terminations": terminals, "truncations": timeouts},
        {"terminated": terminals, "truncated": timeouts, "dones": is_end},
        {"terminals": terminals, "episode_terminals": timeouts},
        {"dones": is_end, "timeouts": timeouts},
        {"dones": terminals, "timeouts": timeouts},
        {"masks": ~terminals, "dones_float": is_end},
        {"terminals": terminals, "episode_starts": np.append(True, is_end[:-1])},
    ]
    return arrays | flag_sets[rng.integers(len(flag_sets))], episodes


def make_missing_timeouts_case(rng, horizon):
    episodes = sample_episodes(rng, horizon)
    arrays, episodes = maybe_omit_next_observations(rng, to_d4rl_arrays(episodes), episodes)
    timeouts = arrays.pop("timeouts")
    if rng.random() < 0.5:
        arrays["dones"] = arrays.pop("terminals") | timeouts
    return arrays, episodes


def make_shifted_observations_case(rng, horizon):
    episodes = sample_episodes(rng, horizon)
    arrays = to_d4rl_arrays(episodes)
    arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
    return arrays, remove_last_observations(episodes)


def make_qlearning_case(rng, horizon):
    episodes = sample_episodes(rng, horizon)
    expected = [remove_last_step(e) if e.truncated else replace(e, has_last_observation=False) for e in episodes[:-1]]
    if len(last_episode := remove_last_step(episodes[-1])):
        expected.append(replace(last_episode, terminated=False))
    return to_qlearning_arrays(episodes), expected


def make_autoreset_case(rng, horizon):
    episodes = sample_episodes(rng, horizon)
    arrays = to_autoreset_arrays(episodes)
    if rng.random() < 0.5:
        return omit_keys(arrays, "next_observations"), episodes[:-1] + remove_last_observations(episodes[-1:])
    return arrays, episodes


def make_d3rlpy1_case(rng, horizon):
    episodes = sample_episodes(rng, horizon)
    return save_arrays(to_d3rlpy1_arrays(episodes), "data.h5"), remove_last_observations(episodes)


def make_d3rlpy2_case(rng, horizon):
    episodes = sample_episodes(rng, horizon)
    return save_arrays(to_d3rlpy2_arrays(episodes), "data.h5"), remove_last_observations(episodes)


def make_robomimic_case(rng, horizon):
    episodes = [episode for episode in sample_episodes(rng, horizon) if episode.terminated or episode.truncated]
    if rng.random() < 0.5:
        return write_robomimic(episodes, has_next_obs=False), remove_last_observations(episodes)
    return write_robomimic(episodes), episodes


def make_ogbench_case(rng, horizon):
    episodes = [make_episode(rng, horizon, "truncated", is_sparse=True) for _ in range(rng.integers(2, 12))]
    episodes = [
        replace(e, rewards=e.rewards - 1, terminated=bool(e.rewards[-1]), truncated=not e.rewards[-1]) for e in episodes
    ]
    return to_ogbench_arrays(episodes, is_compact=rng.random() < 0.5), episodes


def make_replay_buffer_case(rng, horizon):
    step_count = rng.integers(4 * horizon, 8 * horizon)
    capacity = rng.integers(3 * horizon, 10 * horizon)
    streams = [sample_episodes(rng, horizon, step_count) for _ in range(rng.integers(1, 5))]
    arrays = to_replay_buffer_arrays(streams, capacity)
    if rng.random() < 0.3:
        arrays["actions"] *= TASK.action_limit  # as CleanRL stores them
    if not arrays["full"]:
        return (omit_keys(arrays, "pos", "full") if rng.random() < 0.5 else arrays), list(chain(*streams))
    expected = []
    for episodes in streams:
        starts = np.cumsum([0, *map(len, episodes)]) - (step_count - capacity)
        expected += [e for e, start in zip(episodes, starts, strict=False) if start > 0 or (start == 0 and e.truncated)]
    return arrays, expected


def make_minari_case(rng, horizon):
    episodes = sample_episodes(rng, horizon)
    episodes.insert(rng.integers(len(episodes)), make_episode(rng, rng.integers(1, horizon), "interrupted"))
    env_spec = {"id": TASK.environment, "max_episode_steps": horizon} if rng.random() < 0.5 else {}
    shutil.rmtree("dataset", ignore_errors=True)
    return write_minari_dataset(episodes, is_legacy=rng.random() < 0.5, **env_spec), episodes


def make_damaged_case(rng, horizon):
    """One flag is lost or the rows are reordered, in a file whose `next_observations` shows it."""
    episodes = sample_episodes(rng, horizon)
    arrays = to_d4rl_arrays(episodes)
    row_count = len(arrays["actions"])
    index = rng.integers(len(episodes) - 1)
    end_row = sum(map(len, episodes[: index + 1])) - 1
    # Without its flag, a terminal state one step before the horizon is identical to `qlearning_dataset`'s timeout.
    if rng.random() < 0.5 and len(episodes[index]) != horizon - 1:
        arrays["terminals"][end_row] = arrays["timeouts"][end_row] = False
        return arrays, episodes
    order = rng.permutation(row_count) if rng.random() < 0.5 else np.argsort(np.arange(row_count) % (row_count // 2))
    return {key: array[order] for key, array in arrays.items()}, episodes


LAYOUTS = {
    "d4rl": make_d4rl_case,
    "missing_timeouts": make_missing_timeouts_case,
    "shifted_observations": make_shifted_observations_case,
    "qlearning": make_qlearning_case,
    "autoreset": make_autoreset_case,
    "d3rlpy1": make_d3rlpy1_case,
    "d3rlpy2": make_d3rlpy2_case,
    "robomimic": make_robomimic_case,
    "ogbench": make_ogbench_case,
    "replay_buffer": make_replay_buffer_case,
    "minari": make_minari_case,
}


def save_with_quirks(rng, arrays):
    """Save `arrays` with random dtypes, memory orders, column vectors and container."""
    stored_arrays = {}
    for key, array in arrays.items():
        array = np.asarray(array)
        if array.ndim:
            dtypes = ["bool", "uint8", "float32"] if array.dtype == bool else ["float64", array.dtype]
            array = array.astype(rng.choice(dtypes))
            array = array[:, None] if array.ndim == 1 and rng.random() < 0.3 else array
            array = np.asfortranarray(array) if rng.random() < 0.3 else array
        stored_arrays[key] = array
    return save_arrays(stored_arrays, rng.choice(["data.npz", "data.h5"]))


def count_rejections(make_case):
    rejection_count = 0
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        task = replace(TASK, horizon=int(rng.integers(8, 40)))
        source, expected_episodes = make_case(rng, task.horizon)
        try:
            episodes = read_episodes(save_with_quirks(rng, source) if isinstance(source, dict) else source, task)
            assert_same_episodes(episodes, expected_episodes)
        except DataError as error:
            assert "unsupported format" not in str(error), f"seed {seed}: the reader raised an unexpected exception"
            rejection_count += 1
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    return rejection_count


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_read_back_unchanged_or_rejected(layout):
    assert count_rejections(LAYOUTS[layout]) <= MAX_REJECTED_FRACTION * SEED_COUNT


def test_damaged_file_is_read_back_unchanged_or_rejected():
    assert count_rejections(make_damaged_case) > 0
