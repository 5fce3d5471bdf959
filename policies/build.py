"""Trains the bundled policies of `recipes.toml` on the dense reward, and saves them in this directory.

Usage: `python policies/build.py NAME [NAME ...]`. Interrupted training resumes from `runs/`. Each file's metadata
stores its training settings and its measured returns. After replacing a file, increment `BUNDLED_DATA_VERSION`.
"""

import argparse
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import sparsebench
from sparsebench.contract.data import Array
from sparsebench.contract.settings import resolve_settings
from sparsebench.data.policy_file import load_policy_file
from sparsebench.files import write_atomically
from sparsebench.methods.loading import load_method_class
from sparsebench.storage.checkpoints import Checkpoint, CheckpointMetadata, RunState, resume_run, save_checkpoint
from sparsebench.storage.provenance import get_commit
from sparsebench.tasks import get_task
from sparsebench.tasks.base import Task
from sparsebench.tasks.rollout import SeedStream, evaluate_policy, make_episode_seeds
from sparsebench.training.backends.jax_setup import get_device_name
from sparsebench.training.worker import create_backend

POLICIES_DIRECTORY = Path(__file__).parent
SNAPSHOT_DIRECTORY = Path("runs/policies")
SNAPSHOT_UPDATES = 10_000
SNAPSHOT_EPISODES = 10
EVALUATION_EPISODES = 50


def extract_actor_arrays(tensors: dict[str, Array], task: Task, hidden_layer_count: int) -> dict[str, Any]:
    """Return the arrays of the policy file format that `ppo` and `sac` have in common."""
    arrays: dict[str, Any] = {
        "n_hidden": hidden_layer_count,
        "log_std_range": [-20, 2],
        "out_scale": np.full(task.action_size, task.action_limit),
        "out_shift": np.zeros(task.action_size),
        "action_limit": task.action_limit,
    }
    for index, suffix in enumerate([*map(str, range(hidden_layer_count)), "_mean"]):
        layer = f"actor/params/MLP_0/Dense_{index}"
        arrays |= {f"w{suffix}": tensors[f"{layer}/kernel"], f"b{suffix}": tensors[f"{layer}/bias"]}
    return arrays


def save_policy(path: Path, arrays: dict[str, Any], metadata: dict[str, str]) -> None:
    tensors = {name: np.asarray(value, np.float32, order="C") for name, value in arrays.items()}
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def measure_returns(path: Path, task: Task, stream: SeedStream, episode_count: int, is_noisy: bool) -> Array:
    policy = load_policy_file(path, task, np.random.default_rng(0) if is_noisy else None)
    _, returns, _ = evaluate_policy(task, policy, make_episode_seeds(stream, 0, episode_count))
    return np.array(returns)


def publish_policy(name: str, task: Task, arrays: dict[str, Any], metadata: dict[str, str]) -> None:
    """Save a policy in this directory, with its returns on episodes that did not select it."""
    path = POLICIES_DIRECTORY / f"{name}.safetensors"
    save_policy(path, arrays, metadata)
    for key in "deterministic", "noisy":
        returns = measure_returns(path, task, SeedStream.SCORE, EVALUATION_EPISODES, is_noisy=key == "noisy")
        metadata[key] = json.dumps(
            {"mean": round(returns.mean()), "std": round(returns.std()), "episodes": len(returns)}
        )
    save_policy(path, arrays, metadata)
    print(name, metadata["deterministic"], metadata["noisy"], sep="\n  ")


def build_ppo_policy(name: str, task: Task, settings: dict[str, Any]) -> None:
    (record,) = sparsebench.train("ppo", task.name, reward="dense", settings=settings, episodes=10, evaluations=10)
    if record.status != "ok":
        raise SystemExit(f"{name}: {record.error}")
    checkpoint = safetensors.numpy.load_file(f"runs/{record.checkpoint}")
    tensors = {name.split("/agent/")[-1]: tensor for name, tensor in checkpoint.items()}
    arrays = extract_actor_arrays(tensors, task, len(record.settings["hidden"]))
    arrays |= {
        "obs_mean": tensors["normalise/mean"],
        "obs_std": np.sqrt(tensors["normalise/variance"] + 1e-8),
        "obs_clip": 10,
        "w_log_std": np.zeros_like(arrays["w_mean"]),
        "b_log_std": tensors["actor/params/log_std"],
        "squash": False,
    }
    metadata = {"env_id": task.environment, "activation": record.settings["activation"], "method": "ppo"}
    publish_policy(name, task, arrays, metadata | {"settings": json.dumps(settings), "commit": str(record.commit)})


