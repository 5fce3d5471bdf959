"""Runs a torch method on the CPU."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch

from sparsebench.blocks.replay import ReplayBuffer
from sparsebench.blocks.tensors import TensorSampler, to_tensors
from sparsebench.contract.data import Array, Dataset, Reward
from sparsebench.contract.method import Method, OnlineMethod, has_carry
from sparsebench.contract.torch_method import State
from sparsebench.errors import SparsebenchError, record_source_location
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import IDLE, EpisodicPolicy, Policy, sample_actions
from sparsebench.training.backends import torch_state
from sparsebench.training.backends.base import (
    KeyStream,
    Leaves,
    RunStates,
    TrainingBackend,
    make_spec,
    validate_actions,
    validate_carry_result,
    validate_metrics,
)
from sparsebench.training.backends.experience import RolloutSource, get_source_class
from sparsebench.training.fingerprints import compute_torch_fingerprint


def seed_torch(*entropy: int) -> None:
    torch.default_generator.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def compute_actions(hook: Any, state: State, task: Task, observations: Array, time_step: int = 0) -> Array:
    """Call `hook`, which is a method's `act` or `explore`. The collector passes `time_step`, which is unused."""
    with record_source_location(hook), torch_state.evaluation_mode(state):
        actions = hook(state, torch.from_numpy(np.array(observations)))
        validate_actions(actions, observations, task)
        return actions.numpy()


def make_torch_policy(method: Any, state: State, task: Task) -> Policy:
    """Return the evaluation policy, with actions in [-1, 1]."""
    seed_torch(0)
    if not has_carry(method):
        return partial(compute_actions, method.act, state, task)

    def step_episodes(carries: Any, observations: Array, episode_seeds: Array, time_steps: Array) -> tuple[Any, Array]:
        carries = dict(carries or {})  # by row
        actions = np.zeros((len(observations), task.action_size), np.float32)
        with torch_state.evaluation_mode(state):
            for row in np.flatnonzero(time_steps != IDLE):
                seed_torch(int(episode_seeds[row]), int(time_steps[row]))
                if time_steps[row] == 0:
                    with record_source_location(method.init_carry):
                        # The copy keeps an in-place change of the carry out of the state and the other episodes.
                        carries[row] = deepcopy(method.init_carry(state))
                with record_source_location(method.act_with_carry):
                    result = method.act_with_carry(state, carries[row], torch.tensor(observations[row]))
                    validate_carry_result(result, observations[row], task)
                    carries[row], actions[row] = result[0], result[1].detach().numpy()
        return carries, actions

    return EpisodicPolicy(step_episodes)


class TorchBackend(TrainingBackend):
    def __init__(self, method: Method, task: Task, dataset: Dataset | None, reward: Reward, debug: bool) -> None:
        self.method = method
        self.task = task
        self.reward = reward
        self.spec = make_spec(task, dataset)
        self.metric_names = []
        self._source_class = get_source_class(method) if isinstance(method, OnlineMethod) else None
        self._data_checksum = dataset.info.checksum if dataset else None
        seed_torch(0)
        with record_source_location(method.prepare):
            self.data = method.prepare(dataset) if dataset else None
        self._cached_run: tuple[Leaves, State, RolloutSource | None] | None = None  # the latest leaves' objects
        if not debug:  # call each hook once, which also raises its errors before training
            state, source = self._restore_run(self.init(0), seed=0)
            self.metric_names = sorted(self._update(state, source, seed=0, step=0))
            sample_actions(make_torch_policy(method, state, task), np.stack([self.spec.normalise.mean] * 2))

    def compute_fingerprint(self, code_digest: str) -> str:
        return compute_torch_fingerprint(code_digest, self._data_checksum, torch.__version__)

    def get_leaf_names(self, leaves: Leaves) -> list[str]:
        return torch_state.get_leaf_names(leaves) + (self._source_class.leaf_names if self._source_class else [])

    def compile(self, seed_count: int = 1) -> None:
        pass

    def init(self, seed: int) -> Leaves:
        seed_torch(seed, KeyStream.INIT)
        source_leaves = self._source_class.create_leaves(self.method, self.task) if self._source_class else []
        return torch_state.flatten_state(torch_state.create_state(self.method, self.spec)) + source_leaves

    def _restore_state(self, leaves: Leaves) -> State:
        return torch_state.restore_state(torch_state.create_state(self.method, self.spec), leaves)

    def _restore_run(self, leaves: Leaves, seed: int) -> tuple[State, RolloutSource | None]:
        cached, self._cached_run = self._cached_run, None
        if cached and cached[0] is leaves:
            return cached[1:]
        source = self._source_class(self.method, self.task, self.reward, seed, leaves) if self._source_class else None
        return self._restore_state(leaves), source

    def _update(self, state: State, source: RolloutSource | None, seed: int, step: int) -> dict[str, float]:
        seed_torch(seed, KeyStream.UPDATE, step)
        arguments = [state, self.data, step]
        if source:
            experience = source.collect(partial(compute_actions, self.method.explore, state, self.task), step)
            is_buffer = isinstance(experience, ReplayBuffer)
            arguments.append(TensorSampler(experience) if is_buffer else to_tensors(experience))
        with record_source_location(self.method.update):
            metrics = self.method.update(*arguments)
            if not isinstance(metrics, dict):
                raise SparsebenchError("update must return a dict of metrics")
            validate_metrics(metrics)
            if step and sorted(metrics) != self.metric_names:
                raise SparsebenchError(f"update must always return the same metrics: {', '.join(self.metric_names)}")
            return {name: float(torch.as_tensor(value).detach()) for name, value in metrics.items()}

    def run_updates(self, states: RunStates, seeds: Sequence[int], start: int, stop: int) -> RunStates:
        ((leaves, metric_sums),) = states
        (seed,) = seeds
        state, source = self._restore_run(leaves, seed)
        for step in range(start, stop):
            metrics = self._update(state, source, seed, step)
            metric_sums = self.set_metric_names(metrics, metric_sums)
            metric_sums = metric_sums + np.array([metrics[name] for name in self.metric_names], np.float32)
        leaves = torch_state.flatten_state(state) + (source.get_leaves(stop) if source else [])
        self._cached_run = leaves, state, source
        return [(leaves, metric_sums)]

    def make_normalised_policy(self, leaves: Leaves) -> Policy:
        return make_torch_policy(self.method, self._restore_state(leaves), self.task)
