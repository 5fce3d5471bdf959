"""Estimates the time of a run on one core of this machine, without its data."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np

from sparsebench.contract.data import DataInfo, Dataset, Precision
from sparsebench.contract.method import OnlineMethod
from sparsebench.execution.executor import Job
from sparsebench.execution.local import LocalExecutor, count_cores, ignore_progress, make_silent_job
from sparsebench.methods.loading import load_method_class
from sparsebench.studies.requests import RunRequest
from sparsebench.tasks.base import Task
from sparsebench.tasks.rollout import run_episodes
from sparsebench.training.backends.jax_offline import JaxOfflineBackend
from sparsebench.training.loop import CURVE_EPISODES
from sparsebench.training.worker import create_backend

STARTUP_SECONDS = 2  # tracing, and compiling where it is not cached
ELEMENT_FLOPS = 10  # the cost of one output element of an operation, in matrix-product FLOPs
OPERATION_FLOPS = 10_000  # the fixed cost of an operation
BFLOAT16_SPEEDUP = 1.6


class FlopCount(NamedTuple):
    matmul: float
    other: float  # the cost of all else, in FLOPs of equal time


def count_flops(jaxpr: Any) -> FlopCount:
    """The branches of a conditional count as equally likely."""
    total = np.zeros(2)
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if subprograms := list(jax.extend.core.jaxprs_in_params(equation.params)):
            repeat_count = 1 / len(subprograms) if name == "cond" else equation.params.get("length", 1)
            total += repeat_count * np.sum([count_flops(subprogram) for subprogram in subprograms], axis=0)
            continue
        output_size = sum(output.aval.size for output in equation.outvars)
        if name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            total[0] += 2 * output_size * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
        is_view = name.startswith(("broadcast", "reshape"))
        total[1] += OPERATION_FLOPS if is_view else OPERATION_FLOPS + ELEMENT_FLOPS * output_size
    return FlopCount(*map(float, total))


def _measure_seconds(function: Callable[[], Any], repeat_count: int = 1) -> float:
    function()  # warm-up
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        function()
    return (time.perf_counter() - start_time) / repeat_count


@cache
def _measure_flop_seconds() -> float:
    size = 512
    matrix, matmul = jax.numpy.ones((size, size)), jax.jit(jax.numpy.matmul)
    return _measure_seconds(lambda: matmul(matrix, matrix).block_until_ready(), 30) / (2 * size**3)


def make_synthetic_dataset(task: Task) -> Dataset:
    """Return four short random episodes with the task's sizes, of which two are successful."""
    episode_count, length = 4, 8
    step_count = episode_count * length
    rng = np.random.default_rng(0)
    observations = rng.standard_normal((step_count + episode_count, task.observation_size), np.float32)
    successful = np.arange(episode_count) < 2
    info = DataInfo(
        task=task.name,
        source="custom",
        name="synthetic",
        episodes=episode_count,
        steps=step_count,
        successful_episodes=2,
        failed_episodes=2,
        mean_return=0,
        mean_score=0,
        shortest_episode=length,
        longest_episode=length,
        checksum=f"synthetic {task.observation_size}",
        protocol={},
        recipe={},
    )
    return Dataset(
        info=info,
        observations=observations,
        actions=rng.uniform(-1, 1, (step_count, task.action_size)).astype(np.float32),
        step_rewards=np.repeat(successful, length).astype(np.float32),
        lengths=np.full(episode_count, length, np.int32),
        terminated=np.ones(episode_count, bool),
        has_last_observation=np.ones(episode_count, bool),
        successful=successful,
        failed=~successful,
        observation_mean=observations.mean(axis=0),
        observation_std=observations.std(axis=0),
    )


def _estimate_update_seconds(method_file: Path, settings: dict[str, Any], task: Task, precision: Precision) -> float:
    """A JAX update's FLOPs are counted, which needs no compilation. A torch update is timed."""
    method = load_method_class(method_file)(**settings)
    backend = create_backend(method, task, make_synthetic_dataset(task), "dense", precision)
    if isinstance(backend, JaxOfflineBackend):
        speedup = BFLOAT16_SPEEDUP if backend.precision == "bfloat16" else 1
        return _measure_flop_seconds() * sum(count_flops(backend.traced_update.jaxpr)) / speedup
    update_count = 10
    states = [(backend.init(0), backend.zero_metric_sums())]
    return _measure_seconds(lambda: backend.run_updates(states, [0], 0, update_count)) / update_count


def _measure_step_seconds(task: Task) -> float:
    def count_steps() -> int:
        zero_actions = np.zeros((task.environment_count, task.action_size))
        return sum(map(len, run_episodes(task, lambda _: zero_actions, [0, 1], horizon=30)))

    return _measure_seconds(count_steps) / count_steps()


def _get_cost_key(request: RunRequest) -> Hashable:
    """Requests with the same key have updates of about the same cost."""
    sizes = {name: value for name, value in asdict(request.method).items() if not isinstance(value, float)}
    input_size_class = round(math.log(max(request.data_request.task.observation_size, 32), 4))
    return request.loaded_method.path, repr(sizes | {"updates": 0, "steps": 0}), request.precision, input_size_class


def _get_simulator_key(request: RunRequest) -> Hashable:
    task = request.data_request.task
    return type(task), task.observation_size, task.action_size


def _count_environment_steps(request: RunRequest) -> int:
    episode_count = request.episodes + (request.evaluations - 1) * min(request.episodes, CURVE_EPISODES)
    training_steps = request.method.steps if isinstance(request.method, OnlineMethod) else 0
    return episode_count * request.data_request.task.horizon + training_steps


def estimate_run_seconds(requests: Sequence[RunRequest], precision: Precision | None) -> list[float | None]:
    """Estimate one seed of each request, with episodes that last to the horizon. None means that it failed."""
    jobs: dict[Hashable, Job] = {}
    for request in requests:
        task = request.data_request.task
        estimate_update = partial(
            _estimate_update_seconds,
            request.loaded_method.path,
            asdict(request.method),
            task,
            request.resolve_precision(precision),
        )
        jobs[_get_cost_key(request)] = make_silent_job(estimate_update)
        jobs[_get_simulator_key(request)] = make_silent_job(partial(_measure_step_seconds, task))
    with LocalExecutor(min(count_cores(), len(jobs))) as executor:
        futures = dict(executor.run(list(jobs.values()), ignore_progress))

    def estimate_seconds(request: RunRequest) -> float | None:
        update, step = futures[jobs[_get_cost_key(request)]], futures[jobs[_get_simulator_key(request)]]
        if update.exception() or step.exception():
            return None
        return (
            STARTUP_SECONDS
            + request.method.updates * update.result()
            + _count_environment_steps(request) * step.result()
        )

    return [estimate_seconds(request) for request in requests]
