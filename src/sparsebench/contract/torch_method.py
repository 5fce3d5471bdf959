"""The base classes of methods written in torch.

Hooks take no keys, because the training backend seeds torch's global generator before each call. The state is a dict
of modules, optimisers, schedulers and tensors, modified in place. Anything stored elsewhere is lost when a run resumes.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from sparsebench.contract.method import Method, OfflineMethod, OffPolicyMethod, OnPolicyMethod, Rollout, Spec

State = dict[str, Any]
Metrics = dict[str, Any]  # numbers or scalar tensors


class _TorchHooks(Method):
    """The torch signatures of the hooks that all methods have. It declares no settings."""

    library: ClassVar[Literal["jax", "torch"]] = "torch"

    @abstractmethod
    def init(self, spec: Spec) -> State: ...

    def act(self, state: State, observation: Tensor) -> Tensor:
        raise NotImplementedError

    def init_carry(self, state: State) -> Any:
        return None

    def act_with_carry(self, state: State, carry: Any, observation: Tensor) -> tuple[Any, Tensor]:
        raise NotImplementedError


@dataclass(frozen=True)
class TorchOfflineMethod(_TorchHooks, OfflineMethod):
    @abstractmethod
    def update(self, state: State, data: Any, step: int) -> Metrics: ...


@dataclass(frozen=True)
class TorchOnPolicyMethod(_TorchHooks, OnPolicyMethod):
    @abstractmethod
    def update(self, state: State, data: Any, step: int, rollout: Rollout) -> Metrics: ...

    @abstractmethod
    def explore(self, state: State, observation: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class TorchOffPolicyMethod(_TorchHooks, OffPolicyMethod):
    @abstractmethod
    def update(self, state: State, data: Any, step: int, buffer: Any) -> Metrics:
        """`buffer` is a `blocks.tensors.TensorSampler` of the replay buffer."""

    @abstractmethod
    def explore(self, state: State, observation: Tensor) -> Tensor: ...
