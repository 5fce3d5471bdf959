"""Parses and validates dataset arrays. An error names the field and the episode."""

import math
import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from sparsebench.contract.data import Array, Episode
from sparsebench.errors import MAX_LISTED_NAMES, DataError
from sparsebench.tasks.base import Task, flatten_mapping

# The ids of the built-in suites' simulators. MetaWorld's end in `-v3`.
KNOWN_ENVIRONMENT_PATTERN = re.compile(r"(?i)adroit|pointmaze|hopper|walker2d|halfcheetah|humanoid|[a-z-]+-v3$")


def to_numeric_array(values: object, field: str, dtype: type | None) -> Array:
    """Convert `values` to a row-major array of `dtype`. If `dtype` is None, keep the stored one."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise DataError(f"{field} is not a numeric array")
    with np.errstate(over="ignore"):  # an overflow becomes infinite, which `validate_finite` rejects
        return array.astype(dtype or array.dtype, order="C", copy=False)


def to_vector(values: object, field: str) -> Array:
    """Convert `values` of shape (steps,) or (steps, 1) to a float64 vector."""
    array = to_numeric_array(values, field, np.float64)
    if array.shape[1:] not in ((), (1,)):
        raise DataError(f"{field} has shape {array.shape}; expected one number per step")
    return array.reshape(-1)


def to_matrix(values: object, field: str) -> Array:
    """Convert `values` to a float32 matrix with one flattened row per step."""
    return _flatten_rows(to_numeric_array(values, field, np.float32))


def _flatten_rows(array: Array) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:]))


def parse_observations(values: Any, task: Task, field: str = "observations") -> Array:
    """Convert stored observations to the task's raw format. A dictionary's values are flattened and concatenated."""
    if isinstance(values, Mapping):
        return _concatenate_observations(flatten_mapping(values), task, field)
    array = to_numeric_array(values, field, np.float32 if task.raw_observation_dtype is np.float32 else None)
    if array.dtype != task.raw_observation_dtype:
        raise DataError(f"{field} has dtype {array.dtype}, but {task.name} requires uint8 RGB images")
    return _flatten_rows(array) if len(task.raw_observation_shape) == 1 else array


def _concatenate_observations(values_by_key: dict[str, Any], task: Task, field: str) -> Array:
    keys = task.observation_keys
    if not keys or not set(keys) <= set(values_by_key):
        expected = f"the keys {', '.join(keys)}" if keys else "a single array"
        raise DataError(f"{field} has the keys {', '.join(values_by_key)}, but {task.name} requires {expected}")
    matrices = [to_matrix(values_by_key[key], f"{field}/{key}") for key in keys]
    lengths = [len(matrix) for matrix in matrices]
    if len(set(lengths)) > 1:
        raise DataError(f"the arrays in {field} have different lengths: {lengths}")
    return np.hstack(matrices)


def get_field(file: Mapping[str, Any], name: str) -> Any:
    """Return an array or a group of arrays. An npz has no groups, only keys such as `observations/goal`."""
    if name in file:
        return file[name]
    prefix = f"{name}/"
    if group := {key.removeprefix(prefix): file[key] for key in file if key.startswith(prefix)}:
        return group
    field_names = list(islice(file, MAX_LISTED_NAMES))
    raise DataError(f"it has no field {name}; its fields include: {', '.join(field_names) or 'none'}")


def validate_length(array: Array, expected_length: int, field: str, step_count: int) -> None:
    if len(array) != expected_length:
        raise DataError(f"{field} has {len(array)} rows; expected {expected_length} for {step_count} actions")


def validate_finite(array: Array, field: str) -> None:
    if not np.isfinite(array).all():
        index = tuple(np.argwhere(~np.isfinite(array))[0])
        description = "NaN" if np.isnan(array[index]) else "an infinite value"
        raise DataError(f"{field} has {description} at step {index[0]}")


def validate_environment(task: Task, environment: str | None) -> None:
    """Raise `DataError` if the id `environment` belongs to another built-in simulator than that of `task`.

    Array sizes cannot distinguish Walker2d from HalfCheetah, or one maze or MetaWorld task from another.
    """
    is_custom_task = task.sources == ("custom",)  # its study file pairs the dataset with the environment explicitly
    if is_custom_task or not environment or not KNOWN_ENVIRONMENT_PATTERN.match(environment):
        return
    if get_environment_family(environment) != get_environment_family(task.environment):
        raise DataError(f"it was made for {environment}, but {task.name} uses {task.environment}")


def get_environment_family(environment: str) -> str:
    """Return the id without its reward type and version."""
    return re.sub(r"(sparse|dense)?-v\d+$", "", environment.lower())


def validate_episodes(task: Task, episodes: list[Episode]) -> None:
    """Raise `DataError` unless every array of `episodes` is finite and has the shape that `task` requires."""
    if not episodes:
        raise DataError("it has no episodes")
    for index, episode in enumerate(episodes):
        _validate_episode(task, episode, index)


def _validate_episode(task: Task, episode: Episode, index: int) -> None:
    step_count = len(episode)
    if step_count == 0:
        raise DataError(f"episode {index}: actions is empty")
    for name, array, row_count, row_shape in [
        ("observations", episode.observations, step_count + 1, task.raw_observation_shape),
        ("actions", episode.actions, step_count, (task.action_size,)),
        ("rewards", episode.rewards, step_count, ()),
    ]:
        field = f"episode {index}: {name}"
        if array.shape[1:] != row_shape:
            raise DataError(f"{field} has rows of shape {array.shape[1:]}, but {task.name} requires {row_shape}")
        validate_length(array, row_count, field, step_count)
        validate_finite(array, field)
