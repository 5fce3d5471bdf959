"""Plot each case's median time over the gate's stored runs, relative to the case's first run."""

import argparse
import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from gate import OUTPUT_DIRECTORY
from matplotlib.axes import Axes

COLUMN_COUNT = 4

Series = dict[int, float]  # the median seconds of one case, by run index


def read_gate_runs(directory: Path) -> list[dict[str, Any]]:
    """Read the working tree's pytest-benchmark files, oldest first. A run without results leaves an empty file."""
    texts = [path.read_text() for path in sorted(directory.glob("*-head.json"))]
    return [json.loads(text) for text in texts if text]


def group_series(runs: list[dict[str, Any]]) -> dict[str, dict[str, Series]]:
    """Return each case's series, by the name of its test function and then by its parameter id."""
    groups: dict[str, dict[str, Series]] = defaultdict(lambda: defaultdict(dict))
    for run_index, run in enumerate(runs):
        for case in run["benchmarks"]:
            function_name = case["name"].partition("[")[0].removeprefix("test_")
            groups[function_name][case["param"]][run_index] = case["stats"]["median"]
    return groups


def plot_group(axes: Axes, series_by_parameter_id: dict[str, Series]) -> None:
    """Plot one line per case, and label the case whose last relative time is the highest."""
    last_points = []
    for parameter_id, series in series_by_parameter_id.items():
        run_indices = list(series)
        relative_times = [seconds / series[run_indices[0]] for seconds in series.values()]
        axes.plot(run_indices, relative_times, marker=".", linewidth=0.8)
        last_points.append((relative_times[-1], run_indices[-1], parameter_id))
    relative_time, run_index, parameter_id = max(last_points)
    axes.annotate(parameter_id, (run_index, relative_time), fontsize=7, ha="right", va="bottom")
    lower_limit, upper_limit = axes.get_ylim()
    axes.set_ylim(min(lower_limit, 0.8), max(upper_limit, 1.2))


def plot_history(directory: Path) -> Path:
    """Write `history.png` to `directory`, with one subplot per test function. Return its path."""
    runs = read_gate_runs(directory)
    if not runs:
        sys.exit(f"{directory} has no *-head.json file with results; run gate.py first")
    groups = group_series(runs)
    commits = [run["commit_info"]["id"][:7] for run in runs]
    row_count = math.ceil(len(groups) / COLUMN_COUNT)
    figure, axes_grid = plt.subplots(
        row_count, COLUMN_COUNT, figsize=(14, 3 * row_count), sharex=True, squeeze=False, layout="constrained"
    )
    for axes, function_name in zip(axes_grid.flat, sorted(groups), strict=False):
        plot_group(axes, groups[function_name])
        axes.set_title(function_name.replace("_", " "))
        axes.set_xticks(range(len(runs)), commits, rotation=90, fontsize=7)
        axes.tick_params(labelbottom=True)
    for unused_axes in axes_grid.flat[len(groups) :]:
        unused_axes.remove()
    figure.supylabel("Time, relative to the first stored run")
    output_path = directory / "history.png"
    figure.savefig(output_path, dpi=100)
    return output_path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=OUTPUT_DIRECTORY, help="default: .benchmarks")
    print(plot_history(parser.parse_args().directory))
