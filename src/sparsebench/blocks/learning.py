"""Networks with their parameters, optimiser steps, gradient accumulation, and conditional updates."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct

from sparsebench.contract.method import Metrics
from sparsebench.errors import SparsebenchError

LossFunction = Callable[..., tuple[jax.Array, Metrics]]
Optimiser = Callable[[Any], optax.GradientTransformation]  # takes the learning rate, as `optax.adamw` does
MAX_MICROBATCH_ACTIVATIONS = 2**18  # the outputs of one layer that fit in a CPU cache


def make_adam(rate: float | jax.Array) -> optax.GradientTransformation:
    """Return `optax.adam(rate)` with the state of `scale_by_adam`, whose leaf names checkpoints store."""
    adam = optax.scale_by_adam()

    def update(gradients: Any, opt_state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, opt_state = adam.update(gradients, opt_state)
        return optax.tree.scale(-rate, updates), opt_state

    return optax.GradientTransformation(adam.init, update)


class Microbatches(NamedTuple):
    """A loss argument over which `Learner.descend` accumulates gradients. The loss must be a mean over the batch."""

    stacked: Any  # a pytree with the microbatches on a new first axis


def split_into_microbatches(batch: Any, activations_per_row: int, axis: int = 0) -> Any:
    """Split `batch` along `axis` into `Microbatches` that fit in a CPU cache. The gradient does not change.

    Return `batch` itself if it already fits or the backend is not a CPU.
    """
    row_count = jax.tree.leaves(batch)[0].shape[axis]
    exponent = max(math.ceil(math.log2(row_count * activations_per_row / MAX_MICROBATCH_ACTIVATIONS)), 0)
    microbatch_count = math.gcd(row_count, 2**exponent)
    if microbatch_count == 1 or jax.default_backend() != "cpu":
        return batch
    return Microbatches(jax.tree.map(lambda array: jnp.stack(jnp.split(array, microbatch_count, axis)), batch))


def _average_over_microbatches(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Return `function(*arguments)`, averaged over the microbatches of any `Microbatches` arguments."""
    stacked = {index: value.stacked for index, value in enumerate(arguments) if isinstance(value, Microbatches)}
    if not stacked:
        return function(*arguments)

    def evaluate_microbatch(microbatch: dict[int, Any]) -> Any:
        return function(*(microbatch.get(index, value) for index, value in enumerate(arguments)))

    def add_microbatch(total: Any, microbatch: dict[int, Any]) -> tuple[Any, None]:
        return optax.tree.add(total, evaluate_microbatch(microbatch)), None

    first_microbatch = jax.tree.map(lambda array: array[0], stacked)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate_microbatch, first_microbatch))
    total, _ = jax.lax.scan(add_microbatch, zeros, stacked)
    microbatch_count = len(jax.tree.leaves(stacked)[0])
    return optax.tree.scale(1 / microbatch_count, total)


class Network(struct.PyTreeNode):
    """A Flax module and its parameters, callable as a function."""

    module: nn.Module = struct.field(pytree_node=False)
    params: Any

    def __call__(self, *inputs: Any) -> Any:
        return self.module.apply({"params": self.params}, *inputs)

    def towards(self, other: Network, rate: float) -> Self:
        """Return the soft target update (Polyak average) with parameters `(1 - rate) * self + rate * other`."""
        return self.replace(params=optax.incremental_update(other.params, self.params, rate))


class Learner(Network):
    """A network and the state of its optimiser."""

    opt_state: Any
    optimiser: Optimiser = struct.field(pytree_node=False, default=make_adam, kw_only=True)

    @classmethod
    def create(
        cls, module: nn.Module, key: jax.Array, *input_sizes: int | tuple[int, ...], optimiser: Optimiser = make_adam
    ) -> Self:
        """Initialise `module`.

        Args:
            input_sizes: the number of features of each input, or its shape without the batch axis.
            optimiser: a function from the learning rate to an Optax optimiser, such as `optax.adamw`.
        """
        if not callable(optimiser):
            raise SparsebenchError(
                "optimiser must be a function of the learning rate, such as optax.adamw or "
                "functools.partial(optax.sgd, momentum=0.9); `descend` supplies the rate"
            )
        inputs = [jnp.zeros((1, *size) if isinstance(size, tuple) else (1, size)) for size in input_sizes]
        params = module.init(key, *inputs)["params"]
        return cls(module, params, optimiser(1.0).init(params), optimiser=optimiser)

    def target(self) -> Network:
        """Return a target network: the same parameters without the optimiser."""
        return Network(self.module, self.params)

    def reset_optimiser(self) -> Self:
        """Return the same parameters with the initial optimiser state."""
        return self.replace(opt_state=self.optimiser(1.0).init(self.params))

    def descend(
        self, rate: float | jax.Array, loss: LossFunction, *arguments: Any, max_norm: float | None = None
    ) -> tuple[Self, Metrics]:
        """Take one optimiser step on `loss(network, *arguments)`, differentiated with respect to this network only.

        `rate` is the learning rate. `max_norm` clips the global norm of the gradient.
        """

        def compute_loss(params: Any, *loss_arguments: Any) -> tuple[jax.Array, Metrics]:
            return loss(Network(self.module, params), *loss_arguments)

        def compute_value(params: Any) -> jax.Array:
            return _average_over_microbatches(compute_loss, (params, *arguments))[0]

        compute_gradients = jax.value_and_grad(compute_loss, has_aux=True)
        (value, metrics), gradients = _average_over_microbatches(compute_gradients, (self.params, *arguments))
        if max_norm is not None:
            gradients, _ = optax.clip_by_global_norm(max_norm).update(gradients, optax.EmptyState())
        # Optimisers with a line search, such as L-BFGS, read the keyword arguments.
        updates, opt_state = optax.with_extra_args_support(self.optimiser(rate)).update(
            gradients, self.opt_state, self.params, value=value, grad=gradients, value_fn=compute_value
        )
        return self.replace(params=optax.apply_updates(self.params, updates), opt_state=opt_state), metrics

    def fit(
        self, rate: float | jax.Array, loss: LossFunction, batches: Any, *arguments: Any, max_norm: float | None = None
    ) -> tuple[Self, Metrics]:
        """Take one optimiser step on `loss(network, batch, *arguments)` per batch on the first axis of `batches`.

        The metrics are means over the steps.
        """
        learner, metrics = jax.lax.scan(
            lambda learner, batch: learner.descend(rate, loss, batch, *arguments, max_norm=max_norm), self, batches
        )
        return learner, jax.tree.map(jnp.mean, metrics)


def update_if[State](
    condition: jax.Array, update: Callable[[State], tuple[State, Metrics]], state: State
) -> tuple[State, Metrics]:
    """Apply `update` to `state` if `condition` is true. Otherwise it is not executed and its metrics are 0."""
    _, metric_shapes = jax.eval_shape(update, state)
    zero_metrics = jax.tree.map(jnp.zeros_like, metric_shapes)
    result: tuple[State, Metrics] = jax.lax.cond(condition, update, lambda unchanged: (unchanged, zero_metrics), state)
    return result


def update_periodically[State](
    period: int, step: jax.Array, update: Callable[[State], tuple[State, Metrics]], state: State
) -> tuple[State, Metrics]:
    """Apply `update` on every `period`-th step.

    Its metrics are multiplied by `period`, so that their mean over all steps equals their mean over the applied ones.
    """
    state, metrics = update_if((step + 1) % period == 0, update, state)
    return state, {name: period * value for name, value in metrics.items()}
