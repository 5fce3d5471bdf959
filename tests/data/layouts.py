"""Random episodes, and writers that store them as each supported library does. The writers use no project code."""

import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import PROBE, save_arrays

from sparsebench import DataError
from sparsebench.contract.data import Episode
from sparsebench.data.loading import DataRequest
from sparsebench.tasks import get_task

TASK = get_task(PROBE)
HORIZON = TASK.horizon


def make_episode(rng, length, ending, is_sparse=False, step_size=0.02):
    """A random walk on the probe task. `ending` is `terminated`, `truncated` or `interrupted`."""
    actions = rng.uniform(-2, 2, (length, 2)).astype(np.float32)
    observations = np.cumsum([rng.uniform(-1, 1, 2), *(step_size / 2 * actions)], axis=0).astype(np.float32)
    rewards = 1.0 * (rng.random(length) < 0.1) if is_sparse else rng.normal(size=length).astype(np.float32)
    return Episode(observations, actions, rewards, terminated=ending == "terminated", truncated=ending == "truncated")


def make_episodes(lengths, horizon=HORIZON, seed=0, **options):
    """Episodes that are truncated if they reach `horizon`, and terminated otherwise. A negative length interrupts."""
    rng = np.random.default_rng(seed)
    endings = ["interrupted" if n < 0 else "truncated" if n >= horizon else "terminated" for n in lengths]
    return [make_episode(rng, abs(n), ending, **options) for n, ending in zip(lengths, endings, strict=True)]


def remove_last_observations(episodes):
    return [replace(episode, has_last_observation=False) for episode in episodes]


def make_last_step_flags(episode, value=True):
    return (np.arange(len(episode)) == len(episode) - 1) & value


def to_d4rl_arrays(episodes):
    return {
        "observations": np.concatenate([episode.observations[:-1] for episode in episodes]),
        "next_observations": np.concatenate([episode.observations[1:] for episode in episodes]),
        "actions": np.concatenate([episode.actions for episode in episodes]),
        "rewards": np.concatenate([episode.rewards for episode in episodes]),
        "terminals": np.concatenate([make_last_step_flags(episode, episode.terminated) for episode in episodes]),
        "timeouts": np.concatenate([make_last_step_flags(episode, episode.truncated) for episode in episodes]),
    }


def omit_keys(arrays, *keys):
    return {key: array for key, array in arrays.items() if key not in keys}


def to_qlearning_arrays(episodes):
    """As `d4rl.qlearning_dataset`: the following row is the next observation, and timeout rows are removed."""
    arrays = to_d4rl_arrays(episodes)
    arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
    rows = np.flatnonzero(~arrays.pop("timeouts")[:-1])
    return {key: array[rows] for key, array in arrays.items()}


def to_d3rlpy1_arrays(episodes):
    """As d3rlpy 1's published files, which set `terminals` on an episode's last two rows."""
    arrays = omit_keys(to_d4rl_arrays(episodes), "next_observations")
    is_end = arrays["terminals"] | arrays.pop("timeouts")
    terminals = arrays["terminals"] | (np.append(arrays["terminals"][1:], False) & ~is_end)
    flags = {"terminals": np.float32(terminals), "episode_terminals": np.float32(is_end)}
    return arrays | flags | {"discrete_action": False, "version": "1.0"}


def to_d3rlpy2_arrays(episodes):
    arrays = {"columns": np.array([b"observations", b"actions", b"rewards", b"terminated"]), "version": "2.1"}
    for index, episode in enumerate(episodes):
        arrays |= {
            f"observations_{index}": episode.observations[:-1],
            f"actions_{index}": episode.actions,
            f"rewards_{index}": episode.rewards[:, None],
            f"terminated_{index}": episode.terminated,
        }
    return arrays | {"num_episodes": len(episodes)}


def to_ogbench_arrays(episodes, is_compact=False):
    """As OGBench's single-task datasets. The rewards of `episodes` must be 0 where the task is solved, else -1."""
    if is_compact:  # one more row per episode, for its last observation
        episodes = [append_filler_step(episode, episode.observations[-1], reward=-1) for episode in episodes]
    arrays = omit_keys(to_d4rl_arrays(episodes), "timeouts")
    is_last = np.concatenate([make_last_step_flags(episode) for episode in episodes])
    arrays |= {"terminals": np.float32(is_last), "masks": np.float32(arrays["rewards"] != 0)}
    if is_compact:
        arrays |= {"valids": np.float32(~is_last), "terminals": np.float32(is_last | np.roll(is_last, -1))}
        del arrays["next_observations"]
    return arrays


def append_filler_step(episode, next_observation, reward=0):
    return Episode(
        np.vstack([episode.observations, next_observation]),
        np.vstack([episode.actions, episode.actions[-1]]),
        np.append(episode.rewards, reward),
    )


