"""MetaWorld from pixels. Rendering runs in a subprocess, as it does in training."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from helpers import ROOT

from sparsebench import SparsebenchError
from sparsebench.blocks.encoders import split_into_patches
from sparsebench.blocks.resnet import ResNet50
from sparsebench.data.bundled import generate_expert_demonstrations
from sparsebench.data.loading import DataRequest
from sparsebench.data.minari_format import write_minari
from sparsebench.execution.local import run_in_subprocess
from sparsebench.methods.loading import load_method_class
from sparsebench.tasks import get_task, pixels
from sparsebench.tasks import rendering as rendering_module
from sparsebench.tasks.rollout import SeedStream, make_episode_seeds, run_episodes
from sparsebench.training.worker import create_backend

PIXEL_TASK = get_task("metaworld-pixels/peg-insert-side")


@pytest.fixture(autouse=True)
def importable_test_module(monkeypatch):
    """A subprocess imports this module as `tests.tasks.test_pixels` to unpickle its functions."""
    monkeypatch.syspath_prepend(ROOT)


def compute_reference_features(images):
    import torch
    import transformers

    model = transformers.ResNetModel.from_pretrained("microsoft/resnet-50")
    inputs = torch.tensor(images).permute(0, 3, 1, 2) / 255
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return model((inputs - mean) / std).last_hidden_state.mean(dim=(2, 3)).detach().numpy()


def run_pixel_pipeline(dataset_directory):
    """Record one demonstration, train on it, and run two short episodes."""
    (demonstration,), _ = generate_expert_demonstrations(PIXEL_TASK, 1)
    write_minari(dataset_directory, PIXEL_TASK, [demonstration], {})
    dataset = DataRequest.of(PIXEL_TASK, dataset=dataset_directory).load()

    simulator = PIXEL_TASK.create_simulator()
    backend = create_backend(load_method_class("preforl")(negatives="action", hidden=(8,)), PIXEL_TASK, dataset)
    backend.compile()
    ((state, _),) = backend.run_updates([(backend.init(0), backend.zero_metric_sums())], [0], 0, 5)
    policy_inputs = []

    def record_inputs_and_act(observations):
        policy_inputs.append(observations)
        return backend.make_policy(state)(observations)

    episodes = list(run_episodes(replace(PIXEL_TASK, horizon=3), record_inputs_and_act, [1, 2]))
    return SimpleNamespace(
        demonstration=demonstration,
        dataset_features=dataset.observations.copy(),
        reference_features=compute_reference_features(demonstration.observations[:1]),
        first_policy_input=policy_inputs[0][0],
        first_image_features=PIXEL_TASK.encode(episodes[0].observations[:1])[0],
        reset_images=[simulator.reset(seed) for seed in (1, 2, 1)],
        episode_images=[episode.observations[0] for episode in episodes],
    )


def test_images_are_encoded_identically_in_dataset_and_evaluation(rendering):
    result = run_in_subprocess(partial(run_pixel_pipeline, Path("dataset").absolute()))
    (state_demonstration,), _ = generate_expert_demonstrations(get_task("metaworld/peg-insert-side"), 1)
    assert np.array_equal(result.demonstration.actions, state_demonstration.actions)
    assert np.array_equal(result.demonstration.success, state_demonstration.success)
    assert result.demonstration.observations.shape[1:] == (84, 84, 3)
    assert result.dataset_features.shape == (len(result.demonstration) + 1, 2048)
    np.testing.assert_allclose(result.dataset_features[:1], result.reference_features, atol=1e-3)
    np.testing.assert_allclose(result.first_policy_input, result.first_image_features, atol=1e-3)

    # An image depends on the seed, but not on the previous episode or on other simulators.
    first_image, other_image, repeated_image = result.reset_images
    assert np.array_equal(first_image, repeated_image)
    assert not np.array_equal(first_image, other_image)
    assert np.array_equal([first_image, other_image], result.episode_images)

    # The image is upright: the grey background is at the top, and the brown table at the bottom.
    background_colour = first_image[0, -1].astype(int)
    table_colour = first_image[-1, 42].astype(int)
    assert np.ptp(background_colour) < 10 < table_colour[0] - table_colour[2]


def run_image_pipeline(dataset_directory):
    """Train an encoder on one demonstration, and compute the pretrained ResNet-50's features of its first images."""
    task = get_task("metaworld-images/window-open")
    (demonstration,), _ = generate_expert_demonstrations(task, 1)
    write_minari(dataset_directory, task, [demonstration], {})
    dataset = DataRequest.of(task, dataset=dataset_directory).load()
    backend = create_backend(load_method_class("bc")(hidden=(32,), batch_size=16, learning_rate=1e-3), task, dataset)
    backend.compile()
    ((state, _),) = backend.run_updates([(backend.init(0), backend.zero_metric_sums())], [0], 0, 300)
    (episode,) = run_episodes(
        replace(task, horizon=1), backend.make_policy(state), make_episode_seeds(SeedStream.DATA, 0, 1)
    )
    steps = np.linspace(0, len(demonstration) - 1, 16).astype(int)
    batches = dataset.observations[steps].astype(np.float32).reshape(-1, task.environment_count, task.observation_size)
    actions = np.concatenate(list(map(backend.make_policy(state), batches)))

    jax.config.update("jax_disable_most_optimizations", True)
    images = backend.spec.normalise(dataset.observations[:2]).reshape(2, 84, 84, 3)
    features = jax.jit(lambda images: ResNet50().init_with_output(jax.random.key(0), images)[0])(images)
    return SimpleNamespace(
        observation_dtype=dataset.observations.dtype,
        first_actions=(episode.actions[0], actions[0]),
        unexplained_variance=np.mean((actions - dataset.actions[steps]) ** 2) / dataset.actions.var(axis=0).mean(),
        features=(np.asarray(features), compute_reference_features(demonstration.observations[:2])),
    )


