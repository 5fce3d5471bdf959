"""Episodes as loaded from a file (`Episode`, `RawDataset`) and as passed to methods (`Dataset`)."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from sparsebench.errors import DataError

Array = NDArray[Any]
Source = Literal["official", "rebuilt", "bundled", "custom"]
Reward = Literal["sparse", "dense"]
Precision = Literal["float32", "tensorfloat32", "bfloat16"]


@dataclass(frozen=True)
class Episode:
    """T actions and rewards, and T + 1 observations."""

    observations: Array
    actions: Array
    rewards: Array
    terminated: bool = False  # reached a terminal state, so values are not bootstrapped
    truncated: bool = False  # ended externally, as by a time limit; with neither flag, the episode is incomplete
    success: Array | None = None  # the simulator's success flag after each step
    has_last_observation: bool = True  # if False, the last row of `observations` is padding

    def __len__(self) -> int:
        return len(self.actions)


@dataclass(frozen=True)
class EnvironmentSetup:
    """What a file states about the environment that recorded it. None means that the file does not state it."""

    entry_point: str | None = None  # only compared, never imported
    options: dict[str, Any] | None = None  # the keyword arguments of `gymnasium.make`
    wrappers: list[tuple[str, dict[str, Any] | None]] | None = None  # class names and keyword arguments
    time_limit: int | None = None
    action_bounds: tuple[Array, Array] | None = None  # (low, high) of the stored action space
    actions_are_scaled: bool | None = None  # whether the stored actions map the task's bounds to [-1, 1]


@dataclass(frozen=True)
class RawDataset:
    """The episodes of one file and its provenance metadata."""

    episodes: list[Episode]
    environment: str | None = None
    origin: Literal["sparsebench", "gymnasium", "d4rl", "unknown"] = "unknown"
    recipe: dict[str, Any] = field(default_factory=dict)
    setup: EnvironmentSetup = EnvironmentSetup()


class DataInfo(msgspec.Struct, frozen=True):
    """Summary statistics of a dataset, labelled by one task's success rule."""

    task: str
    source: Source
    name: str
    episodes: int
    steps: int
    successful_episodes: int
    failed_episodes: int
    mean_return: float  # of the rewards as stored
    mean_score: float  # on the task's scale
    shortest_episode: int
    longest_episode: int
    checksum: str
    protocol: dict[str, Any]  # the task's fields, including those derived from this dataset
    recipe: dict[str, Any]  # the generation parameters, if this project built the dataset


@dataclass(frozen=True)
class Dataset:
    """Labelled episodes, concatenated in flat read-only arrays. Actions are scaled to [-1, 1]."""

    info: DataInfo
    observations: Array  # (steps + episodes, size): each episode keeps its last observation
    actions: Array  # (steps, size)
    step_rewards: Array | None  # (steps,); None if the task provides no offline rewards
    lengths: Array  # (episodes,)
    terminated: Array  # (episodes,)
    has_last_observation: Array  # (episodes,)
    successful: Array  # (episodes,)
    failed: Array  # (episodes,); an incomplete episode is neither successful nor failed
    observation_mean: Array
    observation_std: Array

    @property
    def rewards(self) -> Array:
        if self.step_rewards is None:
            raise DataError(
                f"{self.info.task} has no rewards offline; a method that reads them must return 'rewards' from needs()"
            )
        return self.step_rewards

    @property
    def starts(self) -> Array:
        """The index of each episode's first step."""
        return (np.cumsum(self.lengths) - self.lengths).astype(np.int32)

    @property
    def episode_of_step(self) -> Array:
        """The episode index of each step."""
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)

    @property
    def observation_rows(self) -> Array:
        """Each step's index into `observations`. The following row is its next observation."""
        return np.arange(len(self.actions), dtype=np.int32) + self.episode_of_step

    @property
    def returns(self) -> Array:
        """The undiscounted return of each episode."""
        return np.add.reduceat(self.rewards, self.starts, dtype=np.float64)
