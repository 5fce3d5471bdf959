"""`load_policy`: a trained policy as a function."""

import math
from typing import Any

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.errors import SparsebenchError, validate_integer
from sparsebench.files import PathLike
from sparsebench.storage.saved_runs import find_saved_run
from sparsebench.studies.task_references import resolve_saved_task
from sparsebench.tasks import get_task, list_tasks
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import EpisodicPolicy, Policy, PolicyStepper
from sparsebench.training.policies import restore_policy

MAX_EPISODE_SEED = 2**63 - 1


class LoadedPolicy:
    """A function from one observation, or a batch, to actions in the task's units.

    If the method defines `act_with_carry`, each row of the batch is an episode, and `reset` must start it.
    """

    def __init__(self, task: Task, policy: Policy) -> None:
        self._task = task
        self._policy = policy
        self._stepper: PolicyStepper | None = None
        self._is_started = False
        self._rng = np.random.default_rng(0)

    def reset(self, seed: int | None = None, mask: Any = None) -> None:
        """Start new episodes. It has no effect on a policy without a carry.

        Args:
            seed: seeds the policy's random numbers in these and later episodes. At first it is 0.
            mask: for a batch, one boolean per row that selects the episodes to start. By default all rows start, and
                the batch size may change.
        """
        if seed is not None:
            self._rng = np.random.default_rng(validate_integer("the seed", seed, 0, MAX_EPISODE_SEED))
        if mask is None or self._stepper is None:
            self._stepper, self._is_started = None, True
            return
        self._validate_row_count(self._stepper, np.size(mask))
        self._start_episodes(self._stepper, np.flatnonzero(mask))

    def __call__(self, observations: Any) -> Array:
        task, shape = self._task, self._task.raw_observation_shape
        if isinstance(observations, dict):
            observations = task.flatten_observation(observations)
        array: Array = np.asarray(observations, task.raw_observation_dtype)
        if array.shape[-len(shape) :] != shape:
            raise SparsebenchError(f"an observation of {task.name} has shape {shape}; got {array.shape}")
        batch_shape = array.shape[: -len(shape)]
        policy = self._get_stepper(math.prod(batch_shape)) if isinstance(self._policy, EpisodicPolicy) else self._policy
        actions = task.clip_actions(policy(task.encode(array.reshape(-1, *shape))))
        return actions.reshape(*batch_shape, task.action_size)

    def _get_stepper(self, row_count: int) -> PolicyStepper:
        if not self._is_started:
            raise SparsebenchError("this policy has a carry; call policy.reset() at the start of each episode")
        if self._stepper is None:
            self._stepper = PolicyStepper(self._policy, row_count)
            self._start_episodes(self._stepper, np.arange(row_count))
        self._validate_row_count(self._stepper, row_count)
        return self._stepper

    def _start_episodes(self, stepper: PolicyStepper, rows: Array) -> None:
        for row in rows:
            stepper.start_episode(row, int(self._rng.integers(MAX_EPISODE_SEED)))

    def _validate_row_count(self, stepper: PolicyStepper, row_count: int) -> None:
        if row_count != stepper.row_count:
            raise SparsebenchError(
                f"got {row_count} rows for {stepper.row_count} episodes; call policy.reset() to change the batch size"
            )


def load_policy(run: PathLike, *, method: PathLike | None = None, task: str | None = None) -> LoadedPolicy:
    """Return the policy with which a run was scored.

    Args:
        run: the path of a record or a checkpoint.
        method: the method's file, unless it is built in.
        task: `STUDY.toml:NAME`, for a custom task.
    """
    saved = find_saved_run(run)
    is_builtin_task = task is None and saved.metadata.task in list_tasks()
    resolved = get_task(saved.metadata.task) if is_builtin_task else resolve_saved_task(saved, task)
    return LoadedPolicy(resolved, restore_policy(saved.checkpoint_path, resolved, method_file=method))
