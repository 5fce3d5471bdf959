"""Every method's losses in float64 torch, written from the papers' equations. This module does not import sparsebench.

Each `compute_<method>_losses` takes the settings, the parameters of each network before and after an update, and the
arguments that the update passed to each network's loss. It returns the loss of each network that the update trains.
"""

import math
from functools import partial

import jax
import numpy as np
import torch
import torch.utils._pytree as pytree
from torch.distributions import Bernoulli, Categorical, Independent, MixtureSameFamily, Normal, TanhTransform
from torch.nn.functional import binary_cross_entropy, gelu, layer_norm, logsigmoid, mse_loss


def to_torch(tree, trainable=False):
    """Convert the JAX arrays in `tree`, except PRNG keys, to float64 tensors."""

    def convert_leaf(leaf):
        if not isinstance(leaf, jax.Array) or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        return torch.tensor(np.asarray(leaf), dtype=torch.float64, requires_grad=trainable)

    return jax.tree.map(convert_leaf, tree)


def flatten_to_vector(tree):
    """Concatenate the arrays or tensors in `tree` into one NumPy vector."""
    leaves = [leaf.detach() if torch.is_tensor(leaf) else leaf for leaf in jax.tree.leaves(tree)]
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


def apply_mlp(params, *inputs, activation=torch.relu):
    layers = params["MLP_0"]
    values = torch.cat(inputs, -1)
    depth = sum(name.startswith("Dense") for name in layers)
    for index in range(depth):
        values = values @ layers[f"Dense_{index}"]["kernel"] + layers[f"Dense_{index}"]["bias"]
        if index < depth - 1:
            values = activation(values)
        if norm := layers.get(f"LayerNorm_{index}"):
            values = layer_norm(values, values.shape[-1:], norm["scale"], norm["bias"], eps=1e-6)
    return values


def compute_value(params, *inputs):
    return apply_mlp(params, *inputs).squeeze(-1)


def compute_twin_q(params, *inputs):
    return [compute_value(params[name], *inputs) for name in ("Value_0", "Value_1")]


def compute_min_q(params, *inputs):
    return torch.minimum(*compute_twin_q(params, *inputs))


def compute_action(params, observations):
    return apply_mlp(params, observations).tanh()


def make_gaussian(mean, log_std, min_log_std=-20):
    return Independent(Normal(mean, log_std.clamp(min_log_std, 2).exp()), 1)


def reparameterise(policy, noise):
    return policy.mean + policy.stddev * noise


def tanh_log_det_jacobian(values):
    return TanhTransform().log_abs_det_jacobian(values, values.tanh()).sum(-1)


def td_loss(critics, batch, next_values, discount):
    target = (batch.rewards + discount * batch.continues * next_values).detach()
    return sum(mse_loss(q, target) for q in compute_twin_q(critics, batch.observations, batch.actions))


def compute_bc_losses(config, before, after, loss_arguments):
    observations, actions = loss_arguments["actor"]
    return {"actor": mse_loss(compute_action(before["actor"], observations), actions)}


def compute_policy_log_probs(config, actor, states, actions):
    if config.policy == "gaussian":
        return make_gaussian(apply_mlp(actor, states), actor["log_std"]).log_prob(actions)
    return -(compute_action(actor, states) - actions).square().sum(-1)


def compute_filtered_bc_losses(config, before, after, loss_arguments):
    segments = loss_arguments["actor"][0]
    log_probs = compute_policy_log_probs(config, before["actor"], segments.observations, segments.actions)
    return {"actor": -config.cloning_weight * log_probs[segments.mask.bool()].mean()}


