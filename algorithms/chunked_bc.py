"""Behaviour cloning of the successful episodes with action chunking (Zhao et al., RSS 2023).

The policy predicts the next `chunk_length` actions from one observation, and executes them all open loop.

    L = mean (policy(s_t + observation_noise z)_i - a_{t + i})^2,   z ~ N(0, I),   0 <= i < chunk_length

Actions after the end of an episode are left out of the mean. The noise is in standard deviations of the data.

Departures.
- The policy is an MLP with a squared error. The paper's is a transformer, trained as a conditional VAE with an L1 loss.
- There is no temporal ensembling. The observation noise and the filter for successes are not in the paper.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.networks import Body, DeterministicActor
from sparsebench.blocks.sampling import Chunks, Steps
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Layers, Positive, Weight, setting


class State(NamedTuple):
    actor: Learner
    normalise: Normaliser


class Carry(NamedTuple):
    actions: jax.Array  # (chunk_length, action size)
    position: jax.Array  # of the next action; at 0 the policy predicts a new chunk


def cloning_loss(actor: Network, chunks: Chunks, noise: jax.Array, config: ChunkedBC) -> tuple[jax.Array, Metrics]:
    actions = actor(chunks.observations + config.observation_noise * noise).reshape(chunks.actions.shape)
    loss = jnp.average(jnp.mean((actions - chunks.actions) ** 2, axis=-1), weights=chunks.mask)
    return loss, {"cloning_loss": loss}


@dataclass(frozen=True)
class ChunkedBC(OfflineMethod):
    updates: Count = setting(5_000, "gradient updates per run")
    chunk_length: Count = setting(16, "actions per prediction (k)", search=(4, 8, 16, 32))
    observation_noise: Weight = setting(
        0.1, "standard deviation of the noise on standardised observations", search=(0.0, 0.1, 0.3)
    )
    hidden: Layers = setting((256, 256), "hidden layer widths")
    learning_rate: Positive = setting(1e-3, "Adam learning rate")
    batch_size: Count = setting(256, "batch size, in chunks")

    def prepare(self, dataset: Dataset) -> Steps:
        return Steps.of(dataset, dataset.successful)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor = DeterministicActor(Body(self.hidden), self.chunk_length * spec.action_size)
        return State(Learner.create(actor, key, spec.observation_size), spec.normalise)

    def update(self, state: State, data: Steps, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        batch_key, noise_key = jax.random.split(key)
        chunks = data.sample_chunks(batch_key, self.batch_size, self.chunk_length, state.normalise)
        noise = jax.random.normal(noise_key, chunks.observations.shape)
        actor, metrics = state.actor.descend(self.learning_rate, cloning_loss, chunks, noise, self)
        return state._replace(actor=actor), metrics

    def init_carry(self, state: State, key: jax.Array) -> Carry:
        return Carry(jnp.zeros(state.actor.module.action_size).reshape(self.chunk_length, -1), jnp.int32(0))

    def act_with_carry(
        self, state: State, carry: Carry, observation: jax.Array, key: jax.Array
    ) -> tuple[Carry, jax.Array]:
        new_actions = state.actor(state.normalise(observation)).reshape(carry.actions.shape)
        actions = jnp.where(carry.position == 0, new_actions, carry.actions)
        return Carry(actions, (carry.position + 1) % self.chunk_length), actions[carry.position]
