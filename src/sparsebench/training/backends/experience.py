"""What an online method learns from: its rollouts, or the replay buffer that they fill."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from sparsebench.blocks.replay import ReplayBuffer, get_row_size, pack_rows
from sparsebench.contract.data import Array, Reward
from sparsebench.contract.method import OffPolicyMethod, Rollout
from sparsebench.storage.checkpoints import REPLAY_LEAF_NAMES
from sparsebench.tasks.base import Task
from sparsebench.tasks.collector import CollectorState, RolloutCollector
from sparsebench.training.backends.base import KeyStream, Leaves

Explore = Callable[[Array, int], Array]  # from observations and the index of the step in the rollout
COLLECTOR_LEAF_NAMES = [f"collector/{name}" for name in CollectorState._fields]
ZERO_COPY_ALIGNMENT = 64  # bytes; XLA copies an array with a smaller alignment in every call


class RolloutSource:
    """The simulators of one on-policy run. With its leaves, a checkpoint resumes the episodes in progress."""

    leaf_names = COLLECTOR_LEAF_NAMES

    def __init__(self, method: Any, task: Task, reward: Reward, seed: int, leaves: Leaves) -> None:
        """`leaves` ends with this class's leaves."""
        self.method = method
        self.task = task
        collector_leaves = leaves[-len(self.leaf_names) :][: len(COLLECTOR_LEAF_NAMES)]
        self.collector = RolloutCollector(task, reward, seed, CollectorState(*collector_leaves))

    @classmethod
    def create_leaves(cls, method: Any, task: Task) -> Leaves:
        return list(CollectorState.create(task, method.environments))

    @classmethod
    def make_example(cls, method: Any, task: Task) -> Any:
        """Return zeros with the structure and shapes of the result of `collect`."""
        batch_shape = method.rollout_steps, method.environments
        observations: Any = np.zeros((*batch_shape, task.observation_size), np.float32)
        actions: Any = np.zeros((*batch_shape, task.action_size), np.float32)
        scalars: Any = np.zeros(batch_shape, np.float32)
        return Rollout(observations, actions, scalars, observations, terminated=scalars, ended=scalars)

    def get_leaves(self, update_count: int) -> Leaves:
        return list(self.collector.get_state())

    def collect(self, explore: Explore, step: int) -> Any:
        """Step the simulators, and return the last argument of update number `step`."""
        return self._collect_rollout(explore, self.method.rollout_steps)

    def _collect_rollout(self, explore: Explore, step_count: int) -> Rollout:
        arrays: Any = self.collector.collect(explore, step_count)
        return Rollout(*arrays)


def _allocate_aligned(shape: tuple[int, ...]) -> Array:
    """Return float32 zeros, which take no memory until they are written."""
    byte_count = 4 * math.prod(shape)
    memory = np.zeros(byte_count + ZERO_COPY_ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % ZERO_COPY_ALIGNMENT
    return memory[offset : offset + byte_count].view(np.float32).reshape(shape)


@partial(jax.jit, donate_argnums=0)
def _write_rows(rows: jax.Array, indices: Array, new_rows: Array) -> jax.Array:
    return rows.at[indices].set(new_rows)


class ReplaySource(RolloutSource):
    """The simulators and the replay buffer of one off-policy run. It writes to the buffer in its leaves in place."""

    leaf_names = COLLECTOR_LEAF_NAMES + REPLAY_LEAF_NAMES

    def __init__(self, method: Any, task: Task, reward: Reward, seed: int, leaves: Leaves) -> None:
        super().__init__(method, task, reward, seed, leaves)
        self.count, rows = int(leaves[-2]), leaves[-1]
        self.rows = _allocate_aligned(rows.shape)
        self.rows[: self.count] = rows[: self.count]
        # An accelerator keeps its own copy, so that an update transfers only the new rows.
        self._device_rows = None if jax.default_backend() == "cpu" else jax.device_put(self.rows.copy())

    @classmethod
    def create_leaves(cls, method: Any, task: Task) -> Leaves:
        buffer = cls.make_example(method, task)
        return [*super().create_leaves(method, task), buffer.count, buffer.rows]

    @classmethod
    def make_example(cls, method: Any, task: Task) -> ReplayBuffer:
        capacity = min(method.buffer_size, method.count_steps(method.updates))
        rows = np.zeros((capacity, get_row_size(task.observation_size, task.action_size)), np.float32)
        return ReplayBuffer(rows, np.int32(0), task.observation_size, method.environments)

    def get_leaves(self, update_count: int) -> Leaves:
        """A finished run has an empty buffer, so its checkpoint is small."""
        is_finished = update_count == self.method.updates
        buffer_leaves = [np.int32(0), self.rows[:0].copy()] if is_finished else [np.int32(self.count), self.rows]
        return super().get_leaves(update_count) + buffer_leaves

    def collect(self, explore: Explore, step: int) -> ReplayBuffer:
        method = self.method
        if step == 0:
            rng = np.random.default_rng([self.collector.seed, KeyStream.EXPLORE])
            shape = method.environments, self.task.action_size
            self._add_steps(lambda *_: rng.uniform(-1, 1, shape), method.count_steps(0) // method.environments)
        if step % method.gradient_steps == 0:
            self._add_steps(explore, 1)
        rows = self.rows if self._device_rows is None else self._device_rows
        return ReplayBuffer(rows, np.int32(self.count), self.task.observation_size, method.environments)

    def _add_steps(self, explore: Explore, step_count: int) -> None:
        new_rows = pack_rows(self._collect_rollout(explore, step_count))
        self.count += len(new_rows)
        kept_rows = new_rows[-len(self.rows) :]
        indices = np.arange(self.count - len(kept_rows), self.count) % len(self.rows)
        self.rows[indices] = kept_rows
        if self._device_rows is not None:
            self._device_rows = _write_rows(self._device_rows, indices, kept_rows)


def get_source_class(method: Any) -> type[RolloutSource]:
    return ReplaySource if isinstance(method, OffPolicyMethod) else RolloutSource
