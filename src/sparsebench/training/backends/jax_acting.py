"""Applies a JAX method's `act_with_carry` to a batch of episodes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparsebench.contract.data import Array
from sparsebench.errors import SparsebenchError, record_source_location
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import EpisodicPolicy
from sparsebench.training.backends.base import validate_carry_result


def to_strong_type(leaf: Any) -> jax.Array:
    """Convert a number or a weakly typed array, whose type could change from one call to the next."""
    return jnp.asarray(leaf, jnp.result_type(leaf))


def _map_rows(function: Callable[..., Any], *arguments: Any) -> Any:
    """Without compilation this is a Python loop, so that a debugger shows one episode's values."""
    if jax.config.values["jax_disable_jit"]:
        return jax.lax.map(lambda row: function(*row), arguments)
    return jax.vmap(function)(*arguments)


def _init_carry(method: Any, state: Any, episode_key: jax.Array) -> Any:
    with record_source_location(method.init_carry):
        return jax.tree.map(to_strong_type, method.init_carry(state, jax.random.fold_in(episode_key, 0)))


def _describe_types(carry: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", carry)


def init_carries(method: Any, state: Any, episode_keys: jax.Array) -> Any:
    return _map_rows(lambda episode_key: _init_carry(method, state, episode_key), episode_keys)


def step_episodes(method: Any, task: Task, state: Any, *rows: Any) -> tuple[Any, jax.Array]:
    """`rows` are each episode's carry, observation, key and time step. Return the next carries and the actions."""

    def step_episode(carry: Any, observation: jax.Array, episode_key: jax.Array, time_step: jax.Array) -> Any:
        initial_carry = _init_carry(method, state, episode_key)
        carry = jax.tree.map(lambda initial, current: jnp.where(time_step == 0, initial, current), initial_carry, carry)
        with record_source_location(method.act_with_carry):
            result = method.act_with_carry(state, carry, observation, jax.random.fold_in(episode_key, time_step + 1))
            validate_carry_result(result, observation, task)
            if (new_types := _describe_types(result[0])) != (old_types := _describe_types(carry)):
                raise SparsebenchError(f"act_with_carry turns the carry from {old_types} into {new_types}")
        return jax.tree.map(to_strong_type, result)

    return _map_rows(step_episode, *rows)


def to_episode_keys(episode_seeds: Array) -> Array:
    """Return the raw PRNG keys that have the 64 bits of `episode_seeds`."""
    return np.stack([episode_seeds >> 32, episode_seeds & 0xFFFFFFFF], axis=-1).astype(np.uint32)


def make_episodic_policy(init: Callable[..., Any], step: Callable[..., Any]) -> EpisodicPolicy:
    """`init` and `step` are `init_carries` and `step_episodes`, bound to a state."""

    def step_batch(carries: Any, observations: Array, episode_seeds: Array, time_steps: Array) -> tuple[Any, Array]:
        keys = to_episode_keys(episode_seeds)
        (carries,) = carries or (init(keys),)  # in a tuple, because the method's carry may be None
        carries, actions = step(carries, observations, keys, time_steps)
        return (carries,), np.asarray(actions)

    return EpisodicPolicy(step_batch)
