"""An on-policy method in JAX: PPO with a novelty bonus.

reward = r + novelty_weight mean z^2,   z = the next observation, standardised by the running statistics
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from sparsebench.blocks.actor_critic import AgentState
from sparsebench.blocks.proximal import Proximal
from sparsebench.contract.method import Metrics, Rollout
from sparsebench.contract.settings import Weight, setting


@dataclass(frozen=True)
class Example(Proximal):
    novelty_weight: Weight = setting(0.001, "weight of the novelty bonus", search=(0.0, 0.001, 0.01))

    def update(
        self, state: AgentState, data: None, key: jax.Array, step: jax.Array, rollout: Rollout
    ) -> tuple[AgentState, Metrics]:
        novelty = jnp.mean(state.agent.normalise(rollout.next_observations) ** 2, axis=-1)
        rollout = rollout._replace(rewards=rollout.rewards + self.novelty_weight * novelty)
        agent, metrics = self.learn(state.agent, rollout, key, step)
        return AgentState(agent), metrics | {"novelty": novelty.mean()}
