"""Gymnasium's Hopper, Walker2d and HalfCheetah, stepped together by `mujoco.batch`.

Observations, rewards and terminations equal Gymnasium's bit for bit. The humanoids are not batched: they observe
contact forces, which Gymnasium computes with a call that `mujoco.batch` lacks.
"""

from typing import Any

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.tasks.simulators import BatchResult, get_thread_count

MAX_OBSERVED_VELOCITY = 10  # of the two robots that can fall


class PlanarRobotBatch:
    """`env` supplies the model, the reward's constants and the initial states. It is never stepped."""

    def __init__(self, env: Any, row_count: int) -> None:
        from mujoco.batch import Batch

        self.env = env
        self._batch = Batch(env.model, row_count, min(get_thread_count(), row_count))
        self._controls, self._position_count = self._batch.bind("ctrl"), env.model.nq
        self._step_seconds = env.dt
        self._state_size = env.model.nq + env.model.nv
        self._states = self._batch.state[:, 1 : 1 + self._state_size]  # the positions and velocities follow the time
        self._can_fall = hasattr(env, "is_healthy")
        # Open intervals of a healthy state. Only Hopper limits more than its height and its angle.
        self._low, self._high = np.full((2, self._state_size), [[-np.inf], [np.inf]])
        if self._can_fall:
            self._low[2:], self._high[2:] = getattr(env, "_healthy_state_range", (-np.inf, np.inf))
            self._low[1:3], self._high[1:3] = np.transpose([env._healthy_z_range, env._healthy_angle_range])
        self._rewards_last_step = env.spec.version < 5  # whether the step that falls has the survival bonus

    def reset(self, row: int, seed: int) -> Array:
        import mujoco

        observation, _ = self.env.reset(seed=seed)
        mujoco.mj_getState(self.env.model, self.env.data, self._batch.state[row], mujoco.mjtState.mjSTATE_INTEGRATION)
        return np.asarray(observation)

    def step(self, rows: Array, actions: Array) -> BatchResult:
        previous_x = self._states[rows, 0]
        self._controls[rows] = actions
        self._batch.step(None if len(rows) == len(self._states) else rows, self.env.frame_skip)
        states = self._states[rows]
        rewards = (states[:, 0] - previous_x) / self._step_seconds
        terminated = no_flags = np.zeros(len(rows), bool)
        if self._can_fall:
            is_healthy = ((self._low < states) & (states < self._high)).all(axis=1)
            rewards += is_healthy | self._rewards_last_step
            terminated = ~is_healthy
            velocities = states[:, self._position_count :]
            np.maximum(np.minimum(velocities, MAX_OBSERVED_VELOCITY), -MAX_OBSERVED_VELOCITY, out=velocities)
        rewards -= self.env._ctrl_cost_weight * np.square(actions).sum(axis=1)
        return BatchResult(states[:, 1:], rewards, terminated, success=no_flags, truncated=no_flags)
