"""Multi-layer perceptrons, and the actors and critics built from them.

Flax derives parameter names and initialisation keys from the class names `MLP`, `Value` and `Scalar`, so renaming one
changes results.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from sparsebench.blocks.dense_kernels import select_dot_general
from sparsebench.blocks.distributions import Gaussian, Mixture

Initializer = jax.nn.initializers.Initializer
PolicyClass = Literal["deterministic", "gaussian"]


def _make_uniform_initialiser(bound: float) -> Initializer:
    return lambda key, shape, dtype=jnp.float32, out_sharding=None: jax.random.uniform(key, shape, dtype, -bound, bound)


@dataclass(frozen=True)
class Body:
    """The architecture of an MLP. The default initialisation is PyTorch's, as in the reference implementations."""

    hidden: tuple[int, ...]  # hidden layer widths
    activation: Literal["relu", "tanh", "gelu"] = "relu"
    layer_norm: bool = False  # after each activation
    dropout: float = 0.0  # applied only when a call passes a key
    weights: Literal["uniform", "orthogonal", "glorot"] = "uniform"  # the initialisation scheme
    hidden_bias: float | None = None  # constant initial value of the hidden biases
    head_scale: float | None = None  # the output layer's uniform bound, or its orthogonal or Glorot gain


class MLP(nn.Module):
    body: Body
    output_size: int

    @nn.compact
    def __call__(self, inputs: jax.Array, key: jax.Array | None = None) -> jax.Array:
        batch_shape = inputs.shape[:-1]
        values = inputs.reshape(-1, inputs.shape[-1])  # XLA's fast CPU matmul needs two-dimensional operands
        apply_dense = partial(self._apply_dense, dot_general=select_dot_general((values.shape[-1], *self.body.hidden)))
        activation = getattr(nn, self.body.activation)
        for index, width in enumerate(self.body.hidden):
            values = activation(apply_dense(values, width, default_gain=2**0.5, bias=self.body.hidden_bias))
            if self.body.layer_norm:
                values = nn.LayerNorm()(values)
            if key is not None and self.body.dropout:
                values = nn.Dropout(self.body.dropout, deterministic=False)(values, rng=jax.random.fold_in(key, index))
        outputs = apply_dense(values, self.output_size, default_gain=1.0, scale=self.body.head_scale)
        return outputs.reshape(*batch_shape, self.output_size)

    def _apply_dense(
        self,
        values: jax.Array,
        width: int,
        *,
        dot_general: Any,
        default_gain: float,
        scale: float | None = None,
        bias: float | None = None,
    ) -> jax.Array:
        """Apply a new dense layer. `scale` replaces the gain (`default_gain` if orthogonal) or the uniform bound."""
        kernel_init: Initializer
        bias_init: Initializer
        if self.body.weights == "orthogonal":
            kernel_init = nn.initializers.orthogonal(scale or default_gain)
            bias_init = nn.initializers.zeros
        elif self.body.weights == "glorot":
            kernel_init = nn.initializers.variance_scaling((scale or 1) ** 2, "fan_avg", "uniform")
            bias_init = nn.initializers.zeros
        else:
            kernel_init = bias_init = _make_uniform_initialiser(scale or values.shape[-1] ** -0.5)
        if bias is not None:
            bias_init = nn.initializers.constant(bias)
        return nn.Dense(width, kernel_init=kernel_init, bias_init=bias_init, dot_general=dot_general)(values)


class ConditionalMLP(nn.Module):
    """A vector function of its concatenated inputs, such as a flow's velocity v(s, x, t)."""

    body: Body
    output_size: int

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return MLP(self.body, self.output_size)(jnp.concatenate(inputs, axis=-1))


class Value(nn.Module):
    """A scalar function of its concatenated inputs: V(s) or Q(s, a)."""

    body: Body

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return MLP(self.body, 1)(jnp.concatenate(inputs, axis=-1))[..., 0]


class TwinCritics(nn.Module):
    """Two independent Q-functions, with their outputs stacked on a new first axis."""

    body: Body

    @nn.compact
    def __call__(self, observations: jax.Array, actions: jax.Array) -> jax.Array:
        return jnp.stack([Value(self.body)(observations, actions) for _ in range(2)])


class DeterministicActor(nn.Module):
    """A deterministic policy with a tanh output."""

    body: Body
    action_size: int

    @nn.compact
    def __call__(self, observations: jax.Array, key: jax.Array | None = None) -> jax.Array:
        return jnp.tanh(MLP(self.body, self.action_size)(observations, key))


class GaussianActor(nn.Module):
    """A Gaussian policy with a learned, state-independent standard deviation."""

    body: Body
    action_size: int
    tanh_mean: bool = True
    initial_log_std: float = 0.0

    @nn.compact
    def __call__(self, observations: jax.Array, key: jax.Array | None = None) -> Gaussian:
        mean = MLP(self.body, self.action_size)(observations, key)
        log_std = self.param("log_std", nn.initializers.constant(self.initial_log_std), (self.action_size,))
        return Gaussian(jnp.tanh(mean) if self.tanh_mean else mean, log_std.clip(-20, 2))


def create_actor(policy: PolicyClass, body: Body, action_size: int) -> nn.Module:
    """Return a `DeterministicActor`, or a `GaussianActor` with an unbounded mean."""
    if policy == "gaussian":
        return GaussianActor(body, action_size, tanh_mean=False)
    return DeterministicActor(body, action_size)


class StateGaussianActor(nn.Module):
    """A Gaussian policy with a state-dependent standard deviation. Callers usually squash its samples with tanh."""

    body: Body
    action_size: int
    min_log_std: float = -20.0
    rescale_log_std: bool = False  # by a learned factor and offset, initially 1 and -1

    @nn.compact
    def __call__(self, observations: jax.Array) -> Gaussian:
        mean, log_std = jnp.split(MLP(self.body, 2 * self.action_size)(observations), 2, axis=-1)
        if self.rescale_log_std:
            log_std = Scalar(1.0)() * log_std + Scalar(-1.0)()
        return Gaussian(mean, log_std.clip(self.min_log_std, 2))


class MixtureActor(nn.Module):
    """A policy that is a mixture of `components` Gaussians."""

    body: Body
    action_size: int
    components: int
    min_log_std: float = -20.0

    @nn.compact
    def __call__(self, observations: jax.Array) -> Mixture:
        outputs = MLP(self.body, self.components * (2 * self.action_size + 1))(observations)
        outputs = outputs.reshape(*observations.shape[:-1], self.components, -1)
        mean, log_std = jnp.split(outputs[..., 1:], 2, axis=-1)
        return Mixture(nn.log_softmax(outputs[..., 0]), Gaussian(mean, log_std.clip(self.min_log_std, 2)))


class Scalar(nn.Module):
    """A learned scalar, such as a log-temperature or a Lagrange multiplier."""

    initial_value: float = 0.0

    @nn.compact
    def __call__(self) -> jax.Array:
        return self.param("value", lambda _: jnp.float32(self.initial_value))
