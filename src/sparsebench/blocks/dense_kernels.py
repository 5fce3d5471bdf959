"""The matrix products of wide networks on a CPU, with float32 or bfloat16 operands and everything else in float32.

Each transformation here keeps XLA on its fast CPU kernels. docs/performance.md has the measured speed-ups.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import bitcast_convert_type

MIN_WIDTH = 256  # in a narrower layer, conversions and copies take most of the time that they save
ROW_MAJOR = Layout((0, 1))
COLUMN_MAJOR = Layout((1, 0))


@dataclass
class KernelScope:
    uses_bfloat16: bool
    is_used: bool = False  # whether a network traced in the scope has a wide layer


_current_scope: ContextVar[KernelScope | None] = ContextVar("kernel_scope", default=None)


@contextmanager
def use_dense_kernels(uses_bfloat16: bool) -> Iterator[KernelScope]:
    """Networks with a wide layer that are traced in this context use `dense_matmul`."""
    scope = KernelScope(uses_bfloat16)
    token = _current_scope.set(scope)
    try:
        yield scope
    finally:
        _current_scope.reset(token)


def select_dot_general(widths: tuple[int, ...]) -> Any:
    """Return the `dot_general` for an MLP with these input and hidden `widths`, or None for Flax's default."""
    scope = _current_scope.get()
    if not scope or not any(map(_is_wide, pairwise(widths))):
        return None
    scope.is_used = True
    return lambda inputs, weights, *_, **__: dense_matmul(inputs, weights, scope.uses_bfloat16)


def _is_wide(weight_shape: tuple[int, ...]) -> bool:
    return min(weight_shape) >= MIN_WIDTH


def _to_bfloat16_bits(values: jax.Array) -> jax.Array:
    """Round to the nearest bfloat16, ties to even, as uint16. Twice as fast as `astype`, and XLA does not move it."""
    bits = bitcast_convert_type(values, jnp.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(jnp.uint16)


def _materialise_transpose(values: jax.Array) -> jax.Array:
    """Transpose as a separate copy. Fused with the matmul or an adjacent operation, it is several times slower."""
    column_major = with_layout_constraint(with_layout_constraint(values, ROW_MAJOR), COLUMN_MAJOR)
    return with_layout_constraint(column_major.T, ROW_MAJOR)


def _contract_axes(left: jax.Array, right: jax.Array, axes: tuple[int, int] = (1, 0)) -> jax.Array:
    """Contract one axis of each operand. With `.T` instead of `axes`, XLA would fall back to float32."""
    row_count = left.shape[1 - axes[0]]
    if left.dtype == jnp.uint16:
        padding_rows = 1 if left.shape == (256, 256) else 0  # exactly this shape is 40% slower
        left = bitcast_convert_type(jnp.pad(left, ((0, padding_rows), (0, 0))), jnp.bfloat16)
        right = bitcast_convert_type(right, jnp.bfloat16)
    return jnp.tensordot(left, right, axes, preferred_element_type=jnp.float32)[:row_count]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def dense_matmul(inputs: jax.Array, weights: jax.Array, uses_bfloat16: bool) -> jax.Array:
    """Return `inputs @ weights`, in bfloat16 only if `weights` is wide. It has no forward-mode derivative."""
    outputs, _ = _matmul_forward(inputs, weights, uses_bfloat16)
    return outputs


def _matmul_forward(
    inputs: jax.Array, weights: jax.Array, uses_bfloat16: bool
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    if uses_bfloat16 and _is_wide(weights.shape):
        inputs, weights = _to_bfloat16_bits(inputs), _to_bfloat16_bits(weights)
    return _contract_axes(inputs, weights), (inputs, weights)


def _matmul_backward(
    uses_bfloat16: bool, residuals: tuple[jax.Array, jax.Array], output_gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    inputs, weights = residuals
    input_size, output_size = weights.shape
    if uses_bfloat16 and _is_wide(weights.shape):
        output_gradient = _to_bfloat16_bits(output_gradient)
    # The fast kernel cannot contract axis 0 of the left operand, so the narrower operand is transposed.
    if output_size == 1:
        weight_gradient = _contract_axes(output_gradient, inputs, (0, 0)).T
    elif output_size < input_size:
        weight_gradient = _materialise_transpose(_contract_axes(_materialise_transpose(output_gradient), inputs))
    else:
        weight_gradient = _contract_axes(_materialise_transpose(inputs), output_gradient)
    return _contract_axes(output_gradient, weights, (1, 1)), weight_gradient


dense_matmul.defvjp(_matmul_forward, _matmul_backward)
