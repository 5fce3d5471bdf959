"""Nudged BC, this project's attempt to beat PREFORL: behaviour cloning on successes plus a bounded residual action.

    actor       minimises |actor(s) - a|^2 on successes; `rmse` is its remaining error in each action dimension
    value       minimises (value(s) - success)^2: the probability that an episode through s succeeds
    deviation   z = (a - actor(s)) / rmse
    gain        g = value(s_{t+k}) - value(s_t), with k geometric
    direction   minimises |direction(s) - (g - mean g at s) z|^2
    policy(s) = actor(s) + nudge * rmse * direction(s) / root mean square of direction

PREFORL's state negatives move the policy along a - a- without a bound, and a- was taken in another state, possibly by
another policy. Here each action is compared with the cloned action in the same state. Steps whose deviation exceeds
`reach` are excluded, so z is the dataset's exploration noise, and the mean of g z is a policy gradient.

The actor has PREFORL's network and batch size. The method scored below PREFORL on held-out tasks, so it is not in
`algorithms/`. It is kept so that this result can be reproduced.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.networks import MLP, Body, DeterministicActor, Value
from sparsebench.blocks.sampling import ArrayLike, Segments, Steps, Trajectories, sample_uniform
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Layers, Positive, Weight, setting

MOVING_AVERAGE_RATE = 0.02  # of `State.actor_mse` and `State.direction_mean_square`
MAX_DIRECTION = 3.0  # in units of the direction's root mean square
EPSILON = 1e-12


class LookaheadBatch(NamedTuple):
    observations: jax.Array
    actions: jax.Array
    future_observations: jax.Array  # (futures, batch, observation size)
    successful: jax.Array


class LookaheadSampler(NamedTuple):
    """A sampler of the steps of complete episodes, each with future observations of its episode."""

    steps: Steps
    episodes: ArrayLike  # each step's episode index
    # One entry per episode:
    last_observation_rows: ArrayLike
    successful: ArrayLike

    @classmethod
    def of(cls, dataset: Dataset) -> LookaheadSampler:
        last_rows = dataset.observation_rows[dataset.starts + dataset.lengths - 1] + dataset.has_last_observation
        steps = Steps.of(dataset, dataset.successful | dataset.failed)
        return cls(steps, dataset.episode_of_step, last_rows, dataset.successful)

    def sample(
        self, key: jax.Array, size: int, future_count: int, mean_offset: int, normalise: Normaliser
    ) -> LookaheadBatch:
        """Sample `size` steps. Future offsets are geometric with mean `mean_offset`, clipped to the episode's end."""
        step_key, offset_key = jax.random.split(key)
        step_indices = sample_uniform(step_key, self.steps.valid_indices, size)
        rows = self.steps.observation_rows[step_indices]
        episodes = self.episodes[step_indices]
        offsets = jax.random.geometric(offset_key, 1 / mean_offset, (future_count, size)).clip(1, 2**20)
        future_rows = jnp.minimum(rows + offsets, self.last_observation_rows[episodes])
        return LookaheadBatch(
            observations=normalise(self.steps.observations[rows]),
            future_observations=normalise(self.steps.observations[future_rows]),
            actions=self.steps.actions[step_indices],
            successful=self.successful[episodes].astype(jnp.float32),
        )


class State(NamedTuple):
    actor: Learner
    value: Learner
    direction: Learner  # its last output is the baseline: the mean gain at the state
    actor_mse: jax.Array  # one entry per action dimension
    direction_mean_square: jax.Array
    normalise: Normaliser


class Data(NamedTuple):
    successes: Trajectories
    complete_episodes: LookaheadSampler


def cloning_loss(actor: Network, successes: Segments) -> tuple[jax.Array, Metrics]:
    squared_errors = (actor(successes.observations) - successes.actions) ** 2
    mse = jax.vmap(successes.masked_mean, in_axes=-1)(squared_errors)
    return mse.mean(), {"cloning_loss": mse.mean(), "actor_mse": mse}


def value_loss(value: Network, batch: LookaheadBatch, weights: jax.Array) -> tuple[jax.Array, Metrics]:
    loss = weights @ (value(batch.observations) - batch.successful) ** 2
    return loss, {"chance_loss": loss}


