"""ReBRAC (Tarasov et al., NeurIPS 2023), with the settings of CORL: TD3 with actor and critic cloning penalties.

    a~ = target_policy(s') + clipped noise
    L_Q = mean (Q(s, a) - r - discount [min Q_target(s', a~) - critic_penalty |a~ - a'|^2])^2
    L_policy = mean [actor_penalty |policy(s) - a|^2 - Q / sg(mean |Q|)],   Q = min Q(s, policy(s))

a' is the dataset's next action, and sg is stop-gradient. Observations are not standardised.

Departures.
- An episode's last step has no a', and CORL drops it after a timeout. Here it is kept, without the critic's penalty,
  because it can hold the episode's only reward.
- The published penalties were tuned on dense rewards. With sparse rewards, the policy collapses unless `actor_penalty`
  is far higher.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.distributions import squared_distance
from sparsebench.blocks.learning import Learner, Network, update_periodically
from sparsebench.blocks.losses import add_target_policy_noise, bellman_loss, bellman_targets
from sparsebench.blocks.networks import Body, DeterministicActor, TwinCritics
from sparsebench.blocks.sampling import Batch, Transitions
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, Weight, setting

PENALTIES = {  # (actor_penalty, critic_penalty)
    "adroit/pen-human": (0.1, 0.5),
    "adroit/pen-cloned": (0.05, 0.5),
    "adroit/pen-expert": (0.01, 0.01),
    "adroit/door-human": (0.1, 0.1),
    "adroit/door-cloned": (0.01, 0.1),
    "adroit/door-expert": (0.05, 0.01),
    "adroit/hammer-human": (0.01, 0.5),
    "adroit/hammer-cloned": (0.1, 0.5),
    "adroit/hammer-expert": (0.01, 0.01),
    "adroit/relocate-human": (0.1, 0.01),
    "adroit/relocate-cloned": (0.1, 0.01),
    "adroit/relocate-expert": (0.05, 0.01),
    "mujoco/halfcheetah-medium": (0.001, 0.01),
    "mujoco/halfcheetah-medium-expert": (0.01, 0.1),
    "mujoco/hopper-medium": (0.01, 0.01),
    "mujoco/hopper-medium-expert": (0.1, 0.01),
    "mujoco/walker2d-medium": (0.05, 0.1),
    "mujoco/walker2d-medium-expert": (0.01, 0.01),
    "maze2d/*": (0.003, 0.001),
}


class State(NamedTuple):
    actor: Learner
    critics: Learner
    target_actor: Network
    target_critics: Network


def critic_loss(
    critics: Network, state: State, batch: Batch, noise: jax.Array, config: ReBRAC
) -> tuple[jax.Array, Metrics]:
    target_actions = state.target_actor(batch.next_observations)
    target_actions = add_target_policy_noise(target_actions, config.target_noise * noise, config.noise_limit)
    penalty = config.critic_penalty * batch.has_next_action * squared_distance(target_actions, batch.next_actions)
    next_values = state.target_critics(batch.next_observations, target_actions).min(axis=0) - penalty
    return bellman_loss(critics, batch, bellman_targets(batch, next_values, config.discount))


def actor_loss(actor: Network, critics: Network, batch: Batch, config: ReBRAC) -> tuple[jax.Array, Metrics]:
    actions = actor(batch.observations)
    q_values = critics(batch.observations, actions).min(axis=0)
    cloning_loss = squared_distance(actions, batch.actions).mean()
    loss = config.actor_penalty * cloning_loss - q_values.mean() / jax.lax.stop_gradient(jnp.abs(q_values).mean())
    return loss, {"actor_loss": loss, "cloning_loss": cloning_loss}


@dataclass(frozen=True)
class ReBRAC(OfflineMethod):
    actor_penalty: Weight = setting(
        0.01,
        "behaviour cloning coefficient in the actor's loss (beta_1)",
        tasks={"adroit/*": 10.0, "mujoco/*": 10.0, "maze2d/*": 1.0},
        dense={task: penalty for task, (penalty, _) in PENALTIES.items()},
        search=(0.01, 0.1, 1.0, 10.0),
    )
    critic_penalty: Weight = setting(
        0.01,
        "behaviour cloning coefficient in the TD target, in reward units (beta_2)",
        tasks={task: penalty for task, (_, penalty) in PENALTIES.items()},
        search=(0.0, 0.001, 0.01, 0.1),
    )
    target_noise: Weight = setting(0.2, "standard deviation of the target policy noise (sigma in TD3)")
    noise_limit: Weight = setting(0.5, "clipping limit of the target policy noise (c in TD3)")
    actor_period: Count = setting(2, "policy delay: critic updates per actor and target update (d in TD3)")
    discount: Fraction = setting(0.99, "discount factor (gamma)")
    target_rate: Fraction = setting(0.005, "soft update (Polyak) rate of the target networks (tau)")
    hidden: Layers = setting((256, 256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate", tasks={"mujoco/*": 1e-3})
    batch_size: Count = setting(256, "batch size, in transitions", tasks={"mujoco/*": 1024})

    def needs(self) -> tuple[Need, ...]:
        return ("rewards",)

    def prepare(self, dataset: Dataset) -> Transitions:
        return Transitions.of(dataset)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor_key, critic_key = jax.random.split(key)
        actor_body = Body(self.hidden, hidden_bias=0.1, head_scale=1e-3)
        critic_body = Body(self.hidden, hidden_bias=0.1, head_scale=3e-3, layer_norm=True)
        actor = Learner.create(DeterministicActor(actor_body, spec.action_size), actor_key, spec.observation_size)
        critics = Learner.create(TwinCritics(critic_body), critic_key, spec.observation_size, spec.action_size)
        return State(actor, critics, actor.target(), critics.target())

    def update(self, state: State, data: Transitions, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        batch_key, noise_key = jax.random.split(key)
        batch = data.sample(batch_key, self.batch_size)
        noise = jax.random.normal(noise_key, batch.actions.shape)
        critics, critic_metrics = state.critics.descend(self.learning_rate, critic_loss, state, batch, noise, self)

        def update_actor(state: State) -> tuple[State, Metrics]:
            actor, metrics = state.actor.descend(self.learning_rate, actor_loss, critics, batch, self)
            target_actor = state.target_actor.towards(actor, self.target_rate)
            target_critics = state.target_critics.towards(critics, self.target_rate)
            return State(actor, critics, target_actor, target_critics), metrics

        state = state._replace(critics=critics)
        state, actor_metrics = update_periodically(self.actor_period, step, update_actor, state)
        return state, critic_metrics | actor_metrics

    def act(self, state: State, observation: jax.Array) -> jax.Array:
        return state.actor(observation)
