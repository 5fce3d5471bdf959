"""Generative Adversarial Imitation Learning (Ho and Ermon, NeurIPS 2016).

    L_D = -mean log D(agent steps) - mean log (1 - D(demonstration steps)) - discriminator_entropy mean entropy(D)
    reward = -log D(s, a)

D is the probability that a step is the agent's and not a demonstration's. TRPO maximises the return of this reward and
ignores the task's. The reward is always positive, so it also acts as a survival bonus.

Departures.
- The demonstrations are the successful episodes of the task's dataset, without subsampling.
- The rollout size and the policy are those of `trpo`. A rollout is far smaller than the paper's 50,000 steps, so the
  discriminator takes several steps with a small learning rate on each.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from sparsebench.blocks.actor_critic import Agent
from sparsebench.blocks.discriminator import create_discriminator, update_discriminator
from sparsebench.blocks.learning import Learner
from sparsebench.blocks.sampling import Steps
from sparsebench.blocks.trust_region import TrustRegion
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, Rollout, Spec
from sparsebench.contract.settings import Count, Layers, Positive, Weight, setting


class State(NamedTuple):
    agent: Agent
    discriminator: Learner


def compute_imitation_rewards(log_d: jax.Array) -> jax.Array:
    return -log_d


@dataclass(frozen=True)
class GAIL(TrustRegion):
    discriminator_hidden: Layers = setting((100, 100), "hidden layer widths of the discriminator")
    discriminator_rate: Positive = setting(3e-4, "Adam learning rate of the discriminator", search=(1e-4, 3e-4, 1e-3))
    discriminator_steps: Count = setting(5, "discriminator updates per rollout", search=(1, 5, 20))
    discriminator_batch: Count = setting(256, "batch size of the discriminator, for each of its two classes")
    discriminator_entropy: Weight = setting(0.001, "entropy coefficient of the discriminator")

    def needs(self) -> tuple[Need, ...]:
        return ("demonstrations",)

    def prepare(self, dataset: Dataset) -> Steps:
        return Steps.of(dataset, dataset.successful)

    def init(self, key: jax.Array, spec: Spec) -> State:
        agent_key, discriminator_key = jax.random.split(key)
        agent = self.create_agent(agent_key, spec)
        return State(agent, create_discriminator(discriminator_key, spec, self.discriminator_hidden))

    def update(
        self, state: State, data: Steps, key: jax.Array, step: jax.Array, rollout: Rollout
    ) -> tuple[State, Metrics]:
        agent_key, discriminator_key = jax.random.split(key)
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
        rollout = rollout._replace(rewards=compute_imitation_rewards(log_d))
        agent, agent_metrics = self.learn(state.agent, rollout, agent_key, step)
        return State(agent, discriminator), metrics | agent_metrics
