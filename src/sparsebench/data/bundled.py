"""Builds the bundled datasets on first use, each by the recipe that its task names."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from sparsebench.contract.data import Array, Episode
from sparsebench.data.controllers import WaypointController, make_probe_controller, make_scripted_expert
from sparsebench.data.gaussian_mlp import round_to_grid
from sparsebench.data.minari_format import validate_minari_files, write_minari_files
from sparsebench.data.paths import get_bundled_dataset_name
from sparsebench.data.policy_file import load_policy_file
from sparsebench.errors import DataError, format_exception
from sparsebench.files import compute_digest, get_cache_directory, get_resource_directory, load_cache_entry
from sparsebench.tasks.base import BundledRecipe, Task
from sparsebench.tasks.policies import transform_actions
from sparsebench.tasks.recorder import EpisodeRecorder
from sparsebench.tasks.rollout import SeedStream, make_episode_seeds, run_episodes
from sparsebench.tasks.simulators import SequentialBatch, Simulator

MAZE_STEPS = 1_000_000
MAZE_NOISE_STD = 0.5
DEMONSTRATION_COUNT = 50
MIN_EXPERT_SUCCESS_RATE = 0.5
RANDOM_EPISODE_COUNT = 1000
GUIDED_EPISODE_COUNT = 300
GUIDED_RANDOM_EPISODE_COUNT = 100
RANDOM_FAILURE_STEPS = 10_000

RecipeOutput = tuple[list[Episode], dict[str, Any]]  # the episodes, and the value of `DataInfo.recipe`


def generate_maze_episodes(task: Task, steps: int = MAZE_STEPS) -> RecipeOutput:
    """Follow Minari's PointMaze recipe: long noisy trajectories between random goals, split at each goal."""
    controller = WaypointController(task, np.random.default_rng(0), MAZE_NOISE_STD)
    trajectory_count = 10 * task.environment_count if steps >= MAZE_STEPS else task.environment_count
    seeds = make_episode_seeds(SeedStream.DATA, 0, trajectory_count)
    episodes = []
    for trajectory in run_episodes(task, controller, seeds, horizon=steps // trajectory_count):
        stops = np.flatnonzero(trajectory.rewards) + 1  # the steps after the last goal are dropped
        episodes += [
            replace(
                trajectory,
                observations=trajectory.observations[start : stop + 1],
                actions=trajectory.actions[start:stop],
                rewards=trajectory.rewards[start:stop],
                success=None,
            )
            for start, stop in pairwise([0, *stops])
        ]
    return episodes, {"policy": "waypoint controller", "action_noise": MAZE_NOISE_STD}


def generate_expert_demonstrations(task: Task, count: int = DEMONSTRATION_COUNT) -> RecipeOutput:
    """Return the first `count` successful episodes of MetaWorld's scripted expert."""
    seeds = make_episode_seeds(SeedStream.DATA, 0, round(count / MIN_EXPERT_SUCCESS_RATE))
    state_task = task.state_task  # the expert acts on the simulator's state
    attempts = zip(seeds, run_episodes(state_task, make_scripted_expert(task), seeds), strict=True)
    successes: dict[int, Episode] = {}  # by seed
    for attempt_count, (seed, episode) in enumerate(attempts, start=1):
        if task.is_success(episode):
            successes[seed] = episode
        if len(successes) == count:
            episodes = list(successes.values())
            if task != state_task:
                actions_by_seed = {seed: episode.actions for seed, episode in successes.items()}
                episodes = replay_actions(task, task.create_simulator(), actions_by_seed)
            return episodes, {"policy": "scripted expert", "expert_success_rate": count / attempt_count}
    raise DataError(
        f"the scripted expert of {task.name} succeeded in {len(successes)} of {len(seeds)} episodes; "
        f"the minimum success rate is {MIN_EXPERT_SUCCESS_RATE:.0%}"
    )


def replay_actions(task: Task, simulator: Simulator, actions_by_seed: dict[int, Array]) -> list[Episode]:
    """Record one episode per seed, executing its actions open loop."""
    recorder = EpisodeRecorder(task, SequentialBatch(lambda: simulator), row_count=1)
    episodes = []
    for seed, actions in actions_by_seed.items():
        recorder.reset(0, seed)
        for action in actions:
            recorder.step(np.array([0]), action[None])
        episodes.append(recorder.copy_episode(0))
    return episodes


def _run_random_policy(task: Task) -> Iterator[Episode]:
    rng = np.random.default_rng(0)
    shape = (task.environment_count, task.action_size)
    seeds = make_episode_seeds(SeedStream.DATA, 0, RANDOM_EPISODE_COUNT)
    return run_episodes(task, lambda _: rng.uniform(*task.action_bounds, shape), seeds)


def generate_random_episodes(task: Task) -> RecipeOutput:
    """Run a uniformly random policy."""
    return list(_run_random_policy(task)), {"policy": "uniformly random"}


def generate_guided_probe_episodes(task: Task) -> RecipeOutput:
    """Run a noisy controller towards the probe's goal, and append episodes of a uniformly random policy."""
    random_episodes = list(_run_random_policy(task))[:GUIDED_RANDOM_EPISODE_COUNT]
    seeds = make_episode_seeds(SeedStream.DATA, 0, GUIDED_EPISODE_COUNT, part=1)
    guided_episodes = list(run_episodes(task, make_probe_controller(np.random.default_rng(1)), seeds))
    return guided_episodes + random_episodes, {"policy": "a noisy controller, then uniformly random"}


def collect_random_failures(task: Task) -> list[Episode]:
    """Return about `RANDOM_FAILURE_STEPS` steps of a uniformly random policy's unsuccessful episodes."""
    unsuccessful_episodes = (episode for episode in _run_random_policy(task) if not task.is_success(episode))
    failures = take_episodes(RANDOM_FAILURE_STEPS, unsuccessful_episodes)
    if not failures:
        raise DataError(f"a random policy never fails {task.name}; use failures=dataset")
    return failures


def take_episodes(steps: int, episodes: Iterable[Episode]) -> list[Episode]:
    """Take whole episodes until they total at least `steps` steps, or `episodes` is exhausted."""
    selected_episodes = []
    step_count = 0
    for episode in episodes:
        selected_episodes.append(episode)
        step_count += len(episode)
        if step_count >= steps:
            break
    return selected_episodes


def get_behaviour_policies(task: Task) -> dict[Path, int]:
    """Return the policy files that generate the bundled dataset of `task`, each with its number of steps."""
    directory = get_resource_directory("policies")
    return {directory / f"{name}.safetensors": steps for name, steps in task.behaviour_policy_steps.items()}


def generate_policy_episodes(task: Task) -> RecipeOutput:
    """Follow D4RL's recipe: run each behaviour policy with its own action noise."""
    policy_steps = get_behaviour_policies(task)
    episodes = []
    for index, (path, steps) in enumerate(policy_steps.items()):
        policy = transform_actions(load_policy_file(path, task, np.random.default_rng(index)), round_to_grid)
        seeds = make_episode_seeds(SeedStream.DATA, 0, steps // 10, part=index)
        episodes += take_episodes(steps, run_episodes(task, policy, seeds))
    return episodes, {"policies": [path.stem for path in policy_steps]}


RECIPES: dict[BundledRecipe, Callable[[Task], RecipeOutput]] = {
    "maze_controller": generate_maze_episodes,
    "scripted_expert": generate_expert_demonstrations,
    "policy_rollouts": generate_policy_episodes,
    "random_actions": generate_random_episodes,
    "probe_controller": generate_guided_probe_episodes,
}


def locate_bundled_dataset(task: Task) -> tuple[str, Path]:
    """Return the name and the directory of the bundled dataset of `task`. Build it if it is missing or damaged."""
    assert task.bundled_recipe, f"{task.name} has no bundled data"
    name = get_bundled_dataset_name(task.name)
    policy_files = [path.read_bytes() for path in get_behaviour_policies(task)]
    cache_name = f"{name}/{compute_digest(*policy_files)[:12]}" if policy_files else name  # follows a retrained policy
    return name, locate_built_dataset(task, cache_name, RECIPES[task.bundled_recipe])


def locate_built_dataset(task: Task, cache_name: str, generate_episodes: Callable[[Task], RecipeOutput]) -> Path:
    """Return the directory of a Minari dataset in the cache, after building it if it is missing or damaged."""
    directory = get_cache_directory(f"bundled/mujoco-{version('mujoco')}/task-v{task.version}/{cache_name}")

    def build_dataset(data_directory: Path) -> None:
        episodes, recipe = generate_episodes(task)
        try:
            write_minari_files(data_directory, task, episodes, recipe)
        except OSError as error:
            raise DataError(f"cannot write dataset {directory} ({format_exception(error)})") from error

    load_cache_entry(directory / "data", build_dataset, validate_minari_files)
    return directory
