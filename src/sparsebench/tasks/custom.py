"""A user-defined task: a Gymnasium id and a success rule from a study file."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, ClassVar, Self

import msgspec
import numpy as np

from sparsebench.contract.data import Array, Episode, RawDataset
from sparsebench.errors import DataError, SparsebenchError, format_exception, make_unknown_name_error, validate_names
from sparsebench.siblings import import_sibling, resolve_module_name, use_environment_specs
from sparsebench.tasks.base import NOT_PROTOCOL, Task, flatten_mapping
from sparsebench.tasks.environments import configure_mujoco, import_gymnasium
from sparsebench.tasks.global_random import GlobalRandomState
from sparsebench.tasks.rendering import Camera
from sparsebench.tasks.simulators import Simulator, StepResult

SUCCESS_RULE_PATTERN = re.compile(
    r"terminated|info\.(?P<key>\w+)|(?P<quantity>reward|return) *> *(?P<threshold>[-+]?\d*\.?\d+(e[-+]?\d+)?)"
)
# The top-level packages that `CustomTask.environment_modules` omits.
LIBRARY_PACKAGES = sys.stdlib_module_names | {"gymnasium", "gymnasium_robotics"}
MUJOCO_PACKAGES = {"mujoco", "dm_control"}
MUJOCO_SEARCH_DEPTH = 4  # how many attributes deep an environment may hold its MuJoCo objects
# After this many resets and steps that leave the global generators unused, a simulator stops swapping their states.
RANDOM_DETECTION_CALLS = 100


class CustomTaskConfig(msgspec.Struct, forbid_unknown_fields=True):
    """One entry of a study file's `new_tasks` table."""

    environment: str  # a Gymnasium id, or `module:id` if importing a module registers it
    success: str
    dataset: str | None = None  # relative to the study file; optional for on-policy methods
    horizon: Annotated[int, msgspec.Meta(ge=1, le=10**6)] | None = None  # default: the id's time limit
    keys: list[str] = []  # the keys of a dictionary observation to use; default: all
    options: dict[str, Any] = {}  # keyword arguments of `gymnasium.make`

    def to_task_fields(self) -> dict[str, Any]:
        """Return the `CustomTask` fields that this entry sets. Lists and tables become JSON, so a task is hashable."""
        fields: dict[str, Any] = {
            "environment": self.environment,
            "success": self.success,
            "options": json.dumps(self.options, sort_keys=True, default=str),
        }
        if self.horizon:
            fields["horizon"] = self.horizon
        if self.keys:
            fields["keys"] = json.dumps(self.keys)
        return fields


def _make_environment(environment: str, directory: Path | None, options: dict[str, Any]) -> tuple[Any, int | None]:
    """Return an environment with its registered wrappers except the time limit, and that time limit.

    The global generators are seeded, so an environment that draws from them when it is created is always the same.
    """
    module_name, _, environment_id = environment.rpartition(":")
    with GlobalRandomState(0).activate():
        if module_name:
            import_sibling(module_name, directory)
        gymnasium = import_gymnasium(environment_id)
        with use_environment_specs(directory):
            entry_point = getattr(gymnasium.registry.get(environment_id), "entry_point", None)
        if isinstance(entry_point, str):  # `configure_mujoco` must follow the imports
            import_module(entry_point.partition(":")[0])
    with GlobalRandomState(0).activate(), use_environment_specs(directory), configure_mujoco():
        env = gymnasium.make(environment_id, max_episode_steps=-1, disable_env_checker=True, **options)
        return env, gymnasium.spec(env.spec.id).max_episode_steps


def _list_layers(env: Any) -> list[Any]:
    """Return the wrappers of `env`, and the unwrapped environment."""
    layers = [env]
    while layers[-1] is not env.unwrapped:
        layers.append(layers[-1].env)
    return layers


def _list_environment_modules(env: Any, registering_module: str, directory: Path | None) -> list[str]:
    module_names = {base.__module__ for layer in _list_layers(env) for base in type(layer).__mro__}
    if registering_module:
        module_names.add(resolve_module_name(registering_module, directory))
    return sorted(name for name in module_names if name.partition(".")[0] not in LIBRARY_PACKAGES)


def _list_global_values(module_names: list[str]) -> list[Any]:
    """Omit `__builtins__`, to which importing MuJoCo adds its exception classes."""
    namespaces = [vars(sys.modules[name]) for name in module_names if name in sys.modules]
    return [value for namespace in namespaces for name, value in namespace.items() if not name.startswith("__")]


