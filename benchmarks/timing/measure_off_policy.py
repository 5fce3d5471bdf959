"""The parts `sac_speed` and `sac_learning` of peers.py: comparisons of `sac` with SBX and Stable-Baselines3."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import workloads
from measure_offline import measure_peak_gflops
from timers import measure_median_milliseconds, measure_seconds_per_item, request_timing

import sparsebench
from sparsebench.execution.local import count_cores
from sparsebench.files import get_cache_directory, load_cache_entry
from sparsebench.storage.config import compute_key
from sparsebench.studies.costs import count_flops
from sparsebench.tasks import get_task

SAC_SCRIPT = Path(__file__).with_name("sb3_sac.py")
SBX_PYTHON = Path(sys.prefix, "sbx/bin/python")  # created by `commands_pre` in tox.ini; SBX needs an older JAX
SEEDS = range(3)
SPEED_ROUND_COUNT = 31
EPISODE_COUNT = 50
SHARED_SETTINGS = {
    "hidden": [256, 256],
    "learning_rate": 3e-4,
    "batch_size": 256,
    "discount": 0.99,
    "target_rate": 0.005,
    "buffer_size": 1_000_000,
    "environments": 1,
    "gradient_steps": 1,
}
LEARNING_SETTINGS = {
    "control/pendulum": SHARED_SETTINGS | {"steps": 15_000, "warmup_steps": 1_000},
    "control/hopper": SHARED_SETTINGS | {"steps": 100_000, "warmup_steps": 5_000},
}
SPEED_CASES = {
    "hopper": ("control/hopper", {}),
    "pendulum": ("control/pendulum", {}),
    "hopper 2x64": ("control/hopper", {"hidden": [64, 64]}),
}


def make_peer_command(peer: str, task_name: str, settings: dict[str, Any], seed: int, **fields: Any) -> list[str]:
    job = {"peer": peer, "environment": get_task(task_name).environment, "seed": seed, "settings": settings}
    return [str(SBX_PYTHON) if peer == "sbx" else sys.executable, str(SAC_SCRIPT), json.dumps(job | fields)]


def train_with_sb3(task_name: str, seed: int) -> float:
    """Return the mean return. It is cached, because Stable-Baselines3 cannot resume a run."""
    command = make_peer_command(
        "stable_baselines3", task_name, LEARNING_SETTINGS[task_name], seed, episodes=EPISODE_COUNT
    )
    key = compute_key(command[-1], SAC_SCRIPT.read_text(), *map(version, ["stable_baselines3", "torch", "mujoco"]))
    return load_cache_entry(
        get_cache_directory("peers") / key,
        build=lambda path: path.write_bytes(subprocess.check_output(command)),
        read=lambda path: float(path.read_text().split()[-1]),
    )


def measure_sac_learning(temporary_directory: Path) -> dict[str, object]:
    """Measure each seed's mean dense return after training. An interrupted measurement resumes."""
    results = {}
    for task_name, settings in LEARNING_SETTINGS.items():
        records = sparsebench.train(
            "sac",
            task_name,
            seeds=SEEDS,
            settings=settings,
            reward="dense",
            episodes=EPISODE_COUNT,
            precision="float32",
            results=get_cache_directory("peers") / "runs",
        )
        with ThreadPoolExecutor(count_cores()) as executor:
            peer_scores = list(executor.map(partial(train_with_sb3, task_name), SEEDS))
        results[f"{task_name} {settings['steps']}"] = {
            "sparsebench": [round(record.score) for record in records],
            "stable_baselines3": [round(score) for score in peer_scores],
        }
    return results


def compare_step_rates(task_name: str, overrides: dict[str, Any]) -> dict[str, float]:
    """Return the environment steps per second of training, each with one update, and sparsebench's speed-ups."""
    settings = SHARED_SETTINGS | {"warmup_steps": 1_000} | overrides
    backend = workloads.make_backend("sac", None, get_task(task_name), "float32", steps=1_000_000, **settings)
    timers = {"sparsebench": partial(measure_seconds_per_item, workloads.make_online_workload(backend, 20))}
    peers = ["sbx", "stable_baselines3"]
    with ExitStack() as exit_stack:
        for peer in peers:
            command = make_peer_command(peer, task_name, settings, seed=0)
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            request_timing(exit_stack.enter_context(process), min_seconds=0)  # blocks until the warm-up has ended
            timers[peer] = partial(request_timing, process)
        milliseconds = measure_median_milliseconds(timers, SPEED_ROUND_COUNT)
    rates = {library: round(1000 / value, 1) for library, value in milliseconds.items()}
    speedups = {f"x {peer}": round(milliseconds[peer] / milliseconds["sparsebench"], 2) for peer in peers}
    matmul_gflop = count_flops(backend.traced_update.jaxpr).matmul / 1e9
    return rates | speedups | {"matmul GFLOP/s": round(matmul_gflop * rates["sparsebench"], 1)}


def measure_sac_speed(temporary_directory: Path) -> dict[str, object]:
    results: dict[str, object] = {name: compare_step_rates(*case) for name, case in SPEED_CASES.items()}
    return results | {"peak GFLOP/s": measure_peak_gflops("float32")}
