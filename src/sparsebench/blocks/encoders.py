"""Image encoders that are trained together with the network that reads their features."""

from typing import Any, Literal

import flax.linen as nn
import jax

from sparsebench.blocks.resnet import ResNet50
from sparsebench.contract.method import Spec

Encoder = Literal["convolutional", "resnet50"]
CONVOLUTIONS = ((4, 32), (3, 64))  # the kernel size, which is also the stride, and the number of channels
FEATURE_COUNT = 128


def split_into_patches(images: jax.Array, size: int) -> jax.Array:
    """Move each square of `size` x `size` pixels into the channel axis."""
    batch_size, height, width, _ = images.shape
    patches = images.reshape(batch_size, height // size, size, width // size, -1).swapaxes(2, 3)
    return patches.reshape(batch_size, height // size, width // size, -1)


class ConvolutionalEncoder(nn.Module):
    """A small network whose kernels do not overlap, so that each convolution is one matrix product."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        for size, channel_count in CONVOLUTIONS:
            patches = split_into_patches(images, size)
            rows = nn.relu(nn.Dense(channel_count)(patches.reshape(-1, patches.shape[-1])))
            images = rows.reshape(*patches.shape[:-1], channel_count)
        return nn.tanh(nn.LayerNorm()(nn.Dense(FEATURE_COUNT)(images.reshape(len(images), -1))))


class EncodedNetwork(nn.Module):
    """Applies `head` to the features of flattened images, and to any further inputs."""

    encoder: nn.Module
    head: nn.Module
    image_shape: tuple[int, ...]

    def __call__(self, observations: jax.Array, *inputs: Any) -> Any:
        features = self.encoder(observations.reshape(-1, *self.image_shape))
        return self.head(features.reshape(*observations.shape[:-1], -1), *inputs)


def add_encoder(module: nn.Module, encoder: Encoder, spec: Spec) -> nn.Module:
    """Return `module` behind a new encoder of normalised observations if they are images, and otherwise unchanged."""
    if spec.image_shape is None:
        return module
    return EncodedNetwork(ResNet50() if encoder == "resnet50" else ConvolutionalEncoder(), module, spec.image_shape)
