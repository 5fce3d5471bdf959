"""Adroit: a 24-joint hand opens a door, hammers a nail, reorients a pen or relocates a ball."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from sparsebench.contract.data import Array, Episode, RawDataset
from sparsebench.tasks.base import Task
from sparsebench.tasks.environments import make_unwrapped_environment
from sparsebench.tasks.simulators import StepResult

# D4RL's random and expert returns (d4rl/infos.py), shared by the data tiers of a skill.
REFERENCE_RETURNS = {
    "pen": (96.262799, 3076.8331017826877),
    "door": (-56.512833, 2880.5693087298737),
    "hammer": (-274.856578, 12794.134825156867),
    "relocate": (-6.425911, 4233.877797728884),
}
# By D4RL's `evaluate_success`, an episode succeeds if it has more steps than this at the goal.
GOAL_STEP_THRESHOLDS = {"pen": 20, "door": 25, "hammer": 25, "relocate": 25}
# Only these (skill, tier) pairs have a bundled policy.
BEHAVIOUR_POLICY_STEPS = {("door", "expert"): {"door-expert": 200_000}}


def convert_to_d4rl_rewards(skill: str, observations: Array, next_observations: Array, rewards: Array | float) -> Array:
    """Convert the dense rewards of Gymnasium-Robotics 1.4.2 to D4RL's, for one step or a batch.

    That release adds 0.1 x the hand's distance to the object, which D4RL subtracts. It also keeps
    penalising a dropped pen, where D4RL terminates the episode.
    """
    if skill == "pen":
        is_dropped = observations[..., 26] < 0.075
        return np.where(is_dropped, 0.0, rewards)
    if skill == "hammer":
        hand_offset = next_observations[..., 33:36] - next_observations[..., 36:39]
    elif skill == "door":
        hand_offset = next_observations[..., 35:38]
    else:
        hand_offset = next_observations[..., 30:33]
    return np.asarray(rewards - 0.2 * np.linalg.norm(hand_offset, axis=-1))


def compute_success_flags(skill: str, observations: Array) -> Array:
    """Compute the simulator's success flag from each observation, for data that does not store it."""
    if skill == "door":
        return observations[:, 28] >= 1.35
    if skill == "hammer":
        return np.asarray(np.abs(observations[:, 26] - 0.091) < 0.01)
    if skill == "relocate":
        return np.asarray(np.linalg.norm(observations[:, 36:39], axis=1) < 0.1)
    is_aligned = np.sum(observations[:, 33:36] * observations[:, 36:39], axis=1) > 0.95
    is_near_target = np.linalg.norm(observations[:, 39:42], axis=1) < 0.075
    return np.asarray(is_aligned & is_near_target)


class AdroitSimulator:
    """An Adroit environment with D4RL's dense rewards."""

    def __init__(self, environment: str, skill: str) -> None:
        self.env = make_unwrapped_environment(environment)
        self.skill = skill

    def reset(self, seed: int) -> Array:
        self.observation: Array = self.env.reset(seed=seed)[0]
        return self.observation

    def step(self, action: Array) -> StepResult:
        previous_observation = self.observation
        self.observation, reward, _, _, info = self.env.step(action)
        reward = convert_to_d4rl_rewards(self.skill, previous_observation, self.observation, reward)
        return StepResult(self.observation, float(reward), terminated=False, success=bool(info["success"]))


class DemonstrationSimulator(AdroitSimulator):
    """Its seed is an index into `initial_states`."""

    def __init__(self, environment: str, skill: str, initial_states: Sequence[dict[str, Array]]) -> None:
        super().__init__(environment, skill)
        self.initial_states = initial_states

    def reset(self, seed: int) -> Array:
        state = {name: self.initial_states[seed][name] for name in self.env._state_space}
        self.observation = self.env.reset(seed=seed, options={"initial_state_dict": state})[0]
        return self.observation


@dataclass(frozen=True, kw_only=True)
class AdroitTask(Task):
    skill: str

    metric: ClassVar[str] = "D4RL-normalised return"
    environment_count: ClassVar[int] = 8
    has_rebuilt_data: ClassVar[bool] = True

    @property
    def tier(self) -> str:
        """The data tier: `human`, `cloned` or `expert`."""
        return self.name.rpartition("-")[2]

    @property
    def behaviour_policy_steps(self) -> dict[str, int]:
        return BEHAVIOUR_POLICY_STEPS.get((self.skill, self.tier), {})

    @property
    def minari_dataset_id(self) -> str:
        return f"D4RL/{self.skill}/{self.tier}-v2"

    @property
    def demonstration_task(self) -> str | None:
        return f"adroit/{self.skill}-human" if self.tier == "cloned" else None

    def create_simulator(self) -> AdroitSimulator:
        return AdroitSimulator(self.environment, self.skill)

    def preprocess_episodes(self, raw_dataset: RawDataset) -> list[Episode]:
        if raw_dataset.origin != "gymnasium" or raw_dataset.environment != self.environment:
            return raw_dataset.episodes
        episodes = []
        for episode in raw_dataset.episodes:
            observations = episode.observations
            rewards = convert_to_d4rl_rewards(self.skill, observations[:-1], observations[1:], episode.rewards)
            episodes.append(replace(episode, rewards=rewards))
        return episodes

    def sparse_rewards(self, episode: Episode) -> Array:
        if episode.success is None:
            return compute_success_flags(self.skill, episode.observations[1:])
        return episode.success

    def is_success(self, episode: Episode) -> bool:
        return bool(np.count_nonzero(self.sparse_rewards(episode)) > GOAL_STEP_THRESHOLDS[self.skill])

    def score(self, episode: Episode) -> float:
        random_return, expert_return = REFERENCE_RETURNS[self.skill]
        return 100 * (float(episode.rewards.sum()) - random_return) / (expert_return - random_return)


TASKS = [
    AdroitTask(
        name=f"adroit/{skill}-{tier}",
        environment=f"AdroitHand{skill.title()}-v1",
        horizon=horizon,
        observation_size=observation_size,
        action_size=action_size,
        version=2,  # in version 1, one step at the goal was a success
        skill=skill,
    )
    for skill, horizon, observation_size, action_size in [
        ("pen", 100, 45, 24),  # D4RL's reference returns are for 100 steps, not Gymnasium's 200
        ("door", 200, 39, 28),
        ("hammer", 200, 46, 26),
        ("relocate", 200, 39, 30),
    ]
    for tier in ("human", "cloned", "expert")
]
