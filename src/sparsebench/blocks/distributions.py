"""Action distributions. Log-densities are summed over the last axis."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Gaussian(NamedTuple):
    """A Gaussian with diagonal covariance."""

    mean: jax.Array
    log_std: jax.Array

    def log_prob(self, values: jax.Array) -> jax.Array:
        standardised = (values - self.mean) * jnp.exp(-self.log_std)
        return jnp.sum(-0.5 * standardised**2 - self.log_std - 0.5 * math.log(2 * math.pi), axis=-1)

    def entropy(self) -> jax.Array:
        return jnp.sum(self.log_std + 0.5 * math.log(2 * math.pi * math.e), axis=-1)

    def kl_divergence(self, other: Gaussian) -> jax.Array:
        """Return KL(self || other)."""
        second_moment = (jnp.exp(2 * self.log_std) + (self.mean - other.mean) ** 2) * jnp.exp(-2 * other.log_std)
        return jnp.sum(other.log_std - self.log_std + (second_moment - 1) / 2, axis=-1)

    def sample(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the reparameterised sample for standard normal `noise`, and its log-density."""
        log_prob = jnp.sum(-0.5 * noise**2 - self.log_std - 0.5 * math.log(2 * math.pi), axis=-1)
        return self.mean + jnp.exp(self.log_std) * noise, log_prob

    def squashed_sample(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return tanh of the reparameterised sample for standard normal `noise`, and its log-density."""
        values, log_prob = self.sample(noise)
        return jnp.tanh(values), log_prob - tanh_log_det_jacobian(values)


class Mixture(NamedTuple):
    """A mixture of diagonal Gaussians."""

    log_weights: jax.Array  # (..., components)
    components: Gaussian  # (..., components, size)

    def log_prob(self, values: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(self.log_weights + self.components.log_prob(values[..., None, :]), axis=-1)


def tanh_log_det_jacobian(values: jax.Array) -> jax.Array:
    """Return the sum of log(1 - tanh(values)^2) over the last axis. It stays finite where tanh saturates."""
    return jnp.sum(2 * (math.log(2) - values - jax.nn.softplus(-2 * values)), axis=-1)


def inverse_tanh(actions: jax.Array) -> jax.Array:
    """Return arctanh(actions), clipped so that it is finite at -1 and 1."""
    return jnp.arctanh(actions.clip(-1 + 1e-6, 1 - 1e-6))


def squared_distance(first: jax.Array, second: jax.Array) -> jax.Array:
    """Return the squared Euclidean distance. Deterministic policies use its negative as their log-probability."""
    return jnp.sum((first - second) ** 2, axis=-1)


def compute_log_probs(policy: Gaussian | jax.Array, actions: jax.Array) -> jax.Array:
    """`policy` is the output of a Gaussian or a deterministic actor."""
    return policy.log_prob(actions) if isinstance(policy, Gaussian) else -squared_distance(policy, actions)


def get_mean_action(policy: Gaussian | jax.Array) -> jax.Array:
    """Return the mean of a Gaussian or a deterministic actor's output, clipped to the action bounds."""
    return jnp.clip(policy.mean if isinstance(policy, Gaussian) else policy, -1, 1)
