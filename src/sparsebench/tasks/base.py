"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self

import numpy as np

from sparsebench.contract.data import Array, DataInfo, Episode, RawDataset, Source
from sparsebench.tasks.rendering import Camera
from sparsebench.tasks.simulators import SequentialBatch, Simulator, SimulatorBatch

# The procedures by which `data/bundled.py` builds a dataset.
BundledRecipe = Literal["maze_controller", "scripted_expert", "policy_rollouts", "random_actions", "probe_controller"]
# The `metadata` of a dataclass field that is not part of a task's protocol.
NOT_PROTOCOL = {"protocol": False}


@dataclass(frozen=True)
class Task(ABC):
    """A simulator with its sparse reward, success rule and score, which both label datasets and score evaluations.

    Records store its protocol, which is its dataclass fields. Other metadata is a class variable or a property.
    """

    name: str
    environment: str
    horizon: int
    observation_size: int
    action_size: int
    action_limit: float = 1.0
    version: int = 1  # increment when a rule changes, so that no earlier record is reused

    metric: ClassVar[str] = "success rate, %"
    # Whether offline methods can read rewards from its datasets.
    has_rewards: ClassVar[bool] = True
    # Whether its rules depend on a dataset, even for a method that does not train on one.
    requires_dataset: ClassVar[bool] = False
    # Whether `data/rebuilt.py` has a recipe for it.
    has_rebuilt_data: ClassVar[bool] = False
    # Whether the first success ends an episode in evaluation and in datasets. It never does in on-policy training.
    terminate_on_success: ClassVar[bool] = False
    # The dtype of the simulator's observations, before `encode`.
    raw_observation_dtype: ClassVar[type[Any]] = np.float32
    # The number of episodes that are stepped together. It is lower where a simulator is slow to create.
    environment_count: ClassVar[int] = 16

    @property
    def uses_mujoco(self) -> bool:
        """Whether its results depend on the MuJoCo version."""
        return True

    @property
    def action_bounds(self) -> tuple[Any, Any]:
        """The lowest and the highest action: two floats, or two float32 vectors if these are not ±`action_limit`."""
        return -self.action_limit, self.action_limit

    @property
    def reference_scores(self) -> tuple[float, float]:
        """The scores that are normalised to 0 and 100, which make tasks comparable."""
        return 0.0, 100.0

    @property
    def reference_returns(self) -> tuple[float, float] | None:
        """The dense returns that are normalised to 0 and 100, if tables show that return beside the score."""
        return None

    @property
    def sources(self) -> tuple[Source, ...]:
        """The available data sources. The first is the default."""
        sources: list[Source] = []
        if self.bundled_recipe:
            sources.append("bundled")
        if self.minari_dataset_id or self.d4rl_file_name:
            sources.append("official")
        if self.has_rebuilt_data:
            sources.append("rebuilt")
        return tuple(sources) or ("custom",)

    @property
    def bundled_recipe(self) -> BundledRecipe | None:
        """The procedure that builds its bundled dataset, if it has one."""
        return "policy_rollouts" if self.behaviour_policy_steps else None

    @property
    def behaviour_policy_steps(self) -> dict[str, int]:
        """The files in `policies/` that generate its bundled dataset, by stem, each with its number of steps."""
        return {}

    @property
    def minari_dataset_id(self) -> str | None:
        """The id of its official dataset, if Minari hosts it."""
        return None

    @property
    def d4rl_file_name(self) -> str | None:
        """The file name of its official dataset, if D4RL hosts it."""
        return None

    @property
    def demonstration_task(self) -> str | None:
        """For a task with cloned data, the name of the task whose dataset holds the demonstrations."""
        return None

    @property
    def state_task(self) -> Task:
        """The equivalent task that observes the simulator's state. Only a task with image observations differs."""
        return self

    @property
    def raw_observation_shape(self) -> tuple[int, ...]:
        """The shape of the simulator's observations, before `encode`."""
        return (self.observation_size,)

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """The height, width and channel count, if a method observes flattened uint8 images."""
        return None

    @property
    def observation_keys(self) -> tuple[str, ...]:
        """The keys of a dictionary observation that are concatenated, in order."""
        return ()

    @property
    def success_key(self) -> str:
        """The key of the simulator's success flag in a dataset's infos."""
        return "success"

    @abstractmethod
    def create_simulator(self) -> Simulator: ...

    def create_simulator_batch(self, row_count: int) -> SimulatorBatch:
        """Return simulators that give the results of `create_simulator`'s."""
        return SequentialBatch(self.create_simulator)

    def create_renderer(self, size: int) -> tuple[Simulator, Callable[[], Array]]:
        """Return a new simulator, and a function that renders its current state as an RGB image."""
        simulator: Any = self.create_simulator()
        return simulator, Camera(simulator.env, size)

    def get_protocol(self) -> dict[str, Any]:
        """Return the fields that are part of a run's identity. `replace(task, **protocol)` restores them."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.metadata != NOT_PROTOCOL}

    def is_protocol_outdated(self, protocol: Mapping[str, Any], data: DataInfo | None) -> bool:
        """Return whether a run with `protocol`, on `data`, would be labelled or scored by other rules today."""
        return protocol.get("version") != self.version

    def scale_actions(self, actions: Array) -> Array:
        """Convert a method's actions to the simulator's units. -1 and 1 give exactly each dimension's bounds."""
        low, high = self.action_bounds
        if not isinstance(high, np.ndarray):
            return np.asarray(actions * high)
        weights = (actions + 1) / 2
        return np.asarray((1 - weights) * low + weights * high)

    def normalise_actions(self, actions: Array, out: Array | None = None) -> Array:
        """Invert `scale_actions`, into `out` if it is given. A dimension whose bounds are equal becomes 0."""
        low, high = self.action_bounds
        if not isinstance(high, np.ndarray):
            return np.asarray(np.divide(actions, high, out=out))
        has_range = high > low
        normalised: Array = np.subtract(actions, low, out=out)
        normalised /= np.where(has_range, (high - low) / 2, 1)
        normalised -= has_range
        return normalised

    def clip_actions(self, actions: Array) -> Array:
        """Clip actions in the simulator's units to each dimension's bounds."""
        return np.asarray(actions.clip(*self.action_bounds))

    def flatten_observation(self, observation: Any) -> Array:
        """Convert one of the environment's observations, an array or a dictionary, to a vector."""
        if not isinstance(observation, Mapping):
            observation = {"": observation}
        arrays = flatten_mapping(observation)
        return np.concatenate([np.ravel(arrays[key]) for key in self.observation_keys or arrays])

    def encode(self, observations: Array) -> Array:
        """Convert a batch of the simulator's observations to the inputs of a method."""
        return observations

    def compute_observation_statistics(self, episodes: list[Episode]) -> tuple[Array, Array]:
        """Return the mean and the standard deviation by which methods normalise the encoded observations."""
        step_count = sum(map(len, episodes))
        mean = sum(episode.observations[:-1].sum(axis=0, dtype=np.float64) for episode in episodes) / step_count
        variance = sum(np.square(episode.observations[:-1] - mean).sum(axis=0) for episode in episodes) / step_count
        return np.asarray(mean), np.asarray(np.sqrt(variance))

    def fit(self, raw_dataset: RawDataset) -> Self:
        """Return the task with its data-dependent fields, such as a success threshold, set from `raw_dataset`."""
        return self

    def preprocess_episodes(self, raw_dataset: RawDataset) -> list[Episode]:
        """Return the episodes as this task's simulator would have recorded them."""
        return raw_dataset.episodes

    def sparse_rewards(self, episode: Episode) -> Array:
        """Return the sparse reward of each step."""
        return np.asarray(episode.rewards > 0 if episode.success is None else episode.success)

    def dense_rewards(self, episode: Episode) -> Array:
        """Return the dense reward of each step."""
        return episode.rewards

    def is_success(self, episode: Episode) -> bool:
        return bool(self.sparse_rewards(episode).any())

    def is_complete(self, episode: Episode) -> bool:
        """Return whether `episode` reached its end. Only a complete episode can count as a failure."""
        return episode.terminated or episode.truncated or len(episode) >= self.horizon

    def score(self, episode: Episode) -> float:
        """Return the score of `episode`, in the unit of `metric`."""
        return 100.0 * self.is_success(episode)


def flatten_mapping(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings into one dictionary, with keys such as `arm/angle`."""
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            flat |= flatten_mapping(value, f"{prefix}{key}/")
        else:
            flat[prefix + key] = value
    return flat
