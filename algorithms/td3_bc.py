"""TD3+BC (Fujimoto and Gu, NeurIPS 2021), with the settings of CORL.

    a' = target_policy(s') + clipped noise
    L_Q = mean (Q(s, a) - r - discount min Q_target(s', a'))^2
    L_policy = -value_weight mean Q_1 / sg(mean |Q_1|) + mean (policy(s) - a)^2,   Q_1 = Q_1(s, policy(s))

sg is stop-gradient. One update is one critic step. The actor and the target networks are updated on every second one.

Departure. With the sparse rewards of Adroit and Sparse-MuJoCo, the published `value_weight` lets the critic's errors
dominate the policy, so its default there is lower.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.learning import Learner, Network, update_periodically
from sparsebench.blocks.losses import add_target_policy_noise, bellman_loss, bellman_targets
from sparsebench.blocks.networks import Body, DeterministicActor, TwinCritics
from sparsebench.blocks.sampling import Batch, Transitions
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, Weight, setting


class State(NamedTuple):
    actor: Learner
    critics: Learner
    target_actor: Network
    target_critics: Network
    normalise: Normaliser


def critic_loss(
    critics: Network, state: State, batch: Batch, noise: jax.Array, config: TD3BC
) -> tuple[jax.Array, Metrics]:
    target_actions = state.target_actor(batch.next_observations)
    target_actions = add_target_policy_noise(target_actions, config.target_noise * noise, config.noise_limit)
    next_values = state.target_critics(batch.next_observations, target_actions).min(axis=0)
    return bellman_loss(critics, batch, bellman_targets(batch, next_values, config.discount))


def actor_loss(actor: Network, critics: Network, batch: Batch, config: TD3BC) -> tuple[jax.Array, Metrics]:
    actions = actor(batch.observations)
    q_values = critics(batch.observations, actions)[0]
    cloning_loss = jnp.mean((actions - batch.actions) ** 2)
    loss = cloning_loss - config.value_weight * q_values.mean() / jax.lax.stop_gradient(jnp.abs(q_values).mean())
    return loss, {"actor_loss": loss, "cloning_loss": cloning_loss}


@dataclass(frozen=True)
class TD3BC(OfflineMethod):
    value_weight: Weight = setting(
        2.5,
        "weight of the Q term relative to behaviour cloning (alpha)",
        tasks={"adroit/*": 0.1, "mujoco/*": 0.1},
        dense={"*": 2.5},
        search=(0.03, 0.1, 0.3, 1.0, 2.5),
    )
    target_noise: Weight = setting(0.2, "standard deviation of the target policy noise (sigma in TD3)")
    noise_limit: Weight = setting(0.5, "clipping limit of the target policy noise (c in TD3)")
    actor_period: Count = setting(2, "policy delay: critic updates per actor and target update (d in TD3)")
    discount: Fraction = setting(0.99, "discount factor (gamma)")
    target_rate: Fraction = setting(0.005, "soft update (Polyak) rate of the target networks (tau)")
    hidden: Layers = setting((256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate")
    batch_size: Count = setting(256, "batch size, in transitions")

    def needs(self) -> tuple[Need, ...]:
        return ("rewards",)

    def prepare(self, dataset: Dataset) -> Transitions:
        return Transitions.of(dataset)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        body = Body(self.hidden)
        actor = Learner.create(DeterministicActor(body, spec.action_size), actor_key, spec.observation_size)
        critics = Learner.create(TwinCritics(body), critic_key, spec.observation_size, spec.action_size)
        return State(actor, critics, actor.target(), critics.target(), spec.normalise)

    def update(self, state: State, data: Transitions, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        batch_key, noise_key = jax.random.split(key)
        batch = data.sample(batch_key, self.batch_size, state.normalise)
        noise = jax.random.normal(noise_key, batch.actions.shape)
        critics, critic_metrics = state.critics.descend(self.learning_rate, critic_loss, state, batch, noise, self)

        def update_actor(state: State) -> tuple[State, Metrics]:
            actor, metrics = state.actor.descend(self.learning_rate, actor_loss, critics, batch, self)
            target_actor = state.target_actor.towards(actor, self.target_rate)
            target_critics = state.target_critics.towards(critics, self.target_rate)
            return state._replace(actor=actor, target_actor=target_actor, target_critics=target_critics), metrics

        state, actor_metrics = update_periodically(self.actor_period, step, update_actor, state)
        return state._replace(critics=critics), critic_metrics | actor_metrics

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return state.actor(state.normalise(observation))
