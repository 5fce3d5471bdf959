"""Tasks with a known optimum, which test whether a method learns at all.

A point moves by up to 0.2 per step along each axis. Each step inside the goal disc has reward 1, and leaving the square
[-1, 1]^2 terminates the episode. The optimal policy always reaches the disc and stays in it. The dataset has uniformly
random actions, whose mean is zero. Actions lie in [-2, 2], which exercises action scaling.

`probe/guided` differs only in its dataset, which mostly moves towards the disc, so behaviour cloning also solves it.

In `probe/memory`, only the first observation shows a cue, one of the four corners (±1, ±1), and the last action must
have its signs. No action affects an observation, so a policy without memory succeeds in a quarter of the episodes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.tasks.base import BundledRecipe, Task
from sparsebench.tasks.simulators import StepResult

GOAL_CENTRE = np.array([0.3, -0.2])
GOAL_RADIUS = 0.3
STEP_SIZE = 0.1  # the displacement per unit of action
MEMORY_HORIZON = 8


def _draw_probe(size: int, disc_centre: Array, point: Array) -> Array:
    axis = np.linspace(-1, 1, size)
    pixel_positions = np.stack(np.meshgrid(axis, -axis), axis=-1)
    image = np.full((size, size, 3), 255, np.uint8)
    image[np.linalg.norm(pixel_positions - disc_centre, axis=-1) <= GOAL_RADIUS] = 0, 158, 115
    image[np.linalg.norm(pixel_positions - point, axis=-1) <= 0.03] = 0
    return image


class ProbeSimulator:
    def reset(self, seed: int) -> Array:
        rng = np.random.default_rng(seed)
        self.position: Array = GOAL_CENTRE
        while np.linalg.norm(self.position - GOAL_CENTRE) < GOAL_RADIUS + 0.1:
            self.position = rng.uniform(-0.8, 0.8, 2)
        return self.position

    def step(self, action: Array) -> StepResult:
        self.position = self.position + STEP_SIZE * action
        is_at_goal = bool(np.linalg.norm(self.position - GOAL_CENTRE) <= GOAL_RADIUS)
        is_out_of_bounds = bool(np.abs(self.position).max() > 1)
        return StepResult(self.position, float(is_at_goal), terminated=is_out_of_bounds, success=is_at_goal)


@dataclass(frozen=True)
class ProbeTask(Task):
    uses_mujoco: ClassVar[bool] = False
    bundled_recipe: ClassVar[BundledRecipe] = "random_actions"

    def create_simulator(self) -> ProbeSimulator:
        return ProbeSimulator()

    def create_renderer(self, size: int) -> tuple[ProbeSimulator, Callable[[], Array]]:
        simulator = self.create_simulator()
        return simulator, lambda: _draw_probe(size, GOAL_CENTRE, simulator.position)


@dataclass(frozen=True)
class GuidedProbeTask(ProbeTask):
    bundled_recipe: ClassVar[BundledRecipe] = "probe_controller"


class MemorySimulator:
    """An observation is the cue, or zeros after the first step, and the elapsed fraction of the episode."""

    def reset(self, seed: int) -> Array:
        self.cue = np.random.default_rng(seed).choice([-1.0, 1.0], 2)
        self.step_count = 0
        self.last_action: Array = np.zeros(2)
        return np.append(self.cue, 0)

    def step(self, action: Array) -> StepResult:
        self.step_count += 1
        self.last_action = action
        is_last_step = self.step_count == MEMORY_HORIZON
        is_correct = is_last_step and bool((action * self.cue > 0).all())
        observation = np.array([0, 0, self.step_count / MEMORY_HORIZON])
        return StepResult(observation, float(is_correct), terminated=is_last_step, success=is_correct)


@dataclass(frozen=True)
class MemoryProbeTask(Task):
    uses_mujoco: ClassVar[bool] = False
    bundled_recipe: ClassVar[BundledRecipe] = "random_actions"

    def create_simulator(self) -> MemorySimulator:
        return MemorySimulator()

    def create_renderer(self, size: int) -> tuple[MemorySimulator, Callable[[], Array]]:
        simulator = self.create_simulator()
        return simulator, lambda: _draw_probe(size, simulator.cue / 2, simulator.last_action)


TASKS = [
    ProbeTask("probe/point", "Point-v1", horizon=30, observation_size=2, action_size=2, action_limit=2.0),
    GuidedProbeTask("probe/guided", "Point-v1", horizon=30, observation_size=2, action_size=2, action_limit=2.0),
    MemoryProbeTask("probe/memory", "Memory-v1", horizon=MEMORY_HORIZON, observation_size=3, action_size=2),
]
