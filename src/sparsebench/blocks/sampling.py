"""Samplers that draw batches from flat arrays inside the compiled loop. No sample spans two episodes."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from sparsebench.blocks.normalisation import RunningMeanStd
from sparsebench.contract.data import Array, Dataset
from sparsebench.contract.method import Normaliser
from sparsebench.errors import DataError

ArrayLike = Any  # a NumPy array in `prepare`, a JAX array in `update`
Normalise = Normaliser | RunningMeanStd


def sample_uniform(key: jax.Array, values: ArrayLike, count: int) -> jax.Array:
    """Sample `count` of `values` uniformly, with replacement."""
    return jnp.asarray(values)[jax.random.randint(key, (count,), 0, len(values))]


def repeat_last_valid(indices: jax.Array, is_valid: jax.Array) -> jax.Array:
    """In each row of increasing `indices`, replace those after the valid prefix by the last valid one."""
    return jax.lax.cummax(jnp.where(is_valid, indices, 0), axis=1)


class Chunks(NamedTuple):
    """Observations, each with the actions from its step onwards."""

    observations: jax.Array  # (size, observation size)
    actions: jax.Array  # (size, length, action size); after the end of the episode, its last action repeats
    mask: jax.Array  # (size, length); 0 after the end of the episode


class Steps(NamedTuple):
    """A sampler of (observation, action) pairs."""

    observations: ArrayLike
    actions: ArrayLike
    observation_rows: ArrayLike  # each step's index into `observations`
    valid_indices: ArrayLike  # the steps that may be sampled

    @classmethod
    def of(cls, dataset: Dataset, episode_mask: Array | None = None) -> Steps:
        """Create a sampler over the episodes in `episode_mask`, by default all."""
        if episode_mask is None:
            episode_mask = np.ones(len(dataset.lengths), bool)
        valid_indices = np.flatnonzero(np.repeat(episode_mask, dataset.lengths)).astype(np.int32)
        return cls(dataset.observations, dataset.actions, dataset.observation_rows, valid_indices)

    def sample(self, key: jax.Array, size: int, normalise: Normalise) -> tuple[jax.Array, jax.Array]:
        """Return `size` normalised observations and their actions."""
        steps = sample_uniform(key, self.valid_indices, size)
        return normalise(self.observations[self.observation_rows[steps]]), self.actions[steps]

    def sample_chunks(self, key: jax.Array, size: int, length: int, normalise: Normalise) -> Chunks:
        """Sample `size` steps, each with the next `length` actions of its episode."""
        first_steps = sample_uniform(key, self.valid_indices, size)
        steps = jnp.minimum(first_steps[:, None] + jnp.arange(length), len(self.actions) - 1)
        rows = self.observation_rows[steps]
        is_valid = rows - rows[:, :1] == jnp.arange(length)  # the rows skip one at the end of an episode
        is_valid &= steps - steps[:, :1] == jnp.arange(length)
        actions = self.actions[repeat_last_valid(steps, is_valid)]
        return Chunks(normalise(self.observations[rows[:, 0]]), actions, is_valid.astype(jnp.float32))


class Batch(NamedTuple):
    """Transitions, one per row."""

    observations: jax.Array
    actions: jax.Array
    rewards: jax.Array
    next_observations: jax.Array
    continues: jax.Array  # 1 - terminated: 0 at a termination, 1 at a truncation
    next_actions: jax.Array  # valid only where `has_next_action` is 1
    has_next_action: jax.Array  # 0 on the last step of an episode
    successful: jax.Array  # 1 on every step of a successful episode; None from a `ReplayBuffer`

    def concatenate(self, other: Batch) -> Batch:
        """Return the rows of both batches, such as one from the dataset and one from the replay buffer."""
        pairs = zip(self, other, strict=True)
        fields: Any = [None if any(array is None for array in pair) else jnp.concatenate(pair) for pair in pairs]
        return Batch(*fields)


class TransitionSource(Protocol):
    def get_batch(self, steps: jax.Array, normalise: Normalise | None = None) -> Batch: ...


def merge_steps(
    source: TransitionSource, steps: jax.Array, is_valid: jax.Array, discount: float, normalise: Normalise | None
) -> Batch:
    """Merge the k valid, consecutive steps in each row of `steps` into one transition, for n-step returns.

        rewards = sum_{i < k} discount^i r_i,   continues = discount^(k - 1) (1 - terminated)

    The `next_` fields follow the k-th step, so `bellman_targets` with the same `discount` gives the k-step target.
    """
    steps = repeat_last_valid(steps, is_valid)
    first, last = source.get_batch(steps[:, 0], normalise), source.get_batch(steps[:, -1], normalise)
    weights = discount ** jnp.arange(steps.shape[1], dtype=jnp.float32)
    return last._replace(
        observations=first.observations,
        actions=first.actions,
        rewards=jnp.sum(is_valid * weights * source.get_batch(steps).rewards, axis=1),
        continues=weights[is_valid.sum(axis=1) - 1] * last.continues,
    )


def merge_chunks(
    source: TransitionSource, steps: jax.Array, is_valid: jax.Array, discount: float, normalise: Normalise | None
) -> tuple[Batch, jax.Array]:
    """Return the result of `merge_steps` with the `actions` of `Chunks`, and their mask."""
    actions = source.get_batch(repeat_last_valid(steps, is_valid)).actions
    batch = merge_steps(source, steps, is_valid, discount, normalise)
    return batch._replace(actions=actions), is_valid.astype(jnp.float32)


class Transitions(NamedTuple):
    """A sampler of transitions: the replay buffer of an offline method."""

    observations: ArrayLike
    actions: ArrayLike
    rewards: ArrayLike
    episodes: ArrayLike  # each step's episode index
    usable: ArrayLike  # valid indices: the steps that have a next observation or end in a termination
    # One entry per episode:
    starts: ArrayLike
    lengths: ArrayLike
    terminated: ArrayLike
    successful: ArrayLike

    @classmethod
    def of(cls, dataset: Dataset, rewards: Array | None = None) -> Transitions:
        """Create a sampler over all transitions. `rewards` replaces the dataset's rewards."""
        is_valid = np.ones(len(dataset.actions), bool)
        is_valid[dataset.starts + dataset.lengths - 1] = dataset.has_last_observation | dataset.terminated
        rewards = dataset.rewards if rewards is None else rewards.astype(np.float32)
        if dataset.rewards.any() and not dataset.rewards[is_valid].any():
            raise DataError(
                "every reward is on a timeout step that has no next observation; add next_observations to the dataset"
            )
        return cls(
            observations=dataset.observations,
            actions=dataset.actions,
            rewards=rewards,
            episodes=dataset.episode_of_step,
            usable=np.flatnonzero(is_valid).astype(np.int32),
            starts=dataset.starts,
            lengths=dataset.lengths,
            terminated=dataset.terminated,
            successful=dataset.successful,
        )

    def sample(self, key: jax.Array, size: int, normalise: Normalise | None = None) -> Batch:
        """Sample `size` transitions uniformly, with replacement."""
        return self.get_batch(sample_uniform(key, self.usable, size), normalise)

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

    def _sample_windows(self, key: jax.Array, size: int, length: int) -> tuple[jax.Array, jax.Array]:
        positions = jax.random.randint(key, (size,), 0, len(self.usable))[:, None] + jnp.arange(length)
        steps = self.usable[jnp.minimum(positions, len(self.usable) - 1)]
        return steps, (positions < len(self.usable)) & (self.episodes[steps] == self.episodes[steps[:, :1]])

    def get_batch(self, steps: jax.Array, normalise: Normalise | None = None) -> Batch:
        """Return the transitions at the step indices `steps`."""
        episodes = self.episodes[steps]
        is_last_step = steps + 1 == self.starts[episodes] + self.lengths[episodes]
        observations = self.observations[steps + episodes]
        next_observations = self.observations[steps + episodes + 1]
        return Batch(
            observations=observations if normalise is None else normalise(observations),
            actions=self.actions[steps],
            rewards=self.rewards[steps],
            next_observations=next_observations if normalise is None else normalise(next_observations),
            continues=1.0 - (is_last_step & self.terminated[episodes]),
            next_actions=self.actions[jnp.where(is_last_step, steps, steps + 1)],
            has_next_action=1.0 - is_last_step,
            successful=self.successful[episodes].astype(jnp.float32),
        )

    def sample_initial_observations(self, key: jax.Array, size: int, normalise: Normaliser) -> jax.Array:
        episodes = jax.random.randint(key, (size,), 0, len(self.starts))
        return normalise(self.observations[self.starts[episodes] + episodes])


