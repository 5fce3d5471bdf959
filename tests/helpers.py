"""Small datasets and policies with known contents, synthetic records, and a command-line driver."""

import os
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import h5py
import jax
import msgspec
import numpy as np
import pytest

from sparsebench.contract.method import Normaliser, Spec
from sparsebench.contract.settings import resolve_settings
from sparsebench.data.loading import DataRequest
from sparsebench.data.paths import get_bundled_dataset_name
from sparsebench.methods.discovery import find_method_file, list_methods
from sparsebench.methods.loading import load_method_class
from sparsebench.storage.config import DataIdentity, RunConfig, TaskIdentity
from sparsebench.storage.identity import identify_method
from sparsebench.storage.records import CurvePoint
from sparsebench.storage.store import RunStore, StoredRun
from sparsebench.studies.costs import make_synthetic_dataset
from sparsebench.studies.study import Study, list_studies
from sparsebench.tasks import get_task
from sparsebench.training.plan import RunPlan

ROOT = Path(__file__).parents[1]
CLI_COMMAND = [sys.executable, "-m", "sparsebench"]
PROBE, HOPPER = "probe/point", "mujoco/hopper-medium"
NUDGED_BC_FILE = ROOT / "benchmarks/methods/nudged_bc.py"
OFFLINE_METHODS = ["bc", "cde", "chunked_bc", "cpl", "cql", "filtered_bc", "fql", "iql", "preforl", "rebrac", "td3_bc"]


def run_cli(*arguments):
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False)


def assert_independent_of_blas_kernel(script):
    """`script` prints two hashes: of a product that depends on the kernel, and of the result that must not."""
    (first_product, first_result), (second_product, second_result) = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"OPENBLAS_CORETYPE": kernel}).split()
        for kernel in ("Haswell", "Nehalem")
    )
    if first_product == second_product:
        pytest.skip("NumPy's BLAS does not have these two kernels")
    assert first_result == second_result


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def make_flat_arrays(task_name=PROBE, lengths=(5, 1, 8, 6), successful=(0, 2), terminated=(1, 2), seed=0):
    """Random episodes in D4RL's layout. A successful one has a reward of 1 at its last step."""
    task, rng, ends = get_task(task_name), np.random.default_rng(seed), np.cumsum(lengths) - 1
    states = [rng.normal(1, 2, (length + 1, task.observation_size)).astype(np.float32) for length in lengths]
    steps = np.arange(sum(lengths))
    terminals = np.isin(steps, ends[list(terminated)])
    limit = task.action_limit
    return {
        "observations": np.concatenate([rows[:-1] for rows in states]),
        "next_observations": np.concatenate([rows[1:] for rows in states]),
        "actions": rng.uniform(-limit, limit, (len(steps), task.action_size)).astype(np.float32),
        "rewards": np.isin(steps, ends[list(successful)]).astype(np.float32),
        "terminals": terminals,
        "timeouts": np.isin(steps, ends) & ~terminals,
    }


def save_arrays(arrays, path="data.npz"):
    if str(path).endswith(".npz"):
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return Path(path)


def load_arrays(arrays, task=PROBE, reward="sparse"):
    return DataRequest.of(task, dataset=save_arrays(arrays)).load(reward)


def make_method(name, task=PROBE, **settings):
    return resolve_settings(load_method_class(name), Path(name).stem, task, settings)


def init_state_and_data(method, dataset, seed=0):
    """Return a method's initial state, and its data as `update` gets it."""
    spec = Spec(Normaliser.of(dataset), dataset.observations.shape[1], dataset.actions.shape[1])
    return jax.jit(method.init)(jax.random.key(seed), spec), jax.device_put(method.prepare(dataset))


def strip_timings(record):
    """A record without its timings, the one part that may differ between equal runs."""
    return msgspec.to_builtins(record) | {"timings": None}


def read_scalars(results="runs"):
    """Return the events of the one run in `results` by tag, as TensorBoard reads them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (directory,) = {path.parent for path in Path(results).rglob("events.out.tfevents.*")}
    events = EventAccumulator(str(directory)).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def make_policy_arrays(task_name=PROBE, goal=(0.3, -0.2), log_std=-1.0):
    """A linear policy that moves to `goal` on the probe task."""
    task = get_task(task_name)
    observation_size, action_size = task.observation_size, task.action_size
    return {
        "env_id": task.environment,
        "obs_mean": np.resize(goal, observation_size),
        "obs_std": np.ones(observation_size),
        "obs_clip": np.inf,
        "n_hidden": 0,
        "activation": "tanh",
        "w_mean": -5 * np.eye(observation_size, action_size),
        "b_mean": np.zeros(action_size),
        "w_log_std": np.zeros((observation_size, action_size)),
        "b_log_std": np.full(action_size, log_std),
        "log_std_range": np.array([-20.0, 2.0]),
        "squash": False,
        "out_scale": np.ones(action_size),
        "out_shift": np.zeros(action_size),
        "action_limit": task.action_limit,
    }


def write_runs(method, task, scores, results="runs", overrides=None, curve=(1, 1, 1, 1), **options):
    """Store one synthetic run per score, matching the built-in `standard` budgets. None is a failed run.

    `options` are `source`, `checksum`, `protocol`, `builtin`, and fields of `RunConfig` or `Record`.
    """
    suite = task.split("/")[0]
    standard = Study.load(suite).config.budgets.get("standard") if suite in list_studies() else None
    settings = {"updates": 30_000} | (standard.settings.get(method, {}) if standard else {}) | (overrides or {})
    protocol = asdict(get_task(task)) | options.pop("protocol", {})
    data = msgspec.structs.replace(
        make_synthetic_dataset(get_task(task)).info,
        source=options.pop("source", "bundled"),
        name=get_bundled_dataset_name(task),
        checksum=options.pop("checksum", "data"),
        protocol=protocol,
    )
    store = RunStore.open(results)
    if options.pop("builtin", True) and method in list_methods():
        method_file = find_method_file(method)
        identity = identify_method(method_file, method_file.read_bytes(), [], store.directory)
    else:
        source = Path(f"{method}.py").read_bytes() if Path(f"{method}.py").exists() else b""
        identity = identify_method(Path(f"{method}.py").resolve(), source, [], store.directory)
    config_fields = {"reward": "sparse", "episodes": 50, "evaluations": 4, "mujoco_version": "3.17.0"}
    config = RunConfig(
        method=identity,
        task=TaskIdentity(name=task, protocol=protocol),
        data=DataIdentity.from_info(data),
        settings=settings,
        overrides=settings,
        adapted={},
        precision="float32",
        **{name: options.pop(name, default) for name, default in config_fields.items()},
    )
    plan = RunPlan(
        config=config,
        store=store,
        method_file=Path(f"{method}.py"),
        method_source=b"",
        settings=settings,
        notes=[],
        data_request=DataRequest.of(task),
        data_info=data,
        update_count=settings["updates"],
        is_vectorisable=False,
    )
    for seed, score in enumerate(scores):
        fields = {"status": "failed", "error": "diverged"} if score is None else {"status": "ok", "score": score}
        points = [
            CurvePoint(100 * (index + 1), fraction * (score or 0), 10, {}) for index, fraction in enumerate(curve)
        ]
        record = plan.make_record(seed, device="cpu", **{"fingerprint": "code", "curve": points} | fields | options)
        store.write_record(record)
        store.update_index([StoredRun(config, record, store.directory)])