def test_method_trains_its_encoder_on_images_and_resnet_matches_transformers(rendering):
    result = run_in_subprocess(partial(run_image_pipeline, Path("dataset").absolute()))
    assert result.observation_dtype == np.uint8
    assert result.unexplained_variance < 0.3
    np.testing.assert_allclose(*result.first_actions, atol=1e-5)
    np.testing.assert_allclose(*result.features, atol=2e-3)


def test_patches_are_the_windows_of_a_strided_convolution():
    images = np.random.default_rng(0).normal(size=(2, 6, 9, 4)).astype(np.float32)
    kernel = np.random.default_rng(1).normal(size=(3, 3, 4, 5)).astype(np.float32)
    expected = jax.lax.conv_general_dilated(images, kernel, (3, 3), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    np.testing.assert_allclose(split_into_patches(images, 3) @ kernel.reshape(-1, 5), expected, atol=1e-5)


def render_and_encode_image():
    image = PIXEL_TASK.create_simulator().reset(0)
    return PIXEL_TASK.encode(image[None])


def test_torch_can_be_imported_after_renderer(rendering):
    """This order occurs when the bundled data is first built, and when a checkpoint is evaluated."""
    assert run_in_subprocess(render_and_encode_image).shape == (1, 2048)


def test_missing_renderer_error_names_package(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(rendering_module, "find_library", lambda _: None)
    with pytest.raises(SparsebenchError, match=r"neither is installed.*libosmesa6"):
        PIXEL_TASK.create_simulator()


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_other_systems_use_the_context_that_mujoco_selects(system, monkeypatch):
    """The context is a mock: CGL and GLFW themselves are not tested."""
    context = Mock()
    monkeypatch.setattr("mujoco.GLContext", lambda *_: context, raising=False)
    monkeypatch.setattr(rendering_module, "platform", Mock(system=lambda: system))
    monkeypatch.setattr(rendering_module, "find_spec", lambda _: None)
    assert rendering_module._get_gl_context.__wrapped__() is context


def test_missing_encoder_library_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SparsebenchError, match="vision extra"):
        pixels._load_encoder()
