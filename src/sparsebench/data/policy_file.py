"""Loads behaviour policies from npz or safetensors files. docs/data.md specifies the format."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors

from sparsebench.contract.data import Array
from sparsebench.data.checks import validate_environment
from sparsebench.errors import DataError, format_exception
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import MemorylessPolicy

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"tanh": np.tanh, "relu": lambda values: np.maximum(values, 0)}


def load_policy_file(path: Path, task: Task, rng: np.random.Generator | None) -> MemorylessPolicy:
    """Return the policy in `path`, in float64. It samples its noise from `rng`, or is deterministic without one."""
    try:
        arrays = _read_arrays(path)
        _validate_arrays(arrays, task)
    except KeyError as error:
        raise DataError(f"policy file {path}: it has no array {error}") from error
    except Exception as error:
        raise DataError(f"policy file {path}: {format_exception(error)}") from error
    arrays = {name: array.astype(float) if array.dtype.kind == "f" else array for name, array in arrays.items()}
    activation = ACTIVATIONS[str(arrays["activation"])]
    layers = [(arrays[f"w{index}"], arrays[f"b{index}"]) for index in range(int(arrays["n_hidden"]))]

    def compute_actions(observations: Array) -> Array:
        features = (observations.astype(float) - arrays["obs_mean"]) / arrays["obs_std"]
        features = features.clip(-arrays["obs_clip"], arrays["obs_clip"])
        for weights, bias in layers:
            features = activation(features @ weights + bias)
        actions = features @ arrays["w_mean"] + arrays["b_mean"]
        if rng is not None:
            log_std = (features @ arrays["w_log_std"] + arrays["b_log_std"]).clip(*arrays["log_std_range"])
            actions = actions + np.exp(log_std) * rng.standard_normal(actions.shape)
        if arrays["squash"]:
            actions = np.tanh(actions)
        actions = actions * arrays["out_scale"] + arrays["out_shift"]
        return np.asarray(actions.clip(-arrays["action_limit"], arrays["action_limit"]))

    return compute_actions


def _read_arrays(path: Path) -> dict[str, Array]:
    if path.suffix.lower() != ".safetensors":
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {name: np.array(value) for name, value in (file.metadata() or {}).items()}
        return metadata | {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _get_expected_shapes(arrays: dict[str, Array], task: Task) -> dict[str, tuple[int, ...]]:
    """Return the shape that each numeric array must have. The biases define the widths of the hidden layers."""
    input_size = task.observation_size
    shapes: dict[str, tuple[int, ...]] = {"obs_mean": (input_size,), "obs_std": (input_size,), "log_std_range": (2,)}
    for index in range(int(arrays["n_hidden"])):
        output_size = arrays[f"b{index}"].size
        shapes |= {f"w{index}": (input_size, output_size), f"b{index}": (output_size,)}
        input_size = output_size
    shapes |= dict.fromkeys(["w_mean", "w_log_std"], (input_size, task.action_size))
    shapes |= dict.fromkeys(["b_mean", "b_log_std", "out_scale", "out_shift"], (task.action_size,))
    shapes |= dict.fromkeys(["obs_clip", "squash", "action_limit"], ())
    return shapes


def _validate_arrays(arrays: dict[str, Array], task: Task) -> None:
    validate_environment(task, str(arrays["env_id"]))
    if str(arrays["activation"]) not in ACTIVATIONS:
        raise DataError(f"activation is {arrays['activation']}; expected {' or '.join(ACTIVATIONS)}")
    for name, expected_shape in _get_expected_shapes(arrays, task).items():
        if arrays[name].shape != expected_shape:
            raise DataError(f"{name} has shape {arrays[name].shape}, but {task.name} requires {expected_shape}")
        if np.isnan(arrays[name]).any():
            raise DataError(f"{name} has NaN")