def scale_rewards_by_return_range(dataset: Dataset) -> Array:
    """Apply CORL's reward normalisation: the highest and lowest episode returns then differ by 1000."""
    return_range = float(np.ptp(dataset.returns))
    return dataset.rewards * (1000 / return_range) if return_range else dataset.rewards


class Segments(NamedTuple):
    """Arrays of shape (segments, length, ...). Each segment is from one episode and in time order."""

    observations: jax.Array
    actions: jax.Array
    step_indices: jax.Array  # into the dataset
    mask: jax.Array  # 0 on the padding after an episode that is shorter than the segment

    def masked_mean(self, values: jax.Array) -> jax.Array:
        """Return the mean of `values`, of shape (segments, length), without the padding."""
        return jnp.sum(self.mask * values) / jnp.sum(self.mask)


class Trajectories(NamedTuple):
    """A sampler of segments. Episodes are sampled uniformly, whatever their lengths."""

    observations: ArrayLike
    actions: ArrayLike
    valid_episodes: ArrayLike  # indices of the episodes that may be sampled
    starts: ArrayLike
    lengths: ArrayLike

    @classmethod
    def of(cls, dataset: Dataset, episode_mask: Array) -> Trajectories:
        """Create a sampler over the episodes in `episode_mask`."""
        valid_episodes = np.flatnonzero(episode_mask).astype(np.int32)
        return cls(dataset.observations, dataset.actions, valid_episodes, dataset.starts, dataset.lengths)

    def sample_subsequences(self, key: jax.Array, count: int, length: int, normalise: Normaliser) -> Segments:
        """Sample `count` segments, each a uniformly random subset of `length` steps of an episode."""
        episode_key, step_key = jax.random.split(key)
        episodes = sample_uniform(episode_key, self.valid_episodes, count)
        offsets = sample_sorted_indices(step_key, jnp.maximum(self.lengths[episodes], length), length)
        return self._gather_segments(episodes, offsets, normalise)

    def sample_windows(self, key: jax.Array, count: int, length: int, normalise: Normaliser) -> Segments:
        """Sample `count` segments of `length` consecutive steps."""
        episode_key, step_key = jax.random.split(key)
        episodes = sample_uniform(episode_key, self.valid_episodes, count)
        max_offsets = jnp.maximum(self.lengths[episodes] - length, 0)
        first_offsets = jax.random.randint(step_key, (count,), 0, max_offsets + 1)
        return self._gather_segments(episodes, first_offsets[:, None] + jnp.arange(length), normalise)

    def _gather_segments(self, episodes: jax.Array, offsets: jax.Array, normalise: Normaliser) -> Segments:
        lengths = self.lengths[episodes, None]
        steps = self.starts[episodes, None] + jnp.minimum(offsets, lengths - 1)
        observations = normalise(self.observations[steps + episodes[:, None]])
        return Segments(observations, self.actions[steps], steps, mask=(offsets < lengths).astype(jnp.float32))


