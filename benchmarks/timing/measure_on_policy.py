"""The parts `rollouts` and `learning` of peers.py: comparisons with Stable-Baselines3, sb3-contrib and SBX."""

import json
import statistics
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

from measure_off_policy import SBX_PYTHON

import sparsebench
from sparsebench.storage.records import Record

SB3_SCRIPT = Path(__file__).with_name("sb3_training.py")
SEEDS = range(3)
STEPS_PER_UPDATE = 2048
THROUGHPUT_PEERS = [("sbx", "ppo"), ("stable_baselines3", "ppo"), ("sb3_contrib", "trpo")]  # (module, method)
THROUGHPUT_TASK_NAMES = ["control/hopper", "control/halfcheetah"]
THROUGHPUT_ENVIRONMENT_COUNTS = [1, 8]
THROUGHPUT_UPDATE_COUNT = 10
LEARNING_PEERS = [("stable_baselines3", "ppo"), ("sb3_contrib", "trpo")]
LEARNING_UPDATE_COUNTS = {"control/pendulum": 50, "control/hopper": 150}
LEARNING_EPISODE_COUNT = 30


class TrainingResult(NamedTuple):
    score: float
    steps_per_second: float


def train_with_peer(peer: str, record: Record) -> TrainingResult:
    """Repeat the run of `record` with the library whose module name is `peer`, in a subprocess."""
    job = {
        "peer": peer,
        "method": record.method,
        "environment": record.protocol["environment"],
        "seed": record.seed,
        "episodes": record.episodes,
        "settings": record.settings,
    }
    output = subprocess.check_output(
        [SBX_PYTHON if peer == "sbx" else sys.executable, SB3_SCRIPT, json.dumps(job)], text=True
    )
    return TrainingResult(*json.loads(output.splitlines()[-1]))


def compare_training(
    temporary_directory: Path, peer: str, method_name: str, task_name: str, episode_count: int, settings: dict[str, int]
) -> dict[str, list[TrainingResult]]:
    """Train each seed with sparsebench and then with `peer`, on dense rewards. Return the results by library."""
    results: dict[str, list[TrainingResult]] = {"sparsebench": [], peer: []}
    for seed in SEEDS:
        (record,) = sparsebench.train(
            method_name,
            task_name,
            seeds=[seed],
            settings=settings | {"anneal": method_name == "ppo"},  # sb3-contrib cannot anneal TRPO's KL constraint
            reward="dense",
            episodes=episode_count,
            evaluations=1,
            results=tempfile.mkdtemp(dir=temporary_directory),  # empty, so that no earlier run is reused
            progress=False,
        )
        if record.status != "ok":
            sys.exit(record.failure_message)
        results["sparsebench"].append(TrainingResult(record.score, settings["steps"] / record.train_seconds))
        results[peer].append(train_with_peer(peer, record))
    return results


def measure_throughput(temporary_directory: Path) -> dict[str, object]:
    """Measure each seed's environment steps per second of training."""
    results = {}
    configurations = product(THROUGHPUT_PEERS, THROUGHPUT_TASK_NAMES, THROUGHPUT_ENVIRONMENT_COUNTS)
    for (peer, method_name), task_name, environment_count in configurations:
        settings = {
            "steps": THROUGHPUT_UPDATE_COUNT * STEPS_PER_UPDATE,
            "environments": environment_count,
            "rollout_steps": STEPS_PER_UPDATE // environment_count,
        }
        runs_by_library = compare_training(
            temporary_directory, peer, method_name, task_name, episode_count=1, settings=settings
        )
        rates = {library: [round(run.steps_per_second) for run in runs] for library, runs in runs_by_library.items()}
        speedup = statistics.median(rates["sparsebench"]) / statistics.median(rates[peer])
        results[f"{method_name} {task_name} {environment_count} {peer}"] = rates | {"ratio": round(speedup, 2)}
    return results


def measure_final_returns(temporary_directory: Path) -> dict[str, object]:
    """Measure each seed's mean dense return after training."""
    results = {}
    for (peer, method_name), (task_name, update_count) in product(LEARNING_PEERS, LEARNING_UPDATE_COUNTS.items()):
        step_count = update_count * STEPS_PER_UPDATE
        runs_by_library = compare_training(
            temporary_directory, peer, method_name, task_name, LEARNING_EPISODE_COUNT, settings={"steps": step_count}
        )
        scores = {library: [round(run.score) for run in runs] for library, runs in runs_by_library.items()}
        results[f"{method_name} {task_name} {step_count}"] = scores
    return results
