"""Worked examples and float64 oracles for the policy steps, the discriminator and the learned rewards."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import torch
from helpers import init_state_and_data, load_arrays, make_flat_arrays, make_method
from oracle import flatten_to_vector, to_torch

from sparsebench.blocks.actor_critic import ActorCritic, PolicyBatch
from sparsebench.blocks.discriminator import create_discriminator, discriminator_loss
from sparsebench.blocks.proximal import clipped_surrogate_loss
from sparsebench.contract.method import Normaliser, Rollout, Spec

pytestmark = pytest.mark.usefixtures("compile_quickly")

KEY = jax.random.key(0)
SPEC = Spec(Normaliser(jnp.zeros(2), jnp.ones(2)), observation_size=2, action_size=2)


def capture_learned_rewards(name, monkeypatch, **settings):
    """Return the rewards that `update` passes to `learn`, when r is 0, 0, 1, D is 1/2, 1/4, 1 and all values are 0."""
    method = make_method(name, environments=1, discount=0.5, trace_decay=1.0, **settings)
    state, data = init_state_and_data(method, load_arrays(make_flat_arrays()))
    log_d = jnp.log(jnp.array([[0.5], [0.25], [1.0]]))
    learned_rollouts = []

    def record_rollout(self, agent, rollout, key, step):
        learned_rollouts.append(rollout)
        return agent, {}

    method_module = sys.modules[type(method).__module__]
    monkeypatch.setattr(method_module, "update_discriminator", lambda network, *_, **__: (network, log_d, {}))
    monkeypatch.setattr(ActorCritic, "learn", record_rollout)
    zeros = jnp.zeros((3, 1, 2))
    is_last_step = jnp.array([[0.0], [0.0], [1.0]])
    rollout = Rollout(
        zeros, zeros, rewards=is_last_step, next_observations=zeros, terminated=is_last_step, ended=is_last_step
    )
    method.update(state, data, KEY, 0, rollout)
    return learned_rollouts[0].rewards[:, 0].tolist()


@pytest.mark.parametrize(("name", "normalise_rewards"), [("failure_ppo", True), ("failure_trpo", False)])
def test_densified_reward_matches_worked_example(name, normalise_rewards, monkeypatch):
    # r' = r + 2 log D = -1.3863, -2.7726, 1. Its advantages are the discounted sums -2.5226, -2.2726, 1, whose
    # sigmoids are 0.0743, 0.0934, 0.7311. Normalising the critic's rewards must not change them.
    rewards = capture_learned_rewards(
        name, monkeypatch, discriminator_weight=2, bonus_weight=3, normalise_rewards=normalise_rewards
    )
    assert rewards == pytest.approx([-1.3863 + 3 * 0.0743, -2.7726 + 3 * 0.0934, 1 + 3 * 0.7311], abs=1e-3)


@pytest.mark.parametrize("name", ["failure_ppo", "failure_trpo"])
def test_constant_bonus_is_half_of_bonus_weight(name, monkeypatch):
    rewards = capture_learned_rewards(name, monkeypatch, discriminator_weight=2, bonus_weight=3, bonus="constant")
    assert rewards == pytest.approx([-1.3863 + 1.5, -2.7726 + 1.5, 2.5], abs=1e-3)


def test_default_shaped_reward_is_positive_with_untrained_discriminator(monkeypatch):
    assert capture_learned_rewards("failure_ppo", monkeypatch, bonus="constant")[0] > 0  # D is 1/2 on the first step


@pytest.mark.parametrize(("name", "expected"), [("gail", [0.6931, 1.3863, 0]), ("pofd", [0.0693, 0.1386, 1])])
def test_imitation_reward_matches_worked_example(name, expected, monkeypatch):
    assert capture_learned_rewards(name, monkeypatch) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "reference_label"),
    [("failure_ppo", "failed"), ("failure_trpo", "failed"), ("gail", "successful"), ("pofd", "successful")],
)
def test_discriminator_output_is_low_on_reference_steps(name, reference_label, monkeypatch):
    arrays = make_flat_arrays()
    is_reference = np.repeat(getattr(load_arrays(arrays), reference_label), [5, 1, 8, 6])
    arrays["actions"] = np.where(is_reference[:, None], 2.0, -2.0) * np.ones(2)
    settings = {"bonus": "constant"} if reference_label == "failed" else {}  # skips the second critic
    method = make_method(name, discriminator_steps=100, discriminator_rate=0.01, **settings)
    state, data = init_state_and_data(method, load_arrays(arrays))
    observations = jnp.array(arrays["observations"])[:, None]
    actions = jnp.array(2.5 * arrays["actions"])[:, None]  # outside the bounds, so they must be clipped
    zeros = jnp.zeros((len(actions), 1))
    monkeypatch.setattr(ActorCritic, "learn", lambda self, agent, *_: (agent, {}))
    state, _ = method.update(state, data, KEY, 0, Rollout(observations, actions, zeros, observations, zeros, zeros))

    inputs = jnp.concatenate([state.agent.normalise(observations), actions.clip(-1, 1)], axis=-1)
    probabilities = jax.nn.sigmoid(state.discriminator(inputs))
    # On steps that both classes contain, the optimal D is the agent's density divided by the sum of both densities.
    expected = is_reference.mean() / (1 + is_reference.mean())
    assert probabilities[is_reference].mean() == pytest.approx(expected, abs=0.07)
    assert probabilities[~is_reference].min() > 0.95


def make_actor_and_batch(method, row_count=200):
    actor = method.create_agent(KEY, SPEC).actor
    rng = np.random.default_rng(0)
    actor = actor.replace(params=jax.tree.map(lambda leaf: leaf + rng.normal(0, 0.2, leaf.shape), actor.params))
    observations, noise = jnp.array(rng.normal(size=(2, row_count, 2)))
    actions, log_probs = actor(observations).sample(noise)
    advantages = 3 + noise[:, 0] * observations[:, 1] + noise[:, 1] ** 2
    return actor, PolicyBatch(observations, actions, log_probs, advantages)


def assert_loss_matches_oracle(loss, network, oracle_loss, *arguments):
    compute_loss_and_gradients = jax.value_and_grad(lambda params: loss(network.replace(params=params), *arguments)[0])
    actual_loss, actual_gradients = compute_loss_and_gradients(network.params)
    torch_params = to_torch(network.params, trainable=True)
    expected_loss = oracle_loss(torch_params)
    expected_gradients = torch.autograd.grad(expected_loss, jax.tree.leaves(torch_params))
    assert float(actual_loss) == pytest.approx(expected_loss.item(), rel=1e-4)
    np.testing.assert_allclose(flatten_to_vector(actual_gradients), flatten_to_vector(expected_gradients), atol=1e-5)


def test_ppo_loss_matches_oracle():
    method = make_method("ppo", hidden=(8,), entropy_weight=0.1)
    actor, batch = make_actor_and_batch(method)
    batch = batch._replace(log_probs=batch.log_probs + jnp.linspace(-0.5, 0.5, 200))
    assert_loss_matches_oracle(
        clipped_surrogate_loss, actor, lambda params: oracle.ppo_loss(method, params, to_torch(batch)), batch, method
    )


def test_discriminator_loss_matches_oracle():
    network = create_discriminator(KEY, SPEC, hidden=(8,))
    batch = jax.random.normal(KEY, (2, 30, 4))
    entropy_weight = 0.3

    def oracle_loss(params):
        return oracle.discriminator_loss(params, to_torch(batch), entropy_weight)

    assert_loss_matches_oracle(discriminator_loss, network, oracle_loss, batch, entropy_weight)


def test_trpo_step_matches_exact_natural_gradient():
    method = make_method("trpo", hidden=(4,), entropy_weight=0.1, conjugate_steps=50, max_divergence=1e-3)
    actor, batch = make_actor_and_batch(method)
    updated_actor, _ = method.update_actor(actor, batch, KEY, 0)
    expected = oracle.compute_trpo_step(method, to_torch(actor.params), to_torch(batch))
    actual = flatten_to_vector(updated_actor.params) - flatten_to_vector(actor.params)
    errors = [np.linalg.norm(actual - factor * expected) for factor in (1, method.backtrack_factor)]
    assert min(errors) < 1e-3 * np.linalg.norm(expected)


def test_trpo_step_matches_worked_example():
    """With zero inputs the policy is N(bias, 1). Actions -1 and 1 with advantages -1 and 1 change only the mean.

    KL = shift^2 / 2, so with `max_divergence` 0.02 the shift is 0.2, or 0.2 x 0.8 if rounding violates the constraint.
    """
    method = make_method("trpo", hidden=(), damping=0, max_divergence=0.02)
    actor = method.create_agent(KEY, SPEC.replace(action_size=1)).actor
    observations = jnp.zeros((2, 2))
    actions = jnp.array([[-1.0], [1.0]])
    batch = PolicyBatch(observations, actions, actor(observations).log_prob(actions), advantages=actions[:, 0])
    updated_actor, metrics = method.update_actor(actor, batch, KEY, 0)
    shift = float(updated_actor(observations).mean[0, 0])
    assert min(abs(shift - 0.2), abs(shift - 0.16)) < 1e-5
    assert metrics["divergence"] == pytest.approx(shift**2 / 2, rel=1e-3)


@pytest.mark.parametrize("max_divergence", [0.001, 0.01, 0.5, 5.0])
def test_trpo_step_satisfies_exact_kl_constraint(max_divergence):
    method = make_method("trpo", hidden=(8, 8), max_divergence=max_divergence, damping=1e-3)
    actor, batch = make_actor_and_batch(method)
    updated_actor, _ = method.update_actor(actor, batch, KEY, 0)
    observations = to_torch(batch.observations)
    old_policy = oracle.compute_on_policy_distribution(to_torch(actor.params), observations)
    new_policy = oracle.compute_on_policy_distribution(to_torch(updated_actor.params), observations)
    assert max_divergence / 10 < torch.distributions.kl_divergence(old_policy, new_policy).mean() <= max_divergence


@pytest.mark.parametrize(("advantage_scale", "settings"), [(0, {}), (1, {"max_divergence": 50, "backtracks": 1})])
def test_trpo_keeps_policy_when_line_search_fails(advantage_scale, settings):
    method = make_method("trpo", hidden=(8,), **settings)
    actor, batch = make_actor_and_batch(method)
    batch = batch._replace(advantages=advantage_scale * batch.advantages)
    updated_actor, metrics = method.update_actor(actor, batch, KEY, 0)
    np.testing.assert_array_equal(flatten_to_vector(updated_actor.params), flatten_to_vector(actor.params))
    assert metrics["accepted"] == 0
