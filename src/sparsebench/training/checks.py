"""The checks of `sparsebench check`."""

import tempfile
import time
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsebench.errors import SparsebenchError
from sparsebench.methods.errors import format_method_error, wrap_method_errors
from sparsebench.storage.checkpoints import RunState, resume_run, save_checkpoint
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import EpisodicPolicy, sample_actions
from sparsebench.tasks.rollout import SeedStream, evaluate_policy, make_episode_seeds, run_episodes
from sparsebench.training.backends.base import TrainingBackend
from sparsebench.training.loop import find_non_finite_name
from sparsebench.training.plan import RunPlan
from sparsebench.training.run_writer import make_checkpoint
from sparsebench.training.worker import build_backend

CHECK_SEED = 200  # not a reported seed
SHORT_RUN_UPDATES = 6
TRAINING_TIMEOUT_SECONDS = 35  # after which the policy is scored as it is
EPISODE_COUNT = 100
MIN_SUCCESS_RATE = 50  # in percent; an untrained policy scores under 30


class CheckResult(NamedTuple):
    check: str
    passed: bool
    detail: str


class CheckFailed(SparsebenchError):
    """The method runs, but fails a check."""


def _start_run(backend: TrainingBackend, seed: int = CHECK_SEED) -> RunState:
    return RunState(seed, backend.init(seed), backend.zero_metric_sums())


def _train_chunks(backend: TrainingBackend, run: RunState, *stop_steps: int) -> RunState:
    """Continue `run` in place, with one chunk of updates up to each of `stop_steps`."""
    for start, stop in pairwise([run.progress.step, *stop_steps]):
        ((run.leaves, run.metric_sums),) = backend.run_updates([(run.leaves, run.metric_sums)], [run.seed], start, stop)
        run.progress.step = stop
    return run


def _is_independent_of_batching(task: Task, policy: EpisodicPolicy) -> bool:
    seeds = make_episode_seeds(SeedStream.CURVE, CHECK_SEED, 3)
    *_, batched = run_episodes(task, policy, seeds)
    (alone,) = run_episodes(task, policy, seeds[-1:])
    return np.array_equal(batched.actions, alone.actions)