def compute_nudged_bc_losses(config, before, after, loss_arguments):
    batch = loss_arguments["value"][0]
    deviations = batch.actions - compute_action(before["actor"], batch.observations).detach()  # the initial RMSE is 1
    is_included = deviations.square().mean(-1).sqrt() < config.reach
    assert 0 < is_included.sum() < len(is_included)
    states = batch.observations[is_included]
    future_states = batch.future_observations[:, is_included]
    gains = (compute_value(before["value"], future_states) - compute_value(before["value"], states)).mean(0).detach()
    gains = gains / gains.square().mean().sqrt()
    directions, baseline = apply_mlp({"MLP_0": before["direction"]}, states).split(batch.actions.shape[-1], -1)
    targets = (gains[:, None] - baseline.detach()) * deviations[is_included]
    (segments,) = loss_arguments["actor"]
    is_valid = segments.mask.bool()
    return {
        "actor": mse_loss(compute_action(before["actor"], segments.observations[is_valid]), segments.actions[is_valid]),
        "value": mse_loss(compute_value(before["value"], states), batch.successful[is_included]),
        "direction": (directions - targets).square().sum(-1).mean() + mse_loss(baseline[:, 0], gains),
    }


def compute_cpl_losses(config, before, after, loss_arguments):
    pairs = loss_arguments["actor"][0]
    errors = (compute_action(before["actor"], pairs.observations) - pairs.actions).square().sum(-1)
    if loss_arguments["step"] < config.cloning_fraction * config.updates:
        return {"actor": errors[pairs.mask.bool()].mean()}
    losses = []
    for pair in range(config.segments):
        length = int(pairs.mask[:, pair].sum(-1).min())
        preferred, rejected = (-config.temperature * errors[side, pair, :length].sum() for side in (0, 1))
        losses.append(-torch.log(preferred.exp() / (preferred.exp() + (config.bias * rejected).exp())))
    return {"actor": torch.stack(losses).mean()}


def compute_preforl_losses(config, before, after, loss_arguments):
    segments, negatives, _ = loss_arguments["actor"]
    compute_log_probs = partial(compute_policy_log_probs, config, before["actor"])

    def compute_score(index, actions):
        log_probs = compute_log_probs(segments.observations[index], actions[index])[segments.mask[index].bool()]
        return config.temperature * sum(config.discount**time * term for time, term in enumerate(log_probs))

    terms = [
        -logsigmoid(compute_score(index, segments.actions) - config.bias * compute_score(index, negative))
        for negative in negatives
        for index in range(config.segments)
    ]
    is_valid = segments.mask.bool()
    cloning_loss = -compute_log_probs(segments.observations[is_valid], segments.actions[is_valid]).mean()
    return {"actor": torch.stack(terms).mean() + config.cloning_weight * cloning_loss}


def compute_iql_losses(config, before, after, loss_arguments):
    batch = loss_arguments["value"][0]
    q_values = compute_min_q(before["target_critics"], batch.observations, batch.actions)
    advantages = q_values - compute_value(before["value"], batch.observations)
    next_values = compute_value(before["value"], batch.next_observations)
    weights = (config.inverse_temperature * advantages.detach()).exp().clamp(max=config.max_weight)
    mean = compute_action(before["actor"], batch.observations)
    if config.policy == "gaussian":
        cloning_loss = -make_gaussian(mean, before["actor"]["log_std"]).log_prob(batch.actions)
    else:
        cloning_loss = (mean - batch.actions).square().sum(-1)
    return {
        "value": ((config.expectile - (advantages < 0).double()).abs() * advantages**2).mean(),
        "critics": td_loss(before["critics"], batch, next_values, config.discount),
        "actor": (weights * cloning_loss).mean(),
    }


def compute_target_actions(config, before, batch, noise):
    noise = (config.target_noise * noise).clamp(-config.noise_limit, config.noise_limit)
    return (compute_action(before["target_actor"], batch.next_observations) + noise).clamp(-1, 1)


def compute_td3_bc_losses(config, before, after, loss_arguments):
    _, batch, noise, _ = loss_arguments["critics"]
    target_actions = compute_target_actions(config, before, batch, noise)
    next_values = compute_min_q(before["target_critics"], batch.next_observations, target_actions)
    policy_actions = compute_action(before["actor"], batch.observations)
    q = compute_twin_q(after["critics"], batch.observations, policy_actions)[0]
    return {
        "critics": td_loss(before["critics"], batch, next_values, config.discount),
        "actor": -config.value_weight / q.abs().mean().detach() * q.mean() + mse_loss(policy_actions, batch.actions),
    }


