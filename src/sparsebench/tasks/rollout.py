"""Runs episodes in parallel simulators, with one batched policy call per step."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache

import numpy as np

from sparsebench.contract.data import Array, Episode
from sparsebench.errors import SparsebenchError
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import IDLE, Policy, PolicyStepper
from sparsebench.tasks.recorder import EpisodeRecorder
from sparsebench.tasks.simulators import SimulatorBatch, get_thread_count


class SeedStream(IntEnum):
    """Separates the initial states of final scores, learning curves, datasets, on-policy training and tuning."""

    SCORE = 0
    CURVE = 1
    DATA = 2
    TRAIN = 3
    TUNE = 4


def make_episode_seeds(stream: SeedStream, seed: int, count: int, part: int = 0) -> list[int]:
    """Return `count` independent 63-bit seeds from substream `part`. A smaller `count` gives a prefix of the list."""
    words = np.random.SeedSequence(seed, spawn_key=(stream, part)).generate_state(count, np.uint64)
    return [int(word) >> 1 for word in words]


@lru_cache(maxsize=1)
def _get_simulators(task: Task, thread_count: int) -> SimulatorBatch:
    """Return the most recent task's batch. It is cached because a simulator can take 0.25 s to create."""
    return task.create_simulator_batch(task.environment_count)


def run_episodes(task: Task, policy: Policy, seeds: list[int], horizon: int | None = None) -> Iterator[Episode]:
    """Yield one episode per seed, in order.

    `policy` always receives `task.environment_count` rows. Its actions are in the simulator's units, and those for idle
    rows are ignored.
    """
    horizon, row_count = horizon or task.horizon, task.environment_count
    recorder = EpisodeRecorder(task, _get_simulators(task, get_thread_count()), row_count)
    stepper = PolicyStepper(policy, row_count)
    pending_seeds = enumerate(seeds)
    episode_indices = np.full(row_count, IDLE)  # each row's index in `seeds`
    finished_episodes: dict[int, Episode] = {}  # by index in `seeds`

    def start_episodes(rows: Iterable[int]) -> Array:
        """Return the active rows."""
        for row, (index, seed) in zip(rows, pending_seeds, strict=False):
            episode_indices[row] = index
            recorder.reset(row, seed)
            stepper.start_episode(row, seed)
        return np.flatnonzero(episode_indices != IDLE)

    active_rows = start_episodes(range(row_count))
    for next_index in range(len(seeds)):
        while next_index not in finished_episodes:
            actions = stepper(_encode_observations(task, recorder.last_observations, active_rows))
            result = recorder.step(active_rows, _select_and_clip_actions(task, actions, active_rows))
            has_ended = result.terminated | result.truncated | (recorder.lengths[active_rows] == horizon)
            if task.terminate_on_success:
                has_ended |= result.success
            if ended_rows := active_rows[has_ended].tolist():
                for row in ended_rows:
                    finished_episodes[episode_indices[row]] = recorder.copy_episode(row)
                    episode_indices[row] = IDLE
                    stepper.end_episode(row)
                active_rows = start_episodes(ended_rows)
        yield finished_episodes.pop(next_index)


def evaluate_policy(task: Task, policy: Policy, seeds: list[int]) -> tuple[list[float], list[float], list[bool]]:
    """Run one episode per seed, and return their scores, dense returns and success flags."""
    scores: list[float] = []
    returns: list[float] = []
    successes: list[bool] = []
    for episode in run_episodes(task, policy, seeds):
        scores.append(task.score(episode))
        returns.append(float(episode.rewards.sum()))
        successes.append(task.is_success(episode))
    return scores, returns, successes


def _encode_observations(task: Task, observations: Array, active_rows: Array) -> Array:
    if observations.ndim == 2:  # state vectors need no encoding
        return observations.copy()
    features = np.zeros((task.environment_count, task.observation_size), np.float32)
    features[active_rows] = task.encode(observations[active_rows])  # an idle row would cost as much as an active one
    return features


def _select_and_clip_actions(task: Task, actions: Array, active_rows: Array) -> Array:
    actions = np.asarray(actions, np.float32)
    expected_shape = (task.environment_count, task.action_size)
    if actions.shape != expected_shape:
        raise SparsebenchError(f"the policy returned actions of shape {actions.shape}; expected {expected_shape}")
    actions = actions[active_rows]
    if not np.isfinite(actions).all():
        raise SparsebenchError("the policy returned an action that is not finite")
    return task.clip_actions(actions)
