"""Loss terms that several methods share."""

import jax
import jax.numpy as jnp

from sparsebench.blocks.learning import Network
from sparsebench.blocks.sampling import Batch
from sparsebench.contract.method import Metrics


def bellman_targets(batch: Batch, next_values: jax.Array, discount: float) -> jax.Array:
    """Return the TD targets r + discount * next_values, bootstrapped at a truncation but not at a termination."""
    return batch.rewards + discount * batch.continues * next_values


def bellman_loss(critics: Network, batch: Batch, targets: jax.Array) -> tuple[jax.Array, Metrics]:
    """Return the mean squared TD error of each critic, summed over critics."""
    values = critics(batch.observations, batch.actions)
    loss = jnp.mean((values - targets) ** 2, axis=-1).sum()
    return loss, {"critic_loss": loss, "q": values.mean()}


def add_target_policy_noise(actions: jax.Array, noise: jax.Array, limit: float) -> jax.Array:
    """Apply TD3's target policy smoothing: add `noise`, clipped to [-limit, limit], and clip to the action bounds."""
    return (actions + noise.clip(-limit, limit)).clip(-1, 1)


def temperature_loss(log_temperature: Network, entropy: jax.Array, target_entropy: float) -> tuple[jax.Array, Metrics]:
    """Return SAC's temperature loss, which raises the temperature while `entropy` is below `target_entropy`."""
    return log_temperature() * (entropy - target_entropy), {"temperature": jnp.exp(log_temperature())}


def preference_loss(preferred: jax.Array, rejected: jax.Array, bias: float) -> jax.Array:
    """Return the Bradley-Terry loss of segment scores, with `rejected` scaled by `bias` (An et al., 2023)."""
    return jnp.mean(jax.nn.softplus(bias * rejected - preferred))
