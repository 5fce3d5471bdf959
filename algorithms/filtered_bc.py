"""Behaviour cloning on successful episodes only: the control for PREFORL.

    L = -mean log policy(a | s)     over segments of successful episodes

It has PREFORL's policy, initialisation, batches and optimiser, so only the contrastive term differs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from sparsebench.blocks.distributions import compute_log_probs, get_mean_action
from sparsebench.blocks.encoders import Encoder, add_encoder
from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.networks import Body, PolicyClass, create_actor
from sparsebench.blocks.sampling import Segments, Trajectories
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Layers, Positive, Weight, setting

MAX_GRADIENT_NORM = 1000.0


class State(NamedTuple):
    actor: Learner
    normalise: Normaliser


def cloning_loss(actor: Network, successes: Segments, config: FilteredBC) -> tuple[jax.Array, Metrics]:
    loss = -successes.masked_mean(compute_log_probs(actor(successes.observations), successes.actions))
    return config.cloning_weight * loss, {"cloning_loss": loss}


@dataclass(frozen=True)
class FilteredBC(OfflineMethod):
    updates: Count = setting(15_000, "gradient updates per run")
    policy: PolicyClass = setting(
        "gaussian", "policy class; a deterministic one has log policy = -|policy(s) - a|^2", previously="deterministic"
    )
    cloning_weight: Weight = setting(0.5, "scale of the loss, as in PREFORL; it affects only the gradient clipping")
    hidden: Layers = setting((256, 256), "hidden layer widths")
    encoder: Encoder = setting("convolutional", "trained encoder, on a task that observes images")
    learning_rate: Positive = setting(3e-4, "Adam learning rate", search=(1e-4, 3e-4, 1e-3))
    segments: Count = setting(8, "batch size, in successful segments (M in PREFORL)")
    segment_length: Count = setting(100, "steps per segment (k in PREFORL)", tasks={"adroit/*": 64})

    def prepare(self, dataset: Dataset) -> Trajectories:
        return Trajectories.of(dataset, dataset.successful)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor = add_encoder(create_actor(self.policy, Body(self.hidden), spec.action_size), self.encoder, spec)
        return State(Learner.create(actor, key, spec.observation_size), spec.normalise)

    def update(self, state: State, data: Trajectories, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        segment_key, _ = jax.random.split(key)  # PREFORL uses the other key for its negatives
        successes = data.sample_subsequences(segment_key, self.segments, self.segment_length, state.normalise)
        actor, metrics = state.actor.descend(
            self.learning_rate, cloning_loss, successes, self, max_norm=MAX_GRADIENT_NORM
        )
        return state._replace(actor=actor), metrics

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return get_mean_action(state.actor(state.normalise(observation)))
