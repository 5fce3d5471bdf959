"""Rejects data that an environment with other options or wrappers than the task's recorded.

Only the task's own environment is created. Nothing that a dataset names is imported.
"""

import inspect
import json
from annotationlib import Format
from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsebench.contract.data import EnvironmentSetup, RawDataset
from sparsebench.data.checks import get_environment_family, validate_environment
from sparsebench.errors import DataError
from sparsebench.siblings import split_module_name
from sparsebench.tasks.base import Task, flatten_mapping
from sparsebench.tasks.custom import CustomTask
from sparsebench.tasks.maze2d import POSITION, MazeTask

# Wrappers that change no observation, reward or dynamics. Loading clips actions as `ClipAction` does.
PASSIVE_WRAPPERS = {
    "ArrayConversion",
    "ClipAction",
    "DataCollector",
    "HumanRendering",
    "JaxToNumpy",
    "JaxToTorch",
    "Monitor",
    "NumpyToTorch",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}
# Options that change no observation, reward or dynamics. `reset_noise_scale` changes only the initial states.
PASSIVE_OPTIONS = {"render_mode", "max_episode_steps", "disable_env_checker", "reset_noise_scale"}
MUJOCO_RENDER_OPTIONS = {
    "camera_id",
    "camera_name",
    "default_camera_config",
    "height",
    "max_geom",
    "visual_options",
    "width",
}
# The built-in mazes recompute goals and rewards from the observations, so these options do not affect them.
RELABELLED_MAZE_OPTIONS = {"reward_type", "continuing_task", "reset_target"}
MAX_WALL_FRACTION = 0.01  # of the positions in a maze dataset
MAX_VALUE_LENGTH = 60  # in an error message
UNSET = "unset"


def validate_setup(task: Task, raw_dataset: RawDataset) -> None:
    """Raise `DataError`, with the name of the difference, if `raw_dataset` is from another setup than `task`."""
    validate_environment(task, raw_dataset.environment)
    setup = raw_dataset.setup
    is_foreign_maze = isinstance(task, MazeTask) and raw_dataset.origin != "sparsebench"
    if raw_dataset.origin != "gymnasium" and setup.options is None and not is_foreign_maze:
        return
    env = getattr(task.state_task.create_simulator(), "env", None)
    try:
        is_same_environment = _is_same_environment(task, raw_dataset, env)
        if raw_dataset.origin == "gymnasium" and not is_same_environment and not isinstance(task, CustomTask):
            raise DataError(f"it was made for {raw_dataset.environment}, but {task.name} uses {task.environment}")
        _validate_wrappers(task, setup, env, is_same_environment)
        # The options of a robosuite environment do not correspond to those of the user's Gymnasium adapter.
        if is_same_environment or raw_dataset.origin != "unknown":
            _validate_options(task, setup, env, is_same_environment)
        if is_foreign_maze:
            _validate_maze_positions(task, raw_dataset, env)
    finally:
        if env is not None:
            env.close()


def _is_same_environment(task: Task, raw_dataset: RawDataset, env: Any) -> bool:
    """Return whether the dataset's environment has the id, apart from its version, or the class of the task's."""
    entry_point = getattr(getattr(env, "spec", None), "entry_point", None)
    if isinstance(entry_point, str) and split_module_name(entry_point)[1] == raw_dataset.setup.entry_point:
        return True
    actual, expected = (
        get_environment_family(environment.rpartition(":")[2])
        for environment in (raw_dataset.environment or "", task.environment)
    )
    return actual == expected


