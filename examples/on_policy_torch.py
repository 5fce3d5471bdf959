"""An on-policy method in torch: REINFORCE (Williams, 1992).

L = -mean G log policy(a | s),   G = the discounted return to the end of the episode or rollout, standardised
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from sparsebench.contract.method import Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, setting
from sparsebench.contract.torch_method import Metrics, State, TorchOnPolicyMethod


def compute_policy(state: State, observations: Tensor) -> Normal:
    return Normal(state["actor"](observations), state["log_std"].exp())


@dataclass(frozen=True)
class Example(TorchOnPolicyMethod):
    rollout_steps: Count = setting(32, "rollout length: steps per environment per update")
    discount: Fraction = setting(0.95, "discount factor (gamma)", search=(0.9, 0.95, 0.99))
    hidden: Layers = setting((64, 64), "hidden layer widths")
    learning_rate: Positive = setting(1e-3, "Adam learning rate", search=(3e-4, 1e-3, 3e-3))

    def init(self, spec: Spec) -> State:
        widths = spec.observation_size, *self.hidden
        layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.Tanh())]
        actor = nn.Sequential(*layers, nn.Linear(widths[-1], spec.action_size))
        log_std = nn.Parameter(torch.full((spec.action_size,), -0.5))
        optimiser = torch.optim.Adam([*actor.parameters(), log_std], self.learning_rate)
        return {"actor": actor, "log_std": log_std, "optimiser": optimiser}

    def update(self, state: State, data: None, step: int, rollout: Any) -> Metrics:
        returns = rollout.rewards.clone()
        for index in reversed(range(len(returns) - 1)):
            returns[index] += self.discount * (1 - rollout.ended[index]) * returns[index + 1]
        returns = (returns - returns.mean()) / (returns.std() + 1e-8)
        loss = -torch.mean(returns * compute_policy(state, rollout.observations).log_prob(rollout.actions).sum(-1))
        state["optimiser"].zero_grad()
        loss.backward()
        state["optimiser"].step()
        return {"actor_loss": loss, "reward": rollout.rewards.mean()}

    def explore(self, state: State, observation: Tensor) -> Tensor:
        return compute_policy(state, observation).sample()

    def act(self, state: State, observation: Tensor) -> Tensor:
        return compute_policy(state, observation).mean.clip(-1, 1)