def _has_mujoco_object(roots: Iterable[Any]) -> bool:
    """Search attributes and containers, but not modules or classes, for one of MuJoCo's modules, classes or objects."""
    values = list(roots)
    for _ in range(MUJOCO_SEARCH_DEPTH + 1):
        children: list[Any] = []
        for value in {id(value): value for value in values}.values():
            if isinstance(value, ModuleType):
                module_name = value.__name__
            else:
                module_name = (value if isinstance(value, type) else type(value)).__module__
            if str(module_name).partition(".")[0] in MUJOCO_PACKAGES:
                return True
            if isinstance(value, dict | list | tuple):
                children += value.values() if isinstance(value, dict) else value
            elif not isinstance(value, ModuleType | type):
                children += getattr(value, "__dict__", {}).values()
        values = children
    return False


class CustomSimulator:
    """A user's environment, with flattened observations and actions.

    Each episode has its own state of the global random generators, derived from its seed. Swapping those states costs
    more than a simple environment's step, so it stops if neither the source nor the first calls use the generators.
    """

    def __init__(self, task: CustomTask, **options: Any) -> None:
        self.env, _ = _make_environment(task.environment, task.directory, json.loads(task.options) | options)
        self._flatten_observation = task.flatten_observation
        self._success_key = task.rule["key"]
        self._uses_global_random = task.may_use_global_random
        self._random_state: GlobalRandomState | None = None
        self._call_count = 0

    def _detect_global_random(self) -> None:
        if self._random_state and not self._uses_global_random:
            self._uses_global_random = self._random_state.is_used

    def _call_environment(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._random_state is None:
            return function(*arguments)
        with self._random_state.activate():
            result = function(*arguments)
        self._call_count += 1
        if self._call_count == RANDOM_DETECTION_CALLS:
            self._detect_global_random()
            if not self._uses_global_random:
                self._random_state = None
        return result

    def _reset_environment(self, seed: int) -> Any:
        try:
            return self.env.reset(seed=seed)
        except ValueError as error:
            if "2**32" not in str(error):
                raise
            return self.env.reset(seed=seed % 2**32)  # it calls `np.random.seed`, which accepts only 32 bits

    def reset(self, seed: int) -> Array:
        self._detect_global_random()
        if self._uses_global_random or self._call_count < RANDOM_DETECTION_CALLS:
            self._random_state = GlobalRandomState(seed)
        observation, _ = self._call_environment(self._reset_environment, seed)
        return self._flatten_observation(observation)

    def step(self, action: Array) -> StepResult:
        action_space = self.env.action_space
        action = action.reshape(action_space.shape).clip(action_space.low, action_space.high)
        observation, reward, terminated, truncated, info = self._call_environment(self.env.step, action)
        if self._success_key and self._success_key not in info:
            raise make_unknown_name_error("info key", self._success_key, info)
        return StepResult(
            self._flatten_observation(observation),
            float(reward),
            terminated=bool(terminated),
            success=bool(info[self._success_key]) if self._success_key else False,
            truncated=bool(truncated),
        )


@dataclass(frozen=True, kw_only=True)
class CustomTask(Task):
    success: str  # matches SUCCESS_RULE_PATTERN
    keys: str  # a JSON list
    options: str  # a JSON object
    # A JSON list of the lower and the upper action bounds. It is None, and absent from the protocol, if all are
    # ±`action_limit`. A format 1 protocol never has it: that release scaled every dimension by `action_limit`.
    action_ranges: str | None = None

    directory: Path | None = field(default=None, metadata=NOT_PROTOCOL)  # of the study file
    # The modules of `module:id`, the environment's class, its wrappers and their bases, except `LIBRARY_PACKAGES`.
    environment_modules: tuple[str, ...] = field(default=(), metadata=NOT_PROTOCOL)
    uses_mujoco: bool = field(default=True, metadata=NOT_PROTOCOL)
    # `resolve_task` sets these two from the environment's source files. The digest keeps caches current after an edit.
    code_digest: str = field(default="", metadata=NOT_PROTOCOL)
    may_use_global_random: bool = field(default=False, metadata=NOT_PROTOCOL)

    environment_count: ClassVar[int] = 8

    @classmethod
    def of(cls, name: str, config: CustomTaskConfig, directory: Path | None = None) -> Self:
        """Validate `config`, and create its environment once to inspect it. `directory` is the study file's."""
        from gymnasium.spaces import Box

        if not SUCCESS_RULE_PATTERN.fullmatch(config.success):
            valid_forms = '"terminated", "info.KEY", "reward > NUMBER" or "return > NUMBER"'
            raise SparsebenchError(f"task {name}: success must be {valid_forms}; got {config.success!r}")
        try:
            env, time_limit = _make_environment(config.environment, directory, config.options)
        except Exception as error:
            raise SparsebenchError(
                f"task {name}: environment {config.environment} cannot be created ({format_exception(error)})"
            ) from error
        action_space = env.action_space
        observation_space = env.observation_space
        subspaces = flatten_mapping(observation_space) if isinstance(observation_space, Mapping) else {}
        keys = config.keys or sorted(subspaces)
        validate_names("observation key", keys, subspaces)
        selected_spaces = [subspaces[key] for key in keys] if keys else [observation_space]
        are_boxes = all(isinstance(space, Box) for space in [action_space, *selected_spaces])
        if not are_boxes or not action_space.is_bounded():
            raise SparsebenchError(
                f"task {name} requires Box observations and bounded Box actions; "
                f"got {observation_space} and {action_space}"
            )
        horizon = config.horizon or time_limit
        if not horizon:
            raise SparsebenchError(f"task {name}: environment {config.environment} has no time limit; set horizon")
        modules = _list_environment_modules(env, config.environment.rpartition(":")[0], directory)
        uses_mujoco = _has_mujoco_object([*_list_layers(env), *_list_global_values(modules)])
        env.close()
        bounds = np.array([action_space.low.ravel(), action_space.high.ravel()], float)
        action_limit = float(np.abs(bounds).max())
        is_symmetric = (bounds == [[-action_limit], [action_limit]]).all()
        fields: dict[str, Any] = config.to_task_fields() | {"horizon": horizon, "keys": json.dumps(keys)}
        return cls(
            name,
            observation_size=sum(space.low.size for space in selected_spaces),
            action_size=action_space.low.size,
            action_limit=action_limit,
            action_ranges=None if is_symmetric else json.dumps(bounds.tolist()),
            directory=directory,
            environment_modules=tuple(modules),
            uses_mujoco=uses_mujoco,
            **fields,
        )

    @cached_property
    def action_bounds(self) -> tuple[Any, Any]:
        if self.action_ranges is None:
            return super().action_bounds
        low, high = np.array(json.loads(self.action_ranges), np.float32)
        return low, high

    @property
    def rule(self) -> re.Match[str]:
        """The parsed success rule, with the groups `key`, `quantity` and `threshold`."""
        match = SUCCESS_RULE_PATTERN.fullmatch(self.success)
        assert match
        return match

    @property
    def observation_keys(self) -> tuple[str, ...]:
        return tuple(json.loads(self.keys))

    @property
    def success_key(self) -> str:
        return self.rule["key"] or "success"

    def get_protocol(self) -> dict[str, Any]:
        return {name: value for name, value in super().get_protocol().items() if value is not None}

    def create_simulator(self) -> CustomSimulator:
        return CustomSimulator(self)

    def create_renderer(self, size: int) -> tuple[Simulator, Callable[[], Array]]:
        simulator = self.create_simulator()
        if hasattr(simulator.env.unwrapped, "mujoco_renderer"):
            return simulator, Camera(simulator.env.unwrapped, size)
        simulator = CustomSimulator(self, render_mode="rgb_array")
        return simulator, simulator.env.render

    def preprocess_episodes(self, raw_dataset: RawDataset) -> list[Episode]:
        if self.rule["quantity"] != "return":
            return raw_dataset.episodes
        # A rule on the return rewards the last step of a complete episode, so that step is terminal.
        return [replace(episode, terminated=self.is_complete(episode)) for episode in raw_dataset.episodes]

    def sparse_rewards(self, episode: Episode) -> Array:
        rule = self.rule
        if rule["key"]:
            if episode.success is None:
                raise DataError(f"the success rule of {self.name} reads infos/{rule['key']}, which the dataset lacks")
            return episode.success
        if rule["quantity"] == "reward":
            return episode.rewards > float(rule["threshold"])
        is_last_step = np.arange(len(episode)) == len(episode) - 1
        if rule["quantity"] == "return":
            is_success = self.is_complete(episode) and episode.rewards.sum() > float(rule["threshold"])
            return is_last_step & is_success
        return is_last_step & episode.terminated
