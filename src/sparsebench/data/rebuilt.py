"""Rebuilds D4RL's Adroit datasets from DAPG's public demonstrations and policies, on first use."""

from itertools import cycle
from pathlib import Path

import numpy as np

from sparsebench.contract.data import Episode
from sparsebench.data.bundled import RecipeOutput, locate_built_dataset, replay_actions, take_episodes
from sparsebench.data.dapg_files import DAPG_COMMIT, load_demonstrations, load_expert
from sparsebench.data.gaussian_mlp import GaussianMlp, clone_demonstrations
from sparsebench.data.paths import get_rebuilt_dataset_name
from sparsebench.tasks.adroit import AdroitTask, DemonstrationSimulator
from sparsebench.tasks.base import Task
from sparsebench.tasks.rollout import SeedStream, make_episode_seeds, run_episodes

EPISODE_COUNT = 5000  # an expert or cloned dataset has this many times the task's horizon in steps


def replay_demonstrations(task: AdroitTask) -> list[Episode]:
    """Execute each demonstration's actions open loop from its initial state, as D4RL did."""
    initial_states, action_sequences = zip(*load_demonstrations(task.skill), strict=True)
    simulator = DemonstrationSimulator(task.environment, task.skill, initial_states)
    clipped_sequences = [task.clip_actions(actions.astype(np.float32)) for actions in action_sequences]
    return replay_actions(task, simulator, dict(enumerate(clipped_sequences)))


def _run_policy(task: Task, policy: GaussianMlp, episode_count: int) -> list[Episode]:
    seeds = make_episode_seeds(SeedStream.DATA, 0, episode_count)
    return list(run_episodes(task, policy.make_policy(np.random.default_rng(0)), seeds))


def generate_adroit_episodes(task: Task, episode_count: int = EPISODE_COUNT) -> RecipeOutput:
    assert isinstance(task, AdroitTask), f"{task.name} has no rebuilt data"
    if task.tier == "human":
        episodes, policy_name = replay_demonstrations(task), "DAPG's demonstrations"
    elif task.tier == "expert":
        episodes, policy_name = _run_policy(task, load_expert(task.skill), episode_count), "DAPG's policy"
    else:
        demonstrations = replay_demonstrations(task)
        clone = clone_demonstrations(demonstrations, np.random.default_rng(1))
        episodes = _run_policy(task, clone, episode_count // 2)
        episodes += take_episodes(sum(map(len, episodes)), cycle(demonstrations))
        policy_name = "a clone of DAPG's demonstrations, then the demonstrations repeated"
    return episodes, {"policy": policy_name, "dapg_commit": DAPG_COMMIT}


def locate_rebuilt_dataset(task: Task) -> tuple[str, Path]:
    """Return the name and the directory of the rebuilt dataset of `task`. Build it if it is missing or damaged."""
    name = get_rebuilt_dataset_name(task.name)
    return name, locate_built_dataset(task, name, generate_adroit_episodes)
