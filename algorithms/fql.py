"""Flow Q-Learning (Park, Li and Levine, ICML 2025), with the losses and initialisation of the authors' code.

A flow v clones the data. A one-step policy mu(s, z) is distilled from it, and maximises Q. With z ~ N(0, I):

    L_flow = mean (v(s, (1 - t) z + t a, t) - (a - z))^2,   t ~ U(0, 1)
    L_policy = -mean Q(s, mu(s, z)) + distillation_weight mean (mu(s, z) - Euler(v, s, z))^2
    L_Q = mean (Q(s, a) - r - discount Q_target(s', mu(s', z)))^2

Q is the mean of two critics. All three losses use the networks from before the update. Evaluation samples z.

Departures.
- The default networks are 2x256, where the paper's are 4x512, and observations are standardised.
- For short runs, the flow and the policy have a decaying learning rate. The paper's is 3e-4 throughout.
- The default normalises the Q term by sg(mean |Q|), which the authors recommend for new tasks. With dense rewards on
  Adroit they use `normalise_q=false`, `target_aggregation=min` and weights of 3,000 to 30,000.
- The target critics move towards the updated critics. In the authors' code they lag by one update.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.losses import bellman_loss, bellman_targets
from sparsebench.blocks.networks import Body, ConditionalMLP, TwinCritics
from sparsebench.blocks.sampling import Batch, Transitions
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Metrics, Need, Normaliser, OfflineMethod, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, Weight, setting


class State(NamedTuple):
    actor: Learner
    flow: Learner
    critics: Learner
    target_critics: Network
    normalise: Normaliser


def flow_loss(flow: Network, batch: Batch, noise: jax.Array, times: jax.Array) -> tuple[jax.Array, Metrics]:
    velocities = flow(batch.observations, (1 - times) * noise + times * batch.actions, times)
    loss = jnp.mean((velocities - (batch.actions - noise)) ** 2)
    return loss, {"flow_loss": loss}


def integrate_flow(flow: Network, observations: jax.Array, noise: jax.Array, step_count: int) -> jax.Array:
    def take_euler_step(index: jax.Array, actions: jax.Array) -> jax.Array:
        return actions + flow(observations, actions, jnp.full((len(actions), 1), index / step_count)) / step_count

    return jax.lax.fori_loop(0, step_count, take_euler_step, noise).clip(-1, 1)


def actor_loss(actor: Network, state: State, batch: Batch, noise: jax.Array, config: FQL) -> tuple[jax.Array, Metrics]:
    actions = actor(batch.observations, noise)
    flow_actions = integrate_flow(state.flow, batch.observations, noise, config.flow_steps)
    distillation_loss = jnp.mean((actions - flow_actions) ** 2)
    q_values = state.critics(batch.observations, actions.clip(-1, 1)).mean(axis=0)
    q_scale = jax.lax.stop_gradient(jnp.abs(q_values).mean()) if config.normalise_q else 1
    loss = config.distillation_weight * distillation_loss - q_values.mean() / q_scale
    return loss, {"actor_loss": loss, "distillation_loss": distillation_loss}


def critic_loss(
    critics: Network, state: State, batch: Batch, noise: jax.Array, config: FQL
) -> tuple[jax.Array, Metrics]:
    next_actions = state.actor(batch.next_observations, noise).clip(-1, 1)
    next_q_values = state.target_critics(batch.next_observations, next_actions)
    next_values = next_q_values.min(axis=0) if config.target_aggregation == "min" else next_q_values.mean(axis=0)
    return bellman_loss(critics, batch, bellman_targets(batch, next_values, config.discount))


@dataclass(frozen=True)
class FQL(OfflineMethod):
    distillation_weight: Weight = setting(
        10.0,
        "weight of the distillation loss (alpha)",
        tasks={"adroit/*": 300.0},
        search=(0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0),
    )
    normalise_q: bool = setting(True, "divide the Q term by the mean absolute Q-value")
    target_aggregation: Literal["mean", "min"] = setting(
        "mean", "how the two target critics are combined", tasks={"adroit/*": "min"}
    )
    flow_steps: Count = setting(10, "Euler steps of the flow (M)")
    discount: Fraction = setting(0.99, "discount factor (gamma)")
    target_rate: Fraction = setting(0.005, "soft update (Polyak) rate of the target critics (tau)")
    hidden: Layers = setting((256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate of the critics")
    policy_learning_rate: Positive = setting(1e-3, "Adam learning rate of the flow and the one-step policy")
    anneal: bool = setting(True, "decay `policy_learning_rate` to 0 along a cosine")
    batch_size: Count = setting(256, "batch size, in transitions")

    def needs(self) -> tuple[Need, ...]:
        return ("rewards",)

    def prepare(self, dataset: Dataset) -> Transitions:
        return Transitions.of(dataset)

    def init(self, key: jax.Array, spec: Spec) -> State:
        actor_key, flow_key, critic_key = jax.random.split(key, 3)
        sizes = spec.observation_size, spec.action_size
        policy = ConditionalMLP(Body(self.hidden, "gelu", weights="glorot"), spec.action_size)
        critic_body = Body(self.hidden, "gelu", layer_norm=True, weights="glorot")
        actor, flow = Learner.create(policy, actor_key, *sizes), Learner.create(policy, flow_key, *sizes, 1)
        critics = Learner.create(TwinCritics(critic_body), critic_key, *sizes)
        return State(actor, flow, critics, critics.target(), spec.normalise)

    def update(self, state: State, data: Transitions, key: jax.Array, step: jax.Array) -> tuple[State, Metrics]:
        batch_key, noise_key, time_key = jax.random.split(key, 3)
        batch = data.sample(batch_key, self.batch_size, state.normalise)
        flow_noise, actor_noise, next_noise = jax.random.normal(noise_key, (3, *batch.actions.shape))
        times = jax.random.uniform(time_key, (self.batch_size, 1))

        rate = optax.cosine_decay_schedule(self.policy_learning_rate, self.updates, alpha=float(not self.anneal))(step)
        flow, flow_metrics = state.flow.descend(rate, flow_loss, batch, flow_noise, times)
        actor, actor_metrics = state.actor.descend(rate, actor_loss, state, batch, actor_noise, self)
        critics, critic_metrics = state.critics.descend(self.learning_rate, critic_loss, state, batch, next_noise, self)
        target_critics = state.target_critics.towards(critics, self.target_rate)
        metrics = flow_metrics | actor_metrics | critic_metrics
        return State(actor, flow, critics, target_critics, state.normalise), metrics

    def act_with_carry(
        self, state: State, carry: None, observation: jax.Array, key: jax.Array
    ) -> tuple[None, jax.Array]:
        noise = jax.random.normal(key, (state.actor.module.output_size,))
        return None, state.actor(state.normalise(observation), noise).clip(-1, 1)
