"""Restores the policy in a checkpoint."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from sparsebench.contract.method import OnlineMethod, has_carry
from sparsebench.contract.settings import get_previous_values, resolve_settings
from sparsebench.data.checks import validate_environment
from sparsebench.errors import DataError
from sparsebench.files import PathLike
from sparsebench.methods.discovery import list_methods
from sparsebench.methods.loading import LoadedMethod, load_method
from sparsebench.storage.checkpoints import Checkpoint, load_checkpoint
from sparsebench.storage.identity import identify_method
from sparsebench.tasks import get_task, list_tasks
from sparsebench.tasks.base import Task
from sparsebench.tasks.custom import CustomTask
from sparsebench.tasks.policies import Policy, sample_actions, transform_actions
from sparsebench.training.backends.base import make_spec
from sparsebench.training.backends.jax_acting import init_carries, make_episodic_policy, step_episodes
from sparsebench.training.backends.jax_offline import flatten_with_names
from sparsebench.training.backends.jax_setup import configure_jax

ACTION_TOLERANCE = 1e-3  # allows for another processor's rounding
# Fields of state classes in `blocks` that format 1 stored under other names.
RENAMED_FIELDS = {"moments": "opt_state", "rows": "count"}


class _Policies(NamedTuple):
    """Both return actions in [-1, 1]."""

    evaluating: Policy
    exploring: Policy | None


def restore_policy(
    checkpoint_path: Path, task: Task, rng: np.random.Generator | None = None, method_file: PathLike | None = None
) -> Policy:
    """Return a checkpoint's policy, with actions in the units of `task`.

    Args:
        checkpoint_path: the checkpoint's file.
        task: the task to act on.
        rng: if given, an online method explores with it. An offline method always acts as in evaluation.
        method_file: required unless the method is built in, because a checkpoint never chooses the code that is run.
    """
    checkpoint = load_checkpoint(checkpoint_path)
    metadata = checkpoint.metadata
    if method_file is None and not (metadata.shipped and metadata.method in list_methods()):
        raise DataError(
            f"checkpoint {checkpoint_path} is of your own method {metadata.method}; give its file with --method"
        )
    try:
        validate_environment(task, get_task(metadata.task).environment if metadata.task in list_tasks() else None)
    except DataError as error:
        raise DataError(f"checkpoint {checkpoint_path}: {error}") from error

    configure_jax()
    loaded = load_method(method_file or metadata.method)
    settings = get_previous_values(loaded.method_class) | metadata.settings
    method = resolve_settings(loaded.method_class, loaded.path.name, metadata.task, settings)
    restore = _restore_torch if method.library == "torch" else _restore_jax
    try:
        policies = restore(method, task, checkpoint, rng if isinstance(method, OnlineMethod) else None)
        is_same_policy = _is_same_policy(checkpoint, loaded, policies.evaluating)
    except (ValueError, RuntimeError, SyntaxError) as error:
        raise DataError(
            f"checkpoint {checkpoint_path}, trained on {metadata.task}, does not fit {loaded.path.name} on {task.name}"
        ) from error
    if not is_same_policy:
        raise DataError(
            f"{loaded.path.name} is not the code that trained checkpoint {checkpoint_path}, and gives other actions; "
            "restore that version of the file, or train again"
        )
    policy = policies.exploring or policies.evaluating
    if isinstance(task, CustomTask) and "action_ranges" not in metadata.protocol:
        task = replace(task, action_ranges=None)  # it was trained with every dimension scaled by `action_limit`
    return transform_actions(transform_actions(policy, np.asarray), task.scale_actions)


def _is_same_policy(checkpoint: Checkpoint, loaded: LoadedMethod, policy: Policy) -> bool:
    """Edited code is accepted if it reproduces the stored actions. Format 1 has neither those nor a code hash."""
    identity = identify_method(loaded.path, loaded.source, loaded.module_files, results=loaded.path.parent)
    sample = checkpoint.policy_sample
    if sample is None or identity.digest == checkpoint.metadata.code_digest:
        return True
    actions = sample_actions(policy, sample.observations)
    has_same_shape = actions.shape == sample.actions.shape
    return has_same_shape and np.allclose(actions, sample.actions, rtol=0, atol=ACTION_TOLERANCE, equal_nan=True)


def _normalise_name(leaf_name: str) -> str:
    return "/".join(RENAMED_FIELDS.get(field, field) for field in leaf_name.split("/"))


def _restore_jax(method: Any, task: Task, checkpoint: Checkpoint, rng: np.random.Generator | None) -> _Policies:
    """Leaves are matched by name if the names are the same, so fields may be reordered. Otherwise, by index."""
    names, shapes, structure = flatten_with_names(
        jax.eval_shape(method.init, jax.random.PRNGKey(0), make_spec(task, None))
    )
    leaves = checkpoint.state.leaves[: len(shapes)]
    names = [_normalise_name(name) for name in names]
    leaves_by_name = dict(zip(map(_normalise_name, checkpoint.leaf_names), leaves, strict=False))
    if sorted(leaves_by_name) == sorted(names):
        leaves = [leaves_by_name[name] for name in names]
    if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in shapes]:
        raise ValueError("the state's shapes differ from the checkpoint's")
    state = jax.tree.unflatten(structure, jax.device_put(leaves))
    act: Policy = partial(jax.jit(method.act), state)
    if has_carry(method):
        init, step = jax.jit(partial(init_carries, method)), jax.jit(partial(step_episodes, method, task))
        act = make_episodic_policy(partial(init, state), partial(step, state))
    if rng is None:
        return _Policies(act, None)
    explore = jax.jit(method.explore)
    return _Policies(
        act, lambda observations: explore(state, observations, rng.integers(2**32, size=2, dtype=np.uint32))
    )


def _restore_torch(method: Any, task: Task, checkpoint: Checkpoint, rng: np.random.Generator | None) -> _Policies:
    import torch

    from sparsebench.training.backends.torch_backend import compute_actions, make_torch_policy
    from sparsebench.training.backends.torch_state import create_state, restore_state

    state = restore_state(create_state(method, make_spec(task, None)), checkpoint.state.leaves)
    act = make_torch_policy(method, state, task)
    if rng is None:
        return _Policies(act, None)
    torch.manual_seed(rng.integers(2**32))
    return _Policies(act, partial(compute_actions, method.explore, state, task))
