"""Parses HDF5 files with separate arrays per episode, as d3rlpy 2 and robomimic write them."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sparsebench.contract.data import Array, Episode, RawDataset
from sparsebench.data.boundaries import find_discontinuities
from sparsebench.data.checks import (
    get_field,
    parse_observations,
    to_matrix,
    to_vector,
    validate_finite,
    validate_length,
)
from sparsebench.data.flat_format import read_action_setup
from sparsebench.data.time_limits import find_time_limit
from sparsebench.errors import DataError
from sparsebench.tasks.base import Task

# The names of D4RL's locomotion datasets, which robomimic's conversion stores as the environment.
D4RL_NAME_PATTERN = re.compile(r"(?P<robot>hopper|walker2d|halfcheetah)-(random|medium|expert|full)[a-z-]*-v\d")


def parse_d3rlpy_file(file: Mapping[str, Any], task: Task) -> RawDataset:
    """Parse the output of d3rlpy 2's `ReplayBuffer.dump`, which stores no episode's last observation."""
    if "observations_0_0" in file:
        raise DataError("observations_0 is a tuple of unnamed arrays; concatenate them into one array")
    episodes = []
    for index in range(int(np.asarray(get_field(file, "num_episodes")))):
        key = f"observations_{index}"
        observations = parse_observations(get_field(file, key), task, key)
        actions = to_matrix(get_field(file, f"actions_{index}"), f"actions_{index}")
        validate_length(observations, len(actions), key, len(actions))
        terminated = bool(np.asarray(get_field(file, f"terminated_{index}")))
        episodes.append(
            Episode(
                np.concatenate([observations, observations[-1:]]),
                actions,
                to_vector(get_field(file, f"rewards_{index}"), f"rewards_{index}"),
                terminated=terminated,
                truncated=not terminated,
                has_last_observation=False,
            )
        )
    return RawDataset(episodes, setup=read_action_setup(file))


def parse_robomimic_file(file: Any, task: Task) -> RawDataset:
    """Parse every `data/demo_N` group, in numeric order. The filter keys in `mask` are ignored."""
    names = [name for name in file["data"] if re.fullmatch(r"demo_\d+", name)]
    episodes, is_ambiguous = [], []
    for name in sorted(names, key=lambda name: int(name.removeprefix("demo_"))):
        try:
            episode, dones = _parse_demonstration(file["data"][name], task)
        except DataError as error:
            raise DataError(f"data/{name}: {error}") from error
        episodes.append(episode)
        is_ambiguous.append(dones[-2:].sum() < 2)
    # `dones` marks each step that solves the task. By default it also marks the last step, whatever ended the episode.
    time_limits = (task.horizon, find_time_limit(episodes))
    episodes = [
        replace(episode, terminated=False, truncated=True) if ambiguous and len(episode) in time_limits else episode
        for episode, ambiguous in zip(episodes, is_ambiguous, strict=True)
    ]
    env_args = json.loads(file["data"].attrs.get("env_args", "{}"))
    setup = replace(read_action_setup(file), options=env_args.get("env_kwargs"))
    environment = env_args.get("env_name")
    if match := D4RL_NAME_PATTERN.fullmatch(environment or ""):
        # The conversion replaces each episode's last next observation with a copy of the observation.
        episodes = [replace(episode, has_last_observation=False) for episode in episodes]
        return RawDataset(episodes, f"{match['robot']}-v2", "d4rl", setup=setup)
    return RawDataset(episodes, environment, setup=setup)


def _parse_demonstration(group: Mapping[str, Any], task: Task) -> tuple[Episode, Array]:
    """Return the episode in `group`, and its `dones`."""
    if "obs" not in group and "states" in group:
        raise DataError("it has simulator states but no obs; run robomimic's dataset_states_to_obs.py")
    actions = to_matrix(get_field(group, "actions"), "actions")
    arrays = {key: to_vector(get_field(group, key), key) for key in ("rewards", "dones")}
    for key in ("obs", "next_obs") if "next_obs" in group else ("obs",):
        values = get_field(group, key)
        if isinstance(values, Mapping) and len(values) == 1 and not task.observation_keys:
            (values,) = values.values()  # robomimic stores an array observation as `obs/flat`
        arrays[key] = parse_observations(values, task, key)
    for key, array in arrays.items():
        validate_length(array, len(actions), key, len(actions))
        validate_finite(array, key)
    observations, next_observations, dones = arrays["obs"], arrays.get("next_obs"), arrays["dones"] != 0
    if not len(actions):
        raise DataError("actions is empty")
    if next_observations is not None and next_observations.shape != observations.shape:
        raise DataError(f"next_obs has shape {next_observations.shape}, but obs has shape {observations.shape}")
    if (rows := np.flatnonzero(find_discontinuities(observations, next_observations))).size:
        raise DataError(f"next_obs at row {rows[0]} differs from the following row of obs")
    episode = Episode(
        np.concatenate([observations, arrays.get("next_obs", observations)[-1:]]),
        actions,
        arrays["rewards"],
        terminated=bool(dones[-1]),
        truncated=not dones[-1],
        has_last_observation=next_observations is not None,
    )
    return episode, dones
