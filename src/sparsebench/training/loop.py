"""The training loop: chunks of updates, with checkpoints and evaluations between them."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from sparsebench.errors import SparsebenchError
from sparsebench.storage.checkpoints import REPLAY_LEAF_NAMES, RunState
from sparsebench.storage.records import CurvePoint, Record, RunStatus
from sparsebench.tasks.rollout import SeedStream, evaluate_policy, make_episode_seeds
from sparsebench.training.backends.base import CURVE_SUMS, LIVE_SUMS, TrainingBackend
from sparsebench.training.backends.jax_setup import get_device_name
from sparsebench.training.plan import Activity, ProgressCallback, RunPlan
from sparsebench.training.run_writer import RunWriter

CHUNK_SECONDS = 0.5
VECTORISED_CHUNK_SECONDS = 5.0  # longer, because a vectorised group's states are copied to the host after each chunk
MAX_CHUNK_GROWTH = 10
CHECKPOINT_INTERVAL_SECONDS = 3.0
MAX_CHECKPOINT_TIME_FRACTION = 0.02  # a large state is saved less often
CURVE_EPISODES = 10


def find_non_finite_name(backend: TrainingBackend, run: RunState) -> str | None:
    """Return the name of the first metric or state leaf that has a NaN or infinite value."""
    names = [*backend.metric_names, *backend.get_leaf_names(run.leaves)]
    values = [*np.asarray(run.metric_sums)[CURVE_SUMS], *run.leaves]
    checked = ((name, value) for name, value in zip(names, values, strict=True) if name not in REPLAY_LEAF_NAMES)
    return next((name for name, value in checked if not np.isfinite(np.asarray(value)).all()), None)


class TrainingLoop:
    """Trains a group of seeds that are at the same step to the end, and stores their records."""

    def __init__(
        self,
        plan: RunPlan,
        backend: TrainingBackend,
        writer: RunWriter,
        runs: list[RunState],
        on_progress: ProgressCallback,
    ) -> None:
        self.plan = plan
        self.backend = backend
        self.writer = writer
        self.runs = runs
        self.on_progress = on_progress
        self.failed_seeds: set[int] = set()  # they stay in the compiled group, but are ignored
        self.step = runs[0].progress.step
        self._live_metrics: dict[int, dict[str, float]] = {}  # by seed

    @property
    def active_runs(self) -> list[RunState]:
        return [run for run in self.runs if run.seed not in self.failed_seeds]

    def run(self) -> Iterator[Record]:
        config, update_count = self.plan.config, self.backend.method.updates
        evaluation_steps = {
            math.ceil(update_count * (index + 1) / config.evaluations) for index in range(config.evaluations)
        }
        finished_evaluation_count = len(self.runs[0].progress.curve)
        for evaluation_step in sorted(evaluation_steps)[finished_evaluation_count:]:
            yield from self._train_until(evaluation_step)
            self._report_progress("evaluating")
            for run in self.active_runs:
                try:
                    if evaluation_step == update_count:
                        self.writer.write_checkpoint(run)
                        yield self._record_score(run)
                    else:
                        self._add_curve_point(run, SeedStream.CURVE, min(config.episodes, CURVE_EPISODES))
                        self.writer.write_checkpoint(run)
                except SparsebenchError as error:
                    yield self._record_failure(run, str(error))

    def _train_until(self, stop_step: int) -> Iterator[Record]:
        """Yield the record of each run that diverges."""
        target_seconds = CHUNK_SECONDS if len(self.runs) == 1 else VECTORISED_CHUNK_SECONDS
        chunk_size = 1
        next_checkpoint_time = time.perf_counter() + CHECKPOINT_INTERVAL_SECONDS
        while self.step < stop_step and self.active_runs:
            elapsed_seconds = self._train_chunk(min(self.step + chunk_size, stop_step))
            chunk_size = max(1, int(chunk_size * min(target_seconds / elapsed_seconds, MAX_CHUNK_GROWTH)))
            for run in self.active_runs:
                if name := find_non_finite_name(self.backend, run):
                    yield self._record_failure(run, f"diverged by update {self.step}: {name} is not finite")
            if (start_time := time.perf_counter()) > next_checkpoint_time:
                for run in self.active_runs:
                    self.writer.write_checkpoint(run)
                interval = (time.perf_counter() - start_time) / MAX_CHECKPOINT_TIME_FRACTION
                next_checkpoint_time = start_time + max(interval, CHECKPOINT_INTERVAL_SECONDS)
            self._report_progress("training")

    def _report_progress(self, activity: Activity) -> None:
        """Send the latest score and metrics, averaged over the seeds."""
        rows = [
            ({"score": run.progress.curve[-1].score} if run.progress.curve else {})
            | self._live_metrics.get(run.seed, {})
            for run in self.active_runs
        ]
        means = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]} if rows else {}
        self.on_progress(activity, self.step, means)

    def _take_metric_means(self, run: RunState, row: int, update_count: int) -> dict[str, float]:
        """Return the means of one row of the metric sums, and reset that row."""
        run.metric_sums = np.array(run.metric_sums)
        means = run.metric_sums[row].astype(float) / update_count
        run.metric_sums[row] = 0
        return dict(zip(self.backend.metric_names, means.tolist(), strict=True))

    def _train_chunk(self, stop_step: int) -> float:
        """Return the elapsed seconds."""
        start_time = time.perf_counter()
        states = [(run.leaves, run.metric_sums) for run in self.runs]
        states = self.backend.run_updates(states, [run.seed for run in self.runs], self.step, stop_step)
        elapsed_seconds = time.perf_counter() - start_time
        update_count, self.step = stop_step - self.step, stop_step
        for run, state in zip(self.runs, states, strict=True):
            run.leaves, run.metric_sums = state
            run.progress.step = stop_step
            run.progress.timings.train += elapsed_seconds / len(self.runs)
        for run in self.active_runs:
            metrics = self._live_metrics[run.seed] = self._take_metric_means(run, LIVE_SUMS, update_count)
            scalars = {f"train/{name}": mean for name, mean in metrics.items()}
            self.writer.write_scalars(run, scalars | {"speed/updates_per_second": update_count / elapsed_seconds})
        return elapsed_seconds

    def _add_curve_point(
        self, run: RunState, stream: SeedStream, episode_count: int
    ) -> tuple[list[float], list[float], list[bool]]:
        """Evaluate the policy. Return each episode's score, return and success."""
        start_time = time.perf_counter()
        backend, curve = self.backend, run.progress.curve
        episode_seeds = make_episode_seeds(stream, run.seed, episode_count)
        scores, returns, successes = evaluate_policy(backend.task, backend.make_policy(run.leaves), episode_seeds)
        previous_step = curve[-1].update if curve else 0
        means = self._take_metric_means(run, CURVE_SUMS, self.step - previous_step)
        metrics = {name: float(f"{mean:.6g}") for name, mean in means.items()}
        curve.append(CurvePoint(self.step, float(np.mean(scores)), episode_count, metrics))
        self.writer.write_scalars(run, {"eval/score": curve[-1].score, "eval/return": float(np.mean(returns))})
        run.progress.timings.evaluate += time.perf_counter() - start_time
        return scores, returns, successes

    def _write_record(self, run: RunState, status: RunStatus, **fields: Any) -> Record:
        record = self.plan.make_record(
            run.seed,
            status,
            get_device_name(),
            fingerprint=self.writer.fingerprint,
            precision=self.backend.precision,
            curve=run.progress.curve,
            timings=run.progress.timings,
            **fields,
        )
        self.writer.write_record(record)
        return record

    def _record_score(self, run: RunState) -> Record:
        config = self.plan.config
        stream = SeedStream.TUNE if config.tuning else SeedStream.SCORE
        scores, returns, successes = self._add_curve_point(run, stream, config.episodes)
        tuning_fields = {"tuning_scores": scores} if config.tuning else {}
        return self._write_record(
            run, "ok", score=run.progress.curve[-1].score, returns=returns, successes=successes, **tuning_fields
        )

    def _record_failure(self, run: RunState, message: str) -> Record:
        self.failed_seeds.add(run.seed)
        return self._write_record(run, "failed", error=message)
