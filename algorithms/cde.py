"""Conservative Density Estimation (Cen et al., ICLR 2024), following the authors' code.

It estimates w, the ratio of the optimal policy's state-action density to the dataset's, and extracts a policy from it.

    w(y) = exp(y) if y < 0 else y + 1,   f = the soft chi-square divergence,   A = r + discount V(s') - V(s)
    L_V = (1 - discount) mean V(s_0) + regularisation mean [w(y) y - f(w(y))],   y = (A - offset) / regularisation
    L_e = data_share mean (e(s, a) - A)^2
          + (1 - data_share) mean relu(e(s, a_ood) - offset_e - regularisation log unseen_ratio)^2
    L_policy = mean success [log policy(a~) - data_share log behaviour(a~) - log w_e(s, a~)] - temperature entropy

a_ood is an out-of-distribution (OOD) action. Each offset (eta) is a Lagrange multiplier that constrains the mean of its
ratio to 1. Policy updates start after a warm-up.

Departures.
- Timeout steps are kept, since they can hold an episode's only reward.
- `success` is the task's success rule.
- Weighted cloning applies its weights per sample. In the authors' code, a broadcast averages them out.
- Adroit's cloned datasets, which the paper omits, use the settings of the expert datasets.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.distributions import inverse_tanh, tanh_log_det_jacobian
from sparsebench.blocks.learning import Learner, Network, update_if
from sparsebench.blocks.losses import bellman_targets, temperature_loss
from sparsebench.blocks.networks import Body, MixtureActor, Scalar, StateGaussianActor, Value
from sparsebench.blocks.sampling import Batch, Transitions
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, setting


class State(NamedTuple):
    value: Learner
    value_offset: Learner
    advantage: Learner
    advantage_offset: Learner
    behaviour: Learner
    actor: Learner
    log_temperature: Learner
    normalise: Normaliser


def compute_log_ratios(advantages: jax.Array, offset: Network, config: CDE) -> jax.Array:
    """Return log w((advantages - offset) / regularisation)."""
    scaled = (advantages - offset()) / config.regularisation
    return jnp.where(scaled < 0, scaled, jnp.log1p(jnp.maximum(scaled, 0)))


def compute_td_errors(value: Network, batch: Batch, config: CDE) -> jax.Array:
    return bellman_targets(batch, value(batch.next_observations), config.discount) - value(batch.observations)


def value_loss(
    value: Network, state: State, batch: Batch, initial_observations: jax.Array, config: CDE
) -> tuple[jax.Array, Metrics]:
    scaled = (compute_td_errors(value, batch, config) - state.value_offset()) / config.regularisation
    conjugate = jnp.where(scaled < 0, jnp.expm1(jnp.minimum(scaled, 0)), scaled + scaled**2 / 2)  # w y - f(w)
    loss = (1 - config.discount) * value(initial_observations).mean() + config.regularisation * conjugate.mean()
    return loss, {"value_loss": loss}


def offset_loss(offset: Network, ratios: jax.Array) -> tuple[jax.Array, Metrics]:
    return offset() * (1 - ratios.mean()), {}


def advantage_loss(
    advantage: Network, state: State, batch: Batch, ood_actions: jax.Array, config: CDE
) -> tuple[jax.Array, Metrics]:
    errors = advantage(batch.observations, batch.actions) - compute_td_errors(state.value, batch, config)
    regression_loss = jnp.mean(errors**2)
    upper_bound = state.advantage_offset() + config.regularisation * math.log(config.unseen_ratio)
    observations = jnp.broadcast_to(batch.observations, (len(ood_actions), *batch.observations.shape))
    ood_penalty = jnp.mean(jax.nn.relu(advantage(observations, ood_actions) - upper_bound) ** 2)
    loss = config.data_share * regression_loss + (1 - config.data_share) * ood_penalty
    return loss, {"advantage_loss": loss}


def behaviour_loss(behaviour: Network, batch: Batch) -> tuple[jax.Array, Metrics]:
    pre_tanh = inverse_tanh(batch.actions)
    loss = -jnp.mean(behaviour(batch.observations).log_prob(pre_tanh) - tanh_log_det_jacobian(pre_tanh))
    return loss, {"behaviour_loss": loss}


def actor_loss(
    actor: Network, state: State, batch: Batch, ratios: jax.Array, noise: jax.Array, config: CDE
) -> tuple[jax.Array, Metrics]:
    policy = actor(batch.observations)
    samples, log_probs = policy.sample(noise)
    if config.extraction == "weighted_cloning":
        extraction_loss = -jnp.mean(ratios * policy.log_prob(batch.actions))
        entropy = -log_probs.mean()
    else:
        divergence = log_probs - config.data_share * state.behaviour(batch.observations).log_prob(samples)
        advantages = state.advantage(batch.observations, jnp.tanh(samples))
        log_ratios = compute_log_ratios(advantages, state.advantage_offset, config)
        extraction_loss = jnp.mean(batch.successful * (divergence - log_ratios))
        entropy = jnp.mean(tanh_log_det_jacobian(samples) - log_probs)
    loss = extraction_loss - jnp.exp(state.log_temperature()) * entropy
    return loss, {"actor_loss": loss, "entropy": entropy}


def sample_ood_actions(key: jax.Array, actions: jax.Array, margin: jax.Array | float, count: int) -> jax.Array:
    """For each of `actions`, sample `count` uniform actions that have no coordinate within `margin` of it."""
    low, high = jnp.maximum(actions - margin, -1), jnp.minimum(actions + margin, 1)
    samples = -1 + (2 - (high - low)) * jax.random.uniform(key, (count, *actions.shape))
    return jnp.where(samples < low, samples, samples + high - low)


@dataclass(frozen=True)
class CDE(OfflineMethod):
    regularisation: Positive = setting(
        0.1,
        "weight of the f-divergence (alpha)",
        tasks={"maze2d/*": 0.001, "adroit/*": 0.01},
        search=(0.001, 0.01, 0.1),
    )
    extraction: Literal["projection", "weighted_cloning"] = setting(
        "projection", "policy extraction loss", tasks={"adroit/*-human": "weighted_cloning"}
    )
    data_share: Fraction = setting(0.9, "mixture weight of dataset actions against OOD actions (zeta)")
    unseen_ratio: Positive = setting(0.3, "upper bound on the density ratio of OOD actions (epsilon tilde)")
    unseen_samples: Count = setting(5, "OOD actions sampled per state")
    components: Count = setting(3, "Gaussian mixture components of the behaviour policy")
    warmup_fraction: Fraction = setting(0.2, "fraction of the updates before policy updates start")
    reward_scale: Positive = setting(0.1, "factor on the standardised rewards")
    discount: Fraction = setting(0.99, "discount factor (gamma)")
    hidden: Layers = setting((256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate")
    batch_size: Count = setting(512, "batch size, in transitions")

    def needs(self) -> tuple[Need, ...]:
        return ("rewards",)

    def prepare(self, dataset: Dataset) -> Transitions:
        rewards = dataset.rewards.astype(float)
        return Transitions.of(dataset, self.reward_scale * (rewards - rewards.mean()) / (rewards.std() + 1e-7))

    def init(self, key: jax.Array, spec: Spec) -> State:
        value_key, advantage_key, behaviour_key, actor_key = jax.random.split(key, 4)
        critic = Value(Body(self.hidden, head_scale=3e-3))
        behaviour = MixtureActor(Body(self.hidden), spec.action_size, self.components, min_log_std=-5)
        actor = StateGaussianActor(Body(self.hidden), spec.action_size, min_log_std=-5)
        zero_scalar = Learner.create(Scalar(), key)
        return State(
            value=Learner.create(critic, value_key, spec.observation_size),
            value_offset=zero_scalar,
            advantage=Learner.create(critic, advantage_key, spec.observation_size, spec.action_size),
            advantage_offset=zero_scalar,
            behaviour=Learner.create(behaviour, behaviour_key, spec.observation_size),
            actor=Learner.create(actor, actor_key, spec.observation_size),
            log_temperature=zero_scalar,
            normalise=spec.normalise,
        )

    def update(self, state: State, data: Transitions, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        batch_key, initial_key, ood_key, noise_key = jax.random.split(key, 4)
        batch = data.sample(batch_key, self.batch_size, state.normalise)
        initial_observations = data.sample_initial_observations(initial_key, self.batch_size, state.normalise)
        td_errors = compute_td_errors(state.value, batch, self)
        value_ratios = jnp.exp(compute_log_ratios(td_errors, state.value_offset, self))
        advantages = state.advantage(batch.observations, batch.actions)
        ratios = jnp.exp(compute_log_ratios(advantages, state.advantage_offset, self))

        value, metrics = state.value.descend(self.learning_rate, value_loss, state, batch, initial_observations, self)
        behaviour = state.behaviour
        margin = jnp.zeros(())
        if self.extraction == "projection":
            margin = jnp.exp(behaviour(batch.observations).components.log_std).mean(axis=-2).clip(max=0.1)
            behaviour, behaviour_metrics = behaviour.descend(self.learning_rate, behaviour_loss, batch)
            metrics |= behaviour_metrics
        ood_actions = sample_ood_actions(ood_key, batch.actions, margin, self.unseen_samples)
        advantage, advantage_metrics = state.advantage.descend(
            self.learning_rate, advantage_loss, state, batch, ood_actions, self
        )
        value_offset, _ = state.value_offset.descend(self.learning_rate, offset_loss, value_ratios)
        advantage_offset, _ = state.advantage_offset.descend(self.learning_rate, offset_loss, ratios)
        state = state._replace(
            value=value,
            value_offset=value_offset,
            advantage=advantage,
            advantage_offset=advantage_offset,
            behaviour=behaviour,
        )

        def update_actor(state: State) -> tuple[State, Metrics]:
            noise = jax.random.normal(noise_key, batch.actions.shape)
            actor, metrics = state.actor.descend(self.learning_rate, actor_loss, state, batch, ratios, noise, self)
            target_entropy = -batch.actions.shape[-1]
            log_temperature, temperature_metrics = state.log_temperature.descend(
                self.learning_rate, temperature_loss, metrics["entropy"], target_entropy
            )
            return state._replace(actor=actor, log_temperature=log_temperature), metrics | temperature_metrics

        state, actor_metrics = update_if(step >= round(self.warmup_fraction * self.updates), update_actor, state)
        return state, metrics | advantage_metrics | actor_metrics | {"mean_ratio": value_ratios.mean()}

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        mean = state.actor(state.normalise(observation)).mean
        return jnp.tanh(mean) if self.extraction == "projection" else jnp.clip(mean, -1, 1)
