"""Trains with Stable-Baselines3, sb3-contrib or SBX, using the settings of a sparsebench run: `sb3_training.py JSON`.

`measure_on_policy.train_with_peer` builds the argument. The last line of output is `[score, steps per second]`.
"""

import importlib
import json
import sys
import time
from typing import Any

import numpy as np
import torch
from gymnasium.wrappers import RescaleAction
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

SBX_WARM_UP_STEPS = 4096  # SBX compiles during these, so they are not timed


def make_environments(job: dict[str, Any], count: int, seed: int, training: bool) -> VecNormalize:
    # Only Pendulum's actions need rescaling to [-1, 1]. On other tasks the wrapper would only slow the peer down.
    wrapper_class = RescaleAction if job["environment"].startswith("Pendulum") else None
    action_bounds = {"min_action": np.float32(-1), "max_action": np.float32(1)}
    environments = make_vec_env(
        job["environment"], count, seed, wrapper_class=wrapper_class, wrapper_kwargs=action_bounds
    )
    return VecNormalize(environments, gamma=job["settings"]["discount"], training=training)


def main() -> None:
    torch.set_num_threads(1)
    job = json.loads(sys.argv[1])
    settings = job["settings"]
    training_seed = 1000 * job["seed"]

    def get_learning_rate(remaining_fraction: float) -> float:
        return settings["learning_rate"] * (remaining_fraction if settings["anneal"] else 1)

    # The peers' other defaults equal sparsebench's: 2x64 tanh networks, 10 epochs, clip range 0.2, maximum KL 0.01.
    model_class = getattr(importlib.import_module(job["peer"]), job["method"].upper())
    model = model_class(
        "MlpPolicy",
        make_environments(job, settings["environments"], training_seed, training=True),
        learning_rate=get_learning_rate,
        n_steps=settings["rollout_steps"],
        batch_size=settings["batch_size"],
        gamma=settings["discount"],
        seed=training_seed,
    )
    if job["peer"] == "sbx":
        model.learn(SBX_WARM_UP_STEPS)
    start_time = time.perf_counter()
    model.learn(settings["steps"])
    steps_per_second = settings["steps"] / (time.perf_counter() - start_time)

    evaluation_environment = make_environments(job, count=1, seed=10**6 + job["seed"], training=False)
    sync_envs_normalization(model.get_env(), evaluation_environment)
    mean_return, _ = evaluate_policy(model, evaluation_environment, job["episodes"])
    print(json.dumps([float(mean_return), steps_per_second]))


if __name__ == "__main__":
    main()
