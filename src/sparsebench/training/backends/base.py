"""The interface between the training loop and a method, and the checks that all backends share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from sparsebench.contract.data import Array, Dataset, Precision
from sparsebench.contract.method import Normaliser, Spec
from sparsebench.errors import SparsebenchError
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import Policy, transform_actions

Leaves = list[Any]
RunStates = list[tuple[Leaves, Any]]  # each seed's state and metric sums
CURVE_SUMS, LIVE_SUMS = range(2)  # the rows of the metric sums


class KeyStream(IntEnum):
    """Keeps the random numbers of a seed's hooks independent."""

    INIT = 0
    UPDATE = 1
    EXPLORE = 2


class TrainingBackend(ABC):
    """A method prepared for one task and dataset. A state is a flat list of arrays."""

    method: Any
    task: Task
    spec: Spec
    metric_names: list[str]  # in debug mode, empty until the first update
    precision: Precision = "float32"

    def zero_metric_sums(self) -> Array:
        """Return a row of sums for the learning curve, and one for the live metrics, which are reset more often."""
        return np.zeros((2, len(self.metric_names)), np.float32)

    def set_metric_names(self, metrics: dict[str, Any], metric_sums: Any) -> Any:
        """Take the names from the first update of a debug run. Return `metric_sums` with a column for each."""
        if metric_sums.size:
            return metric_sums
        self.metric_names = sorted(metrics)
        return self.zero_metric_sums()

    @abstractmethod
    def compute_fingerprint(self, code_digest: str) -> str:
        """Hash what determines the numbers, given the run's key. `code_digest` is `MethodIdentity.digest`."""

    @abstractmethod
    def get_leaf_names(self, leaves: Leaves) -> list[str]: ...

    @abstractmethod
    def compile(self, seed_count: int = 1) -> None:
        """Compile what a group of `seed_count` seeds needs, so that it is timed separately from training."""

    @abstractmethod
    def init(self, seed: int) -> Leaves: ...

    @abstractmethod
    def run_updates(self, states: RunStates, seeds: Sequence[int], start: int, stop: int) -> RunStates:
        """Return each seed's state and metric sums after the updates in `range(start, stop)`."""

    @abstractmethod
    def make_normalised_policy(self, leaves: Leaves) -> Policy:
        """Return the method's evaluation policy, whose actions are in [-1, 1]."""

    def make_policy(self, leaves: Leaves) -> Policy:
        """Return the policy with actions in the simulator's units."""
        return transform_actions(self.make_normalised_policy(leaves), self.task.scale_actions)


def make_spec(task: Task, dataset: Dataset | None) -> Spec:
    size = task.observation_size
    identity: Any = np.zeros(size, np.float32), np.ones(size, np.float32)
    return Spec(Normaliser.of(dataset) if dataset else Normaliser(*identity), size, task.action_size, task.image_shape)


def validate_metrics(metrics: dict[str, Any]) -> None:
    if array_names := [name for name, value in metrics.items() if getattr(value, "shape", ())]:
        raise SparsebenchError(f"metrics must be scalars; got an array for {', '.join(array_names)}")


def validate_actions(actions: Any, observations: Any, task: Task) -> None:
    shape = getattr(actions, "shape", type(actions).__name__)
    if shape != (expected_shape := (*observations.shape[:-1], task.action_size)):
        raise SparsebenchError(f"the policy returned actions of shape {shape}; expected {expected_shape}")


def validate_carry_result(result: Any, observation: Any, task: Task) -> None:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise SparsebenchError("act_with_carry must return the next carry and the action")
    validate_actions(result[1], observation, task)
