"""The two forms of a policy that acts in a batch of simulators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsebench.contract.data import Array

IDLE = -1  # the time step of a row that has no episode
SAMPLE_STEPS = 20  # of `sample_actions`

MemorylessPolicy = Callable[[Array], Array]  # maps a batch of observations to actions


@dataclass(frozen=True)
class EpisodicPolicy:
    """A policy with a carry and random numbers per episode. A row's actions depend only on that row's episode.

    `step(carries, observations, episode_seeds, time_steps)` returns the next carries and the actions. `carries` is None
    in the first call. A row whose time step is 0 starts a new episode.
    """

    step: Callable[[Any, Array, Array, Array], tuple[Any, Array]]


Policy = MemorylessPolicy | EpisodicPolicy


class PolicyStepper:
    """Calls a policy of either form on a fixed number of rows, and tracks the episode in each."""

    def __init__(self, policy: Policy, row_count: int) -> None:
        self.policy = policy
        self.row_count = row_count
        self._carries: Any = None
        self._episode_seeds = np.zeros(row_count, np.uint64)
        self._time_steps = np.full(row_count, IDLE, np.int32)

    def start_episode(self, row: int, episode_seed: int) -> None:
        self._episode_seeds[row], self._time_steps[row] = episode_seed, 0

    def end_episode(self, row: int) -> None:
        self._time_steps[row] = IDLE

    def __call__(self, observations: Array) -> Array:
        if not isinstance(self.policy, EpisodicPolicy):
            return self.policy(observations)
        self._carries, actions = self.policy.step(self._carries, observations, self._episode_seeds, self._time_steps)
        self._time_steps = self._time_steps + (self._time_steps != IDLE)
        return actions


def transform_actions(policy: Policy, transform: Callable[[Array], Array]) -> Policy:
    """Return a policy of the same form that applies `transform` to each batch of actions."""
    if not isinstance(policy, EpisodicPolicy):
        return lambda observations: transform(policy(observations))

    def step(*arguments: Any) -> tuple[Any, Array]:
        carries, actions = policy.step(*arguments)
        return carries, transform(actions)

    return EpisodicPolicy(step)


def sample_actions(policy: Policy, observations: Array) -> Array:
    """Return the actions for a batch. An episodic policy gets `SAMPLE_STEPS` rotations of it, on a new first axis."""
    if not isinstance(policy, EpisodicPolicy):
        return policy(observations)
    stepper = PolicyStepper(policy, len(observations))
    for row in range(len(observations)):
        stepper.start_episode(row, episode_seed=row)
    return np.stack([stepper(np.roll(observations, step, axis=0)) for step in range(SAMPLE_STEPS)])
