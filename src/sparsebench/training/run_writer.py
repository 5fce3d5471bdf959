"""Writes what a run produces: checkpoints, TensorBoard events and its record."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.contract.method import CONSTANT_FEATURE_SCALE, OnlineMethod
from sparsebench.storage.checkpoints import (
    Checkpoint,
    CheckpointMetadata,
    PolicySample,
    RunState,
    remove_checkpoint,
    save_checkpoint,
)
from sparsebench.storage.records import Record
from sparsebench.tasks.policies import sample_actions
from sparsebench.training.backends.base import TrainingBackend
from sparsebench.training.plan import RunPlan


def _make_sample_observations(backend: TrainingBackend) -> Array:
    """Return a fixed batch with the mean and standard deviation of the data."""
    task, normaliser = backend.task, backend.spec.normalise
    noise = np.random.default_rng(0).standard_normal((task.environment_count, task.observation_size))
    std = np.where(normaliser.scale == CONSTANT_FEATURE_SCALE, 0, normaliser.scale)
    return np.asarray(normaliser.mean + std * noise, np.float32)


def make_checkpoint(plan: RunPlan, backend: TrainingBackend, run: RunState) -> Checkpoint:
    config = plan.config
    metadata = CheckpointMetadata(
        method=config.method.name,
        shipped=config.method.builtin,
        task=config.task.name,
        settings=config.settings,
        protocol=config.task.protocol,
        seed=run.seed,
        code_digest=config.method.digest,
    )
    observations = _make_sample_observations(backend)
    sample = PolicySample(observations, sample_actions(backend.make_normalised_policy(run.leaves), observations))
    return Checkpoint(metadata, run, backend.get_leaf_names(run.leaves), sample)


class RunWriter:
    """This base class writes nothing, as in debug mode."""

    fingerprint: str | None = None

    def write_checkpoint(self, run: RunState) -> None:
        pass

    def write_scalars(self, run: RunState, scalars: Mapping[str, float]) -> None:
        pass

    def write_record(self, record: Record) -> None:
        pass


class StoreWriter(RunWriter):
    fingerprint: str

    def __init__(self, plan: RunPlan, backend: TrainingBackend, fingerprint: str, runs: list[RunState]) -> None:
        from sparsebench.training.events import EventWriter  # only workers need TensorBoard

        self.plan = plan
        self.backend = backend
        self.fingerprint = fingerprint
        self._event_writers = {
            run.seed: EventWriter(
                plan.store.create_event_directory(plan.config, fingerprint, run.seed), self._get_event_step(run)
            )
            for run in runs
        }

    def _get_event_step(self, run: RunState) -> int:
        """Online runs are plotted against environment steps, and offline runs against updates."""
        method, step = self.backend.method, run.progress.step
        return method.count_steps(step) if step and isinstance(method, OnlineMethod) else step

    def _get_checkpoint_path(self, seed: int, is_forced: bool) -> Path:
        return self.plan.store.get_checkpoint_path(self.plan.config, self.fingerprint, seed, is_forced)

    def write_checkpoint(self, run: RunState) -> None:
        is_forced = self.plan.is_forced and run.progress.step < self.plan.update_count
        save_checkpoint(self._get_checkpoint_path(run.seed, is_forced), make_checkpoint(self.plan, self.backend, run))

    def write_scalars(self, run: RunState, scalars: Mapping[str, float]) -> None:
        self._event_writers[run.seed].write_scalars(self._get_event_step(run), scalars)

    def write_record(self, record: Record) -> None:
        self.plan.store.write_record(record)
        remove_checkpoint(self._get_checkpoint_path(record.seed, is_forced=True))
