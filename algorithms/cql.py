"""Conservative Q-Learning (Kumar et al., NeurIPS 2020), with the settings and update order of CORL.

    gap = mean [logsumexp_i (Q(s, a_i) - log q(a_i)) - Q(s, a)]
    L_Q = mean (Q(s, a) - r - discount min Q_target(s', a'))^2 + multiplier penalty_weight (gap - target_gap)
    L_policy = mean [temperature log policy(a~ | s) - min Q(s, a~)]

The a_i are sampled from three proposal distributions q: uniform, policy(s) and policy(s'). The TD target has no entropy
term. With `lagrange` the multiplier is learned; otherwise it is 1 and the target gap is 0.

Departure. CORL sets `lagrange` on D4RL's fixed-goal mazes. On these mazes the gap stays under its target, so the
multiplier decays and switches the penalty off.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.learning import Learner, Network, split_into_microbatches
from sparsebench.blocks.losses import bellman_loss, bellman_targets, temperature_loss
from sparsebench.blocks.networks import Body, Scalar, StateGaussianActor, TwinCritics
from sparsebench.blocks.sampling import Batch, Transitions, scale_rewards_by_return_range
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, Weight, setting


class State(NamedTuple):
    actor: Learner
    critics: Learner
    target_critics: Network
    log_temperature: Learner
    log_multiplier: Learner
    normalise: Normaliser


class CriticNoise(NamedTuple):
    """The random inputs of `critic_loss`."""

    target: jax.Array  # standard normal, (batch, action size), for the action of the TD target
    uniform: jax.Array  # in [-1, 1], (samples, batch, action size)
    current_policy: jax.Array  # standard normal, shaped like `uniform`, for policy(s)
    next_policy: jax.Array  # standard normal, shaped like `uniform`, for policy(s')


def actor_loss(actor: Network, state: State, batch: Batch, noise: jax.Array) -> tuple[jax.Array, Metrics]:
    actions, log_probs = actor(batch.observations).squashed_sample(noise)
    q_values = state.critics(batch.observations, actions).min(axis=0)
    loss = jnp.mean(jnp.exp(state.log_temperature()) * log_probs - q_values)
    return loss, {"actor_loss": loss, "entropy": -log_probs.mean()}


def critic_loss(
    critics: Network, state: State, batch: Batch, noise: CriticNoise, config: CQL
) -> tuple[jax.Array, Metrics]:
    next_policy = state.actor(batch.next_observations)
    next_actions, _ = next_policy.squashed_sample(noise.target)
    next_values = state.target_critics(batch.next_observations, next_actions).min(axis=0)
    td_loss, metrics = bellman_loss(critics, batch, bellman_targets(batch, next_values, config.discount))

    uniform_log_density = batch.actions.shape[-1] * math.log(0.5)
    proposals = [
        (noise.uniform, jnp.full(noise.uniform.shape[:-1], uniform_log_density)),
        state.actor(batch.observations).squashed_sample(noise.current_policy),
        next_policy.squashed_sample(noise.next_policy),
    ]
    actions, log_densities = (jnp.concatenate(arrays) for arrays in zip(*proposals, strict=True))
    observations = jnp.broadcast_to(batch.observations, (len(actions), *batch.observations.shape))
    logsumexp_q = jax.nn.logsumexp(critics(observations, actions) - log_densities, axis=1)
    gaps = jnp.mean(logsumexp_q - critics(batch.observations, batch.actions), axis=-1)
    penalties = compute_multiplier(state.log_multiplier) * (gaps - config.target_gap) if config.lagrange else gaps
    return td_loss + config.penalty_weight * penalties.sum(), metrics | {"gap": gaps.mean()}


def compute_multiplier(log_multiplier: Network) -> jax.Array:
    return jnp.minimum(jnp.exp(log_multiplier()), 1e6)


def multiplier_loss(log_multiplier: Network, gap: jax.Array, config: CQL) -> tuple[jax.Array, Metrics]:
    multiplier = compute_multiplier(log_multiplier)
    return -multiplier * config.penalty_weight * (gap - config.target_gap), {"multiplier": multiplier}


@dataclass(frozen=True)
class CQL(OfflineMethod):
    penalty_weight: Weight = setting(
        10.0, "weight of the conservative penalty (alpha)", tasks={"adroit/*": 1.0}, search=(0.1, 1.0, 10.0)
    )
    lagrange: bool = setting(False, "learn a Lagrange multiplier that constrains the gap to target_gap")
    target_gap: float = setting(5.0, "Lagrange threshold on the gap (tau)")
    action_samples: Count = setting(10, "actions sampled from each of the three proposal distributions")
    normalise_rewards: bool = setting(
        False, "scale rewards so that episode returns span 1000", tasks={"mujoco/hopper-medium": True}
    )
    discount: Fraction = setting(0.99, "discount factor (gamma)")
    target_rate: Fraction = setting(0.005, "soft update (Polyak) rate of the target critics")
    hidden: Layers = setting((256, 256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate of the critics and the multiplier")
    actor_learning_rate: Positive = setting(
        3e-5, "Adam learning rate of the actor and the temperature", tasks={"adroit/*": 1e-4}, search=(3e-5, 1e-4, 3e-4)
    )
    batch_size: Count = setting(256, "batch size, in transitions")

    def needs(self) -> tuple[Need, ...]:
        return ("rewards",)

    def prepare(self, dataset: Dataset) -> Transitions:
        return Transitions.of(dataset, scale_rewards_by_return_range(dataset) if self.normalise_rewards else None)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        body = Body(self.hidden, weights="orthogonal", head_scale=0.01)
        actor_module = StateGaussianActor(body, spec.action_size, rescale_log_std=True)
        actor = Learner.create(actor_module, actor_key, spec.observation_size)
        critics = Learner.create(TwinCritics(body), critic_key, spec.observation_size, spec.action_size)
        log_temperature = Learner.create(Scalar(0.0), key)
        log_multiplier = Learner.create(Scalar(1.0), key)
        return State(actor, critics, critics.target(), log_temperature, log_multiplier, spec.normalise)

    def update(self, state: State, data: Transitions, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        batch_key, noise_key, uniform_key, proposal_key = jax.random.split(key, 4)
        batch = data.sample(batch_key, self.batch_size, state.normalise)
        actor_noise, target_noise = jax.random.normal(noise_key, (2, *batch.actions.shape))
        proposal_shape = (self.action_samples, *batch.actions.shape)
        uniform_actions = jax.random.uniform(uniform_key, proposal_shape, minval=-1, maxval=1)
        current_noise, next_noise = jax.random.normal(proposal_key, (2, *proposal_shape))
        critic_noise = CriticNoise(target_noise, uniform_actions, current_noise, next_noise)

        actor, metrics = state.actor.descend(self.actor_learning_rate, actor_loss, state, batch, actor_noise)
        activations_per_row = 3 * self.action_samples * max(self.hidden, default=1)
        microbatches = split_into_microbatches(batch, activations_per_row)
        noise_microbatches = split_into_microbatches(critic_noise, activations_per_row, axis=-2)
        critics, critic_metrics = state.critics.descend(
            self.learning_rate, critic_loss, state, microbatches, noise_microbatches, self
        )
        target_entropy = -batch.actions.shape[-1]
        log_temperature, temperature_metrics = state.log_temperature.descend(
            self.actor_learning_rate, temperature_loss, metrics["entropy"], target_entropy
        )
        metrics |= critic_metrics | temperature_metrics
        log_multiplier = state.log_multiplier
        if self.lagrange:
            log_multiplier, multiplier_metrics = log_multiplier.descend(
                self.learning_rate, multiplier_loss, metrics["gap"], self
            )
            metrics |= multiplier_metrics
        target_critics = state.target_critics.towards(critics, self.target_rate)
        return State(actor, critics, target_critics, log_temperature, log_multiplier, state.normalise), metrics

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return jnp.tanh(state.actor(state.normalise(observation)).mean)
