"""`collect`: writes a dataset from policies, or by D4RL's recipe for cloned data."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, cast

import numpy as np
from rich.console import Console
from rich.progress import track

from sparsebench.contract.data import DataInfo, Episode
from sparsebench.contract.settings import resolve_settings
from sparsebench.data.bundled import take_episodes
from sparsebench.data.loading import DataRequest
from sparsebench.data.minari_format import write_minari
from sparsebench.data.policy_file import load_policy_file
from sparsebench.errors import SparsebenchError, validate_integer
from sparsebench.execution.local import run_in_subprocess
from sparsebench.files import PathLike, remove_abandoned_writes
from sparsebench.methods.loading import load_method_class
from sparsebench.storage.checkpoints import read_checkpoint_metadata
from sparsebench.studies.requests import MAX_EPISODES, MAX_SEED
from sparsebench.studies.task_references import resolve_task
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import MemorylessPolicy, Policy
from sparsebench.tasks.rollout import SeedStream, make_episode_seeds, run_episodes
from sparsebench.training.policies import restore_policy
from sparsebench.training.worker import create_backend

CLONING_UPDATES = 10_000
ERROR_BATCH_COUNT = 1000  # to estimate the clone's error


def collect(
    task: str,
    *,
    out: PathLike,
    episodes: int,
    policy: PathLike | Sequence[PathLike] = (),
    method: PathLike | None = None,
    demonstrations: PathLike | None = None,
    deterministic: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> DataInfo:
    """Write a Minari dataset to `out` and return its summary. The arguments are those of `data collect`."""
    target_task = resolve_task(task).task
    output_directory = Path(out)
    policy_files = [Path(file) for file in ([policy] if isinstance(policy, str | os.PathLike) else policy)]
    validate_integer("episodes", episodes, max(len(policy_files), 1), MAX_EPISODES)
    validate_integer("the seed", seed, 0, MAX_SEED)
    rng = None if deterministic else np.random.default_rng(seed)
    remove_abandoned_writes(output_directory)
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise SparsebenchError(f"{output_directory} already exists and is not an empty directory; choose another --out")
    if not os.access(next(filter(Path.exists, [output_directory, *output_directory.absolute().parents])), os.W_OK):
        raise SparsebenchError(f"{output_directory} is not writable; choose another --out")
    policies = [_load_policy(file, target_task, rng, method) for file in policy_files]
    recipe: dict[str, Any] = {
        "policies": [file.name for file in policy_files],
        "deterministic": deterministic,
        "seed": seed,
    }

    run_policies = partial(_run_policies, target_task, episode_count=episodes, seed=seed, progress=progress)
    collected: list[Episode] = []
    demonstration_episodes: list[Episode] = []
    if demonstrations is not None or (not policies and target_task.demonstration_task):
        request = resolve_task(target_task.demonstration_task or task).make_data_request(dataset=demonstrations)
        demonstration_episodes = target_task.preprocess_episodes(request.read())
        info = request.load_info()
        recipe["demonstrations"] = {"name": info.name, "checksum": info.checksum}
        if not policies:
            train_clone = partial(_train_clone, request, target_task, demonstration_episodes, seed, rng)
            # A worker has one thread, so the clone's rounding does not depend on the number of cores.
            collected = run_in_subprocess(lambda: run_policies([train_clone()]))
            recipe["policies"] = [f"bc after {CLONING_UPDATES} updates on the demonstrations"]
    if policies:
        collected = run_policies(policies)
    elif not collected:
        raise SparsebenchError("give a policy file with --policy, or --demonstrations to clone")

    collected += take_episodes(sum(map(len, collected)), cycle(demonstration_episodes))
    write_minari(output_directory, target_task, collected, recipe)
    return DataRequest.of(target_task, dataset=output_directory).load_info()


def _run_policies(task: Task, policies: list[Policy], episode_count: int, seed: int, progress: bool) -> list[Episode]:
    """The policies share the episodes equally, and the first ones get the remainder."""
    console = Console(stderr=True)
    is_silent = not (progress and console.is_terminal)
    episodes: list[Episode] = []
    for index, policy in enumerate(policies):
        count = len(range(index, episode_count, len(policies)))
        new_episodes = run_episodes(task, policy, make_episode_seeds(SeedStream.DATA, seed, count, index))
        episodes += track(new_episodes, "collecting", total=count, console=console, transient=True, disable=is_silent)
    return episodes


def _load_policy(path: Path, task: Task, rng: np.random.Generator | None, method_file: PathLike | None) -> Policy:
    if read_checkpoint_metadata(path):
        return restore_policy(path, task, rng, method_file)
    return load_policy_file(path, task, rng)


def _train_clone(
    request: DataRequest, task: Task, demonstrations: list[Episode], seed: int, rng: np.random.Generator | None
) -> Policy:
    """Train behaviour cloning. With `rng`, add Gaussian noise whose std is the clone's error on `demonstrations`."""
    method = resolve_settings(load_method_class("bc"), "bc", task.name, {"updates": CLONING_UPDATES})
    backend = create_backend(method, task, request.load())
    backend.compile()
    ((leaves, _),) = backend.run_updates([(backend.init(seed), backend.zero_metric_sums())], [seed], 0, CLONING_UPDATES)
    clone = cast(MemorylessPolicy, backend.make_policy(leaves))
    if rng is None:
        return clone
    observations = np.concatenate([task.encode(episode.observations[:-1]) for episode in demonstrations])
    actions = np.concatenate([episode.actions for episode in demonstrations])
    batches = np.random.default_rng(seed).integers(len(actions), size=(ERROR_BATCH_COUNT, task.environment_count))
    std = np.sqrt(np.mean([(clone(observations[indices]) - actions[indices]) ** 2 for indices in batches], axis=(0, 1)))
    return lambda observations: (
        clone(observations) + std * rng.standard_normal((task.environment_count, task.action_size))
    )
