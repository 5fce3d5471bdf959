"""ResNet-50 (He et al., 2016), initialised with the ImageNet weights of `microsoft/resnet-50`.

Batch normalisation keeps its ImageNet statistics and trains only its gain and offset, as is usual in fine-tuning, so an
image's features do not depend on the rest of its batch.
"""

from functools import cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from sparsebench.contract.data import Array
from sparsebench.errors import SparsebenchError, format_exception

MODEL_NAME = "microsoft/resnet-50"
STAGES = ((3, 64), (4, 128), (6, 256), (3, 512))  # the number of blocks, and their bottleneck width
EXPANSION = 4
BATCH_NORM_EPSILON = 1e-5


@cache
def _load_tensors() -> dict[str, Array]:
    from huggingface_hub import hf_hub_download

    try:
        return safetensors.numpy.load_file(hf_hub_download(MODEL_NAME, "model.safetensors"))
    except Exception as error:
        raise SparsebenchError(f"cannot download the encoder {MODEL_NAME} ({format_exception(error)})") from error


def _load_layer(name: str) -> dict[str, Array]:
    tensors = _load_tensors()
    gain, offset, mean, variance = (
        tensors[f"resnet.{name}.normalization.{field}"] for field in ("weight", "bias", "running_mean", "running_var")
    )
    inverse_std = 1 / np.sqrt(variance + BATCH_NORM_EPSILON)
    kernel = tensors[f"resnet.{name}.convolution.weight"].transpose(2, 3, 1, 0)
    return {"kernel": kernel, "gain": gain, "offset": offset, "mean": mean, "inverse_std": inverse_std}


def convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolve with zero padding, as one matrix product. XLA's own gradient is far slower in a loop on a CPU."""
    size, (_, height, width, _) = len(kernel), images.shape
    padded = jnp.pad(images, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    shifted = [
        jax.lax.slice(
            padded,
            (0, row, column, 0),
            (len(padded), row + height, column + width, padded.shape[-1]),
            (1, stride, stride, 1),
        )
        for row in range(size)
        for column in range(size)
    ]
    patches = jnp.concatenate(shifted, axis=-1)
    outputs = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(patches.shape[-1], -1)
    return outputs.reshape(*patches.shape[:-1], -1)


class PretrainedConvolution(nn.Module):
    """A convolution and its batch normalisation. `source` is the layer's name in the weights file."""

    source: str
    width: int
    size: int = 1
    stride: int = 1

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        shapes = dict.fromkeys(
            ["gain", "offset", "mean", "inverse_std"], jax.ShapeDtypeStruct((self.width,), "float32")
        )
        shapes["kernel"] = jax.ShapeDtypeStruct((self.size, self.size, images.shape[-1], self.width), "float32")
        # A callback keeps the weights out of the compiled program, and is not called where only shapes are needed.
        layer: Any = self.param("layer", lambda _: jax.pure_callback(partial(_load_layer, self.source), shapes))
        outputs = convolve(images, layer["kernel"], self.stride)
        mean, inverse_std = jax.lax.stop_gradient((layer["mean"], layer["inverse_std"]))
        return (outputs - mean) * (inverse_std * layer["gain"]) + layer["offset"]


class Bottleneck(nn.Module):
    source: str
    width: int
    stride: int

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        output_width = EXPANSION * self.width
        values = nn.relu(PretrainedConvolution(f"{self.source}.layer.0", self.width)(inputs))
        values = nn.relu(PretrainedConvolution(f"{self.source}.layer.1", self.width, 3, self.stride)(values))
        values = PretrainedConvolution(f"{self.source}.layer.2", output_width)(values)
        if inputs.shape != values.shape:
            inputs = PretrainedConvolution(f"{self.source}.shortcut", output_width, stride=self.stride)(inputs)
        return nn.relu(values + inputs)


class ResNet50(nn.Module):
    """Maps images of shape (batch, height, width, 3), standardised as for ImageNet, to 2,048 pooled features."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        values = nn.relu(PretrainedConvolution("embedder.embedder", 64, size=7, stride=2)(images))
        values = nn.max_pool(values, (3, 3), (2, 2), [(1, 1)] * 2)
        # Recomputing each block in the backward pass lets a GPU hold the paper's batch of 6,400 images.
        block_class = nn.remat(Bottleneck)
        for stage, (block_count, width) in enumerate(STAGES):
            for block in range(block_count):
                stride = 2 if stage and not block else 1
                values = block_class(f"encoder.stages.{stage}.layers.{block}", width, stride)(values)
        return jnp.mean(values, axis=(1, 2))
