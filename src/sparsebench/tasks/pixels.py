"""MetaWorld from pixels. A method observes one 84x84 image, or a frozen ResNet-50's features of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np

from sparsebench.contract.data import Array, Episode
from sparsebench.errors import SparsebenchError, format_exception
from sparsebench.tasks import metaworld
from sparsebench.tasks.base import Task
from sparsebench.tasks.metaworld import MetaWorldSimulator, MetaWorldTask
from sparsebench.tasks.rendering import Camera
from sparsebench.tasks.simulators import Simulator, StepResult

IMAGE_SIZE = 84
ENCODER_NAME = "microsoft/resnet-50"
ENCODER_BATCH_SIZE = 32
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class PixelSimulator(MetaWorldSimulator):
    """A MetaWorld environment whose observations are camera images."""

    def __init__(self, environment: str) -> None:
        super().__init__(environment)
        self.camera = Camera(self.env, IMAGE_SIZE)

    def reset(self, seed: int) -> Array:
        super().reset(seed)
        return self.camera()

    def step(self, action: Array) -> StepResult:
        return super().step(action)._replace(observation=self.camera())


@cache
def _load_encoder() -> Any:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise SparsebenchError('pixel tasks require the vision extra: pip install ".[vision]"') from error
    transformers.logging.disable_progress_bar()
    try:
        model: Any = transformers.ResNetForImageClassification.from_pretrained(ENCODER_NAME, use_safetensors=True)
    except OSError as error:
        raise SparsebenchError(f"cannot download the encoder {ENCODER_NAME} ({format_exception(error)})") from error
    return model.resnet.eval().to(memory_format=torch.channels_last)


@dataclass(frozen=True)
class ImageTask(MetaWorldTask):
    """A method observes the flattened image, and can train its own encoder."""

    raw_observation_dtype: ClassVar[type[Any]] = np.uint8

    @property
    def raw_observation_shape(self) -> tuple[int, ...]:
        return IMAGE_SIZE, IMAGE_SIZE, 3

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        return self.raw_observation_shape

    @property
    def state_task(self) -> Task:
        return next(task for task in metaworld.TASKS if task.environment == self.environment)

    def create_simulator(self) -> PixelSimulator:
        return PixelSimulator(self.environment)

    def create_renderer(self, size: int) -> tuple[Simulator, Callable[[], Array]]:
        return self.state_task.create_renderer(size)

    def encode(self, observations: Array) -> Array:
        return observations.reshape(len(observations), -1)

    def compute_observation_statistics(self, episodes: list[Episode]) -> tuple[Array, Array]:
        """Return ImageNet's statistics, which a pretrained encoder expects."""
        return np.tile(255 * IMAGENET_MEAN, IMAGE_SIZE**2), np.tile(255 * IMAGENET_STD, IMAGE_SIZE**2)


@dataclass(frozen=True)
class FrozenFeatureTask(ImageTask):
    """A method observes the features of a frozen encoder."""

    image_shape: ClassVar[None] = None
    environment_count: ClassVar[int] = 16  # the encoder is efficient only on batches
    compute_observation_statistics = MetaWorldTask.compute_observation_statistics

    def encode(self, observations: Array) -> Array:
        """Return the pooled output of the encoder's last stage. Images are not resized."""
        encoder = _load_encoder()  # first, because it reports a missing torch
        import torch

        features = []
        with torch.inference_mode():
            for start in range(0, len(observations), ENCODER_BATCH_SIZE):
                images = observations[start : start + ENCODER_BATCH_SIZE] / np.float32(255)
                inputs = torch.from_numpy((images - IMAGENET_MEAN) / IMAGENET_STD).permute(0, 3, 1, 2)
                features.append(encoder(inputs).pooler_output.flatten(1))
        return torch.cat(features).numpy()


TASKS = [
    task_class(f"{suite}/{skill}", f"{skill}-v3", horizon=500, observation_size=observation_size, action_size=4)
    for suite, task_class, observation_size in [
        ("metaworld-pixels", FrozenFeatureTask, 2048),
        ("metaworld-images", ImageTask, 3 * IMAGE_SIZE**2),
    ]
    for skill in metaworld.SKILLS.split()
]
