"""`failure_ppo` with A' standardised before the sigmoid: an alternative reading of equation 2, for ablation only."""

from dataclasses import dataclass
from typing import Any

import jax
from sparsebench.algorithms.failure_ppo import FailurePPO  # type: ignore[import-untyped]

from sparsebench.blocks.actor_critic import Critic
from sparsebench.blocks.normalisation import standardise
from sparsebench.contract.method import Metrics


@dataclass(frozen=True)
class StandardisedBonus(FailurePPO):  # type: ignore[misc]
    def update_critic(self, *arguments: Any, **keyword_arguments: Any) -> tuple[Critic, jax.Array, Metrics]:
        """Standardise the advantages of both critics. PPO's loss standardises those of the policy in any case."""
        critic, advantages, metrics = super().update_critic(*arguments, **keyword_arguments)
        return critic, standardise(advantages), metrics
