"""Adapts the shared samplers for methods written in torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from sparsebench.blocks.replay import ReplayBuffer
from sparsebench.blocks.sampling import Batch


def to_tensors(tree: Any) -> Any:
    """Copy a pytree of arrays to torch tensors."""
    return jax.tree.map(lambda array: torch.from_numpy(np.array(array)), tree)


def _draw_key() -> Any:
    return torch.randint(2**32, (2,)).numpy().astype(np.uint32)


def sampler(draw: Any, *arguments: Any) -> Callable[[], Any]:
    """Return a function that samples a batch of tensors on each call, seeded from torch's global generator.

    Args:
        draw: a bound sampling method, such as `Transitions.of(dataset).sample`.
        arguments: the arguments of `draw` after its key.
    """
    device_arrays = jax.device_put(draw.__self__)
    compiled_sample = jax.jit(lambda arrays, key: draw.__func__(arrays, key, *arguments))

    def sample_batch() -> Any:
        return to_tensors(compiled_sample(device_arrays, _draw_key()))

    return sample_batch


@partial(jax.jit, static_argnums=(0, 3))
def _sample_buffer(draw: Callable[..., Any], buffer: ReplayBuffer, key: jax.Array, arguments: tuple[Any, ...]) -> Any:
    return draw(buffer, key, *arguments)


class TensorSampler:
    """The samplers of a `ReplayBuffer`, seeded from torch's global generator. They return unnormalised tensors."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer

    def _sample(self, draw: Callable[..., Any], *arguments: Any) -> Any:
        return to_tensors(_sample_buffer(draw, self._buffer, _draw_key(), arguments))

    def sample(self, size: int) -> Batch:
        return self._sample(ReplayBuffer.sample, size)

    def sample_n_step(self, size: int, length: int, discount: float) -> Batch:
        return self._sample(ReplayBuffer.sample_n_step, size, length, discount)

    def sample_chunks(self, size: int, length: int, discount: float) -> tuple[Batch, torch.Tensor]:
        return self._sample(ReplayBuffer.sample_chunks, size, length, discount)
