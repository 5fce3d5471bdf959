"""The replay buffer of an off-policy method. The runner fills it, and `update` samples from it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from sparsebench.blocks.sampling import ArrayLike, Batch, Normalise, merge_chunks, merge_steps
from sparsebench.contract.data import Array
from sparsebench.contract.method import Rollout

REWARD, TERMINATED, ENDED = range(3)  # the first columns of a row; the observations and the action follow
SCALAR_COUNT = 3


def get_row_size(observation_size: int, action_size: int) -> int:
    return SCALAR_COUNT + 2 * observation_size + action_size


def pack_rows(rollout: Rollout) -> Array:
    """Return one row per transition, in time order, with the clipped actions that the simulators received."""
    scalars = [values[..., None] for values in (rollout.rewards, rollout.terminated, rollout.ended)]
    rows = np.concatenate([*scalars, rollout.observations, rollout.next_observations, rollout.actions.clip(-1, 1)], -1)
    return rows.reshape(-1, rows.shape[-1])


class ReplayBuffer(struct.PyTreeNode):
    """A ring buffer with the samplers of `Transitions`. Environments are interleaved.

    The outcome of an episode is not known when its steps are added, so a `Batch` has None for `successful`.
    """

    rows: ArrayLike  # (capacity, row size); transition i of the run is in row i % capacity
    count: ArrayLike  # of the transitions added so far, including the overwritten ones
    observation_size: int = struct.field(pytree_node=False)
    environment_count: int = struct.field(pytree_node=False)

    def sample(self, key: jax.Array, size: int, normalise: Normalise | None = None) -> Batch:
        """Sample `size` transitions uniformly, with replacement."""
        return self.get_batch(self._sample_steps(key, size), normalise)

    def sample_n_step(
        self, key: jax.Array, size: int, length: int, discount: float, normalise: Normalise | None = None
    ) -> Batch:
        """Sample `size` transitions that each span up to `length` steps. See `merge_steps`."""
        return merge_steps(self, *self._sample_windows(key, size, length), discount, normalise)

    def sample_chunks(
        self, key: jax.Array, size: int, length: int, discount: float, normalise: Normalise | None = None
    ) -> tuple[Batch, jax.Array]:
        """Like `sample_n_step`, with all actions of each transition, and their mask. See `merge_chunks`."""
        return merge_chunks(self, *self._sample_windows(key, size, length), discount, normalise)

    def get_batch(self, steps: jax.Array, normalise: Normalise | None = None) -> Batch:
        """Return the transitions whose indices in the run are `steps`."""
        rows, has_next_step = self._get_rows(steps), self._has_next_step(steps)
        next_rows = self._get_rows(steps + has_next_step * self.environment_count)
        boundaries = SCALAR_COUNT + self.observation_size * np.arange(3)
        _, observations, next_observations, actions = jnp.split(rows, boundaries, axis=-1)
        unknown: Any = None
        return Batch(
            observations=observations if normalise is None else normalise(observations),
            actions=actions,
            rewards=rows[..., REWARD],
            next_observations=next_observations if normalise is None else normalise(next_observations),
            continues=1 - rows[..., TERMINATED],
            next_actions=next_rows[..., boundaries[-1] :],
            has_next_action=has_next_step.astype(jnp.float32),
            successful=unknown,
        )

    def _get_rows(self, steps: jax.Array) -> jax.Array:
        return jnp.asarray(self.rows)[steps % len(self.rows)]

    def _has_next_step(self, steps: jax.Array) -> jax.Array:
        return (self._get_rows(steps)[..., ENDED] == 0) & (steps + self.environment_count < self.count)

    def _sample_steps(self, key: jax.Array, size: int) -> jax.Array:
        return jax.random.randint(key, (size,), jnp.maximum(self.count - len(self.rows), 0), self.count)

    def _sample_windows(self, key: jax.Array, size: int, length: int) -> tuple[jax.Array, jax.Array]:
        steps = self._sample_steps(key, size)[:, None] + self.environment_count * jnp.arange(length)
        is_last = ~self._has_next_step(steps)
        return steps, jnp.cumsum(is_last, axis=1) - is_last == 0
