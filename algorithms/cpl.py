"""Contrastive Preference Learning (Hejna et al., ICLR 2024), with its settings for state inputs.

    S = -temperature * sum_t |policy(s_t) - a_t|^2     over a segment of consecutive steps
    L = mean softplus(bias * S_rejected - S_preferred)

The first 40% of the updates are behaviour cloning on all segments, including the rejected ones. Adam's state is then
reset, and the learning rate warms up linearly.

Departures.
- Preference labels come from episode outcomes, as in PREFORL's comparison: a segment of a successful episode is
  preferred to one of a failed episode. Pairs are resampled for each update.
- If an episode is shorter than a segment, both segments of the pair are truncated to its length, since a sum over
  fewer steps would have a higher score.
- Observations are standardised. The lengths of the cloning phase and the warm-up are proportional to `updates`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.distributions import squared_distance
from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.losses import preference_loss
from sparsebench.blocks.networks import Body, DeterministicActor
from sparsebench.blocks.sampling import Segments, Trajectories
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Dropout, Fraction, Layers, Positive, setting


class State(NamedTuple):
    actor: Learner
    normalise: Normaliser


class Data(NamedTuple):
    successes: Trajectories
    failures: Trajectories


def policy_loss(
    actor: Network, pairs: Segments, dropout_key: jax.Array | None, is_cloning: jax.Array, config: CPL
) -> tuple[jax.Array, Metrics]:
    """The first axis of `pairs` holds the preferred segments, then the rejected ones."""
    errors = squared_distance(actor(pairs.observations, dropout_key), pairs.actions)
    preferred, rejected = -config.temperature * jnp.sum(pairs.mask.min(axis=0) * errors, axis=-1)
    contrastive_loss = preference_loss(preferred, rejected, config.bias)
    cloning_loss = pairs.masked_mean(errors)
    loss = jnp.where(is_cloning, cloning_loss, contrastive_loss)
    return loss, {"contrastive_loss": contrastive_loss, "cloning_loss": cloning_loss}


@dataclass(frozen=True)
class CPL(OfflineMethod):
    temperature: Positive = setting(0.1, "scale of a segment's score (alpha)")
    bias: Fraction = setting(0.5, "weight of the rejected segment's score (lambda)", search=(0.25, 0.5, 0.75))
    segments: Count = setting(96, "batch size, in pairs of segments")
    segment_length: Count = setting(64, "steps per segment", search=(16, 32, 64))
    cloning_fraction: Fraction = setting(0.4, "fraction of the updates in the initial behaviour cloning phase")
    ramp_fraction: Fraction = setting(0.02, "fraction of the updates in the learning rate warm-up after cloning")
    hidden: Layers = setting((512, 512), "hidden layer widths")
    dropout: Dropout = setting(0.25, "dropout rate", search=(0.0, 0.25))
    learning_rate: Positive = setting(1e-4, "Adam learning rate", search=(1e-4, 3e-4))

    def needs(self) -> tuple[Need, ...]:
        return ("failures",)

    def prepare(self, dataset: Dataset) -> Data:
        return Data(Trajectories.of(dataset, dataset.successful), Trajectories.of(dataset, dataset.failed))

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor = DeterministicActor(Body(self.hidden, dropout=self.dropout, weights="orthogonal"), spec.action_size)
        return State(Learner.create(actor, key, spec.observation_size), spec.normalise)

    def update(self, state: State, data: Data, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        dropout_key, preferred_key, rejected_key = jax.random.split(key, 3)
        preferred = data.successes.sample_windows(preferred_key, self.segments, self.segment_length, state.normalise)
        rejected = data.failures.sample_windows(rejected_key, self.segments, self.segment_length, state.normalise)
        pairs = jax.tree.map(lambda *arrays: jnp.stack(arrays), preferred, rejected)

        steps_since_cloning = step - round(self.cloning_fraction * self.updates)
        is_cloning = steps_since_cloning < 0
        warmup_factor = jnp.minimum((steps_since_cloning + 1) / max(self.ramp_fraction * self.updates, 1), 1)
        learning_rate = self.learning_rate * jnp.where(is_cloning, 1, warmup_factor)
        actor = jax.lax.cond(steps_since_cloning == 0, state.actor.reset_optimiser, lambda: state.actor)
        actor, metrics = actor.descend(learning_rate, policy_loss, pairs, dropout_key, is_cloning, self)
        return state._replace(actor=actor), metrics

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return state.actor(state.normalise(observation))
