"""Maze2D, as Minari's PointMaze: a ball rolls from a fixed cell to an observed goal, which is resampled on arrival.

An observation is (x, y, x velocity, y velocity, goal x, goal y).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

import numpy as np
from filelock import FileLock

from sparsebench.contract.data import Array, Episode, RawDataset
from sparsebench.files import get_cache_directory
from sparsebench.tasks.base import BundledRecipe, Task
from sparsebench.tasks.environments import make_unwrapped_environment
from sparsebench.tasks.rendering import Camera
from sparsebench.tasks.simulators import Simulator, StepResult

GOAL_RADIUS = 0.45
START_CELL = (1, 1)  # (row, column): the top left free cell of every layout
POSITION = slice(0, 2)
VELOCITY = slice(2, 4)
BALL_STATE = slice(0, 4)
GOAL = slice(4, 6)
# From no goal to the goal rate of Minari's data: the horizon divided by its mean episode length.
REFERENCE_SCORES = {"umaze": (0.0, 3.96), "medium": (0.0, 2.85), "large": (0.0, 2.69)}


class MazeSimulator:
    """A PointMaze environment whose observation shows the new goal on the step that reaches the previous one."""

    def __init__(self, environment: str) -> None:
        # The constructor writes a model file whose name is only a timestamp, and does not delete it.
        with FileLock(get_cache_directory("locks") / "pointmaze.lock"):
            self.env = make_unwrapped_environment(environment, continuing_task=True, reset_target=True)
            Path(self.env.tmp_xml_file_path).unlink()

    def reset(self, seed: int) -> Array:
        observation, _ = self.env.reset(seed=seed, options={"reset_cell": np.array(START_CELL)})
        self.env.update_goal(observation["achieved_goal"])  # resamples a goal that is reached at the start
        return np.concatenate([observation["observation"], self.env.goal])

    def step(self, action: Array) -> StepResult:
        # `env.step` would clip the action again, compute the distance three times, and return the goal just reached.
        point_env = self.env.point_env
        point_env._clip_velocity()
        point_env.do_simulation(action, point_env.frame_skip)
        state = point_env.data.qpos.tolist() + point_env.data.qvel.tolist()
        reached_goal = math.dist(state[POSITION], self.env.goal.tolist()) <= GOAL_RADIUS
        if reached_goal:
            self.env.update_goal(np.array(state[POSITION]))
        observation = np.array(state + self.env.goal.tolist())
        return StepResult(observation, float(reached_goal), terminated=False, success=reached_goal)


def compute_goal_distances(observations: Array) -> Array:
    """Return, for each step, the distance from the position after it to the goal observed before it."""
    return np.asarray(np.linalg.norm(observations[1:, POSITION] - observations[:-1, GOAL], axis=1))


def replace_stale_goals(observations: Array) -> Array:
    """Return a copy of `observations` in which every row has the current goal.

    Only an arrival changes the goal. If it changes on any other step, the row before that step has a stale goal.
    """
    was_at_goal = np.linalg.norm(observations[:-1, POSITION] - observations[:-1, GOAL], axis=1) <= GOAL_RADIUS
    reached_goal = (compute_goal_distances(observations) <= GOAL_RADIUS) & ~was_at_goal
    corrected = observations.copy()
    corrected[:-1, GOAL] = np.where(reached_goal[:, None], observations[:-1, GOAL], observations[1:, GOAL])
    return corrected


def _compute_goal_rewards(episode: Episode, corrected_observations: Array) -> Array:
    reached_goal = compute_goal_distances(corrected_observations) <= GOAL_RADIUS
    if not episode.has_last_observation:
        reached_goal[-1] = episode.rewards[-1] == 1
    return reached_goal.astype(np.float64)


@dataclass(frozen=True)
class MazeTask(Task):
    metric: ClassVar[str] = "goals reached per episode"
    observation_keys: ClassVar[tuple[str, ...]] = ("observation", "desired_goal")
    environment_count: ClassVar[int] = 10
    bundled_recipe: ClassVar[BundledRecipe] = "maze_controller"

    @property
    def layout(self) -> str:
        return self.name.removeprefix("maze2d/")

    @property
    def reference_scores(self) -> tuple[float, float]:
        return REFERENCE_SCORES[self.layout]

    @property
    def minari_dataset_id(self) -> str:
        return f"D4RL/pointmaze/{self.layout}-v2"

    def create_simulator(self) -> MazeSimulator:
        return MazeSimulator(self.environment)

    def create_renderer(self, size: int) -> tuple[Simulator, Callable[[], Array]]:
        simulator = self.create_simulator()
        return simulator, Camera(simulator.env.point_env, size)

    def preprocess_episodes(self, raw_dataset: RawDataset) -> list[Episode]:
        if raw_dataset.origin == "sparsebench":
            return raw_dataset.episodes
        corrected = [replace_stale_goals(episode.observations) for episode in raw_dataset.episodes]
        for earlier, later in pairwise(corrected):
            if np.array_equal(earlier[-1, BALL_STATE], later[0, BALL_STATE]):  # one trajectory, split at a goal
                earlier[-1, GOAL] = later[0, GOAL]
        return [
            replace(
                episode,
                observations=observations,
                rewards=_compute_goal_rewards(episode, observations),
                success=None,
                terminated=False,  # the trajectory continues after a goal
            )
            for episode, observations in zip(raw_dataset.episodes, corrected, strict=True)
        ]

    def dense_rewards(self, episode: Episode) -> Array:
        return np.exp(-compute_goal_distances(episode.observations))

    def is_complete(self, episode: Episode) -> bool:
        return len(episode) >= self.horizon  # a shorter episode without a goal is only the tail of a trajectory

    def score(self, episode: Episode) -> float:
        return float(episode.rewards.sum())


TASKS = [
    MazeTask(
        f"maze2d/{layout.lower()}",
        f"PointMaze_{layout}-v3",
        horizon=horizon,
        observation_size=6,
        action_size=2,
        version=2,  # in version 1, the start was random
    )
    for layout, horizon in [("UMaze", 300), ("Medium", 600), ("Large", 800)]
]
