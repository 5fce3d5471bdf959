"""Implicit Q-Learning (Kostrikov, Nair and Levine, ICLR 2022), with the settings and update order of CORL.

    u = min Q_target(s, a) - V(s)
    L_V = mean |expectile - 1[u < 0]| u^2
    L_Q = mean (Q(s, a) - r - discount V(s'))^2
    L_policy = -mean min(exp(inverse_temperature u), 100) log policy(a | s)

Departures.
- As in CORL, all three losses use V from before its update. The authors' code updates V first.
- The two critics' losses are summed, where CORL averages them. Adam is invariant to this factor.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparsebench.blocks.distributions import squared_distance
from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.losses import bellman_loss, bellman_targets
from sparsebench.blocks.networks import Body, GaussianActor, TwinCritics, Value
from sparsebench.blocks.sampling import Batch, Transitions, scale_rewards_by_return_range
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Dropout, Fraction, Layers, Positive, Weight, setting

HOPPER_MEDIUM = "mujoco/hopper-medium"
HOPPER_MEDIUM_EXPERT = "mujoco/hopper-medium-expert"


class State(NamedTuple):
    actor: Learner
    value: Learner
    critics: Learner
    target_critics: Network
    normalise: Normaliser


def value_loss(value: Network, batch: Batch, q_values: jax.Array, config: IQL) -> tuple[jax.Array, Metrics]:
    advantages = q_values - value(batch.observations)
    loss = jnp.mean(jnp.where(advantages < 0, 1 - config.expectile, config.expectile) * advantages**2)
    return loss, {"value_loss": loss}


def actor_loss(
    actor: Network, batch: Batch, advantages: jax.Array, dropout_key: jax.Array | None, config: IQL
) -> tuple[jax.Array, Metrics]:
    policy = actor(batch.observations, dropout_key)
    if config.policy == "gaussian":
        cloning_losses = -policy.log_prob(batch.actions)
    else:
        cloning_losses = squared_distance(policy.mean, batch.actions)
    weights = jnp.minimum(jnp.exp(config.inverse_temperature * advantages), config.max_weight)
    loss = jnp.mean(weights * cloning_losses)
    return loss, {"actor_loss": loss}


@dataclass(frozen=True)
class IQL(OfflineMethod):
    expectile: Fraction = setting(
        0.7,
        "expectile of the value loss (tau)",
        tasks={"adroit/*": 0.8, HOPPER_MEDIUM_EXPERT: 0.5},
        search=(0.5, 0.7, 0.9),
    )
    inverse_temperature: Weight = setting(
        3.0,
        "inverse temperature of the advantage weights (beta)",
        tasks={HOPPER_MEDIUM_EXPERT: 6.0},
        search=(0.5, 3.0, 10.0),
    )
    max_weight: Positive = setting(100.0, "upper bound on an advantage weight")
    policy: Literal["gaussian", "deterministic"] = setting(
        "gaussian", "policy class", tasks={HOPPER_MEDIUM: "deterministic"}
    )
    dropout: Dropout = setting(0.0, "dropout rate of the actor", tasks={"adroit/*": 0.1})
    normalise_rewards: bool = setting(
        False, "scale rewards so that episode returns span 1000", tasks={HOPPER_MEDIUM: True}
    )
    discount: Fraction = setting(0.99, "discount factor (gamma)")
    target_rate: Fraction = setting(
        0.005, "soft update (Polyak) rate of the target critics", tasks={HOPPER_MEDIUM: 0.001}
    )
    hidden: Layers = setting((256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate; the actor's has cosine decay to 0")
    batch_size: Count = setting(256, "batch size, in transitions")

    def needs(self) -> tuple[Need, ...]:
        return ("rewards",)

    def prepare(self, dataset: Dataset) -> Transitions:
        return Transitions.of(dataset, scale_rewards_by_return_range(dataset) if self.normalise_rewards else None)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor_key, value_key, critic_key = jax.random.split(key, 3)
        actor_module = GaussianActor(Body(self.hidden, dropout=self.dropout), spec.action_size)
        actor = Learner.create(actor_module, actor_key, spec.observation_size)
        value = Learner.create(Value(Body(self.hidden)), value_key, spec.observation_size)
        critics = Learner.create(TwinCritics(Body(self.hidden)), critic_key, spec.observation_size, spec.action_size)
        return State(actor, value, critics, critics.target(), spec.normalise)

    def update(self, state: State, data: Transitions, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        batch_key, dropout_key = jax.random.split(key)
        batch = data.sample(batch_key, self.batch_size, state.normalise)
        q_values = state.target_critics(batch.observations, batch.actions).min(axis=0)
        advantages = q_values - state.value(batch.observations)
        td_targets = bellman_targets(batch, state.value(batch.next_observations), self.discount)
        actor_learning_rate = optax.cosine_decay_schedule(self.learning_rate, self.updates)(step)

        value, value_metrics = state.value.descend(self.learning_rate, value_loss, batch, q_values, self)
        critics, critic_metrics = state.critics.descend(self.learning_rate, bellman_loss, batch, td_targets)
        actor, actor_metrics = state.actor.descend(
            actor_learning_rate, actor_loss, batch, advantages, dropout_key, self
        )
        target_critics = state.target_critics.towards(critics, self.target_rate)
        metrics = value_metrics | critic_metrics | actor_metrics
        return State(actor, value, critics, target_critics, state.normalise), metrics

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return state.actor(state.normalise(observation)).mean
