"""Trains SAC with Stable-Baselines3 or SBX, using the settings of sparsebench's `sac`: `sb3_sac.py JSON`.

`measure_off_policy` builds the argument. With `episodes` in it, the last line of output is the mean return after
training. Otherwise the process serves timing requests.
"""

import importlib
import json
import sys
from typing import Any

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from timers import serve_timing_requests

TIMED_STEPS = 50


def create_model(job: dict[str, Any]) -> Any:
    """The peers' other defaults equal sparsebench's: ReLU, an initial temperature of 1, a target entropy of -dim(A)."""
    settings, seed = job["settings"], 1000 * job["seed"]
    return importlib.import_module(job["peer"]).SAC(
        "MlpPolicy",
        make_vec_env(job["environment"], settings["environments"], seed),
        learning_rate=settings["learning_rate"],
        buffer_size=settings["buffer_size"],
        learning_starts=settings["warmup_steps"],
        batch_size=settings["batch_size"],
        tau=settings["target_rate"],
        gamma=settings["discount"],
        gradient_steps=settings["gradient_steps"],
        policy_kwargs={"net_arch": settings["hidden"]},
        seed=seed,
    )


def main() -> None:
    torch.set_num_threads(1)
    job = json.loads(sys.argv[1])
    model = create_model(job)
    if "episodes" in job:
        model.learn(job["settings"]["steps"])
        environment = make_vec_env(job["environment"], 1, 10**6 + job["seed"])
        print(evaluate_policy(model, environment, job["episodes"])[0])
        return

    def train_steps() -> int:
        previous_step_count = model.num_timesteps
        model.learn(TIMED_STEPS * model.n_envs, reset_num_timesteps=False)
        return model.num_timesteps - previous_step_count

    model.learn(job["settings"]["warmup_steps"])
    serve_timing_requests(train_steps)


if __name__ == "__main__":
    main()
