"""Converts stored actions to the units of a task, or rejects actions in other units."""

from dataclasses import replace

import numpy as np

from sparsebench.contract.data import Array, Episode, RawDataset
from sparsebench.errors import DataError
from sparsebench.tasks.base import Task

SCALED_ACTIONS_KEY = "actions_are_scaled"  # the scalar by which a file states its units
SCALED_ACTIONS_HINT = (
    f"add the scalar {SCALED_ACTIONS_KEY} to the file: true if [-1, 1] stands for the task's bounds, false otherwise"
)
MAX_SAMPLE_SIZE = 100_000  # the number of steps from which the statistics are computed
# Magnitudes are in half-widths of the task's bounds. Unclipped real data stays below the limits: the median is 1.0 in
# DAPG's pen demonstrations and up to 1.7 for MetaWorld's scripted experts, whose largest value is 17.
MAX_MEDIAN_MAGNITUDE = 3
MAX_TAIL_MAGNITUDE = 25
TAIL_QUANTILE = 0.95
MIN_SATURATED_FRACTION = 0.01  # actions were clipped to a bound if at least this fraction equals it
MIN_SATURATED_COUNT = 10
UNIT_RANGE_MARGIN = 0.01  # actions fill [-1, 1] if their extremes are this close to its ends
MIN_BUFFER_MAGNITUDE = 0.9  # the random warm-up steps of Stable-Baselines3 exceed it
BOUND_TOLERANCE = 1e-5


def get_action_bounds(task: Task) -> tuple[Array, Array]:
    """Return the lower and the upper bound of each action dimension."""
    low, high = (np.full(task.action_size, bound, np.float32) for bound in task.action_bounds)
    return low, high


def detect_buffer_scaling(task: Task, actions: Array) -> bool:
    """Return whether the `actions` of a replay buffer are scaled to [-1, 1].

    Stable-Baselines3's algorithms store scaled actions. Other users of its buffer, such as CleanRL, do not.
    """
    low, high = get_action_bounds(task)
    if actions.shape[1:] != low.shape or _is_unit_range(low, high).all():
        return False
    minimum, maximum = actions.min(axis=0), actions.max(axis=0)
    if not _is_within(minimum, maximum, -1, 1):
        return False
    if not _is_within(minimum, maximum, low, high):
        return True
    if _is_within(low, high, -1, 1):  # scaled actions would exceed these bounds
        return False
    if np.maximum(-minimum, maximum).min() >= MIN_BUFFER_MAGNITUDE:
        return True
    raise DataError(
        f"actions fits both [-1, 1], to which Stable-Baselines3 scales it, and the bounds of {task.name}, "
        f"{_format_bounds(low, high)}; {SCALED_ACTIONS_HINT}"
    )


def convert_actions(task: Task, raw_dataset: RawDataset) -> RawDataset:
    """Return a validated `raw_dataset` with its actions in the task's units, clipped as the simulator clips them."""
    low, high = get_action_bounds(task)
    episodes = raw_dataset.episodes
    if raw_dataset.setup.actions_are_scaled:
        episodes = [replace(episode, actions=task.scale_actions(episode.actions)) for episode in episodes]
    if raw_dataset.origin != "sparsebench":
        _validate_units(task, raw_dataset, _sample_actions(episodes), low, high)
    return replace(raw_dataset, episodes=[_clip_actions(episode, low, high) for episode in episodes])


def _clip_actions(episode: Episode, low: Array, high: Array) -> Episode:
    actions = episode.actions
    if (actions.min() >= low.max() and actions.max() <= high.min()) or ((actions >= low) & (actions <= high)).all():
        return episode  # avoids a copy
    return replace(episode, actions=actions.clip(low, high))


def _sample_actions(episodes: list[Episode]) -> Array:
    stride = sum(map(len, episodes)) // MAX_SAMPLE_SIZE + 1
    return np.concatenate([episode.actions[index % stride :: stride] for index, episode in enumerate(episodes)])


def _validate_units(task: Task, raw_dataset: RawDataset, actions: Array, low: Array, high: Array) -> None:
    minimum, maximum = actions.min(axis=0), actions.max(axis=0)
    expected = f"{task.name} has the bounds {_format_bounds(low, high)}"
    stored_bounds = raw_dataset.setup.action_bounds
    if stored_bounds and np.isfinite(np.concatenate(stored_bounds)).all():  # `ClipAction` makes the bounds infinite
        is_superset = _is_within(low, high, *stored_bounds)
        if is_superset and _is_within(*stored_bounds, low, high):
            if raw_dataset.environment:
                return  # the environment received these actions, and clipped them
        elif not (is_superset and _is_within(minimum, maximum, low, high)):
            raise DataError(f"actions has the space {_format_bounds(*stored_bounds)}, but {expected}")

    magnitudes = np.abs(2 * actions - (high + low)) / np.maximum(high - low, BOUND_TOLERANCE)
    is_saturated = (actions == minimum) | (actions == maximum)
    min_count = max(MIN_SATURATED_FRACTION * len(actions), MIN_SATURATED_COUNT)
    is_clipped_elsewhere = (minimum == -maximum) & (is_saturated.sum(axis=0) >= min_count)
    is_clipped_elsewhere &= np.maximum(maximum - high, low - minimum) > UNIT_RANGE_MARGIN * (high - low)
    fills_unit_range = _is_unit_range(minimum, maximum, UNIT_RANGE_MARGIN) & ~_is_unit_range(low, high)
    may_be_scaled = raw_dataset.setup.actions_are_scaled is None and not stored_bounds
    if may_be_scaled and fills_unit_range.any() and _is_within(minimum, maximum, -1, 1):
        raise DataError(f"actions spans [-1, 1], but {expected}; {SCALED_ACTIONS_HINT}")
    if (
        np.median(magnitudes) > MAX_MEDIAN_MAGNITUDE
        or (np.quantile(magnitudes, TAIL_QUANTILE, axis=0) > MAX_TAIL_MAGNITUDE).any()
        or is_clipped_elsewhere.any()
    ):
        raise DataError(
            f"actions spans {_format_bounds(minimum, maximum)}, but {expected}; convert the actions to the task's "
            "units, or clip them if the environment did"
        )


def _is_within(minimum: Array, maximum: Array, low: Array | float, high: Array | float) -> bool:
    tolerance = BOUND_TOLERANCE * np.maximum(np.abs(low), np.abs(high))
    return bool(((minimum >= low - tolerance) & (maximum <= high + tolerance)).all())


def _is_unit_range(low: Array, high: Array, tolerance: float = BOUND_TOLERANCE) -> Array:
    return np.asarray((np.abs(low + 1) <= tolerance) & (np.abs(high - 1) <= tolerance))


def _format_bounds(low: Array, high: Array) -> str:
    """Format one interval per dimension, or a single interval if they are equal or many."""
    intervals = [f"[{lower:.4g}, {upper:.4g}]" for lower, upper in zip(low, high, strict=True)]
    if len(set(intervals)) == 1 or len(intervals) > 4:
        return f"[{low.min():.4g}, {high.max():.4g}]"
    return " x ".join(intervals)
