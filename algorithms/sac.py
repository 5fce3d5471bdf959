"""Soft Actor-Critic with a learned temperature (Haarnoja et al., 2018), with the update order of Stable-Baselines3.

    a = tanh(mean(s) + std(s) noise)
    L_Q = mean (Q(s, a) - r - discount (min Q_target(s', a') - temperature log policy(a' | s')))^2
    L_policy = mean (temperature log policy(a | s) - min Q(s, a))
    L_temperature = log(temperature) (entropy - target_entropy),   target_entropy = -dim(A)

The actor is trained against the updated critics. Both use the temperature from before its update.

Departures.
- The temperature's loss is linear in its logarithm, as in Stable-Baselines3. The paper's is linear in the temperature.
- The critics' losses lack the factor 1/2, to which Adam is invariant.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.losses import bellman_loss, bellman_targets, temperature_loss
from sparsebench.blocks.networks import Body, Scalar, StateGaussianActor, TwinCritics
from sparsebench.blocks.replay import ReplayBuffer
from sparsebench.blocks.sampling import Batch
from sparsebench.contract.method import Metrics, OffPolicyMethod, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, setting


class State(NamedTuple):
    actor: Learner
    critics: Learner
    log_temperature: Learner
    target_critics: Network


def critic_loss(
    critics: Network, state: State, batch: Batch, noise: jax.Array, config: SAC
) -> tuple[jax.Array, Metrics]:
    next_actions, log_probs = state.actor(batch.next_observations).squashed_sample(noise)
    next_q_values = state.target_critics(batch.next_observations, next_actions).min(axis=0)
    next_values = next_q_values - jnp.exp(state.log_temperature()) * log_probs
    return bellman_loss(critics, batch, bellman_targets(batch, next_values, config.discount))


def actor_loss(actor: Network, state: State, observations: jax.Array, noise: jax.Array) -> tuple[jax.Array, Metrics]:
    actions, log_probs = actor(observations).squashed_sample(noise)
    q_values = state.critics(observations, actions).min(axis=0)
    loss = jnp.mean(jnp.exp(state.log_temperature()) * log_probs - q_values)
    return loss, {"actor_loss": loss, "entropy": -log_probs.mean()}


@dataclass(frozen=True)
class SAC(OffPolicyMethod):
    initial_temperature: Positive = setting(1.0, "initial entropy temperature (alpha)", search=(0.01, 0.1, 1.0))
    discount: Fraction = setting(0.99, "discount factor (gamma)")
    target_rate: Fraction = setting(0.005, "soft update (Polyak) rate of the target critics (tau)")
    hidden: Layers = setting((256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate", search=(1e-4, 3e-4, 1e-3))
    batch_size: Count = setting(256, "batch size, in transitions")

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor_key, critic_key, temperature_key = jax.random.split(key, 3)
        body = Body(self.hidden)
        actor = Learner.create(StateGaussianActor(body, spec.action_size), actor_key, spec.observation_size)
        critics = Learner.create(TwinCritics(body), critic_key, spec.observation_size, spec.action_size)
        log_temperature = Learner.create(Scalar(math.log(self.initial_temperature)), temperature_key)
        return State(actor, critics, log_temperature, critics.target())

    def update(
        self, state: State, data: None, key: jax.Array, step: jax.Array, buffer: ReplayBuffer
    ) -> tuple[State, Metrics]:
        batch_key, noise_key = jax.random.split(key)
        batch = buffer.sample(batch_key, self.batch_size)
        noise, next_noise = jax.random.normal(noise_key, (2, *batch.actions.shape))
        rate, target_entropy = self.learning_rate, -batch.actions.shape[-1]

        critics, critic_metrics = state.critics.descend(rate, critic_loss, state, batch, next_noise, self)
        state = state._replace(critics=critics)
        actor, actor_metrics = state.actor.descend(rate, actor_loss, state, batch.observations, noise)
        log_temperature, temperature_metrics = state.log_temperature.descend(
            rate, temperature_loss, actor_metrics["entropy"], target_entropy
        )
        target_critics = state.target_critics.towards(critics, self.target_rate)
        metrics = critic_metrics | actor_metrics | temperature_metrics
        return State(actor, critics, log_temperature, target_critics), metrics

    def explore(self, state: State, observation: jax.Array, key: jax.Array) -> jax.Array:
        policy = state.actor(observation)
        actions, _ = policy.squashed_sample(jax.random.normal(key, policy.mean.shape))
        return actions

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return jnp.tanh(state.actor(observation).mean)
