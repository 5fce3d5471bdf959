"""The scripted policies that generate bundled datasets."""

import warnings
from collections import deque
from typing import Any

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.tasks import probe
from sparsebench.tasks.base import Task
from sparsebench.tasks.maze2d import GOAL, POSITION, VELOCITY
from sparsebench.tasks.policies import MemorylessPolicy

MazeCell = tuple[int, int]  # (row, column)
WALL = 1  # in a maze's map
WAYPOINT_RADIUS = 0.1
POSITION_GAIN = 10


class WaypointController:
    """D4RL's maze controller: PD control along the shortest path through the maze's cells.

    A new goal always starts a new route, so no state carries over from one episode to the next.
    """

    def __init__(self, task: Task, rng: np.random.Generator, noise_std: float) -> None:
        simulator: Any = task.create_simulator()
        self.maze = simulator.env.maze
        self.rng = rng
        self.noise_std = noise_std
        self.goals = np.full((task.environment_count, 2), np.nan)
        self.waypoints = np.zeros((task.environment_count, 2))
        self.routes: list[deque[Array]] = [deque() for _ in range(task.environment_count)]

    def __call__(self, observations: Array) -> Array:
        positions = observations[:, POSITION]
        goals = observations[:, GOAL]
        for row in np.flatnonzero((goals != self.goals).any(axis=1)):
            self.goals[row] = goals[row]
            self.routes[row] = self._plan_route(positions[row], self.goals[row].copy())
            self.waypoints[row] = self.routes[row].popleft()
        for row in np.flatnonzero(np.linalg.norm(self.waypoints - positions, axis=1) <= WAYPOINT_RADIUS):
            if self.routes[row]:
                self.waypoints[row] = self.routes[row].popleft()
        actions = (POSITION_GAIN * (self.waypoints - positions) - observations[:, VELOCITY]).clip(-1, 1)
        return np.asarray(actions + self.rng.normal(0, self.noise_std, actions.shape))

    def _plan_route(self, position: Array, goal: Array) -> deque[Array]:
        """Return one jittered waypoint per cell between `position` and `goal`, followed by `goal`."""
        start_cell = tuple(self.maze.cell_xy_to_rowcol(position))
        goal_cell = tuple(self.maze.cell_xy_to_rowcol(goal))
        # Breadth-first search from the goal.
        next_cells: dict[MazeCell, MazeCell] = {goal_cell: goal_cell}
        frontier = deque([goal_cell])
        while frontier:
            row, column = frontier.popleft()
            for cell in (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1):
                if cell not in next_cells and self.maze.maze_map[cell[0]][cell[1]] != WALL:
                    next_cells[cell] = (row, column)
                    frontier.append(cell)
        route: deque[Array] = deque()
        cell = next_cells.get(start_cell, goal_cell)
        while cell != goal_cell:
            route.append(self.maze.cell_rowcol_to_xy(cell) - self.rng.uniform(0, 0.2, 2))
            cell = next_cells[cell]
        route.append(goal)
        return route


def make_scripted_expert(task: Task) -> MemorylessPolicy:
    """Return MetaWorld's scripted expert for `task`."""
    from metaworld.policies import ENV_POLICY_MAP

    expert = ENV_POLICY_MAP[task.environment]()

    def compute_actions(observations: Array) -> Array:
        # The experts warn about out-of-bounds actions, which the caller clips.
        with warnings.catch_warnings(action="ignore"):
            # `astype` makes a copy, because some experts modify their argument.
            return np.array([expert.get_action(observation) for observation in observations.astype(np.float64)])

    return compute_actions


def make_probe_controller(rng: np.random.Generator) -> MemorylessPolicy:
    """Return a proportional controller towards the probe's goal, with Gaussian action noise."""

    def compute_actions(positions: Array) -> Array:
        return 5 * (probe.GOAL_CENTRE - positions) + rng.normal(0, 0.5, positions.shape)

    return compute_actions
