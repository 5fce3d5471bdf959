"""The base of PPO and TRPO: a Gaussian actor, a critic fitted to GAE returns, and their normalisers."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from sparsebench.blocks.advantages import compute_gae
from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.networks import Body, GaussianActor, Value
from sparsebench.blocks.normalisation import ReturnNormaliser, RunningMeanStd
from sparsebench.blocks.sampling import flatten_time_axis, make_minibatches
from sparsebench.contract.method import PENDULUM_TASKS, Metrics, OnPolicyMethod, Rollout, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, Weight, setting


class Critic(NamedTuple):
    value: Learner  # predicts returns of the normalised rewards
    return_normaliser: ReturnNormaliser


class Agent(NamedTuple):
    actor: Learner
    critic: Critic
    normalise: RunningMeanStd  # of the observations


class AgentState(NamedTuple):
    agent: Agent


class PolicyBatch(NamedTuple):
    """The input of a policy step, with one row per step of a rollout."""

    observations: jax.Array  # standardised
    actions: jax.Array
    log_probs: jax.Array  # under the policy that collected the rollout
    advantages: jax.Array


def value_loss(value: Network, batch: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Metrics]:
    observations, returns = batch
    loss = jnp.mean((value(observations) - returns) ** 2)
    return loss, {"value_loss": loss}


@dataclass(frozen=True)
class ActorCritic(OnPolicyMethod):
    """An on-policy actor-critic whose policy step, `update_actor`, is defined by a subclass.

    To shape rewards, override `update` and pass the modified rollout to `learn`. To add state, also override `init`;
    the state must keep the field `agent`.
    """

    discount: Fraction = setting(0.99, "discount factor (gamma)", tasks=dict.fromkeys(PENDULUM_TASKS, 0.9))
    trace_decay: Fraction = setting(0.95, "GAE parameter (lambda)")
    entropy_weight: Weight = setting(0.0, "entropy coefficient", search=(0.0, 0.001, 0.01))
    hidden: Layers = setting((64, 64), "hidden layer widths of the actor and the critic")
    activation: Literal["tanh", "relu"] = setting("tanh", "activation function of the actor and the critic")
    initial_log_std: float = setting(0.0, "initial log standard deviation of the policy", search=(-1.0, 0.0))
    normalise_observations: bool = setting(True, "standardise observations by their running mean and variance")
    normalise_rewards: bool = setting(True, "divide rewards by the running standard deviation of discounted returns")
    epochs: Count = setting(10, "epochs of Adam per rollout (K in PPO)")
    max_gradient_norm: Positive = setting(0.5, "gradient clipping threshold on each network's global norm")

    if TYPE_CHECKING:  # each subclass declares these settings with its own defaults
        learning_rate: float = 0
        anneal: bool = False
        batch_size: int = 0

    @abstractmethod
    def update_actor(
        self, actor: Learner, batch: PolicyBatch, key: jax.Array, step: jax.Array
    ) -> tuple[Learner, Metrics]:
        """Apply the policy step to `actor`. `batch` holds the whole rollout."""

    def _make_body(self, head_scale: float) -> Body:
        return Body(self.hidden, self.activation, weights="orthogonal", head_scale=head_scale)

    def create_critic(self, key: jax.Array, spec: Spec) -> Critic:
        value = Learner.create(Value(self._make_body(head_scale=1.0)), key, spec.observation_size)
        return Critic(value, ReturnNormaliser.create(self.environments))

    def create_agent(self, key: jax.Array, spec: Spec) -> Agent:
        actor_key, critic_key = jax.random.split(key)
        body = self._make_body(head_scale=0.01)
        module = GaussianActor(body, spec.action_size, tanh_mean=False, initial_log_std=self.initial_log_std)
        actor = Learner.create(module, actor_key, spec.observation_size)
        return Agent(actor, self.create_critic(critic_key, spec), RunningMeanStd.create(spec.observation_size))

    def apply_linear_decay(self, initial_value: float, step: jax.Array) -> jax.Array | float:
        """Return `initial_value`, decayed linearly to 0 over the run if `anneal` is set."""
        return initial_value * (1 - step / self.updates) if self.anneal else initial_value

    def update_critic(
        self, critic: Critic, normalise: RunningMeanStd, rollout: Rollout, key: jax.Array, step: jax.Array
    ) -> tuple[Critic, jax.Array, Metrics]:
        """Fit `critic` to GAE returns.

        Return the updated critic, unnormalised advantages computed before the update, and metrics.
        """
        return_normaliser = critic.return_normaliser
        reward_scale = jnp.ones(())
        if self.normalise_rewards:
            return_normaliser = return_normaliser.update(rollout, self.discount)
            reward_scale = return_normaliser.statistics.std
            rollout = rollout._replace(rewards=return_normaliser(rollout.rewards))
        observations = normalise(rollout.observations)
        values = critic.value(observations)
        next_values = critic.value(normalise(rollout.next_observations))
        advantages = compute_gae(rollout, values, next_values, self.discount, self.trace_decay)

        samples = flatten_time_axis(observations), flatten_time_axis(values + advantages)
        minibatches = make_minibatches(key, samples, self.batch_size, self.epochs)
        learning_rate = self.apply_linear_decay(self.learning_rate, step)
        value, metrics = critic.value.fit(learning_rate, value_loss, minibatches, max_norm=self.max_gradient_norm)
        return Critic(value, return_normaliser), reward_scale * advantages, metrics

    def learn(self, agent: Agent, rollout: Rollout, key: jax.Array, step: jax.Array) -> tuple[Agent, Metrics]:
        """Update the critic and the actor on `rollout.rewards`.

        The observation normaliser is updated last, so that both networks get the inputs that the policy acted on.
        """
        critic_key, actor_key = jax.random.split(key)
        critic, advantages, metrics = self.update_critic(agent.critic, agent.normalise, rollout, critic_key, step)
        observations = agent.normalise(flatten_time_axis(rollout.observations))
        actions = flatten_time_axis(rollout.actions)
        policy = agent.actor(observations)
        batch = PolicyBatch(observations, actions, policy.log_prob(actions), flatten_time_axis(advantages))
        actor, actor_metrics = self.update_actor(agent.actor, batch, actor_key, step)
        normalise = agent.normalise.update(rollout.observations) if self.normalise_observations else agent.normalise
        metrics |= actor_metrics | {"entropy": policy.entropy(), "learned_reward": rollout.rewards.mean()}
        return Agent(actor, critic, normalise), metrics

    def init(self, key: jax.Array, spec: Spec) -> Any:
        return AgentState(self.create_agent(key, spec))

    def update(self, state: Any, data: Any, key: jax.Array, step: jax.Array, rollout: Rollout) -> tuple[Any, Metrics]:
        agent, metrics = self.learn(state.agent, rollout, key, step)
        return AgentState(agent), metrics

    def explore(self, state: Any, observation: jax.Array, key: jax.Array) -> jax.Array:
        policy = state.agent.actor(state.agent.normalise(observation))
        actions, _ = policy.sample(jax.random.normal(key, policy.mean.shape))
        return actions

    def act(self, state: Any, observation: jax.Array) -> jax.Array:
        return state.agent.actor(state.agent.normalise(observation)).mean.clip(-1, 1)
