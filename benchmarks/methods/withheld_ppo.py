"""PPO that sees each step's reward only with some probability. It calibrates the `withheld/*` tasks."""

from dataclasses import dataclass
from typing import Any

import jax

from sparsebench.blocks.proximal import Proximal
from sparsebench.contract.method import Rollout
from sparsebench.contract.settings import Fraction, setting


@dataclass(frozen=True)
class WithheldPPO(Proximal):
    probability: Fraction = setting(1.0, "probability that a step's reward is given")

    def update(self, state: Any, data: Any, key: jax.Array, step: jax.Array, rollout: Rollout) -> Any:
        mask_key, update_key = jax.random.split(key)
        is_given = jax.random.bernoulli(mask_key, self.probability, rollout.rewards.shape)
        return super().update(state, data, update_key, step, rollout._replace(rewards=is_given * rollout.rewards))
