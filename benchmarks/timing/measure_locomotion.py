"""The part `locomotion` of peers.py: the batched simulators against Gymnasium's, and on a second core."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import workloads
from measure_system import AVAILABLE_CORES
from timers import Workload, measure_median_milliseconds, measure_seconds_per_item

from sparsebench.contract.data import Array, Episode
from sparsebench.tasks import get_task
from sparsebench.tasks.base import Task
from sparsebench.tasks.rollout import run_episodes
from sparsebench.tasks.simulators import set_thread_count

TASK_NAMES = ["control/hopper", "control/walker2d"]
SIMULATOR_COUNT = 8
HORIZON = 200


def compare_workloads(workloads_by_name: dict[str, Workload]) -> dict[str, float]:
    """Return the microseconds per environment step of each."""
    timers = {name: partial(measure_seconds_per_item, workload) for name, workload in workloads_by_name.items()}
    return {name: round(1000 * value, 1) for name, value in measure_median_milliseconds(timers).items()}


def run_with_threads(thread_count: int, workload: Workload) -> int:
    """New threads inherit the affinity."""
    os.sched_setaffinity(0, sorted(AVAILABLE_CORES)[-thread_count:])
    set_thread_count(thread_count)
    return workload()


def make_ppo_workload(task: Task, thread_count: int) -> Workload:
    backend = workloads.make_backend("ppo", None, task, environments=SIMULATOR_COUNT)
    run_update = run_with_threads(thread_count, partial(workloads.make_online_workload, backend, 1))
    return partial(run_with_threads, thread_count, lambda: run_update() * backend.method.count_steps(1))


def measure_training(task: Task) -> dict[str, float]:
    """Time all of PPO's training, and Gymnasium's vector step alone, with PPO's initial distribution of actions."""
    vector_env = gymnasium.make_vec(task.environment, SIMULATOR_COUNT, vectorization_mode="sync")
    vector_env.reset(seed=0)
    actions = np.random.default_rng(0).standard_normal((HORIZON, SIMULATOR_COUNT, task.action_size), np.float32)

    def step_vector_env() -> int:
        for batch in actions.clip(-1, 1):
            vector_env.step(batch)
        return HORIZON * SIMULATOR_COUNT

    return compare_workloads(
        {"ppo, 2 cores": make_ppo_workload(task, 2), "ppo": make_ppo_workload(task, 1), "vector step": step_vector_env}
    )


def measure_collection(task: Task) -> dict[str, float]:
    """Time the expert's episodes, and replays of their actions in Gymnasium and in the physics alone."""
    seeds = list(range(task.environment_count))

    def collect_episodes() -> list[Episode]:
        return list(run_episodes(task, workloads.load_behaviour_policy(task), seeds, HORIZON))

    episodes, env = collect_episodes(), task.create_simulator().env
    step_count = workloads.count_steps(episodes)

    def replay_episodes(step: Callable[[Array], object]) -> int:
        for seed, episode in zip(seeds, episodes, strict=True):
            env.reset(seed=seed)
            for action in episode.actions:
                step(action)
        return step_count

    def step_physics(action: Array) -> None:
        env.data.ctrl[:] = action
        mujoco.mj_step(env.model, env.data, env.frame_skip)

    def run_collection() -> int:
        return workloads.count_steps(collect_episodes())

    return compare_workloads(
        {
            "collection, 2 cores": partial(run_with_threads, 2, run_collection),
            "collection": partial(run_with_threads, 1, run_collection),
            "gymnasium": partial(replay_episodes, env.step),
            "physics": partial(replay_episodes, step_physics),
        }
    )


def measure_locomotion(temporary_directory: Path) -> dict[str, object]:
    """Measure microseconds per environment step."""
    return {name: measure_training(get_task(name)) | measure_collection(get_task(name)) for name in TASK_NAMES}