def _validate_wrappers(task: Task, setup: EnvironmentSetup, env: Any, is_same_environment: bool) -> None:
    if setup.wrappers is None:
        return
    passive_names = set(PASSIVE_WRAPPERS)
    observation_space = getattr(env, "observation_space", None)
    space_keys = tuple(flatten_mapping(observation_space)) if isinstance(observation_space, Mapping) else ()
    if space_keys == task.observation_keys:  # the task flattens observations in the same order
        passive_names.add("FlattenObservation")

    def select_active(wrappers: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        return [(name, options) for name, options in wrappers if name.removesuffix("V0") not in passive_names]

    wrapper_specs = env.spec.additional_wrappers if getattr(env, "spec", None) else ()
    expected = select_active([(spec.name, spec.kwargs) for spec in wrapper_specs])
    actual = select_active(setup.wrappers)
    actual_names, expected_names = [name for name, _ in actual], [name for name, _ in expected]
    if not actual and not is_same_environment:
        return
    if actual_names != expected_names:
        raise DataError(
            f"it was recorded through {_format_wrappers(actual_names)}, but {task.name} uses "
            f"{_format_wrappers(expected_names)}; use a custom task whose id registers the same wrappers"
        )
    for (name, actual_options), (_, expected_options) in zip(actual, expected, strict=True):
        if _to_json_value(actual_options or {}) != _to_json_value(expected_options or {}):
            raise DataError(
                f"it was recorded through {name} with {_format_value(actual_options)}, but {task.name} uses "
                f"{_format_value(expected_options)}"
            )


def _format_wrappers(names: list[str]) -> str:
    return f"the wrappers [{', '.join(names)}]" if names else "no transforming wrapper"


def _validate_options(task: Task, setup: EnvironmentSetup, env: Any, is_same_environment: bool) -> None:
    if setup.options is None:
        return
    defaults = _get_default_options(env)
    expected = defaults | (env.spec.kwargs if getattr(env, "spec", None) else {})
    actual = (defaults if is_same_environment else {}) | setup.options
    ignored_names = set(PASSIVE_OPTIONS)
    if env is not None and any(hasattr(env.unwrapped, name) for name in ("mujoco_renderer", "point_env")):
        ignored_names |= MUJOCO_RENDER_OPTIONS if task == task.state_task else set()
    if isinstance(task, MazeTask):
        ignored_names |= RELABELLED_MAZE_OPTIONS
    names = (actual | expected if is_same_environment else actual).keys() - ignored_names
    for name in sorted(names):
        actual_value, expected_value = (_to_json_value(options.get(name, UNSET)) for options in (actual, expected))
        if name == "maze_map":  # its other entries only mark start and goal cells
            is_equal = _get_walls(actual_value) == _get_walls(expected_value)
        else:
            is_equal = actual_value == expected_value
        if not is_equal:
            raise DataError(
                f"it was recorded with the option {name}={_format_value(actual_value)}, but {task.name} uses "
                f"{_format_value(expected_value)}; use a custom task that sets the same options"
            )


def _get_default_options(env: Any) -> dict[str, Any]:
    """Return the value that each option of `env` has if its id is created without options."""
    defaults: dict[str, Any] = {}
    if env is None:
        return defaults
    for base in reversed(type(env.unwrapped).__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            parameters = inspect.signature(constructor, annotation_format=Format.STRING).parameters.values()
            defaults |= {item.name: item.default for item in parameters if item.default is not item.empty}
    import gymnasium

    if env.spec and env.spec.id in gymnasium.registry:
        defaults |= gymnasium.registry[env.spec.id].kwargs
    return defaults


def _to_json_value(value: Any) -> Any:
    """Return `value` as it is after a round trip through a dataset's metadata, with lists for tuples and arrays."""
    return json.loads(json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)))


def _format_value(value: Any) -> str:
    text = UNSET if value == UNSET else json.dumps(_to_json_value(value))
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[:MAX_VALUE_LENGTH]}..."


def _get_walls(maze_map: Any) -> Any:
    return [[cell == 1 for cell in row] for row in maze_map] if isinstance(maze_map, list) else maze_map


def _validate_maze_positions(task: Task, raw_dataset: RawDataset, env: Any) -> None:
    """Raise `DataError` if the ball is inside the walls of the task's maze. This needs no metadata."""
    maze = env.maze
    is_wall = np.array(_get_walls(maze.maze_map))
    positions = np.concatenate([episode.observations[:, POSITION] for episode in raw_dataset.episodes])
    rows = ((maze.y_map_center - positions[:, 1]) / maze.maze_size_scaling).clip(0, is_wall.shape[0] - 1)
    columns = ((maze.x_map_center + positions[:, 0]) / maze.maze_size_scaling).clip(0, is_wall.shape[1] - 1)
    wall_fraction = is_wall[rows.astype(int), columns.astype(int)].mean()
    if wall_fraction > MAX_WALL_FRACTION:
        raise DataError(
            f"{wall_fraction:.0%} of the positions in observations are inside or beyond the walls of {task.name}, "
            "so it has another maze_map or other coordinates"
        )
