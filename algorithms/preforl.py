"""PREFORL: "Preference-based Policy Optimization from Sparse-reward Offline Dataset" (Qiu et al., ICLR 2026), with
the loss settings of its preprint (June 2025).

Segments of successful episodes are preferred to copies of themselves with degraded actions. There is no critic. Each
step of a copy is degraded with probability `degradation_probability`, and otherwise keeps its action.

    action degradation   a- = clip(a + N(0, noise^2), -1, 1)
    state degradation    a- = the action at the nearest of the 10 nearest states whose episode has a 10% lower return
    S = temperature * sum_t discount^t log policy(a_t | s_t)
    L = mean softplus(bias * S- - S+) - cloning_weight * mean log policy(a | s)

Where the preprint is silent.
- The Gaussian policy, the cloning term, the degradation probability and the gradient clipping are a third-party port's.
- The return that ranks a neighbour is its episode's. If no neighbour qualifies, a- = a. Distance is Euclidean between
  standardised observations. `state_rule=nearest_failure` is the rule in a summary of the ICLR version.
- A negative has its segment's states, as in that summary; the port samples its steps independently.

Departures.
- The default network and batch are smaller than the paper's 3x1024 units and 20 (Adroit) or 64 segments.
- With `ratio` n, a segment is contrasted with n noise samples and with the actions of n neighbours.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from msgspec import Meta

from sparsebench.blocks.distributions import compute_log_probs, get_mean_action
from sparsebench.blocks.encoders import Encoder, add_encoder
from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.losses import preference_loss
from sparsebench.blocks.neighbours import find_lower_return_neighbours, find_nearest_failures
from sparsebench.blocks.networks import Body, PolicyClass, create_actor
from sparsebench.blocks.sampling import ArrayLike, Segments, Trajectories
from sparsebench.contract.data import DataInfo, Dataset
from sparsebench.contract.method import Metrics, Need, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, Weight, setting

MAX_GRADIENT_NORM = 1000.0


class State(NamedTuple):
    actor: Learner
    normalise: Normaliser


class Data(NamedTuple):
    successes: Trajectories
    neighbours: ArrayLike | None  # step indices, (steps, ratio); None without state negatives


def build_negative_actions(data: Data, successes: Segments, key: jax.Array, config: PREFORL) -> jax.Array:
    """Return the degraded actions of each segment, of shape (negatives, segments, length, action size)."""
    noise_key, mask_key = jax.random.split(key)
    candidates = []
    if config.negatives != "state":
        noise = jax.random.normal(noise_key, (config.ratio, *successes.actions.shape))
        candidates.append(jnp.clip(successes.actions + config.noise * noise, -1, 1))
    if data.neighbours is not None:
        neighbour_steps = jnp.moveaxis(data.neighbours[successes.step_indices], -1, 0)
        candidates.append(data.successes.actions[neighbour_steps])
    degraded_actions = jnp.concatenate(candidates)
    is_degraded = jax.random.bernoulli(mask_key, config.degradation_probability, (*degraded_actions.shape[:-1], 1))
    return jnp.where(is_degraded, degraded_actions, successes.actions)


def policy_loss(
    actor: Network, successes: Segments, negatives: jax.Array, config: PREFORL
) -> tuple[jax.Array, Metrics]:
    policy = actor(successes.observations)  # one forward pass, since negatives share their segment's states
    log_probs = compute_log_probs(policy, jnp.concatenate([successes.actions[None], negatives]))
    weights = successes.mask * config.discount ** jnp.arange(successes.mask.shape[1])
    scores = config.temperature * jnp.sum(weights * log_probs, axis=-1)
    contrastive_loss = preference_loss(scores[0], scores[1:], config.bias)
    cloning_loss = -successes.masked_mean(log_probs[0])
    loss = contrastive_loss + config.cloning_weight * cloning_loss
    return loss, {"contrastive_loss": contrastive_loss, "cloning_loss": cloning_loss}


@dataclass(frozen=True)
class PREFORL(OfflineMethod):
    updates: Count = setting(15_000, "gradient updates per run")
    negatives: Literal["both", "action", "state"] = setting(
        "action", "degradation operators", tasks={"adroit/*": "both"}, search=("both", "action", "state")
    )
    state_rule: Literal["lower_return", "nearest_failure"] = setting(
        "lower_return", "source of state negatives; nearest_failure is the nearest failed state, at any distance"
    )
    ratio: Count = setting(1, "negatives of each type per successful segment", search=(1, 2, 4))
    degradation_probability: Fraction = setting(0.4, "probability that a step of a negative is degraded (P)")
    noise: Positive = setting(0.01, "standard deviation of action degradation (sigma)", search=(0.01, 0.02, 0.05))
    temperature: Positive = setting(0.1, "scale of a segment's score (alpha)")
    bias: Annotated[float, Meta(gt=0, le=1)] = setting(
        0.5, "weight of a negative's score (lambda)", tasks={"adroit/*": 0.25}, search=(0.1, 0.25, 0.5)
    )
    discount: Fraction = setting(1.0, "discount factor within a segment (gamma)")
    segments: Count = setting(8, "batch size, in successful segments (M)")
    segment_length: Count = setting(100, "steps per segment (k)", tasks={"adroit/*": 64}, search=(32, 64, 100))
    policy: PolicyClass = setting("gaussian", "policy class; a deterministic one has log policy = -|policy(s) - a|^2")
    cloning_weight: Weight = setting(0.5, "weight of a behaviour cloning loss on the successful segments")
    hidden: Layers = setting((256, 256), "hidden layer widths")
    encoder: Encoder = setting("convolutional", "trained encoder, on a task that observes images")
    learning_rate: Positive = setting(3e-4, "Adam learning rate")

    def needs(self) -> tuple[Need, ...]:
        return ("failures",) if (self.negatives, self.state_rule) == ("state", "nearest_failure") else ()

    def adapt(self, info: DataInfo) -> tuple[Self, str | None]:
        if (self.negatives, self.state_rule) == ("both", "nearest_failure") and not info.failed_episodes:
            return replace(self, negatives="action"), "action negatives only: the data has no failed episodes"
        return self, None

    def prepare(self, dataset: Dataset) -> Data:
        find_neighbours = find_lower_return_neighbours if self.state_rule == "lower_return" else find_nearest_failures
        neighbours = None if self.negatives == "action" else find_neighbours(dataset, self.ratio)
        return Data(Trajectories.of(dataset, dataset.successful), neighbours)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor = add_encoder(create_actor(self.policy, Body(self.hidden), spec.action_size), self.encoder, spec)
        return State(Learner.create(actor, key, spec.observation_size), spec.normalise)

    def update(self, state: State, data: Data, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        segment_key, noise_key = jax.random.split(key)
        successes = data.successes.sample_subsequences(segment_key, self.segments, self.segment_length, state.normalise)
        negatives = build_negative_actions(data, successes, noise_key, self)
        actor, metrics = state.actor.descend(
            self.learning_rate, policy_loss, successes, negatives, self, max_norm=MAX_GRADIENT_NORM
        )
        return state._replace(actor=actor), metrics

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return get_mean_action(state.actor(state.normalise(observation)))
