"""An off-policy method in JAX: DDPG (Lillicrap et al., 2016) with twin critics and n-step returns.

L_Q = mean (Q(s, a) - sum_{i < n} discount^i r_i - discount^n min Q_target(s_n, policy(s_n)))^2
L_policy = -mean Q_1(s, policy(s))
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.losses import bellman_loss, bellman_targets
from sparsebench.blocks.networks import Body, DeterministicActor, TwinCritics
from sparsebench.blocks.replay import ReplayBuffer
from sparsebench.contract.method import Metrics, OffPolicyMethod, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, Weight, setting


class State(NamedTuple):
    actor: Learner
    critics: Learner
    target_critics: Network


def actor_loss(actor: Network, critics: Network, observations: jax.Array) -> tuple[jax.Array, Metrics]:
    loss = -critics(observations, actor(observations))[0].mean()
    return loss, {"actor_loss": loss}


@dataclass(frozen=True)
class Example(OffPolicyMethod):
    return_steps: Count = setting(3, "steps of each n-step return (n)", search=(1, 3, 5))
    noise: Weight = setting(0.2, "standard deviation of the exploration noise", search=(0.1, 0.2, 0.4))
    discount: Fraction = setting(0.99, "discount factor (gamma)")
    target_rate: Fraction = setting(0.005, "soft update (Polyak) rate of the target critics")
    hidden: Layers = setting((256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate")
    batch_size: Count = setting(256, "batch size, in transitions")

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        body = Body(self.hidden)
        actor = Learner.create(DeterministicActor(body, spec.action_size), actor_key, spec.observation_size)
        critics = Learner.create(TwinCritics(body), critic_key, spec.observation_size, spec.action_size)
        return State(actor, critics, critics.target())

    def update(
        self, state: State, data: None, key: jax.Array, step: jax.Array, buffer: ReplayBuffer
    ) -> tuple[State, Metrics]:
        batch = buffer.sample_n_step(key, self.batch_size, self.return_steps, self.discount)
        next_values = state.target_critics(batch.next_observations, state.actor(batch.next_observations)).min(axis=0)
        td_targets = bellman_targets(batch, next_values, self.discount)
        critics, critic_metrics = state.critics.descend(self.learning_rate, bellman_loss, batch, td_targets)
        actor, actor_metrics = state.actor.descend(self.learning_rate, actor_loss, critics, batch.observations)
        target_critics = state.target_critics.towards(critics, self.target_rate)
        return State(actor, critics, target_critics), critic_metrics | actor_metrics

    def explore(self, state: State, observation: jax.Array, key: jax.Array) -> jax.Array:
        actions = state.actor(observation)
        return actions + self.noise * jax.random.normal(key, actions.shape)

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return state.actor(observation)
