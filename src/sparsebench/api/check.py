"""`check`: tests a method on a probe task, with the small settings of the `probe` study."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sparsebench.execution.local import run_in_subprocess
from sparsebench.files import PathLike
from sparsebench.methods.discovery import find_method_file, is_builtin
from sparsebench.methods.loading import load_method
from sparsebench.storage.store import RunStore
from sparsebench.studies.planning import load_data, plan_run
from sparsebench.studies.requests import Skipped, make_request, merge_run_length
from sparsebench.studies.study import Study
from sparsebench.studies.task_references import resolve_task
from sparsebench.training.checks import CHECK_SEED, CheckResult, MethodChecker
from sparsebench.training.plan import RunPlan

REWARD_TASK = "probe/point"  # cloning its data fails
IMITATION_TASK = "probe/guided"


def plan_check(method: PathLike, overrides: dict[str, Any], task: str | None = None) -> RunPlan:
    """By default, a method that can only imitate gets `IMITATION_TASK`, and any other `REWARD_TASK`."""
    loaded = load_method(method)
    probe_settings = Study.load("probe").config.budgets["quick"].settings
    settings = {name: value for name, value in probe_settings["all"].items() if name in loaded.setting_names}
    if is_builtin(loaded.path):
        settings |= probe_settings.get(loaded.name, {})
    resolved_task = resolve_task(task or REWARD_TASK)
    request = make_request(
        loaded,
        resolved_task,
        resolved_task.make_data_request(),
        settings=settings | overrides,
        seeds=[CHECK_SEED],
        episodes=1,
        evaluations=1,
    )
    if task is None and request.learns_from_data and not {"rewards", "failures"} & set(request.method.needs()):
        resolved_task = resolve_task(IMITATION_TASK)
        request = replace(request, resolved_task=resolved_task, data_request=resolved_task.make_data_request())
    data = load_data(request.data_request) if request.reads_data else None
    plan = plan_run(request, data, RunStore.open("."), None)  # nothing is stored
    if isinstance(plan, Skipped):
        raise plan.to_error(request)
    return plan


def _run_checks(method_file: Path, overrides: dict[str, Any]) -> list[CheckResult]:
    return MethodChecker(plan_check(method_file, overrides)).run_checks()


def check(
    method: PathLike, *, updates: int | None = None, steps: int | None = None, settings: dict[str, Any] | None = None
) -> list[CheckResult]:
    """Return the result of each check. A method that cannot run at all raises `SparsebenchError`."""
    return run_in_subprocess(partial(_run_checks, find_method_file(method), merge_run_length(settings, updates, steps)))