def extract_sac_arrays(tensors: dict[str, Array], task: Task, hidden_layer_count: int) -> dict[str, Any]:
    arrays = extract_actor_arrays(tensors, task, hidden_layer_count)
    for prefix in "w", "b":
        arrays[f"{prefix}_mean"], arrays[f"{prefix}_log_std"] = np.split(np.asarray(arrays[f"{prefix}_mean"]), 2, -1)
    size = task.observation_size
    return arrays | {"obs_mean": np.zeros(size), "obs_std": np.ones(size), "obs_clip": np.inf, "squash": True}


def generate_sac_snapshots(directory: Path, task: Task, settings: dict[str, Any]) -> Iterator[Path]:
    """Yield the policy file after every `SNAPSHOT_UPDATES` updates of one run. Train only those that do not exist."""
    method: Any = resolve_settings(load_method_class("sac"), "sac", task.name, settings)
    backend = create_backend(method, task, None, "dense")
    backend.compile()
    checkpoint_path = directory / "checkpoint.safetensors"
    run = resume_run(checkpoint_path) if checkpoint_path.exists() else RunState(0, backend.init(0), None)
    for step in range(SNAPSHOT_UPDATES, method.updates + 1, SNAPSHOT_UPDATES):
        path = directory / f"{step}.safetensors"
        if step > run.progress.step:
            states = [(run.leaves, backend.zero_metric_sums())]
            ((run.leaves, run.metric_sums),) = backend.run_updates(states, [run.seed], run.progress.step, step)
            run.progress.step = step
            names = backend.get_leaf_names(run.leaves)
            arrays = extract_sac_arrays(dict(zip(names, run.leaves, strict=True)), task, len(method.hidden))
            metadata = {"env_id": task.environment, "activation": "relu", "method": "sac", "device": get_device_name()}
            metadata["settings"] = json.dumps(settings | {"steps": method.count_steps(step)})
            save_policy(path, arrays, metadata | {"commit": str(get_commit())})
            origin = CheckpointMetadata("sac", shipped=True, task=task.name, settings=settings)
            save_checkpoint(checkpoint_path, Checkpoint(origin, run, names, policy_sample=None))
        yield path


def estimate_return(path: Path, task: Task, target: float) -> float:
    """Return the mean return with action noise. Near `target`, where it decides the selection, use more episodes."""
    mean = measure_returns(path, task, SeedStream.TUNE, SNAPSHOT_EPISODES, is_noisy=True).mean()
    if mean > target:
        mean = measure_returns(path, task, SeedStream.TUNE, EVALUATION_EPISODES, is_noisy=True).mean()
    print(path, round(mean), flush=True)
    return float(mean)


def build_sac_policies(name: str, task: Task, settings: dict[str, Any], target_returns: dict[str, float]) -> None:
    """For each tier in turn, train until its target is reached, and keep the snapshot with the nearest return."""
    snapshots = generate_sac_snapshots(SNAPSHOT_DIRECTORY / name, task, settings)
    returns: dict[Path, float] = {}
    for tier, target in target_returns.items():
        for path in snapshots:
            returns[path] = estimate_return(path, task, target)
            if returns[path] >= target:
                break
        _, nearest_path = min((abs(value - target), path) for path, value in returns.items())
        with safetensors.safe_open(nearest_path, "numpy") as file:
            publish_policy(f"{name}-{tier}", task, safetensors.numpy.load_file(nearest_path), file.metadata())


if __name__ == "__main__":
    recipes = tomllib.loads((POLICIES_DIRECTORY / "recipes.toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=recipes, metavar="NAME")
    for recipe_name in parser.parse_args().names:
        recipe = recipes[recipe_name]
        build = {"ppo": build_ppo_policy, "sac": build_sac_policies}[recipe.pop("method")]
        build(recipe_name, get_task(recipe.pop("task")), **recipe)
