"""Collects rollouts from simulators whose episodes continue from one rollout to the next."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparsebench.contract.data import Array, Reward
from sparsebench.errors import SparsebenchError
from sparsebench.tasks.base import Task
from sparsebench.tasks.recorder import EpisodeRecorder
from sparsebench.tasks.rollout import SeedStream, make_episode_seeds


class CollectorState(NamedTuple):
    """The episodes in progress. A seed and the actions determine an episode, so this restores the simulators."""

    episode_indices: Array  # (simulators,), counted over the whole run
    lengths: Array  # (simulators,)
    actions: Array  # (simulators, horizon, action size)

    @classmethod
    def create(cls, task: Task, count: int) -> CollectorState:
        """Return the state of `count` simulators before their first step."""
        return cls(
            episode_indices=np.arange(count, dtype=np.int32),
            lengths=np.zeros(count, np.int32),
            actions=np.zeros((count, task.horizon, task.action_size), np.float32),
        )


class RolloutCollector:
    """Steps one simulator per row of `state`, after replaying that row's actions."""

    def __init__(self, task: Task, reward: Reward, seed: int, state: CollectorState) -> None:
        self.task = task
        self.seed = seed
        self._compute_rewards = task.sparse_rewards if reward == "sparse" else task.dense_rewards
        row_count = len(state.lengths)
        self._recorder = EpisodeRecorder(task, task.create_simulator_batch(row_count), row_count)
        self._episode_indices = np.array(state.episode_indices)
        for row in range(row_count):
            self._start_episode(row)
        for step in range(state.lengths.max()):
            rows = np.flatnonzero(state.lengths > step)
            self._recorder.step(rows, state.actions[rows, step])

    def get_state(self) -> CollectorState:
        """Return the state from which a new collector continues exactly as this one would."""
        state = CollectorState.create(self.task, len(self._episode_indices))
        state.episode_indices[:], state.lengths[:] = self._episode_indices, self._recorder.lengths
        for row, length in enumerate(state.lengths):
            state.actions[row, :length] = self._recorder.view_episode(row, has_ended=False).actions
        return state

    def collect(self, explore: Callable[[Array, int], Array], steps: int) -> tuple[Array, ...]:
        """Step every simulator `steps` times and return the fields of a `Rollout`.

        `explore` maps a batch of observations and the step index to actions on the scale of [-1, 1].
        """
        task, recorder = self.task, self._recorder
        rows = np.arange(len(recorder.lengths))
        shape = (steps, len(rows))
        observations = np.empty((steps + 1, len(rows), task.observation_size), np.float32)
        next_observations = np.empty_like(observations[1:])
        actions = np.empty((*shape, task.action_size), np.float32)
        rewards, terminated, ended = np.zeros((3, *shape), np.float32)
        observations[0] = task.encode(recorder.last_observations)

        for step in range(steps):
            actions[step] = explore(observations[step], step)
            scaled_actions = task.scale_actions(np.maximum(np.minimum(actions[step], 1), -1))
            if np.isnan(scaled_actions).any():
                raise SparsebenchError("the policy returned an action that is not finite")
            result = recorder.step(rows, scaled_actions)
            observations[step + 1] = next_observations[step] = task.encode(recorder.last_observations)
            for row in rows[result.terminated | result.truncated | (recorder.lengths == task.horizon)].tolist():
                terminated[step, row] = result.terminated[row]
                ended[step, row] = 1
                self._assign_rewards(rewards[: step + 1, row], row, has_ended=True)
                self._episode_indices[row] = self._episode_indices.max() + 1
                self._start_episode(row)
                observations[step + 1, row] = task.encode(recorder.last_observations[row : row + 1])[0]
        for row in range(len(rows)):
            self._assign_rewards(rewards[:, row], row, has_ended=False)
        return observations[:-1], actions, rewards, next_observations, terminated, ended

    def _start_episode(self, row: int) -> None:
        (episode_seed,) = make_episode_seeds(SeedStream.TRAIN, self.seed, count=1, part=int(self._episode_indices[row]))
        self._recorder.reset(row, episode_seed)

    def _assign_rewards(self, rewards: Array, row: int, has_ended: bool) -> None:
        """Write the latest rewards of a row's episode to the end of `rewards`.

        A reward can depend on the episode's history, so the task labels the whole episode, as it does in a dataset.
        """
        if step_count := min(len(rewards), int(self._recorder.lengths[row])):
            rewards[-step_count:] = self._compute_rewards(self._recorder.view_episode(row, has_ended))[-step_count:]
