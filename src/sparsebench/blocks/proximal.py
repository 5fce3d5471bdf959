"""PPO's policy step (Schulman et al., 2017).

ratio = policy(a | s) / old_policy(a | s)
L = -mean min(ratio A, clip(ratio, 1 - clip_range, 1 + clip_range) A) - entropy_weight entropy
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from sparsebench.blocks.actor_critic import ActorCritic, PolicyBatch
from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.normalisation import standardise
from sparsebench.blocks.sampling import make_minibatches
from sparsebench.contract.method import PENDULUM_TASKS, Metrics
from sparsebench.contract.settings import Count, Positive, setting


def clipped_surrogate_loss(actor: Network, batch: PolicyBatch, config: Proximal) -> tuple[jax.Array, Metrics]:
    policy = actor(batch.observations)
    advantages = standardise(batch.advantages)
    ratios = jnp.exp(policy.log_prob(batch.actions) - batch.log_probs)
    clipped_ratios = ratios.clip(1 - config.clip_range, 1 + config.clip_range)
    surrogate = jnp.minimum(ratios * advantages, clipped_ratios * advantages).mean()
    loss = -surrogate - config.entropy_weight * policy.entropy()
    return loss, {"actor_loss": loss, "clipped_share": jnp.mean(ratios != clipped_ratios)}


@dataclass(frozen=True)
class Proximal(ActorCritic):
    """The base class of methods that optimise their policy with PPO."""

    clip_range: Positive = setting(
        0.2, "clipping range of the probability ratio (epsilon in PPO)", search=(0.1, 0.2, 0.3)
    )
    learning_rate: Positive = setting(
        3e-4,
        "Adam learning rate of the actor and the critic",
        tasks=dict.fromkeys(PENDULUM_TASKS, 1e-3),
        search=(1e-4, 3e-4, 1e-3),
    )
    anneal: bool = setting(True, "decay learning_rate linearly to 0")
    batch_size: Count = setting(64, "minibatch size (M in PPO)")

    def update_actor(
        self, actor: Learner, batch: PolicyBatch, key: jax.Array, step: jax.Array
    ) -> tuple[Learner, Metrics]:
        minibatches = make_minibatches(key, batch, self.batch_size, self.epochs)
        learning_rate = self.apply_linear_decay(self.learning_rate, step)
        return actor.fit(learning_rate, clipped_surrogate_loss, minibatches, self, max_norm=self.max_gradient_norm)
