"""The policy class of DAPG's experts, and behaviour cloning with it, in float64 NumPy."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sparsebench.contract.data import Array, Episode
from sparsebench.tasks.policies import MemorylessPolicy

# Processors and BLAS kernels differ in the last bits of a float64 result. Rounding to this grid removes the difference.
RESOLUTION = 2.0**-16
# The settings with which DAPG clones the demonstrations before its reinforcement learning.
HIDDEN_SIZES = (32, 32)
EPOCH_COUNT = 5
BATCH_SIZE = 32
LEARNING_RATE = 1e-3


def round_to_grid(values: Array) -> Array:
    return np.round(values / RESOLUTION) * RESOLUTION + 0.0  # the sum turns -0.0 into 0.0


@dataclass(frozen=True)
class GaussianMlp:
    """An MLP with tanh activations between a standardised input and a scaled output, and constant Gaussian noise."""

    observation_mean: Array
    observation_std: Array
    layers: list[tuple[Array, Array]]  # weights of shape (inputs, outputs), and biases
    action_mean: Array
    action_scale: Array
    noise_std: Array

    def compute_activations(self, observations: Array) -> list[Array]:
        """Return the input of each layer, and then the mean actions."""
        activations = [(observations.astype(float) - self.observation_mean) / (self.observation_std + 1e-8)]
        for weights, biases in self.layers[:-1]:
            activations.append(np.tanh(activations[-1] @ weights + biases))
        weights, biases = self.layers[-1]
        return [*activations, (activations[-1] @ weights + biases) * self.action_scale + self.action_mean]

    def compute_gradients(self, observations: Array, actions: Array) -> list[Array]:
        """Return the gradient of the mean squared error for each array in `layers`, in order."""
        *inputs, means = self.compute_activations(observations)
        errors = 2 * (means - actions) * self.action_scale / actions.size
        gradients: list[Array] = []
        for layer_input, (weights, _) in zip(inputs[::-1], self.layers[::-1], strict=True):
            gradients[:0] = layer_input.T @ errors, errors.sum(axis=0)
            errors = errors @ weights.T * (1 - layer_input**2)
        return gradients

    def make_policy(self, rng: np.random.Generator) -> MemorylessPolicy:
        def sample_actions(observations: Array) -> Array:
            means = self.compute_activations(observations)[-1]
            return round_to_grid(means + self.noise_std * rng.standard_normal(means.shape))

        return sample_actions


def clone_demonstrations(episodes: list[Episode], rng: np.random.Generator) -> GaussianMlp:
    """Minimise the squared error with Adam. As in DAPG, the noise has the standard deviation of the actions."""
    observations = np.concatenate([episode.observations[:-1] for episode in episodes], dtype=float)
    actions = np.concatenate([episode.actions for episode in episodes], dtype=float)
    layers: list[tuple[Array, Array]] = []
    for input_size, output_size in pairwise([observations.shape[1], *HIDDEN_SIZES, actions.shape[1]]):
        bound = input_size**-0.5 * (0.01 if len(layers) == len(HIDDEN_SIZES) else 1)
        layers.append((rng.uniform(-bound, bound, (input_size, output_size)), rng.uniform(-bound, bound, output_size)))
    action_std = actions.std(axis=0)
    policy = GaussianMlp(
        observations.mean(axis=0), observations.std(axis=0), layers, actions.mean(axis=0), action_std, action_std
    )
    parameters = [array for layer in layers for array in layer]
    moments = [np.zeros((2, *array.shape)) for array in parameters]
    for step in range(1, EPOCH_COUNT * (len(actions) // BATCH_SIZE) + 1):
        rows = rng.integers(len(actions), size=BATCH_SIZE)
        gradients = policy.compute_gradients(observations[rows], actions[rows])
        for parameter, gradient, (first, second) in zip(parameters, gradients, moments, strict=True):
            first += 0.1 * (gradient - first)
            second += 0.001 * (gradient**2 - second)
            parameter -= LEARNING_RATE * first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
    for parameter in parameters:
        parameter[...] = round_to_grid(parameter)
    return policy
