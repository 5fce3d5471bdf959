"""Parses arrays with one row per step, as D4RL, d3rlpy 1, OGBench and Stable-Baselines3's replay buffers store them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sparsebench.contract.data import Array, EnvironmentSetup, RawDataset
from sparsebench.data.action_units import SCALED_ACTIONS_KEY, detect_buffer_scaling
from sparsebench.data.boundaries import Flag, StepTable, split_episodes
from sparsebench.data.checks import (
    get_field,
    parse_observations,
    to_matrix,
    to_vector,
    validate_finite,
    validate_length,
)
from sparsebench.data.time_limits import resolve_done_flags
from sparsebench.errors import DataError
from sparsebench.tasks.base import Task, flatten_mapping

OBSERVATION_KEYS = ("observations", "obs")
NEXT_OBSERVATION_KEYS = ("next_observations", "next_obs")
SUCCESS_KEYS = ("infos/goal_achieved", "infos/success", "success")
# The keys of each kind of end flag.
TERMINAL_KEYS = ("terminals", "terminations", "terminated", "terminal")
TIMEOUT_KEYS = ("timeouts", "truncations", "truncated", "timeout", "infos/TimeLimit.truncated")
DONE_KEYS = ("dones", "done")  # a terminal state or a time limit
END_KEYS = ("episode_terminals", "dones_float")  # the last row of an episode
START_KEY = "episode_starts"  # the first row of an episode
MASK_KEYS = ("masks", "not_dones", "not_done")  # 0 at a terminal state
VALID_KEY = "valids"  # in OGBench's compact layout, 0 on the row that holds only an episode's last observation
FLAG_KEYS = (*TERMINAL_KEYS, *TIMEOUT_KEYS, *DONE_KEYS, *END_KEYS, START_KEY, *MASK_KEYS)

OGBENCH_EXPORT = "numpy.savez('data.npz', **ogbench.make_env_and_datasets('NAME-singletask-v0')[1])"


def parse_flat_file(file: Mapping[str, Any], task: Task) -> RawDataset:
    """Parse an open HDF5 or npz file whose arrays have the shape (steps, ...) or (steps, environments, ...)."""
    _validate_layout(file)
    arrays, environment_count = _read_arrays(file, task)
    stream_count = environment_count or 1
    is_replay_buffer = environment_count is not None and {"dones", "timeouts"} <= arrays.keys()
    file_rows = _select_rows(file, arrays, stream_count)
    if VALID_KEY in arrays:
        arrays.setdefault("next_observations", np.roll(arrays["observations"], -stream_count, axis=0))
    if file_rows is not None or stream_count > 1:
        rows = np.arange(len(arrays["actions"]) // stream_count) if file_rows is None else file_rows
        indices = (rows * stream_count + np.arange(stream_count)[:, None]).reshape(-1)
        for key in arrays:
            arrays[key] = arrays[key][indices]
    if not len(arrays["actions"]):
        raise DataError("it has no episodes")

    table = _make_step_table(arrays, task, stream_count, file_rows)
    table = replace(table, starts_are_overwritten=bool(_read_scalar(file, "full")))
    _validate_values(table, arrays)
    episodes = split_episodes(table, task.horizon)
    if table.terminal_is_done and not table.timeout.values.any():
        episodes = resolve_done_flags(episodes, task.horizon, table.terminal.key)
    setup = read_action_setup(file)
    if is_replay_buffer and setup.actions_are_scaled is None:
        setup = replace(setup, actions_are_scaled=detect_buffer_scaling(task, table.actions))
    return RawDataset(episodes, origin="d4rl" if "infos/qpos" in file else "unknown", setup=setup)


def read_action_setup(file: Mapping[str, Any]) -> EnvironmentSetup:
    """Return what `file` states about the units of its actions."""
    value = _read_scalar(file, SCALED_ACTIONS_KEY)
    return EnvironmentSetup(actions_are_scaled=None if value is None else bool(value))


def _read_scalar(file: Mapping[str, Any], key: str) -> int | None:
    if key not in file:
        return None
    value = np.asarray(file[key])
    return int(value.item()) if value.size == 1 and value.dtype.kind in "biuf" else None


def _validate_layout(file: Mapping[str, Any]) -> None:
    """Raise `DataError` for the known layouts whose rewards are missing or are not those of the step."""
    if "rewards" not in file and "terminals" in file and ("qpos" in file or VALID_KEY in file):
        raise DataError(f"it is an OGBench dataset without rewards; export a single-task version: {OGBENCH_EXPORT}")
    if "discrete_action" in file and "create_mask" in file and "version" not in file:
        raise DataError("d3rlpy 0.x wrote it, so rewards is one row late; convert it to the layout of d3rlpy 1 or 2")
    if START_KEY in file and "advantages" in file:
        raise DataError(
            "it is a Stable-Baselines3 RolloutBuffer, whose rewards include value estimates at each time limit; "
            "export a ReplayBuffer, or record the environment's steps"
        )


def _find_keys(file: Mapping[str, Any], candidate_keys: Iterable[str]) -> list[str]:
    return [key for key in candidate_keys if key in file]


def _get_success_keys(task: Task) -> tuple[str, ...]:
    return SUCCESS_KEYS if task.success_key == "success" else (f"infos/{task.success_key}", task.success_key)


def _read_arrays(file: Mapping[str, Any], task: Task) -> tuple[dict[str, Array], int | None]:
    """Return the per-step arrays with one row per step and environment, and the size of the environment axis."""
    top_level_keys = {key.partition("/")[0] for key in file}
    observation_key = next((key for key in OBSERVATION_KEYS if key in top_level_keys), "observations")
    stored_observations = get_field(file, observation_key)
    actions, rewards = np.asarray(get_field(file, "actions")), np.asarray(get_field(file, "rewards"))
    has_environment_axis = actions.ndim > 2 and actions.shape[:2] == rewards.shape[:2]
    leading_shape = actions.shape[:2]

    def merge_axes(values: Any, key: str) -> Any:
        if not has_environment_axis:
            return values
        if isinstance(values, Mapping):
            return {name: merge_axes(value, f"{key}/{name}") for name, value in flatten_mapping(values).items()}
        array = np.asarray(values)
        if array.shape[:2] == leading_shape:
            return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
        if leading_shape[1] == 1:
            return array
        raise DataError(f"{key} has shape {array.shape}; expected (steps, environments) = {leading_shape} first")

    arrays = {
        "observations": parse_observations(merge_axes(stored_observations, observation_key), task, observation_key),
        "actions": to_matrix(merge_axes(actions, "actions"), "actions"),
        "rewards": to_vector(merge_axes(rewards, "rewards"), "rewards"),
    }
    del stored_observations
    if key := next((key for key in NEXT_OBSERVATION_KEYS if key in top_level_keys), None):
        arrays["next_observations"] = parse_observations(merge_axes(get_field(file, key), key), task, key)
        if (shape := arrays["next_observations"].shape) != (expected_shape := arrays["observations"].shape):
            raise DataError(f"{key} has shape {shape}, but {observation_key} has shape {expected_shape}")
    flag_keys = _find_keys(file, FLAG_KEYS)
    if _find_keys(file, TERMINAL_KEYS) and _find_keys(file, TIMEOUT_KEYS):  # then a mask adds nothing
        flag_keys = [key for key in flag_keys if key not in MASK_KEYS]
    if not flag_keys and "next_observations" not in arrays:
        raise DataError("it has neither terminals nor timeouts, so its episode boundaries are unknown")
    for key in flag_keys + _find_keys(file, [VALID_KEY]) + _find_keys(file, _get_success_keys(task))[:1]:
        values = to_vector(merge_axes(file[key], key), key)
        validate_finite(values, key)
        arrays[key] = values != 0
    for key, array in arrays.items():
        validate_length(array, len(arrays["actions"]), key, len(arrays["actions"]))
    if not has_environment_axis:
        return arrays, None
    if "next_observations" not in arrays and leading_shape[1] > leading_shape[0]:
        raise DataError(f"actions has shape {actions.shape}; expected (steps, environments, ...), with steps first")
    return arrays, leading_shape[1]


def _select_rows(file: Mapping[str, Any], arrays: dict[str, Array], stream_count: int) -> Array | None:
    """Return the file's rows that hold steps, in time order, or None if that is all rows in their stored order."""
    row_count = len(arrays["actions"]) // stream_count
    if VALID_KEY in arrays and stream_count == 1:
        return np.flatnonzero(arrays[VALID_KEY][:-1])
    position, is_full = _read_scalar(file, "pos"), _read_scalar(file, "full")
    if position is not None and is_full is not None:  # a ring buffer that writes its next step to row `position`
        if not 0 <= position <= row_count:
            raise DataError(f"pos is {position}, but actions has {row_count} rows")
        if not is_full:
            return np.arange(position)
        rows = np.roll(np.arange(row_count), -position)
        # With `optimize_memory_usage`, the newest step's next observation overwrites the oldest observation.
        return rows if "next_observations" in arrays else rows[1:]
    if any(array[-stream_count:].any() for array in arrays.values()):
        return None
    # A preallocated buffer that is not full ends in rows of zeros.
    is_used = np.any([array.reshape(row_count, -1).any(axis=1) for array in arrays.values() if row_count], axis=0)
    return np.arange(np.flatnonzero(is_used).max(initial=-1) + 1)