def direction_loss(
    direction: Network, batch: LookaheadBatch, weights: jax.Array, gains: jax.Array, deviations: jax.Array
) -> tuple[jax.Array, Metrics]:
    outputs = direction(batch.observations)
    directions = outputs[:, :-1]
    advantages = gains - outputs[:, -1]
    targets = jax.lax.stop_gradient(advantages)[:, None] * deviations
    loss = weights @ (jnp.sum((directions - targets) ** 2, axis=-1) + advantages**2)
    return loss, {"direction_loss": loss, "direction_square": weights @ jnp.mean(directions**2, axis=-1)}


@dataclass(frozen=True)
class NudgedBC(OfflineMethod):
    nudge: Weight = setting(0.1, "residual action scale, as a fraction of the actor's RMSE", search=(0.05, 0.1, 0.2))
    reach: Positive = setting(2.0, "maximum root mean square deviation z of a step that trains value and direction")
    lookahead: Count = setting(20, "mean number of steps over which a gain is measured (mean k)", search=(10, 20, 40))
    futures: Count = setting(4, "future states sampled per step and averaged in its gain")
    batch_size: Count = setting(256, "batch size of value and direction, in steps of complete episodes")
    guide_hidden: Layers = setting((64, 64), "hidden layer widths of value and direction")
    guide_rate: Positive = setting(1e-3, "Adam learning rate of value and direction, with cosine decay to 0")
    hidden: Layers = setting((256, 256), "hidden layer widths of the actor")
    learning_rate: Positive = setting(3e-4, "Adam learning rate of the actor, with cosine decay to 0")
    segments: Count = setting(16, "batch size of the actor, in successful segments")
    segment_length: Count = setting(32, "steps per segment")

    def needs(self) -> tuple[Need, ...]:
        return ("failures",)

    def prepare(self, dataset: Dataset) -> Data:
        return Data(Trajectories.of(dataset, dataset.successful), LookaheadSampler.of(dataset))

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor_key, value_key, direction_key = jax.random.split(key, 3)
        actor = DeterministicActor(Body(self.hidden), spec.action_size)
        direction = MLP(Body(self.guide_hidden), spec.action_size + 1)
        return State(
            actor=Learner.create(actor, actor_key, spec.observation_size),
            value=Learner.create(Value(Body(self.guide_hidden)), value_key, spec.observation_size),
            direction=Learner.create(direction, direction_key, spec.observation_size),
            actor_mse=jnp.ones(spec.action_size),
            direction_mean_square=jnp.ones(()),
            normalise=spec.normalise,
        )

    def update(self, state: State, data: Data, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        segment_key, batch_key = jax.random.split(key)
        successes = data.successes.sample_subsequences(segment_key, self.segments, self.segment_length, state.normalise)
        batch = data.complete_episodes.sample(batch_key, self.batch_size, self.futures, self.lookahead, state.normalise)

        deviations = (batch.actions - state.actor(batch.observations)) / jnp.sqrt(state.actor_mse + EPSILON)
        is_included = jnp.mean(deviations**2, axis=-1) < self.reach**2
        weights = is_included / jnp.maximum(is_included.sum(), 1)
        gains = state.value(batch.future_observations).mean(axis=0) - state.value(batch.observations)
        gains /= jnp.sqrt(weights @ gains**2 + EPSILON)

        decay = optax.cosine_decay_schedule(1, self.updates)(step)
        actor, metrics = state.actor.descend(decay * self.learning_rate, cloning_loss, successes)
        value, value_metrics = state.value.descend(decay * self.guide_rate, value_loss, batch, weights)
        direction, direction_metrics = state.direction.descend(
            decay * self.guide_rate, direction_loss, batch, weights, gains, deviations
        )
        metrics |= value_metrics | direction_metrics | {"within_reach": is_included.mean()}
        actor_mse, direction_mean_square = optax.incremental_update(
            (metrics.pop("actor_mse"), metrics["direction_square"]),
            (state.actor_mse, state.direction_mean_square),
            MOVING_AVERAGE_RATE,
        )
        return State(actor, value, direction, actor_mse, direction_mean_square, state.normalise), metrics

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        observation = state.normalise(observation)
        direction = state.direction(observation)[..., :-1] / jnp.sqrt(state.direction_mean_square + EPSILON)
        residual = self.nudge * jnp.sqrt(state.actor_mse) * direction.clip(-MAX_DIRECTION, MAX_DIRECTION)
        return jnp.clip(state.actor(observation) + residual, -1, 1)
