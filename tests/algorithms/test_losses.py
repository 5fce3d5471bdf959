"""Compares one offline or off-policy update with the float64 oracle: losses, gradients and update order."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import oracle
import pytest
import torch
from helpers import HOPPER, NUDGED_BC_FILE, init_state_and_data, load_arrays, make_flat_arrays, make_method

from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.replay import ReplayBuffer, pack_rows
from sparsebench.contract.method import OffPolicyMethod, Rollout
from sparsebench.methods.loading import load_method_class

pytestmark = pytest.mark.usefixtures("compile_quickly")

SEGMENT_SETTINGS = {"segments": 6, "segment_length": 7}
BATCH_SETTINGS = {"batch_size": 32, "learning_rate": 0.05}
CASES = [
    ("bc", BATCH_SETTINGS),
    ("filtered_bc", SEGMENT_SETTINGS),
    (NUDGED_BC_FILE, SEGMENT_SETTINGS | BATCH_SETTINGS | {"reach": 0.7}),
    ("cpl", SEGMENT_SETTINGS | {"dropout": 0, "cloning_fraction": 0.9}),
    ("cpl", SEGMENT_SETTINGS | {"dropout": 0, "cloning_fraction": 0.1, "bias": 0.7}),
    (
        "preforl",
        SEGMENT_SETTINGS | {"policy": "deterministic", "cloning_weight": 0, "discount": 0.8, "ratio": 2, "noise": 0.3},
    ),
    ("preforl", SEGMENT_SETTINGS | {"negatives": "both", "bias": 0.25}),
    ("iql", BATCH_SETTINGS | {"max_weight": 1.5}),
    ("iql", BATCH_SETTINGS | {"policy": "deterministic", "expectile": 0.9}),
    ("td3_bc", BATCH_SETTINGS | {"target_noise": 0.6}),
    ("rebrac", BATCH_SETTINGS | {"target_noise": 0.6, "actor_penalty": 0.3, "critic_penalty": 0.2}),
    ("cql", BATCH_SETTINGS | {"action_samples": 2}),
    ("cql", BATCH_SETTINGS | {"action_samples": 2, "lagrange": True}),
    ("cde", BATCH_SETTINGS | {"regularisation": 0.5}),
    ("cde", BATCH_SETTINGS | {"regularisation": 0.5, "extraction": "weighted_cloning"}),
    ("fql", BATCH_SETTINGS | {"flow_steps": 3}),
    ("fql", BATCH_SETTINGS | {"flow_steps": 2, "normalise_q": False, "target_aggregation": "min"}),
    ("chunked_bc", BATCH_SETTINGS | {"chunk_length": 4, "observation_noise": 0.5}),
    ("sac", BATCH_SETTINGS | {"initial_temperature": 0.4}),
]
STEP = 5  # of 10: after CDE's warm-up, and a step on which delayed actors are updated


def get_networks(state):
    return {name: field for name, field in state._asdict().items() if isinstance(field, Network)}


def perturb_parameters(state):
    """Add noise to every parameter, so that target networks differ from online networks and scalars from 0."""
    rng = np.random.default_rng(0)

    def add_noise(leaf):
        return jax.device_put(np.asarray(leaf) + rng.normal(0, 0.15, leaf.shape).astype(np.float32))

    networks = get_networks(state)
    return state._replace(
        **{name: network.replace(params=jax.tree.map(add_noise, network.params)) for name, network in networks.items()}
    )


class DescendCall(NamedTuple):
    arguments: list
    loss: jax.Array
    gradients: dict


def make_replay_buffer(arrays):
    terminated, ended = arrays["terminals"], arrays["terminals"] | arrays["timeouts"]
    fields = [arrays[name] for name in ("observations", "actions", "rewards", "next_observations")]
    rows = pack_rows(Rollout(*(field[:, None] for field in [*fields, terminated, ended])))
    return ReplayBuffer(rows, len(rows), arrays["observations"].shape[1], environment_count=1)


def record_update(method, state, data, experience, monkeypatch):
    """Return the state after one update, and the `DescendCall` of each trained network by its field name."""
    original_descend = Learner.descend
    monkeypatch.setattr(jax.lax, "cond", lambda condition, if_true, if_false, *operands: if_true(*operands))
    monkeypatch.setattr(Learner, "reset_optimiser", lambda self: self)

    @jax.jit
    def run_update(state):
        calls = {}

        def record_descend(self, rate, loss, *arguments, **options):
            names = [name for name, network in get_networks(state).items() if network.params is self.params]
            result = jax.value_and_grad(lambda params: loss(Network(self.module, params), *arguments)[0])(self.params)
            if names:  # empty while `update_if` evaluates shapes
                pytree_arguments = [None if argument is method else argument for argument in arguments]
                calls[names[0]] = DescendCall(pytree_arguments, *result)
            return original_descend(self, rate, loss, *arguments, **options)

        monkeypatch.setattr(Learner, "descend", record_descend)
        updated_state, _ = method.update(state, data, jax.random.key(1), jax.numpy.int32(STEP), *experience)
        return updated_state, calls

    return run_update(state)


def get_torch_parameters(state):
    return {name: oracle.to_torch(network.params, trainable=True) for name, network in get_networks(state).items()}


@pytest.mark.parametrize(("method_name", "settings"), CASES)
def test_update_matches_oracle(method_name, settings, monkeypatch):
    lengths = (5, 1, 12, 6, 9, 3, 10, 4)
    arrays = make_flat_arrays(HOPPER, lengths, successful=(0, 2), terminated=(1, 2, 5))
    is_off_policy = issubclass(load_method_class(method_name), OffPolicyMethod)
    method = make_method(method_name, hidden=(16, 16), **settings | ({} if is_off_policy else {"updates": 10}))
    experience = [make_replay_buffer(arrays)] if is_off_policy else []
    state, data = init_state_and_data(method, load_arrays(arrays, HOPPER))
    state = perturb_parameters(state)
    updated_state, calls = record_update(method, state, data, experience, monkeypatch)

    before = get_torch_parameters(state)
    after = get_torch_parameters(updated_state)
    loss_arguments = {name: oracle.to_torch(call.arguments) for name, call in calls.items()} | {"step": STEP}
    compute_losses = getattr(oracle, f"compute_{Path(method_name).stem}_losses")
    expected_losses = compute_losses(method, before, after, loss_arguments)
    assert expected_losses.keys() == calls.keys()
    for name, expected_loss in expected_losses.items():
        assert float(calls[name].loss) == pytest.approx(expected_loss.item(), rel=1e-4), name
        parameters = jax.tree.leaves(before[name])
        gradients = torch.autograd.grad(expected_loss, parameters, retain_graph=True, materialize_grads=True)
        expected = oracle.flatten_to_vector(gradients)
        actual = oracle.flatten_to_vector(calls[name].gradients)
        assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected), name

    for target_name in {"target_critics", "target_actor"} & before.keys():
        trees = before[target_name], after[target_name], after[target_name.removeprefix("target_")]
        for old_target, new_target, online in zip(*map(jax.tree.leaves, trees), strict=True):
            torch.testing.assert_close(new_target, old_target.lerp(online, method.target_rate), rtol=0, atol=1e-6)
