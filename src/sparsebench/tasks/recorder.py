"""Records the episodes in progress in a batch of simulators."""

from copy import deepcopy

import numpy as np

from sparsebench.contract.data import Array, Episode
from sparsebench.tasks.base import Task
from sparsebench.tasks.simulators import BatchResult, SimulatorBatch

INITIAL_CAPACITY = 64  # steps per row; it doubles when an episode needs more


class EpisodeRecorder:
    """Each row has one episode, which a reset discards."""

    def __init__(self, task: Task, simulators: SimulatorBatch, row_count: int) -> None:
        self.simulators = simulators
        self.lengths = np.zeros(row_count, np.int32)
        self.last_observations = np.zeros((row_count, *task.raw_observation_shape), task.raw_observation_dtype)
        self._terminated = np.zeros(row_count, bool)
        shape = row_count, INITIAL_CAPACITY
        self._observations = np.zeros((*shape, *task.raw_observation_shape), task.raw_observation_dtype)
        self._actions = np.zeros((*shape, task.action_size), np.float32)
        self._rewards = np.zeros(shape)
        self._success = np.zeros(shape, bool)

    def reset(self, row: int, seed: int) -> None:
        self._observations[row, 0] = self.last_observations[row] = self.simulators.reset(row, seed)
        self.lengths[row], self._terminated[row] = 0, False

    def step(self, rows: Array, actions: Array) -> BatchResult:
        steps = self.lengths[rows]
        self.lengths[rows] = lengths = steps + 1
        if max(lengths.tolist()) == self._rewards.shape[1]:
            self._observations, self._actions, self._rewards, self._success = (
                np.concatenate([array, np.zeros_like(array)], axis=1)
                for array in (self._observations, self._actions, self._rewards, self._success)
            )
        self._actions[rows, steps] = actions
        result = self.simulators.step(rows, actions)
        self._observations[rows, lengths] = self.last_observations[rows] = result.observations
        self._rewards[rows, steps] = result.rewards
        self._success[rows, steps] = result.success
        self._terminated[rows] = result.terminated
        return result

    def view_episode(self, row: int, has_ended: bool) -> Episode:
        """Return a row's steps, valid until its next reset. If `has_ended`, it is terminated or else truncated."""
        length, terminated = self.lengths[row], bool(self._terminated[row])
        return Episode(
            self._observations[row, : length + 1],
            self._actions[row, :length],
            self._rewards[row, :length],
            terminated=terminated,
            truncated=has_ended and not terminated,
            success=self._success[row, :length],
        )

    def copy_episode(self, row: int) -> Episode:
        """Return a row's ended episode."""
        return deepcopy(self.view_episode(row, has_ended=True))