def sample_sorted_indices(key: jax.Array, sizes: jax.Array, count: int) -> jax.Array:
    """For each of `sizes`, sample `count` distinct integers below it and sort them.

    This is Floyd's algorithm, whose cost does not depend on `sizes`.
    """
    upper_bounds = sizes[:, None] - count + jnp.arange(count)
    candidates = jax.random.randint(key, upper_bounds.shape, 0, upper_bounds + 1)

    def fill_column(column: jax.Array, indices: jax.Array) -> jax.Array:
        is_duplicate = (indices == candidates[:, column, None]).any(axis=1)
        return indices.at[:, column].set(jnp.where(is_duplicate, upper_bounds[:, column], candidates[:, column]))

    return jnp.sort(jax.lax.fori_loop(0, count, fill_column, jnp.full_like(upper_bounds, -1)), axis=1)


def flatten_time_axis(values: jax.Array) -> jax.Array:
    """Reshape (steps, environments, ...) to (steps * environments, ...)."""
    return values.reshape(-1, *values.shape[2:])


def make_minibatches(key: jax.Array, samples: Any, batch_size: int, epochs: int) -> Any:
    """Shuffle the rows of the pytree `samples` once per epoch, and stack the minibatches on a new first axis.

    Each epoch drops its last minibatch if that is incomplete.
    """
    row_count = len(jax.tree.leaves(samples)[0])
    batch_size = min(batch_size, row_count)
    epoch_keys = jax.random.split(key, epochs)
    permutations = jax.vmap(lambda epoch_key: jax.random.permutation(epoch_key, row_count))(epoch_keys)
    indices = permutations[:, : row_count - row_count % batch_size].reshape(-1, batch_size)
    return jax.tree.map(lambda array: array[indices], samples)
