"""Times the value and gradient of each method's loss functions on a fixed batch, without sampling or the optimiser.

A case runs all losses of one method, apart from those of a scalar parameter, such as a temperature. `ppo` and `gail`
together cover the loss functions of all on-policy methods. TRPO's policy step has none; `test_update` times it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import pytest
import workloads

from sparsebench.algorithms import bc, cde, cpl, cql, filtered_bc, iql, preforl, rebrac, td3_bc
from sparsebench.blocks import actor_critic
from sparsebench.blocks.dense_kernels import use_dense_kernels
from sparsebench.blocks.discriminator import discriminator_loss
from sparsebench.blocks.learning import Learner, LossFunction
from sparsebench.blocks.losses import bellman_loss
from sparsebench.blocks.proximal import clipped_surrogate_loss
from sparsebench.blocks.sampling import flatten_time_axis
from sparsebench.contract.method import OfflineMethod
from sparsebench.methods.loading import load_method_class


class LossCall(NamedTuple):
    """The call `loss(learner, *arguments)`, differentiated with respect to the parameters of `learner`."""

    loss: LossFunction
    learner: Learner
    arguments: tuple[Any, ...]  # pytrees of arrays; `config` is bound in `loss`


def make_bc_calls(method, state, data, key):
    observations, actions = data.sample(key, method.batch_size, state.normalise)
    return [LossCall(bc.cloning_loss, state.actor, (observations, actions))]


def make_filtered_bc_calls(method, state, data, key):
    successes = data.sample_subsequences(key, method.segments, method.segment_length, state.normalise)
    return [LossCall(partial(filtered_bc.cloning_loss, config=method), state.actor, (successes,))]


def make_preforl_calls(method, state, data, key):
    successes = data.successes.sample_subsequences(key, method.segments, method.segment_length, state.normalise)
    negatives = preforl.build_negative_actions(data, successes, key, method)
    return [LossCall(partial(preforl.policy_loss, config=method), state.actor, (successes, negatives))]


def make_cpl_calls(method, state, data, key):
    preferred = data.successes.sample_windows(key, method.segments, method.segment_length, state.normalise)
    rejected = data.failures.sample_windows(key, method.segments, method.segment_length, state.normalise)
    pairs = jax.tree.map(lambda *arrays: jnp.stack(arrays), preferred, rejected)
    is_cloning = jnp.array(False)
    return [LossCall(partial(cpl.policy_loss, config=method), state.actor, (pairs, key, is_cloning))]


def make_iql_calls(method, state, data, key):
    batch = data.sample(key, method.batch_size, state.normalise)
    q_values, advantages, td_targets = jax.random.normal(key, (3, method.batch_size))
    return [
        LossCall(partial(iql.value_loss, config=method), state.value, (batch, q_values)),
        LossCall(bellman_loss, state.critics, (batch, td_targets)),
        LossCall(partial(iql.actor_loss, config=method), state.actor, (batch, advantages, key)),
    ]


def make_td3_bc_calls(method, state, data, key):
    batch = data.sample(key, method.batch_size, state.normalise)
    noise = jax.random.normal(key, batch.actions.shape)
    return [
        LossCall(partial(td3_bc.critic_loss, config=method), state.critics, (state, batch, noise)),
        LossCall(partial(td3_bc.actor_loss, config=method), state.actor, (state.critics, batch)),
    ]


def make_rebrac_calls(method, state, data, key):
    batch = data.sample(key, method.batch_size)
    noise = jax.random.normal(key, batch.actions.shape)
    return [
        LossCall(partial(rebrac.critic_loss, config=method), state.critics, (state, batch, noise)),
        LossCall(partial(rebrac.actor_loss, config=method), state.actor, (state.critics, batch)),
    ]


def make_cql_calls(method, state, data, key):
    """`critic_loss` gets the whole batch, which `CQL.update` splits into microbatches."""
    batch = data.sample(key, method.batch_size, state.normalise)
    noise = jax.random.normal(key, batch.actions.shape)
    proposal_noise = jax.random.normal(key, (method.action_samples, *batch.actions.shape))
    critic_noise = cql.CriticNoise(
        target=noise,
        uniform=jax.random.uniform(key, proposal_noise.shape, minval=-1, maxval=1),
        current_policy=proposal_noise,
        next_policy=proposal_noise,
    )
    return [
        LossCall(cql.actor_loss, state.actor, (state, batch, noise)),
        LossCall(partial(cql.critic_loss, config=method), state.critics, (state, batch, critic_noise)),
    ]


def make_cde_calls(method, state, data, key):
    batch = data.sample(key, method.batch_size, state.normalise)
    initial_observations = data.sample_initial_observations(key, method.batch_size, state.normalise)
    ood_actions = cde.sample_ood_actions(key, batch.actions, margin=0.1, count=method.unseen_samples)
    density_ratios = jnp.ones(method.batch_size)
    noise = jax.random.normal(key, batch.actions.shape)
    return [
        LossCall(partial(cde.value_loss, config=method), state.value, (state, batch, initial_observations)),
        LossCall(partial(cde.advantage_loss, config=method), state.advantage, (state, batch, ood_actions)),
        LossCall(cde.behaviour_loss, state.behaviour, (batch,)),
        LossCall(partial(cde.actor_loss, config=method), state.actor, (state, batch, density_ratios, noise)),
    ]


def get_rollout_steps(method):
    """Return the observations and actions of one recorded rollout, with one row per step."""
    rollout = workloads.make_recorded_rollout(method.rollout_steps, method.environments)
    return flatten_time_axis(rollout.observations), flatten_time_axis(rollout.actions)


def make_ppo_calls(method, state, data, key):
    """The batch is a whole rollout, because the call overhead would dominate the time of one minibatch."""
    observations, actions = get_rollout_steps(method)
    advantages, returns = jax.random.normal(key, (2, len(actions)))
    log_probs = state.agent.actor(observations).log_prob(actions)
    batch = actor_critic.PolicyBatch(observations, actions, log_probs, advantages)
    return [
        LossCall(partial(clipped_surrogate_loss, config=method), state.agent.actor, (batch,)),
        LossCall(actor_critic.value_loss, state.agent.critic.value, ((observations, returns),)),
    ]


def make_gail_calls(method, state, data, key):
    """The batch is a whole rollout and as many demonstration steps."""
    agent_steps = jnp.concatenate(get_rollout_steps(method), axis=-1)
    reference_steps = jnp.concatenate(data.sample(key, len(agent_steps), state.agent.normalise), axis=-1)
    loss = partial(discriminator_loss, entropy_weight=method.discriminator_entropy)
    return [LossCall(loss, state.discriminator, (jnp.stack([agent_steps, reference_steps]),))]


LOSS_CALL_FACTORIES = {
    "bc": make_bc_calls,
    "cde": make_cde_calls,
    "cpl": make_cpl_calls,
    "cql": make_cql_calls,
    "filtered_bc": make_filtered_bc_calls,
    "gail": make_gail_calls,
    "iql": make_iql_calls,
    "ppo": make_ppo_calls,
    "preforl": make_preforl_calls,
    "rebrac": make_rebrac_calls,
    "td3_bc": make_td3_bc_calls,
}


def compile_value_and_gradient(call):
    """Return a function without arguments that computes the loss, metrics and gradient of `call`."""
    network = call.learner.target()
    leaves, structure = jax.tree.flatten((network, *call.arguments))  # flattened once, outside the timed call

    def compute_value_and_gradient(leaves):
        return jax.value_and_grad(call.loss, has_aux=True)(*structure.unflatten(leaves))

    return partial(jax.jit(compute_value_and_gradient).lower(leaves).compile(), leaves)


@pytest.mark.parametrize("method_name", LOSS_CALL_FACTORIES)
def test_loss_and_gradient(method_name, select_by_size, time_workload):
    settings = workloads.get_batch_settings(method_name, scale=select_by_size(1, 4))
    method = load_method_class(method_name)(**settings)
    state, data = workloads.init_state_and_data(method)
    calls = LOSS_CALL_FACTORIES[method_name](method, state, data, jax.random.PRNGKey(0))
    with use_dense_kernels(workloads.FASTEST_PRECISION == "bfloat16" and isinstance(method, OfflineMethod)):
        compiled_calls = [compile_value_and_gradient(call) for call in calls]
    time_workload(lambda: jax.block_until_ready([compiled_call() for compiled_call in compiled_calls]))
