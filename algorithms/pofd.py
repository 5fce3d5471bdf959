"""Policy Optimization from Demonstrations (Kang, Jie and Feng, ICML 2018).

    L_D = -mean log D(agent steps) - mean log (1 - D(demonstration steps)) - discriminator_entropy mean entropy(D)
    reward = r - discriminator_weight log D(s, a)

D is the probability that a step is the agent's and not a demonstration's. TRPO maximises the return of this reward plus
an entropy bonus. The log D term reduces the divergence between the occupancy measures of policy and demonstrations.

Departures.
- The paper's text and code were not available, so `discriminator_weight` and `entropy_weight` have commonly quoted
  values and symbols, which are unverified.
- The paper uses one imperfect demonstration. Here the demonstrations are the successful episodes of the task's dataset,
  as for `gail`.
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


def compute_shaped_rewards(rewards: jax.Array, log_d: jax.Array, config: POfD) -> jax.Array:
    return rewards - config.discriminator_weight * log_d


@dataclass(frozen=True)
class POfD(TrustRegion):
    discriminator_hidden: Layers = setting((100, 100), "hidden layer widths of the discriminator")
    discriminator_rate: Positive = setting(3e-4, "Adam learning rate of the discriminator", search=(1e-4, 3e-4, 1e-3))
    discriminator_steps: Count = setting(5, "discriminator updates per rollout", search=(1, 5, 20))
    discriminator_batch: Count = setting(256, "batch size of the discriminator, for each of its two classes")
    discriminator_entropy: Weight = setting(0.001, "entropy coefficient of the discriminator")
    discriminator_weight: Weight = setting(0.1, "weight of -log D in the reward (lambda_1)", search=(0.01, 0.1, 1.0))
    entropy_weight: Weight = setting(0.001, "entropy coefficient (lambda_2)", search=(0.0, 0.001, 0.01))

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
        rollout = rollout._replace(rewards=compute_shaped_rewards(rollout.rewards, log_d, self))
        agent, agent_metrics = self.learn(state.agent, rollout, agent_key, step)
        return State(agent, discriminator), metrics | agent_metrics