def to_autoreset_arrays(episodes):
    """As a Gymnasium vector environment returns them by default, with a filler row after each episode."""
    parts = []
    for episode, next_episode in zip(episodes, [*episodes[1:], None], strict=True):
        parts.append(episode)
        if next_episode:
            observations = np.stack([episode.observations[-1], next_episode.observations[0]])
            parts.append(Episode(observations, episode.actions[-1:], np.zeros(1)))
    return to_d4rl_arrays(parts)


def to_replay_buffer_arrays(streams, capacity):
    """As the fields of Stable-Baselines3's `ReplayBuffer`. Each of `streams` is one environment's episodes."""
    tables = [to_d4rl_arrays(episodes) for episodes in streams]
    steps = {key: np.stack([table[key] for table in tables], axis=1) for key in tables[0]}
    steps["dones"] = steps.pop("terminals") | steps["timeouts"]
    steps["actions"] = steps["actions"] / TASK.action_limit
    step_count = len(steps["actions"])
    arrays = {key: np.zeros((capacity, *array.shape[1:]), np.float32) for key, array in steps.items()}
    for step in range(step_count):
        for key, array in arrays.items():
            array[step % capacity] = steps[key][step]
    return arrays | {"pos": step_count % capacity, "full": step_count >= capacity}


def write_robomimic(episodes, path="data.hdf5", has_next_obs=True, env_name="Point", **env_kwargs):
    """With `done_mode=1`, which sets `dones` on the last step of every demonstration."""
    with h5py.File(path, "w") as file:
        for index, episode in enumerate(episodes):
            group = file.create_group(f"data/demo_{index}")
            group.update(actions=episode.actions, rewards=episode.rewards, dones=1 * make_last_step_flags(episode))
            group["obs/flat"] = episode.observations[:-1]
            if has_next_obs:
                group["next_obs/flat"] = episode.observations[1:]
        file["data"].attrs["env_args"] = json.dumps({"env_name": env_name, "type": 2, "env_kwargs": env_kwargs})
        file["mask/train"] = np.array([b"demo_0"])
    return Path(path)


def write_minari_dataset(episodes, directory="dataset", is_legacy=False, action_limit=None, **env_spec):
    """As `DataCollector`, which sets `truncations` on an interrupted episode. `is_legacy` selects Minari 0.4."""

    def serialise_box(size, limit):
        return json.dumps(
            {"type": "Box", "dtype": "float32", "shape": [size], "low": [-limit] * size, "high": [limit] * size}
        )

    metadata = {
        "total_episodes": len(episodes),
        "observation_space": serialise_box(episodes[0].observations.shape[1], np.inf),
        "action_space": serialise_box(episodes[0].actions.shape[1], action_limit or np.inf),
    }
    if env_spec:
        metadata["env_spec"] = json.dumps({"kwargs": {}, "additional_wrappers": []} | env_spec)
    data_directory = Path(directory, "data")
    data_directory.mkdir(parents=True)
    with h5py.File(data_directory / "main_data.hdf5", "w") as file:
        for index, episode in enumerate(episodes):
            group = file.create_group(f"episode_{index}")
            group.update(observations=episode.observations, actions=episode.actions)
            columns = {
                "rewards": episode.rewards,
                "terminations": make_last_step_flags(episode, episode.terminated),
                "truncations": make_last_step_flags(episode, not episode.terminated),
            }
            group.update({key: values[:, None] if is_legacy else values for key, values in columns.items()})
        if is_legacy:
            file.attrs.update(metadata, minari_version="~=0.4")
    if not is_legacy:
        (data_directory / "metadata.json").write_text(json.dumps(metadata | {"data_format": "hdf5"}))
    return Path(directory)


def read_episodes(source, task=TASK):
    """Read a path, or a dictionary of arrays."""
    path = save_arrays(source, "data.h5") if isinstance(source, dict) else source
    return DataRequest.of(task, dataset=path).read().episodes


def assert_rejected(source, message, task=TASK):
    with pytest.raises(DataError, match=message):
        read_episodes(source, task)


def assert_same_episodes(actual_episodes, expected_episodes):
    def summarise(episodes):
        return [(len(e), e.terminated, e.truncated, e.has_last_observation) for e in episodes]

    assert summarise(actual_episodes) == summarise(expected_episodes)
    for actual, expected in zip(actual_episodes, expected_episodes, strict=True):
        last_row = -1 if expected.has_last_observation else -2  # the padding repeats the previous row
        assert np.array_equal(actual.observations[:-1], expected.observations[:-1])
        assert np.array_equal(actual.observations[-1], expected.observations[last_row])
        assert np.array_equal(actual.actions, expected.actions)
        assert np.array_equal(actual.rewards, expected.rewards)
