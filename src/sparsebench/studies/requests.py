"""What a user asks to run, validated before any data is built or any run starts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast, get_args

from sparsebench.contract.data import Precision, Reward
from sparsebench.contract.method import Method, Need, OnlineMethod
from sparsebench.contract.settings import resolve_settings
from sparsebench.data.loading import DataRequest
from sparsebench.errors import DataError, SparsebenchError, record_source_location, validate_integer, validate_names
from sparsebench.execution.config import get_default_precision
from sparsebench.methods.errors import wrap_method_errors
from sparsebench.methods.loading import LoadedMethod
from sparsebench.studies.task_references import ResolvedTask
from sparsebench.training.plan import RunPlan

MAX_SEED = 2**32 - 1
MAX_EPISODES = 10**6
MAX_EVALUATIONS = 10**4


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """One method with resolved settings on one task, for some seeds."""

    loaded_method: LoadedMethod
    method: Method
    resolved_task: ResolvedTask
    data_request: DataRequest
    seeds: list[int]
    reward: Reward
    episodes: int
    evaluations: int
    precision: Precision | None = None  # its budget's, which replaces the machine's default
    tuning: bool = False
    is_forced: bool = False  # whether finished runs are trained again

    def resolve_precision(self, precision: Precision | None) -> Precision:
        """`precision` is the command's."""
        return precision or self.precision or get_default_precision()

    @property
    def label(self) -> str:
        return f"{self.loaded_method.name} on {self.data_request.task.name}"

    @property
    def is_online(self) -> bool:
        return isinstance(self.method, OnlineMethod)

    @property
    def learns_from_data(self) -> bool:
        return not self.is_online or bool(set(self.method.needs()) - {"random failures"})

    @property
    def reads_data(self) -> bool:
        return self.learns_from_data or self.data_request.task.requires_dataset

    @property
    def inapplicable_reason(self) -> str | None:
        """Why the method cannot run on the task, whatever the data."""
        if "rewards" in self.method.needs() and not self.data_request.task.has_rewards:
            return "it needs rewards, and the task's demonstrations have none"
        return None


@dataclass(frozen=True)
class Skipped:
    """Why a request is not run."""

    cause: Literal["not applicable", "data", "method"]
    reason: str
    plan: RunPlan | None = None  # to record that the method is not applicable

    def to_error(self, request: RunRequest) -> SparsebenchError:
        if self.cause == "not applicable":
            task_name = request.data_request.task.name
            return SparsebenchError(f"{request.loaded_method.name} is not applicable to {task_name}: {self.reason}")
        return DataError(self.reason) if self.cause == "data" else SparsebenchError(self.reason)


def merge_run_length(settings: Mapping[str, Any] | None, updates: int | None, steps: int | None) -> dict[str, Any]:
    merged = dict(settings or {})
    for name, length in ("updates", updates), ("steps", steps):
        if length is None:
            continue
        if name in merged:
            raise SparsebenchError(f"{name} is given twice, directly and as a setting")
        merged[name] = length
    return merged


def make_request(
    loaded_method: LoadedMethod,
    resolved_task: ResolvedTask,
    data_request: DataRequest,
    *,
    settings: Mapping[str, Any],
    seeds: Iterable[int],
    episodes: int,
    evaluations: int,
    reward: str = "sparse",
) -> RunRequest:
    validate_names("reward", [reward], get_args(Reward))
    unique_seeds = list(dict.fromkeys(validate_integer("a seed", seed, 0, MAX_SEED) for seed in seeds))
    if not unique_seeds:
        raise SparsebenchError("give at least one seed")
    name, method_class = loaded_method.name, loaded_method.method_class
    length_unit, other_unit = ("steps", "updates") if issubclass(method_class, OnlineMethod) else ("updates", "steps")
    if other_unit in settings and other_unit not in loaded_method.setting_names:
        raise SparsebenchError(f"the length of a run of {name} is given in {length_unit}, not {other_unit}")
    with wrap_method_errors(loaded_method.path):
        method = resolve_settings(method_class, name, data_request.task.name, settings, reward)
        with record_source_location(method.needs):
            validate_names("need", method.needs(), get_args(Need))
    return RunRequest(
        loaded_method=loaded_method,
        method=method,
        resolved_task=resolved_task,
        data_request=data_request,
        seeds=unique_seeds,
        reward=cast(Reward, reward),
        episodes=validate_integer("episodes", episodes, maximum=MAX_EPISODES),
        evaluations=validate_integer("evaluations", evaluations, maximum=MAX_EVALUATIONS),
    )
