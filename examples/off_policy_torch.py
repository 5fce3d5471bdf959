"""An off-policy method in torch: DDPG (Lillicrap et al., 2016) with n-step returns and no target actor.

L_Q = mean (Q(s, a) - sum_{i < n} discount^i r_i - discount^n Q_target(s_n, policy(s_n)))^2
L_policy = -mean Q(s, policy(s))
"""

from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sparsebench.contract.method import Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, Weight, setting
from sparsebench.contract.torch_method import Metrics, State, TorchOffPolicyMethod


def create_mlp(*widths: int) -> nn.Sequential:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def compute_q(critic: nn.Module, observations: Tensor, actions: Tensor) -> Tensor:
    return critic(torch.cat([observations, actions], dim=-1)).squeeze(-1)


def descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward(inputs=optimiser.param_groups[0]["params"])
    optimiser.step()


@dataclass(frozen=True)
class Example(TorchOffPolicyMethod):
    return_steps: Count = setting(3, "steps of each n-step return (n)", search=(1, 3, 5))
    noise: Weight = setting(0.2, "standard deviation of the exploration noise", search=(0.1, 0.2, 0.4))
    discount: Fraction = setting(0.99, "discount factor (gamma)")
    target_rate: Fraction = setting(0.005, "soft update (Polyak) rate of the target critic")
    hidden: Layers = setting((256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate")
    batch_size: Count = setting(256, "batch size, in transitions")

    def init(self, spec: Spec) -> State:
        actor = create_mlp(spec.observation_size, *self.hidden, spec.action_size).append(nn.Tanh())
        critic = create_mlp(spec.observation_size + spec.action_size, *self.hidden, 1)
        return {
            "actor": actor,
            "critic": critic,
            "target_critic": deepcopy(critic),
            "actor_optimiser": torch.optim.Adam(actor.parameters(), self.learning_rate, fused=True),
            "critic_optimiser": torch.optim.Adam(critic.parameters(), self.learning_rate, fused=True),
        }

    def update(self, state: State, data: None, step: int, buffer: Any) -> Metrics:
        actor, critic, target_critic = state["actor"], state["critic"], state["target_critic"]
        batch = buffer.sample_n_step(self.batch_size, self.return_steps, self.discount)
        with torch.no_grad():
            next_values = compute_q(target_critic, batch.next_observations, actor(batch.next_observations))
            td_targets = batch.rewards + self.discount * batch.continues * next_values
        critic_loss = (compute_q(critic, batch.observations, batch.actions) - td_targets).square().mean()
        descend(state["critic_optimiser"], critic_loss)
        actor_loss = -compute_q(critic, batch.observations, actor(batch.observations)).mean()
        descend(state["actor_optimiser"], actor_loss)
        for target, parameter in zip(target_critic.parameters(), critic.parameters(), strict=True):
            target.data.lerp_(parameter.data, self.target_rate)
        return {"actor_loss": actor_loss, "critic_loss": critic_loss}

    def explore(self, state: State, observation: Tensor) -> Tensor:
        actions = state["actor"](observation)
        return actions + self.noise * torch.randn_like(actions)

    def act(self, state: State, observation: Tensor) -> Tensor:
        return state["actor"](observation)
