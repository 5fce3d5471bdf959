"""Standardisation of a batch, and the running statistics with which on-policy methods normalise their inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.contract.method import Rollout

CLIP_LIMIT = 10.0  # on the absolute value of normalised observations and rewards


def standardise(values: jax.Array) -> jax.Array:
    """Shift and scale `values` to mean 0 and standard deviation 1, over all axes."""
    return (values - values.mean()) / (values.std() + 1e-8)


class RunningMeanStd(NamedTuple):
    """The mean and variance of all samples so far. Calling it standardises and clips its argument."""

    mean: jax.Array
    variance: jax.Array
    sample_count: jax.Array

    @classmethod
    def create(cls, *shape: int) -> RunningMeanStd:
        return cls(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()))

    def update(self, samples: jax.Array) -> RunningMeanStd:
        """Return new statistics that include `samples`, which may have any leading axes."""
        samples = samples.reshape(-1, *self.mean.shape)
        weight = len(samples) / (self.sample_count + len(samples))
        delta = samples.mean(axis=0) - self.mean
        variance = (1 - weight) * self.variance + weight * samples.var(axis=0) + weight * (1 - weight) * delta**2
        return RunningMeanStd(self.mean + weight * delta, variance, self.sample_count + len(samples))

    @property
    def std(self) -> jax.Array:
        return jnp.sqrt(self.variance + 1e-8)

    def __call__(self, values: jax.Array) -> jax.Array:
        return ((values - self.mean) / self.std).clip(-CLIP_LIMIT, CLIP_LIMIT)


class ReturnNormaliser(NamedTuple):
    """Statistics of discounted returns. Calling it divides rewards by their standard deviation and clips the result."""

    statistics: RunningMeanStd
    running_returns: jax.Array  # the discounted sum of rewards in each environment's current episode

    @classmethod
    def create(cls, environment_count: int) -> ReturnNormaliser:
        return cls(RunningMeanStd.create(), jnp.zeros(environment_count))

    def update(self, rollout: Rollout, discount: float) -> ReturnNormaliser:
        """Return a new normaliser that includes the discounted return at each step of `rollout`."""

        def accumulate_return(previous: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            rewards, ended = inputs
            returns = discount * previous + rewards
            return returns * (1 - ended), returns

        inputs = rollout.rewards, rollout.ended
        running_returns, returns = jax.lax.scan(accumulate_return, self.running_returns, inputs)
        return ReturnNormaliser(self.statistics.update(returns), running_returns)

    def __call__(self, rewards: jax.Array) -> jax.Array:
        return (rewards / self.statistics.std).clip(-CLIP_LIMIT, CLIP_LIMIT)