def compute_rebrac_losses(config, before, after, loss_arguments):
    _, batch, noise, _ = loss_arguments["critics"]
    target_actions = compute_target_actions(config, before, batch, noise)
    penalty = torch.where(batch.has_next_action.bool(), (target_actions - batch.next_actions).square().sum(-1), 0)
    next_q = compute_min_q(before["target_critics"], batch.next_observations, target_actions)
    policy_actions = compute_action(before["actor"], batch.observations)
    q = compute_min_q(after["critics"], batch.observations, policy_actions)
    cloning_losses = (policy_actions - batch.actions).square().sum(-1)
    return {
        "critics": td_loss(before["critics"], batch, next_q - config.critic_penalty * penalty, config.discount),
        "actor": (config.actor_penalty * cloning_losses - q / q.abs().mean().detach()).mean(),
    }


def compute_cql_losses(config, before, after, loss_arguments):
    _, batch, noise, _ = loss_arguments["critics"]
    action_size = batch.actions.shape[-1]
    actor = before["actor"]

    def sample_actions(states, noise):
        mean, log_std = apply_mlp(actor, states).chunk(2, -1)
        policy = make_gaussian(mean, actor["Scalar_0"]["value"] * log_std + actor["Scalar_1"]["value"])
        pre_tanh = reparameterise(policy, noise)
        return pre_tanh.tanh(), policy.log_prob(pre_tanh) - tanh_log_det_jacobian(pre_tanh)

    policy_actions, log_probs = sample_actions(batch.observations, loss_arguments["actor"][2])
    log_temperature = before["log_temperature"]["value"]
    q_values = compute_min_q(before["critics"], batch.observations, policy_actions)
    losses = {
        "actor": (log_temperature.exp() * log_probs - q_values).mean(),
        "log_temperature": -(log_temperature * (log_probs - action_size).detach()).mean(),
    }
    next_actions, _ = sample_actions(batch.next_observations, noise.target)
    next_values = compute_min_q(before["target_critics"], batch.next_observations, next_actions)
    proposals = [(actions, math.log(0.5**action_size)) for actions in noise.uniform]
    proposals += [sample_actions(batch.observations, samples) for samples in noise.current_policy]
    proposals += [sample_actions(batch.next_observations, samples) for samples in noise.next_policy]
    assert len(proposals) == 3 * config.action_samples
    penalties = []
    for critic in before["critics"].values():
        terms = torch.stack(
            [compute_value(critic, batch.observations, actions) - log_q for actions, log_q in proposals]
        )
        gap = (terms.logsumexp(0) - compute_value(critic, batch.observations, batch.actions)).mean()
        if config.lagrange:
            gap = before["log_multiplier"]["value"].exp() * (gap - config.target_gap)
        penalties.append(config.penalty_weight * gap)
    if config.lagrange:
        losses["log_multiplier"] = -sum(penalties) / 2
    return losses | {"critics": td_loss(before["critics"], batch, next_values, config.discount) + sum(penalties)}


def compute_sac_losses(config, before, after, loss_arguments):
    _, batch, next_noise, _ = loss_arguments["critics"]
    log_temperature = before["log_temperature"]["value"]

    def sample_actions(states, noise):
        policy = make_gaussian(*apply_mlp(before["actor"], states).chunk(2, -1))
        pre_tanh = reparameterise(policy, noise)
        return pre_tanh.tanh(), policy.log_prob(pre_tanh) - tanh_log_det_jacobian(pre_tanh)

    next_actions, next_log_probs = sample_actions(batch.next_observations, next_noise)
    next_q = compute_min_q(before["target_critics"], batch.next_observations, next_actions)
    actions, log_probs = sample_actions(batch.observations, loss_arguments["actor"][2])
    assert not torch.equal(next_noise, loss_arguments["actor"][2])
    q_values = compute_min_q(after["critics"], batch.observations, actions)
    return {
        "critics": td_loss(before["critics"], batch, next_q - log_temperature.exp() * next_log_probs, config.discount),
        "actor": (log_temperature.exp() * log_probs - q_values).mean(),
        "log_temperature": -(log_temperature * (log_probs - actions.shape[-1]).detach()).mean(),
    }


