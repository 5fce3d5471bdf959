"""Compiles an on-policy or off-policy JAX method, and feeds it experience from the simulators."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from sparsebench.contract.data import Array, Dataset, Precision, Reward
from sparsebench.contract.method import Method
from sparsebench.errors import record_source_location
from sparsebench.tasks.base import Task
from sparsebench.training.backends.base import KeyStream, Leaves, RunStates, validate_actions
from sparsebench.training.backends.experience import RolloutSource, get_source_class
from sparsebench.training.backends.jax_offline import JaxOfflineBackend, derive_key


class JaxOnlineBackend(JaxOfflineBackend):
    """Its leaves are the method's, followed by those of its `RolloutSource`."""

    def __init__(
        self, method: Method, task: Task, dataset: Dataset | None, reward: Reward, precision: Precision, debug: bool
    ) -> None:
        self.reward = reward
        self._source_class = get_source_class(method)
        self._cached_source: tuple[Leaves, RolloutSource] | None = None  # with the leaves that it is at
        super().__init__(method, task, dataset, precision, debug)

    def _lower_programs(self, precision: Precision) -> None:
        super()._lower_programs(precision)
        observations = np.zeros((self.method.environments, self.task.observation_size), np.float32)
        self._lower(self._explore, self._state_shapes, observations, np.zeros(3, np.uint32))

    def _lower_training(self) -> None:
        experience = self._source_class.make_example(self.method, self.task)
        self._trace_update(experience)
        seed, step, shapes = np.uint32(0), np.int32(0), self._state_shapes
        self._lower(self._update_and_sum, shapes, self.zero_metric_sums(), self.inputs, seed, step, experience)

    def _explore(self, leaves: Leaves, observations: jax.Array, counters: jax.Array) -> jax.Array:
        seed, step, time_step = counters  # one array is cheaper to pass than three
        key = jax.random.fold_in(jax.random.fold_in(derive_key(seed, KeyStream.EXPLORE), step), time_step)
        with record_source_location(self.method.explore):
            actions = self.method.explore(self._state_structure.unflatten(leaves), observations, key)
            validate_actions(actions, observations, self.task)
        return actions

    def _sample_actions(self, leaves: Leaves, seed: int, step: int, observations: Array, time_step: int) -> Array:
        counters = np.array([seed, step, time_step], np.uint32)
        return np.asarray(self._get_compiled(self._explore)(leaves, observations, counters))

    def get_leaf_names(self, leaves: Leaves) -> list[str]:
        return self._leaf_names + self._source_class.leaf_names

    def init(self, seed: int) -> Leaves:
        return [*super().init(seed), *self._source_class.create_leaves(self.method, self.task)]

    def _get_source(self, leaves: Leaves, seed: int) -> RolloutSource:
        """Reuse the simulators if they are at `leaves`. Otherwise replay the episodes in progress."""
        cached, self._cached_source = self._cached_source, None
        if cached and cached[0] is leaves:
            return cached[1]
        return self._source_class(self.method, self.task, self.reward, seed, leaves)

    def run_updates(self, states: RunStates, seeds: Sequence[int], start: int, stop: int) -> RunStates:
        ((leaves, metric_sums),) = states
        (seed,) = seeds
        source = self._get_source(leaves, seed)
        update = self._get_compiled(self._update_and_sum)
        inputs = self.inputs, jax.device_put(np.uint32(seed))
        method_leaves = jax.device_put(leaves[: len(self._leaf_names)])
        for step in range(start, stop):
            experience = source.collect(partial(self._sample_actions, method_leaves, seed, step), step)
            method_leaves, metric_sums = update(method_leaves, metric_sums, *inputs, np.int32(step), experience)
            if jax.default_backend() == "cpu":
                metric_sums.block_until_ready()  # the update reads the replay buffer, which the next step overwrites
        leaves = [*method_leaves, *source.get_leaves(stop)]
        self._cached_source = leaves, source
        return [(leaves, metric_sums)]
