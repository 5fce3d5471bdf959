"""An offline method in torch: behaviour cloning with a lower weight on failed episodes.

L = mean w |policy(s) - a|^2,   w = 1 in a successful episode, else failure_weight
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sparsebench.blocks.sampling import Transitions
from sparsebench.blocks.tensors import sampler
from sparsebench.contract.data import Dataset
from sparsebench.contract.method import Need, Normaliser, Spec
from sparsebench.contract.settings import Count, Fraction, Layers, Positive, setting
from sparsebench.contract.torch_method import Metrics, State, TorchOfflineMethod


@dataclass(frozen=True)
class Example(TorchOfflineMethod):
    failure_weight: Fraction = setting(0.0, "loss weight of failed episodes (w)", search=(0.0, 0.1, 0.3))
    hidden: Layers = setting((256, 256), "hidden layer widths")
    learning_rate: Positive = setting(3e-4, "Adam learning rate", search=(1e-4, 3e-4, 1e-3))
    batch_size: Count = setting(256, "batch size, in transitions")

    def needs(self) -> tuple[Need, ...]:
        return ("rewards",)  # `Transitions` reads the dataset's rewards

    def prepare(self, dataset: Dataset) -> Callable[[], Any]:
        return sampler(Transitions.of(dataset).sample, self.batch_size, Normaliser.of(dataset))

    def init(self, spec: Spec) -> State:
        widths = spec.observation_size, *self.hidden
        layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
        actor = nn.Sequential(*layers, nn.Linear(widths[-1], spec.action_size), nn.Tanh())
        optimiser = torch.optim.Adam(actor.parameters(), self.learning_rate, fused=True)
        return {"actor": actor, "optimiser": optimiser, "normalise": spec.normalise}

    def update(self, state: State, data: Callable[[], Any], step: int) -> Metrics:
        batch = data()
        weights = torch.where(batch.successful > 0, 1, self.failure_weight)
        loss = torch.mean(weights * (state["actor"](batch.observations) - batch.actions).square().sum(-1))
        state["optimiser"].zero_grad()
        loss.backward()
        state["optimiser"].step()
        return {"actor_loss": loss}

    def act(self, state: State, observation: Tensor) -> Tensor:
        return state["actor"](state["normalise"](observation))
