"""The data and workloads that the benchmark cases and the parts of peers.py share."""

import itertools
import tempfile
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from timers import Workload

from sparsebench.contract.data import Array, Dataset, Episode, Precision
from sparsebench.contract.method import Method, Rollout
from sparsebench.contract.settings import resolve_settings
from sparsebench.data.bundled import get_behaviour_policies
from sparsebench.data.loading import DataRequest
from sparsebench.data.policy_file import load_policy_file
from sparsebench.methods.loading import load_method_class
from sparsebench.storage.provenance import get_fastest_precision
from sparsebench.studies.costs import make_synthetic_dataset
from sparsebench.tasks import get_task
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import Policy
from sparsebench.tasks.rollout import run_episodes
from sparsebench.training.backends.base import TrainingBackend, make_spec
from sparsebench.training.backends.jax_setup import configure_jax
from sparsebench.training.worker import create_backend

HALFCHEETAH = get_task("mujoco/halfcheetah-medium")
# One task of each suite that has state observations.
STATE_TASK_NAMES = [
    "adroit/door-expert",
    "mujoco/hopper-medium",
    "maze2d/umaze",
    "metaworld/soccer",
    "control/humanoid",
]
PIXEL_TASK_NAME = "metaworld-pixels/soccer"
FASTEST_PRECISION = get_fastest_precision()
SMALL_STEP_COUNT = 20_000
# The settings that can determine a method's batch size, in order of precedence, with their values in the small cases.
SMALL_BATCH_SETTINGS = {"environments": 4, "segments": 16, "batch_size": 256}
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()  # removed when the process exits


def load_behaviour_policy(task: Task) -> Policy:
    """Load the first policy behind the task's bundled dataset, with its action noise."""
    policy_path = next(iter(get_behaviour_policies(task)))
    return load_policy_file(policy_path, task, np.random.default_rng(0))


def collect_episodes(step_count: int) -> list[Episode]:
    """Run HalfCheetah's behaviour policy for `step_count` steps, which must be a multiple of the horizon."""
    seeds = list(range(step_count // HALFCHEETAH.horizon))
    return list(run_episodes(HALFCHEETAH, load_behaviour_policy(HALFCHEETAH), seeds))


get_cached_episodes = cache(collect_episodes)


def write_flat_file(path: Path, episodes: list[Episode]) -> Path:
    """Write `episodes`, which must all end in a timeout, to an npz file in D4RL's layout. Return `path`."""
    column_getters: dict[str, Callable[[Episode], Array]] = {
        "observations": lambda episode: episode.observations[:-1],
        "next_observations": lambda episode: episode.observations[1:],
        "actions": lambda episode: episode.actions,
        "rewards": lambda episode: episode.rewards.astype(np.float32),
        "terminals": lambda episode: np.zeros(len(episode), bool),
        "timeouts": lambda episode: np.arange(len(episode)) == len(episode) - 1,
    }
    columns = {
        name: np.concatenate([get_column(episode) for episode in episodes])
        for name, get_column in column_getters.items()
    }
    np.savez(path, **columns)
    return path


@cache
def make_data_request(step_count: int) -> DataRequest:
    """Write a temporary npz file of `step_count` HalfCheetah steps, and return a request for it."""
    path = write_flat_file(Path(TEMPORARY_DIRECTORY.name, f"{step_count}.npz"), get_cached_episodes(step_count))
    return DataRequest.of(HALFCHEETAH.name, dataset=path)


def load_small_dataset() -> Dataset:
    return make_data_request(SMALL_STEP_COUNT).load()


@cache
def make_recorded_rollout(rollout_steps: int, environment_count: int) -> Rollout:
    """Return a rollout of recorded HalfCheetah steps, so that an on-policy update is timed without simulators."""
    episodes = get_cached_episodes(SMALL_STEP_COUNT)[:environment_count]

    def stack_field(name: str, length: int) -> Array:
        return np.stack([getattr(episode, name)[:length] for episode in episodes], axis=1).astype(np.float32)

    observations = stack_field("observations", rollout_steps + 1)
    zeros = np.zeros((rollout_steps, environment_count), np.float32)
    rollout = Rollout(
        observations=observations[:-1],
        actions=stack_field("actions", rollout_steps),
        rewards=stack_field("rewards", rollout_steps),
        next_observations=observations[1:],
        terminated=zeros,
        ended=zeros,
    )
    return jax.device_put(rollout)


def get_batch_settings(method_name: str, scale: int) -> dict[str, int]:
    """Return the first of `SMALL_BATCH_SETTINGS` that the method declares, multiplied by `scale`."""
    setting_names = {field.name for field in fields(load_method_class(method_name))}
    for name, value in SMALL_BATCH_SETTINGS.items():
        if name in setting_names:
            return {name: scale * value}
    return {}


def init_state_and_data(method: Method) -> tuple[Any, Any]:
    """Return the first two arguments of a JAX method's `update` on the small dataset."""
    configure_jax()
    dataset = load_small_dataset()
    state = jax.jit(method.init)(jax.random.PRNGKey(0), make_spec(HALFCHEETAH, dataset))
    return state, jax.device_put(method.prepare(dataset))


def make_backend(
    method_name: str,
    dataset: Dataset | None,
    task: Task = HALFCHEETAH,
    precision: Precision = FASTEST_PRECISION,
    **settings: Any,
) -> TrainingBackend:
    """Create a method's backend with its defaults for `task`, overridden by `settings`."""
    method = resolve_settings(load_method_class(method_name), method_name, task.name, settings)
    fitted_task = replace(task, **dataset.info.protocol) if dataset else task
    return create_backend(method, fitted_task, dataset, "dense", precision)


def make_update_workload(backend: TrainingBackend, update_count: int) -> Workload:
    """Return a workload of `update_count` updates, including their sampling, as the training loop runs them.

    They start at the middle step of a run, which is after any method's warm-up phase.
    """
    backend.compile()
    initial_states = [(backend.init(0), backend.zero_metric_sums())]
    start_step = backend.method.updates // 2

    def run_updates() -> int:
        backend.run_updates(initial_states, seeds=[0], start=start_step, stop=start_step + update_count)
        return update_count

    return run_updates


def make_online_workload(backend: TrainingBackend, update_count: int) -> Workload:
    """Return a workload that continues one run by `update_count` updates, with their simulator steps."""
    backend.compile()
    states = backend.run_updates([(backend.init(0), backend.zero_metric_sums())], seeds=[0], start=0, stop=1)
    start_steps = itertools.count(1, update_count)

    def run_updates() -> int:
        start_step = next(start_steps)
        states[:] = backend.run_updates(states, seeds=[0], start=start_step, stop=start_step + update_count)
        return update_count

    return run_updates


def make_untrained_policy(task: Task) -> Policy:
    """Return the compiled policy of `bc` with its initial parameters."""
    backend = make_backend("bc", make_synthetic_dataset(task), task)
    backend.compile()
    return backend.make_policy(backend.init(0))


def make_rollout_workload(task: Task, policy: Policy, horizon: int) -> Workload:
    """Return a workload that runs one episode of at most `horizon` steps in each of the task's simulators."""
    seeds = list(range(task.environment_count))
    return lambda: count_steps(list(run_episodes(task, policy, seeds, horizon)))


def count_steps(episodes: list[Episode]) -> int:
    return sum(len(episode) for episode in episodes)