def _make_step_table(arrays: dict[str, Array], task: Task, stream_count: int, file_rows: Array | None) -> StepTable:
    """Assign each stored flag its meaning, which depends on the other fields of the file."""
    absent = Flag("", np.zeros(len(arrays["actions"]), bool))
    success = next((arrays[key] for key in _find_keys(arrays, _get_success_keys(task))), None)
    table = StepTable(
        arrays["observations"],
        arrays.get("next_observations"),
        arrays["actions"],
        arrays["rewards"],
        success,
        terminal=absent,
        timeout=absent,
        end=absent,
        stream_count=stream_count,
        file_rows=file_rows,
    )

    def get_flags(keys: Iterable[str]) -> list[Flag]:
        return [Flag(key, arrays[key]) for key in _find_keys(arrays, keys)]

    def merge_flags(flags: list[Flag], is_ignored: Array = absent.values) -> Flag:
        for flag in flags[1:]:
            if (rows := np.flatnonzero((flag.values != flags[0].values) & ~is_ignored)).size:
                raise DataError(f"{flags[0].key} and {flag.key} differ at {table.format_row(rows[0])}")
        return Flag(flags[0].key, np.any([flag.values for flag in flags], axis=0)) if flags else absent

    terminal_flags, done_flags, end_flags = get_flags(TERMINAL_KEYS), get_flags(DONE_KEYS), get_flags(END_KEYS)
    if START_KEY in arrays:
        end_flags.append(Flag(START_KEY, np.roll(arrays[START_KEY], -1) & ~table.is_stream_end))
    if mask_flags := [Flag(flag.key, ~flag.values) for flag in get_flags(MASK_KEYS)]:
        # Beside a mask, `terminals` marks every end, as in OGBench.
        end_flags += terminal_flags
        is_masked = mask_flags[0].values
        if terminal_flags and np.array_equal(is_masked, table.rewards == 0):
            # OGBench's reward is 0 and its mask is 0 wherever the task is solved, and the trajectory continues.
            mask_flags = [Flag(mask_flags[0].key, is_masked & terminal_flags[0].values)]
            success = is_masked if success is None and task.success_key == "success" else success
        terminal_flags = mask_flags
    terminal = merge_flags(terminal_flags or done_flags)
    if terminal_flags:
        end_flags += done_flags
    return replace(
        table,
        success=success,
        terminal=terminal,
        # Collectors differ in which flags they set at a terminal state and on their last row.
        timeout=merge_flags(get_flags(TIMEOUT_KEYS), is_ignored=terminal.values),
        end=merge_flags(end_flags, is_ignored=terminal.values | table.is_stream_end),
        terminal_is_done=bool(done_flags and not terminal_flags),
    )


def _validate_values(table: StepTable, arrays: dict[str, Array]) -> None:
    """Raise `DataError` for a non-finite value, which would otherwise be reported as a discontinuity."""
    for key in _find_keys(arrays, ["observations", "next_observations", "actions", "rewards"]):
        array = arrays[key]
        if array.size and not np.isfinite([array.min(), array.max()]).all():
            row = np.argwhere(~np.isfinite(array))[0, 0]
            is_end = table.terminal.values | table.timeout.values | table.end.values | table.is_stream_end
            starts = np.append(0, np.flatnonzero(is_end[:row]) + 1)
            validate_finite(array[starts[-1] : row + 1], f"episode {len(starts) - 1}: {key}")
