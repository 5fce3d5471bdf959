"""The interfaces of one simulator and of a batch of them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from sparsebench.contract.data import Array

_thread_count = 1


def set_thread_count(thread_count: int) -> None:
    """Set the threads of the batches that this process creates from now on. Results do not depend on it."""
    global _thread_count
    _thread_count = thread_count


def get_thread_count() -> int:
    return _thread_count


class StepResult(NamedTuple):
    observation: Array
    reward: float
    terminated: bool
    success: bool
    truncated: bool = False  # set by the simulator itself, before the task's horizon


class Simulator(Protocol):
    """One environment without a time limit. The seed and the actions determine an episode."""

    def reset(self, seed: int) -> Array: ...

    def step(self, action: Array) -> StepResult: ...


class BatchResult(NamedTuple):
    """The fields of `StepResult`, with one entry per stepped row."""

    observations: Array
    rewards: Array
    terminated: Array
    success: Array
    truncated: Array


class SimulatorBatch(Protocol):
    """Independent simulators, one per row. A row is reset before it is stepped."""

    def reset(self, row: int, seed: int) -> Array: ...

    def step(self, rows: Array, actions: Array) -> BatchResult:
        """`rows` is increasing, and `actions` has one action for each."""
        ...


class SequentialBatch:
    """Steps its simulators in turn. Each is created when its row is first reset."""

    def __init__(self, create_simulator: Callable[[], Simulator]) -> None:
        self._create_simulator = create_simulator
        self._simulators: dict[int, Simulator] = {}

    def reset(self, row: int, seed: int) -> Array:
        if row not in self._simulators:
            self._simulators[row] = self._create_simulator()
        return self._simulators[row].reset(seed)

    def step(self, rows: Array, actions: Array) -> BatchResult:
        results = [self._simulators[row].step(action) for row, action in zip(rows.tolist(), actions, strict=True)]
        return BatchResult(*map(np.array, zip(*results, strict=True)))
