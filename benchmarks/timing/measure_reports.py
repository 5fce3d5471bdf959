"""The parts `bootstrap` and `reports` of peers.py: the time to compute bootstrap intervals and to write a report."""

import shutil
import time
from pathlib import Path

import msgspec
import numpy as np
from measure_system import run_cli

from sparsebench.contract.data import Array
from sparsebench.files import get_resource_directory
from sparsebench.report.statistics import AGGREGATE_RESAMPLE_COUNT, compute_aggregates
from sparsebench.storage.records import find_record_files
from sparsebench.storage.store import COMMITTED_RESULTS, RunStore, StoredRun

SCORES_SHAPE = (8, 5, 24)  # methods, seeds, tasks
OPTIMUM = 100
COMMITTED_SEED_COUNT = 3
COPY_COUNTS = [1, 10]


def compute_sparsebench_bounds(scores: Array) -> Array:
    """Return the confidence bounds of the four aggregates, with shape (methods, 2, aggregates)."""
    bounds = []
    for method_scores in scores:
        estimates = compute_aggregates(list(method_scores.T), OPTIMUM).values()
        bounds.append([[estimate.low for estimate in estimates], [estimate.high for estimate in estimates]])
    return np.array(bounds)


def measure_bootstrap(temporary_directory: Path) -> dict[str, object]:
    """Measure the seconds that sparsebench and rliable take for the intervals of four aggregates per method."""
    from rliable import library, metrics  # `library` needs pandas<3, which only `tox -e peers` installs

    def compute_rliable_aggregates(method_scores: Array) -> Array:
        return np.array(
            [
                metrics.aggregate_iqm(method_scores),
                metrics.aggregate_mean(method_scores),
                metrics.aggregate_median(method_scores),
                metrics.aggregate_optimality_gap(method_scores, OPTIMUM),
            ]
        )

    scores = np.random.default_rng(0).gamma(3, 20, SCORES_SHAPE)
    start_time = time.perf_counter()
    actual_bounds = compute_sparsebench_bounds(scores)
    sparsebench_seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    _, expected_bounds = library.get_interval_estimates(
        dict(enumerate(scores)), compute_rliable_aggregates, reps=AGGREGATE_RESAMPLE_COUNT
    )
    rliable_seconds = time.perf_counter() - start_time

    results = {
        "sparsebench": sparsebench_seconds,
        "rliable": rliable_seconds,
        "ratio": rliable_seconds / sparsebench_seconds,
        "largest gap between bounds": np.abs(actual_bounds - list(expected_bounds.values())).max(),
    }
    return {name: round(float(value), 2) for name, value in results.items()}


def copy_runs(runs: list[StoredRun], store: RunStore, copy_count: int) -> None:
    """Write `copy_count` copies of each of `runs` to `store`, each copy with another seed."""
    copied_runs = []
    for copy_index in range(copy_count):
        for run in runs:
            record = msgspec.structs.replace(run.record, seed=run.record.seed + COMMITTED_SEED_COUNT * copy_index)
            store.write_record(record)
            copied_runs.append(StoredRun(run.config, record, store.directory))
    store.update_index(copied_runs)


def copy_studies(directory: Path, copy_count: int) -> list[Path]:
    """Copy the built-in studies and their method files to `directory`, with `copy_count` times as many seeds."""
    shutil.copytree(get_resource_directory("benchmarks"), directory, ignore=shutil.ignore_patterns("timing"))
    committed_line = f"seeds = {list(range(COMMITTED_SEED_COUNT))}"
    extended_line = f"seeds = {list(range(COMMITTED_SEED_COUNT * copy_count))}"
    study_paths = sorted(directory.glob("*.toml"))
    for path in study_paths:
        path.write_text(path.read_text().replace(committed_line, extended_line))
    return study_paths


def measure_report_generation(temporary_directory: Path) -> dict[str, object]:
    """Measure the seconds of `sparsebench report` on the committed records, and on ten times as many seeds."""
    committed_runs = RunStore.open(COMMITTED_RESULTS).read_runs()
    results = {}
    for copy_count in COPY_COUNTS:
        copy_directory = temporary_directory / str(copy_count)
        store = RunStore.open(copy_directory / "results")
        copy_runs(committed_runs, store, copy_count)
        study_paths = copy_studies(copy_directory / "benchmarks", copy_count)
        record_count = len(find_record_files(store.directory))
        usage = run_cli(["report", *study_paths, "--results", store.directory], temporary_directory)
        results[f"{record_count} records"] = round(usage.seconds, 1)
    return results
