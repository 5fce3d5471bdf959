"""An offline method in JAX: behaviour cloning with a lower weight on failed episodes.

L = mean w |policy(s) - a|^2,   w = 1 in a successful episode, else failure_weight
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.distributions import squared_distance
from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.networks import Body, DeterministicActor
from sparsebench.blocks.sampling import Batch, Transitions
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, setting


class State(NamedTuple):
    actor: Learner
    normalise: Normaliser


def actor_loss(actor: Network, batch: Batch, config: Example) -> tuple[jax.Array, Metrics]:
    weights = jnp.where(batch.successful, 1, config.failure_weight)
    loss = jnp.mean(weights * squared_distance(actor(batch.observations), batch.actions))
    return loss, {"actor_loss": loss}


@dataclass(frozen=True)
class Example(OfflineMethod):
    failure_weight: Fraction = setting(0.0, "loss weight of failed episodes (w)", search=(0.0, 0.1, 0.3))
    hidden: Layers = setting((256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate", search=(1e-4, 3e-4, 1e-3))
    batch_size: Count = setting(256, "batch size, in transitions")

    def needs(self) -> tuple[Need, ...]:
        return ("rewards",)  # `Transitions` reads the dataset's rewards

    def prepare(self, dataset: Dataset) -> Transitions:
        return Transitions.of(dataset)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor = DeterministicActor(Body(self.hidden), spec.action_size)
        return State(Learner.create(actor, key, spec.observation_size), spec.normalise)

    def update(self, state: State, data: Transitions, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        batch = data.sample(key, self.batch_size, state.normalise)
        actor, metrics = state.actor.descend(self.learning_rate, actor_loss, batch, self)
        return state._replace(actor=actor), metrics

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return state.actor(state.normalise(observation))
