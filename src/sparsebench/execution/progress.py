"""Progress on standard error: live bars on a terminal, plain lines in a log."""

import time
from collections.abc import Hashable, Iterable, Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from sparsebench.training.plan import Activity, RunResult

LOG_INTERVAL_SECONDS = 30


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


class _Bars(Progress):
    """Shows a run's metrics on a line below its bar."""

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.tasks:
            if task.visible:
                yield self.make_tasks_table([task])
            if metrics := task.fields.get("metrics"):
                yield Text(f"  {format_metrics(metrics)}", style="dim", no_wrap=True, overflow="ellipsis")


class ProgressReporter:
    def __init__(self, enabled: bool, use_bars: bool = True) -> None:
        self._console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False)
        self._bars = _Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[activity]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=300,
            disable=not (enabled and use_bars and self._console.is_terminal),
        )
        self._task_ids: dict[Hashable, TaskID] = {}
        self._last_log_times: dict[Hashable, float] = {}
        self._run_count = 0
        self._finished_count = 0

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def log(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def set_total(self, run_count: int) -> None:
        self._run_count = run_count
        self._total_task_id = self._bars.add_task("all runs", total=run_count, activity="", visible=run_count > 1)

    def update_task(
        self,
        key: Hashable,
        label: str,
        total: int | None,
        activity: Activity,
        completed: int,
        metrics: Mapping[str, float] | None = None,
    ) -> None:
        if key not in self._task_ids:
            self._task_ids[key] = self._bars.add_task(label, total=total, activity=activity)
            self._last_log_times[key] = time.monotonic()
        task_id = self._task_ids[key]
        if activity == "resuming":
            self.log(f"{label}: resuming from update {completed}")
        if activity in ("resuming", "compiling"):  # the speed estimate starts here
            self._bars.reset(task_id, completed=completed)
            self._last_log_times[key] = time.monotonic()
        self._bars.update(task_id, completed=completed, activity=activity, metrics=metrics)
        is_log_due = time.monotonic() - self._last_log_times[key] > LOG_INTERVAL_SECONDS
        if self._bars.disable and activity == "training" and is_log_due:
            self._last_log_times[key] = time.monotonic()
            remaining_seconds = next(task.time_remaining for task in self._bars.tasks if task.id == task_id)
            remaining_time = timedelta(seconds=remaining_seconds or 0)
            suffix = f"; {format_metrics(metrics)}" if metrics else ""
            self.log(f"{label}: {completed} of {total} updates, {remaining_time} left{suffix}")

    def remove_task(self, key: Hashable) -> None:
        if (task_id := self._task_ids.pop(key, None)) is not None:
            self._bars.remove_task(task_id)

    def log_result(self, result: RunResult) -> None:
        self._finished_count += 1
        self._bars.advance(self._total_task_id)
        record = result.record
        outcome = f"failed: {record.error}" if record.score is None else f"{record.score:.2f}"
        suffix = " (already done)" if result.is_reused else ""
        count = f"[{self._finished_count}/{self._run_count}]"
        self.log(f"{count} {record.method} on {record.task}, seed {record.seed}: {outcome}{suffix}")
