"""Behaviour cloning (Pomerleau, 1988), with the settings of CORL (Tarasov et al., 2023).

L = mean (policy(s) - a)^2     over all steps and action dimensions
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.encoders import Encoder, add_encoder
from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.networks import Body, DeterministicActor
from sparsebench.blocks.sampling import Steps
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Layers, Positive, setting


class State(NamedTuple):
    actor: Learner
    normalise: Normaliser


def cloning_loss(actor: Network, observations: jax.Array, actions: jax.Array) -> tuple[jax.Array, Metrics]:
    loss = jnp.mean((actor(observations) - actions) ** 2)
    return loss, {"cloning_loss": loss}


@dataclass(frozen=True)
class BC(OfflineMethod):
    hidden: Layers = setting((256, 256), "hidden layer widths")
    encoder: Encoder = setting("convolutional", "trained encoder, on a task that observes images")
    learning_rate: Positive = setting(3e-4, "Adam learning rate", search=(1e-4, 3e-4, 1e-3))
    batch_size: Count = setting(256, "batch size, in steps")

    def prepare(self, dataset: Dataset) -> Steps:
        return Steps.of(dataset)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor = add_encoder(DeterministicActor(Body(self.hidden), spec.action_size), self.encoder, spec)
        return State(Learner.create(actor, key, spec.observation_size), spec.normalise)

    def update(self, state: State, data: Steps, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        observations, actions = data.sample(key, self.batch_size, state.normalise)
        actor, metrics = state.actor.descend(self.learning_rate, cloning_loss, observations, actions)
        return state._replace(actor=actor), metrics

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return state.actor(state.normalise(observation))
