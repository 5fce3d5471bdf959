"""The base classes of methods, and the types of their hooks' arguments."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

import jax
import numpy as np
from flax import struct
from msgspec import Meta

from sparsebench.contract.data import DataInfo, Dataset
from sparsebench.contract.settings import Count, setting
from sparsebench.errors import SparsebenchError

Metrics = dict[str, jax.Array]
EnvironmentCount = Annotated[int, Meta(ge=1, le=1024)]
# The first three are requirements on the task's dataset. With "random failures", `prepare` gets failed episodes of a
# uniformly random policy instead of that dataset.
Need = Literal["rewards", "failures", "demonstrations", "random failures"]
# The divisor of a feature that is constant in the dataset. Training cannot learn its effect, so any other value at
# evaluation must also normalise to about 0. It is finite because a state with an infinite value counts as diverged.
CONSTANT_FEATURE_SCALE = 1e9
PENDULUM_TASKS = ("control/pendulum", "withheld/pendulum")


class Normaliser(NamedTuple):
    """Standardises observations. Keep it in the method's state, so that checkpoints include it."""

    mean: jax.Array
    scale: jax.Array

    @classmethod
    def of(cls, dataset: Dataset) -> Normaliser:
        std = dataset.observation_std
        return cls(dataset.observation_mean, np.where(std > 0, std + 1e-3, CONSTANT_FEATURE_SCALE))  # type: ignore[arg-type]

    def __call__(self, observations: jax.Array) -> jax.Array:
        return (observations - self.mean) / self.scale


class Spec(struct.PyTreeNode):
    """The properties of the task and its dataset that `init` receives."""

    normalise: Normaliser  # from the dataset's statistics; the identity if there is no dataset
    observation_size: int = struct.field(pytree_node=False)
    action_size: int = struct.field(pytree_node=False)
    # (height, width, channels), if an observation is a flattened image
    image_shape: tuple[int, ...] | None = struct.field(pytree_node=False, default=None)


class Rollout(NamedTuple):
    """On-policy transitions of shape (steps, environments, ...). No transition spans two episodes."""

    observations: jax.Array
    actions: jax.Array  # as returned by `explore`, before they were clipped for the simulator
    rewards: jax.Array
    next_observations: jax.Array  # at the end of an episode, its final observation, not the one after the reset
    terminated: jax.Array  # 1 at a terminal state, so values are not bootstrapped
    ended: jax.Array  # 1 at a termination or a truncation: the next row belongs to another episode


@dataclass(frozen=True)
class Method(ABC):
    """A frozen dataclass of hyperparameters, and the hooks that the training loop calls.

    Derive from `OfflineMethod`, `OnPolicyMethod` or `OffPolicyMethod`. Actions lie in [-1, 1] on every task. All hooks
    except `needs`, `adapt` and `prepare` are compiled, so they must be pure.
    """

    library: ClassVar[Literal["jax", "torch"]] = "jax"

    if TYPE_CHECKING:

        @property
        def updates(self) -> int: ...

    def needs(self) -> tuple[Need, ...]:
        """Return the method's data requirements. It is not applicable to a dataset that does not meet them."""
        return ()

    def adapt(self, info: DataInfo) -> tuple[Self, str | None]:
        """Return the settings to use on this dataset and, if they differ from `self`, a note for the record."""
        return self, None

    def prepare(self, dataset: Dataset) -> Any:
        """Return a pytree of the arrays that `update` samples from. All seeds share it."""
        return None

    @abstractmethod
    def init(self, key: jax.Array, spec: Spec) -> Any:
        """Return the initial state: a pytree of everything that training changes or that `act` reads."""

    def act(self, state: Any, observation: jax.Array) -> jax.Array:
        """Return the deterministic evaluation actions for a batch of unnormalised observations."""
        raise NotImplementedError

    def init_carry(self, state: Any, key: jax.Array) -> Any:
        """Return the carry at the start of an episode: a pytree of what `act_with_carry` keeps between steps."""
        return None

    def act_with_carry(self, state: Any, carry: Any, observation: jax.Array, key: jax.Array) -> tuple[Any, jax.Array]:
        """Return the next carry and the evaluation action, for one unnormalised observation without a batch axis.

        Define it instead of `act` if the policy has memory or samples its actions.
        """
        raise NotImplementedError


