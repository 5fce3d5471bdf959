"""Distinguishes a time limit from a terminal state, and from an interruption by the collector."""

from dataclasses import replace

from sparsebench.contract.data import Episode, RawDataset
from sparsebench.errors import DataError
from sparsebench.tasks.base import Task
from sparsebench.tasks.custom import CustomTask

# The longest episodes indicate a time limit if they are at least this many, and at least this fraction of all episodes.
MIN_TIME_LIMIT_COUNT = 3
MIN_TIME_LIMIT_FRACTION = 0.1


def find_time_limit(episodes: list[Episode]) -> int | None:
    """Return the greatest episode length, if so many episodes have it that it indicates a time limit."""
    lengths = [len(episode) for episode in episodes]
    longest = max(lengths, default=0)
    min_count = max(MIN_TIME_LIMIT_COUNT, MIN_TIME_LIMIT_FRACTION * len(lengths))
    return longest if longest > 1 and lengths.count(longest) >= min_count else None


def resolve_done_flags(episodes: list[Episode], horizon: int, key: str) -> list[Episode]:
    """Mark as truncated the episodes that the field `key`, which is Gym's `done`, ends at the time limit."""
    time_limit = find_time_limit([episode for episode in episodes if episode.terminated])
    if time_limit and abs(time_limit - horizon) > 1:
        raise DataError(
            f"{key} ends many episodes after exactly {time_limit} steps, but the horizon is {horizon}, so they may be "
            "terminal states or time limits; add terminals, and set it only for terminal states"
        )
    return [
        replace(episode, terminated=False, truncated=True)
        if episode.terminated and len(episode) in (horizon, time_limit)
        else episode
        for episode in episodes
    ]


def mark_interrupted_episodes(task: Task, raw_dataset: RawDataset) -> RawDataset:
    """Clear `truncated` on the episodes that end before the time limit, which makes them incomplete.

    Collectors, such as Minari's, set the flag on the episode that is in progress when they stop.
    """
    if raw_dataset.origin == "sparsebench":  # it records only whole episodes
        return raw_dataset
    min_length = _find_min_complete_length(task, raw_dataset)
    episodes = [
        replace(episode, truncated=False) if episode.truncated and len(episode) < min_length else episode
        for episode in raw_dataset.episodes
    ]
    return replace(raw_dataset, episodes=episodes)


def _find_min_complete_length(task: Task, raw_dataset: RawDataset) -> int:
    """Return the length from which a truncated episode is complete."""
    lengths = [len(episode) for episode in raw_dataset.episodes if episode.truncated and not episode.terminated]
    longest = max(lengths, default=0)
    stated_limit = raw_dataset.setup.time_limit
    is_common_length = lengths.count(longest) > max(len(lengths) / 2, 1)
    is_time_limit = longest == stated_limit or (is_common_length and (not stated_limit or longest > stated_limit))
    has_return_rule = isinstance(task, CustomTask) and task.rule["quantity"] == "return"
    # d3rlpy's files and `d4rl.qlearning_dataset` have one row fewer than the time limit, and D4RL's AntMaze one more.
    if is_time_limit and abs(longest - task.horizon) > 1 and (has_return_rule or task.requires_dataset):
        raise DataError(
            f"its time limit is {longest} steps, but {task.name} thresholds the return of {task.horizon} steps; "
            f"use a custom task with horizon = {longest}"
        )
    if is_time_limit or longest >= task.horizon - 1:
        return min(longest, task.horizon)
    if stated_limit or has_return_rule or len(lengths) < len(raw_dataset.episodes) / 2:
        return task.horizon
    return 0  # most episodes are truncated, at various lengths, so the environment truncates them itself