def compute_fql_losses(config, before, after, loss_arguments):
    batch, flow_noise, times = loss_arguments["flow"]
    actor_noise, next_noise = loss_arguments["actor"][2], loss_arguments["critics"][2]
    states, apply_network = batch.observations, partial(apply_mlp, activation=partial(gelu, approximate="tanh"))

    def compute_q_values(critics, *inputs):
        return torch.stack([apply_network(critic, *inputs).squeeze(-1) for critic in critics.values()])

    flow_actions = actor_noise
    for time in np.arange(config.flow_steps) / config.flow_steps:
        velocities = apply_network(before["flow"], states, flow_actions, torch.full_like(times, time))
        flow_actions = flow_actions + velocities / config.flow_steps
    actions = apply_network(before["actor"], states, actor_noise)
    assert 0 < (actions.abs() > 1).sum() < actions.numel()
    q = compute_q_values(before["critics"], states, actions.clamp(-1, 1)).mean(0)
    q_loss = -q.mean() / (q.abs().mean().detach() if config.normalise_q else 1)
    next_actions = apply_network(before["actor"], batch.next_observations, next_noise).clamp(-1, 1)
    next_q = compute_q_values(before["target_critics"], batch.next_observations, next_actions)
    next_values = {"mean": next_q.mean(0), "min": next_q.amin(0)}[config.target_aggregation]
    targets = (batch.rewards + config.discount * batch.continues * next_values).detach()
    velocities = apply_network(before["flow"], states, flow_noise.lerp(batch.actions, times), times)
    return {
        "flow": mse_loss(velocities, batch.actions - flow_noise),
        "actor": q_loss + config.distillation_weight * mse_loss(actions, flow_actions.clamp(-1, 1).detach()),
        "critics": sum(mse_loss(q, targets) for q in compute_q_values(before["critics"], states, batch.actions)),
    }


def compute_chunked_bc_losses(config, before, after, loss_arguments):
    chunks, noise, _ = loss_arguments["actor"]
    is_valid = chunks.mask.bool()
    assert 0 < is_valid.sum() < is_valid.numel()
    outputs = compute_action(before["actor"], chunks.observations + config.observation_noise * noise)
    actions = torch.stack(outputs.chunk(config.chunk_length, -1), dim=1)
    return {"actor": mse_loss(actions[is_valid], chunks.actions[is_valid])}


def compute_cde_losses(config, before, after, loss_arguments):
    _, batch, initial_observations, _ = loss_arguments["value"]
    alpha = config.regularisation
    zeta = config.data_share
    action_size = batch.actions.shape[-1]
    value_offset, advantage_offset = before["value_offset"]["value"], before["advantage_offset"]["value"]

    def compute_ratio(advantages, offset):
        scaled = (advantages - offset) / alpha
        return torch.where(scaled < 0, scaled.clamp(max=0).exp(), scaled + 1)

    def compute_f_divergence(ratios):
        return torch.where(ratios < 1, ratios * ratios.log() - ratios + 1, (ratios - 1) ** 2 / 2)

    def compute_behaviour_policy(params):
        outputs = apply_mlp(params, batch.observations).unflatten(-1, (config.components, -1))
        return MixtureSameFamily(Categorical(logits=outputs[..., 0]), make_gaussian(*outputs[..., 1:].chunk(2, -1), -5))

    next_values = compute_value(before["value"], batch.next_observations)
    td_targets = batch.rewards + config.discount * batch.continues * next_values
    td_errors = td_targets - compute_value(before["value"], batch.observations)
    weights = compute_ratio(td_errors, value_offset)
    estimate = compute_value(before["advantage"], batch.observations, batch.actions)
    estimated_weights = compute_ratio(estimate, advantage_offset).detach()
    ood_advantages = torch.stack(
        [compute_value(before["advantage"], batch.observations, samples) for samples in loss_arguments["advantage"][2]]
    )
    excess = (ood_advantages - advantage_offset - alpha * math.log(config.unseen_ratio)).relu()
    losses = {
        "value": (1 - config.discount) * compute_value(before["value"], initial_observations).mean()
        + (weights * (td_errors - value_offset) - alpha * compute_f_divergence(weights)).mean(),
        "advantage": zeta * mse_loss(estimate, td_errors.detach()) + (1 - zeta) * excess.square().mean(),
        "value_offset": value_offset * (1 - weights.mean().detach()),
        "advantage_offset": advantage_offset * (1 - estimated_weights.mean()),
    }

    policy = make_gaussian(*apply_mlp(before["actor"], batch.observations).chunk(2, -1), -5)
    pre_tanh = reparameterise(policy, loss_arguments["actor"][3])
    if config.extraction == "projection":
        dataset_pre_tanh = batch.actions.atanh()
        old_behaviour = compute_behaviour_policy(before["behaviour"])
        new_behaviour = compute_behaviour_policy(after["behaviour"])
        log_likelihoods = old_behaviour.log_prob(dataset_pre_tanh) - tanh_log_det_jacobian(dataset_pre_tanh)
        losses["behaviour"] = -log_likelihoods.mean()
        policy_advantages = compute_value(after["advantage"], batch.observations, pre_tanh.tanh())
        log_ratios = compute_ratio(policy_advantages, after["advantage_offset"]["value"]).log()
        divergences = policy.log_prob(pre_tanh) - zeta * new_behaviour.log_prob(pre_tanh)
        extraction_losses = batch.successful * (divergences - log_ratios)
        entropy = -(policy.log_prob(pre_tanh) - tanh_log_det_jacobian(pre_tanh)).mean()
    else:
        extraction_losses = -estimated_weights * policy.log_prob(batch.actions)
        entropy = -policy.log_prob(pre_tanh).mean()
    log_temperature = before["log_temperature"]["value"]
    losses["actor"] = extraction_losses.mean() - log_temperature.exp() * entropy
    return losses | {"log_temperature": log_temperature * (entropy.detach() + action_size)}


