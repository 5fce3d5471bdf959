"""Generalised advantage estimation (Schulman et al., 2016)."""

import jax
import jax.numpy as jnp

from sparsebench.contract.method import Rollout


def compute_gae(
    rollout: Rollout, values: jax.Array, next_values: jax.Array, discount: float, gae_lambda: float
) -> jax.Array:
    """Return advantages of shape (steps, environments).

    Values are bootstrapped at a truncation and at the end of the rollout, but not at a termination. The sum of TD
    errors stops at every episode boundary.
    """
    td_errors = rollout.rewards + discount * (1 - rollout.terminated) * next_values - values

    def accumulate_advantage(
        next_advantage: jax.Array, inputs: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        td_error, ended = inputs
        advantage = td_error + discount * gae_lambda * (1 - ended) * next_advantage
        return advantage, advantage

    zeros = jnp.zeros_like(td_errors[0])
    _, advantages = jax.lax.scan(accumulate_advantage, zeros, (td_errors, rollout.ended), reverse=True)
    return advantages
