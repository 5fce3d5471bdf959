"""Gymnasium's control tasks with sparse rewards, scored by their dense return.

Wu and Cao (2025) do not state how they made the rewards sparse. There are two protocols: `control/*` rewards
milestones, and `withheld/*` gives the dense reward on a few random steps. Both can label any dataset of the simulator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sparsebench.contract.data import Array, Episode
from sparsebench.tasks.base import Task
from sparsebench.tasks.environments import GymnasiumSimulator
from sparsebench.tasks.planar import PlanarRobotBatch
from sparsebench.tasks.simulators import Simulator, SimulatorBatch

# The worst and the best mean in the task's row of Wu and Cao's Table 1.
REFERENCE_SCORES = {
    "halfcheetah": (24.03, 1696.59),
    "hopper": (17.72, 3570.98),
    "humanoid": (5.56, 5594.70),
    "walker2d": (13.88, 4943.86),
    "humanoidstandup": (30.35, 125178.96),
    "pendulum": (-1267.22, -177.31),
}
PLANAR_ROBOTS = ("halfcheetah", "hopper", "walker2d")
DEMONSTRATION_HORIZONS = 25  # the size of a bundled dataset, in multiples of the task's horizon
REWARD_PROBABILITY = 0.1  # provisional: benchmarks/tuning-withheld.toml selects it, and is incomplete


def count_new_milestones(progress: Array) -> Array:
    """Count, for each step, the positive integers that `progress` reaches for the first time."""
    return np.diff(np.maximum.accumulate(np.floor(progress).clip(min=0)), prepend=0)


@dataclass(frozen=True)
class ControlTask(Task):
    metric: ClassVar[str] = "dense return"
    environment_count: ClassVar[int] = 10

    @property
    def robot(self) -> str:
        return self.name.partition("/")[2]

    @property
    def reference_scores(self) -> tuple[float, float]:
        return REFERENCE_SCORES[self.robot]

    @property
    def behaviour_policy_steps(self) -> dict[str, int]:
        return {f"{self.robot}-expert": DEMONSTRATION_HORIZONS * self.horizon}

    def create_simulator(self) -> GymnasiumSimulator:
        return GymnasiumSimulator(self.environment)

    def create_simulator_batch(self, row_count: int) -> SimulatorBatch:
        if self.robot in PLANAR_ROBOTS:
            return PlanarRobotBatch(self.create_simulator().env, row_count)
        return super().create_simulator_batch(row_count)

    def score(self, episode: Episode) -> float:
        return float(episode.rewards.sum())


@dataclass(frozen=True, kw_only=True)
class LocomotionTask(ControlTask):
    """Reward 1 for each new multiple of `metres` ahead of the start. Distance is the integral of the observed speed."""

    metres: float
    speed_index: int
    step_seconds: float

    def sparse_rewards(self, episode: Episode) -> Array:
        speeds = episode.observations[:, self.speed_index].astype(float)
        distances = np.cumsum(speeds[:-1] + speeds[1:]) * self.step_seconds / 2
        return count_new_milestones(distances / self.metres)


@dataclass(frozen=True)
class StandupTask(ControlTask):
    """Reward 1 when the torso, which starts at a height of 0.1 m, first reaches 0.3 m, and for each further 0.1 m."""

    def sparse_rewards(self, episode: Episode) -> Array:
        heights = episode.observations[1:, 0].astype(float)
        return count_new_milestones(10 * heights - 2)


@dataclass(frozen=True)
class PendulumTask(ControlTask):
    """Reward 1 on each step that ends with the angle's cosine above 0.95, about 18 degrees from upright."""

    uses_mujoco: ClassVar[bool] = False

    def create_renderer(self, size: int) -> tuple[Simulator, Callable[[], Array]]:
        simulator = self.create_simulator()
        simulator.env.render_mode = "rgb_array"  # Pendulum has its own renderer
        return simulator, simulator.env.render

    def sparse_rewards(self, episode: Episode) -> Array:
        return np.asarray(episode.observations[1:, 0] > 0.95)


@dataclass(frozen=True)
class WithheldRewardTask(ControlTask):
    """Each step gives its dense reward with `reward_probability`, and otherwise 0. Success is reaching a milestone."""

    reward_probability: float = REWARD_PROBABILITY

    @property
    def milestone_task(self) -> ControlTask:
        return next(task for task in MILESTONE_TASKS if task.robot == self.robot)

    @property
    def uses_mujoco(self) -> bool:
        return self.milestone_task.uses_mujoco

    def create_renderer(self, size: int) -> tuple[Simulator, Callable[[], Array]]:
        return self.milestone_task.create_renderer(size)

    def sparse_rewards(self, episode: Episode) -> Array:
        """The first observation seeds the draws, so an episode's rewards do not change as it grows or is stored."""
        rng = np.random.default_rng(episode.observations[0].astype(np.float32).view(np.uint32))
        return np.where(rng.random(len(episode)) < self.reward_probability, episode.rewards, 0)

    def is_success(self, episode: Episode) -> bool:
        return self.milestone_task.is_success(episode)


MILESTONE_TASKS: list[ControlTask] = [
    LocomotionTask(
        name="control/halfcheetah",
        environment="HalfCheetah-v5",
        horizon=1000,
        observation_size=17,
        action_size=6,
        metres=5,
        speed_index=8,
        step_seconds=0.05,
    ),
    LocomotionTask(
        name="control/hopper",
        environment="Hopper-v5",
        horizon=1000,
        observation_size=11,
        action_size=3,
        metres=1,
        speed_index=5,
        step_seconds=0.008,
    ),
    LocomotionTask(
        name="control/humanoid",
        environment="Humanoid-v5",
        horizon=1000,
        observation_size=348,
        action_size=17,
        action_limit=0.4,
        metres=1,
        speed_index=22,
        step_seconds=0.015,
    ),
    LocomotionTask(
        name="control/walker2d",
        environment="Walker2d-v5",
        horizon=1000,
        observation_size=17,
        action_size=6,
        metres=1,
        speed_index=8,
        step_seconds=0.008,
    ),
    StandupTask(
        name="control/humanoidstandup",
        environment="HumanoidStandup-v5",
        horizon=1000,
        observation_size=348,
        action_size=17,
        action_limit=0.4,
    ),
    PendulumTask(
        name="control/pendulum",
        environment="Pendulum-v1",
        horizon=200,
        observation_size=3,
        action_size=1,
        action_limit=2.0,
    ),
]
TASKS = MILESTONE_TASKS + [
    WithheldRewardTask(
        f"withheld/{task.robot}",
        task.environment,
        task.horizon,
        task.observation_size,
        task.action_size,
        task.action_limit,
    )
    for task in MILESTONE_TASKS
]
