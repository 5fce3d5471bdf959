"""Failure densification with PPO: "Ours (PPO)" in Wu and Cao, "On-Policy Reinforcement Learning From Failure via
Sparse Reward Densification" (AAMAS 2025).

    L_D = -mean log D(agent steps) - mean log (1 - D(failed steps))     Algorithm 1
    r' = r + discriminator_weight log D(s, a)                           equation 3
    r_d = r' + bonus_weight sigmoid(A'(s, a))                           equation 2

A' is the advantage under r', estimated by a second critic. PPO maximises the return of r_d plus an entropy bonus.

Signs. The paper's equations 1 and 4 conflict with its text. As in its Algorithm 1, the label of D is 1 for the agent's
steps and 0 for failures, so log D penalises similarity to failures, and entropy is a bonus. log D enters the objective
once, as in Algorithm 1, not twice, as in equation 1.

Departures.
- The paper gives no weights. `discriminator_weight` and `entropy_weight` are POfD's. `bonus_weight` must exceed
  2 log(2) discriminator_weight: otherwise the added reward is negative while D is near 1/2, and the agent learns to
  terminate its episodes immediately.
- People labelled the paper's failures. Here they are the episodes of a random policy that fail the task's success rule.
- L_D has an entropy regulariser, as in GAIL's code.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.actor_critic import Agent, Critic
from sparsebench.blocks.discriminator import create_discriminator, update_discriminator
from sparsebench.blocks.learning import Learner
from sparsebench.blocks.proximal import Proximal
from sparsebench.blocks.sampling import Steps
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, Rollout, Spec
from sparsebench.contract.settings import Count, Layers, Positive, Weight, setting


class State(NamedTuple):
    agent: Agent
    discriminator: Learner
    shaped_critic: Critic  # estimates the value of r'


def compute_shaped_rewards(rewards: jax.Array, log_d: jax.Array, config: FailurePPO) -> jax.Array:
    """Return r' (equation 3)."""
    return rewards + config.discriminator_weight * log_d


def compute_bonus(shaped_advantages: jax.Array, config: FailurePPO) -> jax.Array:
    """Return r_d - r' (equation 2)."""
    return config.bonus_weight * jax.nn.sigmoid(shaped_advantages)


@dataclass(frozen=True)
class FailurePPO(Proximal):
    discriminator_hidden: Layers = setting((100, 100), "hidden layer widths of the discriminator")
    discriminator_rate: Positive = setting(3e-4, "Adam learning rate of the discriminator", search=(1e-4, 3e-4, 1e-3))
    discriminator_steps: Count = setting(5, "discriminator updates per rollout", search=(1, 5, 20))
    discriminator_batch: Count = setting(256, "batch size of the discriminator, for each of its two classes")
    discriminator_entropy: Weight = setting(0.001, "entropy coefficient of the discriminator")
    discriminator_weight: Weight = setting(0.1, "weight of log D in the reward (lambda_1)", search=(0.01, 0.03, 0.1))
    entropy_weight: Weight = setting(0.001, "entropy coefficient (lambda_2)", search=(0.0, 0.001, 0.01))
    bonus_weight: Weight = setting(0.3, "weight of sigmoid(A') in the reward (lambda_3)", search=(0.15, 0.3, 1.0))
    bonus: Literal["advantage", "constant"] = setting(
        "advantage", "constant is a control that replaces sigmoid(A') with 1/2, which makes it a survival bonus"
    )
    failures: Literal["random", "dataset"] = setting(
        "random", "source of the failed episodes: a random policy or the task's dataset"
    )

    def needs(self) -> tuple[Need, ...]:
        return ("random failures",) if self.failures == "random" else ("failures",)

    def prepare(self, dataset: Dataset) -> Steps:
        return Steps.of(dataset, dataset.failed)

    def init(self, key: jax.Array, spec: Spec) -> State:
        agent_key, discriminator_key, critic_key = jax.random.split(key, 3)
        return State(
            agent=self.create_agent(agent_key, spec),
            discriminator=create_discriminator(discriminator_key, spec, self.discriminator_hidden),
            shaped_critic=self.create_critic(critic_key, spec),
        )

    def update(
        self, state: State, data: Steps, key: jax.Array, step: jax.Array, rollout: Rollout
    ) -> tuple[State, Metrics]:
        discriminator_key, critic_key, agent_key = jax.random.split(key, 3)
        discriminator, log_d, metrics = update_discriminator(
            state.discriminator,
            rollout,
            data,
            discriminator_key,
            normalise=state.agent.normalise,
            learning_rate=self.discriminator_rate,
            step_count=self.discriminator_steps,
            batch_size=self.discriminator_batch,
            entropy_weight=self.discriminator_entropy,
        )
        shaped_rollout = rollout._replace(rewards=compute_shaped_rewards(rollout.rewards, log_d, self))
        if self.bonus == "advantage":
            shaped_critic, shaped_advantages, _ = self.update_critic(
                state.shaped_critic, state.agent.normalise, shaped_rollout, critic_key, step
            )
        else:
            shaped_critic = state.shaped_critic
            shaped_advantages = jnp.zeros(())
        bonus = compute_bonus(shaped_advantages, self)
        densified_rollout = rollout._replace(rewards=shaped_rollout.rewards + bonus)
        agent, agent_metrics = self.learn(state.agent, densified_rollout, agent_key, step)
        metrics |= agent_metrics | {"log_unlikeness": log_d.mean(), "bonus_spread": bonus.std()}
        return State(agent, discriminator, shaped_critic), metrics