def find_acting_hooks(method_class: type[Method]) -> list[str]:
    """Return which of `act` and `act_with_carry` are defined by the most derived class that defines either."""
    for base in method_class.__mro__:
        hooks = [name for name in ("act", "act_with_carry") if name in vars(base)]
        if hooks and not base.__module__.startswith("sparsebench.contract."):
            return hooks
    return []


def has_carry(method: Method) -> bool:
    return find_acting_hooks(type(method)) == ["act_with_carry"]


@dataclass(frozen=True)
class OfflineMethod(Method):
    """A method that trains only on the task's dataset."""

    updates: Count = setting(20_000, "gradient updates per run")

    @abstractmethod
    def update(self, state: Any, data: Any, key: jax.Array, step: jax.Array) -> tuple[Any, Metrics]:
        """Sample a batch and train on it. Return the new state and scalar metrics. `step` counts from 0."""


@dataclass(frozen=True)
class OnlineMethod(Method):
    """A method that trains in the simulator. It receives a dataset only if `needs` returns a requirement."""

    if TYPE_CHECKING:  # each subclass declares these settings with its own defaults
        steps: int = 0
        environments: int = 0

    @abstractmethod
    def explore(self, state: Any, observation: jax.Array, key: jax.Array) -> jax.Array:
        """Return the exploration actions for a batch of unnormalised observations."""

    @abstractmethod
    def count_steps(self, update_count: int) -> int:
        """Return the number of environment steps that have been taken after `update_count` updates."""


@dataclass(frozen=True)
class OnPolicyMethod(OnlineMethod):
    """A method that trains on each of its rollouts once."""

    steps: Count = setting(
        1_000_000,
        "environment steps per run, rounded up to whole rollouts",
        tasks=dict.fromkeys(PENDULUM_TASKS, 200_000),
    )
    environments: EnvironmentCount = setting(8, "number of parallel environments (N in PPO)")
    rollout_steps: Count = setting(256, "rollout length: steps per environment per update (T in PPO)")

    @property
    def updates(self) -> int:
        return math.ceil(self.steps / (self.environments * self.rollout_steps))

    def count_steps(self, update_count: int) -> int:
        return update_count * self.environments * self.rollout_steps

    @abstractmethod
    def update(self, state: Any, data: Any, key: jax.Array, step: jax.Array, rollout: Rollout) -> tuple[Any, Metrics]:
        """Train on `rollout`, collected with `state`. Return the new state and scalar metrics. `step` counts from 0."""


@dataclass(frozen=True)
class OffPolicyMethod(OnlineMethod):
    """A method that trains on a replay buffer, which the runner fills and stores.

    After a warm-up with random actions, one step in every environment alternates with `gradient_steps` updates.
    """

    steps: Count = setting(
        1_000_000, "environment steps per run, including the warm-up", tasks=dict.fromkeys(PENDULUM_TASKS, 20_000)
    )
    environments: EnvironmentCount = setting(1, "number of parallel environments")
    gradient_steps: Count = setting(1, "updates after each step of all environments")
    warmup_steps: Annotated[int, Meta(ge=0)] = setting(
        5_000,
        "environment steps with uniformly random actions before training",
        tasks=dict.fromkeys(PENDULUM_TASKS, 1_000),
    )
    buffer_size: Count = setting(1_000_000, "capacity of the replay buffer, in transitions")

    def __post_init__(self) -> None:
        if self.steps <= self.warmup_steps:
            raise SparsebenchError(f"steps must exceed warmup_steps; got {self.steps} and {self.warmup_steps}")

    @property
    def updates(self) -> int:
        return math.ceil((self.steps - self.warmup_steps) / self.environments) * self.gradient_steps

    def count_steps(self, update_count: int) -> int:
        vector_steps = math.ceil(self.warmup_steps / self.environments) + math.ceil(update_count / self.gradient_steps)
        return vector_steps * self.environments

    @abstractmethod
    def update(self, state: Any, data: Any, key: jax.Array, step: jax.Array, buffer: Any) -> tuple[Any, Metrics]:
        """Train on a batch from `buffer`, a `blocks.replay.ReplayBuffer`. Return the new state and scalar metrics."""