class MethodChecker:
    """Each `check_*` method returns a description of what it observed, or raises `CheckFailed`."""

    def __init__(self, plan: RunPlan, timeout_seconds: float = TRAINING_TIMEOUT_SECONDS) -> None:
        self.plan = plan
        self._deadline = time.perf_counter() + timeout_seconds

    def _build_backend(self) -> TrainingBackend:
        backend = build_backend(self.plan)
        backend.compile()
        return backend

    backend = cached_property(_build_backend)
    reloaded_backend = cached_property(_build_backend)  # runs the file again, as another process would

    @cached_property
    def short_run(self) -> RunState:
        return _train_chunks(self.backend, _start_run(self.backend), SHORT_RUN_UPDATES)

    @cached_property
    def full_run(self) -> RunState:
        run, update_count = _start_run(self.backend), self.backend.method.updates
        while (step := run.progress.step) < update_count and (step == 0 or time.perf_counter() < self._deadline):
            chunk_size = min(step, update_count // 50) + 1
            _train_chunks(self.backend, run, min(step + chunk_size, update_count))
        return run

    def _find_different_leaf(self, run: RunState) -> str | None:
        """Return the name of the first leaf in which `run` differs from `short_run`."""
        expected_leaves = self.short_run.leaves
        names = self.backend.get_leaf_names(expected_leaves)
        for name, actual, expected in zip(names, run.leaves, expected_leaves, strict=False):
            if not np.array_equal(actual, expected, equal_nan=True):
                return name
        return None

    def check_repeatability(self) -> str:
        same_seed_run = _train_chunks(self.reloaded_backend, _start_run(self.reloaded_backend), SHORT_RUN_UPDATES)
        if name := self._find_different_leaf(same_seed_run):
            raise CheckFailed(
                f"the same seed gave another {name}; take all randomness from the key, or torch's generator"
            )
        other_seed_run = _train_chunks(self.backend, _start_run(self.backend, CHECK_SEED + 1), SHORT_RUN_UPDATES)
        if not self._find_different_leaf(other_seed_run):
            raise CheckFailed("another seed gave the same state, so seeds would not be independent runs")
        policy = self.backend.make_policy(self.short_run.leaves)
        if isinstance(policy, EpisodicPolicy) and not _is_independent_of_batching(self.backend.task, policy):
            raise CheckFailed("an episode's actions depend on the other episodes; keep all memory in the carry")
        return "equal seeds give equal states, and different seeds different ones"

    def check_resume(self) -> str:
        checkpoint_step = SHORT_RUN_UPDATES // 2
        run = _train_chunks(self.backend, _start_run(self.backend), 1, checkpoint_step)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "checkpoint")
            save_checkpoint(path, make_checkpoint(self.plan, self.backend, run))
            restored_run = resume_run(path)
        _train_chunks(self._build_backend(), restored_run, *range(checkpoint_step + 1, SHORT_RUN_UPDATES + 1))
        if name := self._find_different_leaf(restored_run):
            raise CheckFailed(f"{name} differs after resuming from a checkpoint; keep all that changes in the state")
        return "a resumed run reaches the same state"

    def check_no_recompilation(self) -> str:
        code_digest = self.plan.config.method.digest
        if self.reloaded_backend.compute_fingerprint(code_digest) != self.backend.compute_fingerprint(code_digest):
            raise CheckFailed("the program or its data differs each time the file is read, so no run could be reused")
        if self.backend.method.library == "torch":
            import torch

            run = _train_chunks(self.backend, _start_run(self.backend), 2)
            with torch.compiler.set_stance("fail_on_recompile"):
                _train_chunks(self.backend, run, SHORT_RUN_UPDATES)
        return "one program serves every update and run"

    def check_finite_metrics(self) -> str:
        if name := find_non_finite_name(self.backend, self.full_run):
            raise CheckFailed(f"{name} is not finite after {self.full_run.progress.step} updates")
        return ", ".join(self.backend.metric_names) or "the method reports no metrics"

    def check_action_bounds(self) -> str:
        task, rng = self.backend.task, np.random.default_rng(0)
        shape = task.environment_count, task.observation_size
        batches = [rng.normal(0, std, shape).astype(np.float32) for std in (1, 10, 1000)]
        policies = [self.backend.make_normalised_policy(run.leaves) for run in (self.short_run, self.full_run)]
        max_magnitude = np.abs([sample_actions(policy, batch) for policy in policies for batch in batches]).max()
        if not max_magnitude <= 1:  # true for NaN
            raise CheckFailed(
                f"the policy returned an action of magnitude {max_magnitude:.3g}; it must stay within [-1, 1]"
            )
        return "within [-1, 1], also far from the data"

    def check_learning(self) -> str:
        task, run = self.backend.task, self.full_run
        episode_seeds = make_episode_seeds(SeedStream.CURVE, CHECK_SEED, EPISODE_COUNT)
        scores, _, _ = evaluate_policy(task, self.backend.make_policy(run.leaves), episode_seeds)
        detail = f"{np.mean(scores):.0f}% on {task.name} after {run.progress.step} updates"
        if run.progress.step < self.backend.method.updates:
            detail += f" of {self.backend.method.updates}, at the timeout"
        if np.mean(scores) < MIN_SUCCESS_RATE:
            raise CheckFailed(f"{detail}; it should reach {MIN_SUCCESS_RATE}%")
        return detail

    def run_checks(self) -> list[CheckResult]:
        with wrap_method_errors(self.plan.method_file):
            self.short_run  # noqa: B018  # a method that cannot run gets one message, not one per check
        checks = {
            "repeatability": self.check_repeatability,
            "resume": self.check_resume,
            "no recompilation": self.check_no_recompilation,
            "finite metrics": self.check_finite_metrics,
            "action bounds": self.check_action_bounds,
            "learning": self.check_learning,
        }
        results = []
        for name, run_check in checks.items():
            try:
                results.append(CheckResult(name, True, run_check()))
            except Exception as error:
                results.append(CheckResult(name, False, format_method_error(self.plan.method_file, error)))
        return results