def compute_on_policy_distribution(params, observations):
    return make_gaussian(apply_mlp(params, observations, activation=torch.tanh), params["log_std"])


def compute_ratios_and_advantages(policy, batch):
    advantages = (batch.advantages - batch.advantages.mean()) / batch.advantages.std(correction=0)
    return (policy.log_prob(batch.actions) - batch.log_probs).exp(), advantages


def ppo_loss(config, params, batch):
    policy = compute_on_policy_distribution(params, batch.observations)
    ratios, advantages = compute_ratios_and_advantages(policy, batch)
    clipped_ratios = torch.where(
        advantages > 0, ratios.clamp(max=1 + config.clip_range), ratios.clamp(min=1 - config.clip_range)
    )
    return -(clipped_ratios * advantages + config.entropy_weight * policy.entropy()).mean()


def compute_trpo_step(config, params, batch):
    """Return the step before the line search, computed from the explicit Hessian of the KL divergence."""
    leaves, tree = pytree.tree_flatten(params)
    old_params = torch.cat([leaf.flatten() for leaf in leaves])
    old_policy = compute_on_policy_distribution(params, batch.observations)

    def compute_policy(flat_params):
        chunks = [
            chunk.view_as(leaf)
            for chunk, leaf in zip(flat_params.split([leaf.numel() for leaf in leaves]), leaves, strict=True)
        ]
        return compute_on_policy_distribution(pytree.tree_unflatten(chunks, tree), batch.observations)

    def compute_objective(flat_params):
        policy = compute_policy(flat_params)
        ratios, advantages = compute_ratios_and_advantages(policy, batch)
        return (ratios * advantages + config.entropy_weight * policy.entropy()).mean()

    hessian = torch.autograd.functional.hessian(
        lambda flat_params: torch.distributions.kl_divergence(old_policy, compute_policy(flat_params)).mean(),
        old_params,
    )
    fisher = hessian + config.damping * torch.eye(len(old_params))
    direction = torch.linalg.solve(fisher, torch.autograd.functional.jacobian(compute_objective, old_params))
    return (direction * (2 * config.max_divergence / (direction @ fisher @ direction)).sqrt()).numpy()


def discriminator_loss(params, batch, entropy_weight):
    agent, reference = probabilities = apply_mlp(params, batch, activation=torch.tanh).sigmoid()
    loss = binary_cross_entropy(agent, torch.ones_like(agent))
    loss = loss + binary_cross_entropy(reference, torch.zeros_like(reference))
    return loss - entropy_weight * Bernoulli(probabilities).entropy().mean()
