"""Exit with an error if the working tree is slower than a base commit. Other arguments, such as `-k iql`, go to pytest.

Each tree runs its own copy of the benchmark cases, so the package's API may differ between the two. Cases are matched
by their pytest id.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

TIMING_SUBDIRECTORY = Path("benchmarks/timing")
ROOT = Path(__file__).resolve().parents[2]
OUTPUT_DIRECTORY = ROOT / ".benchmarks"
MAX_SLOWDOWN_RATIO = 1.1
MAX_ATTEMPTS = 3  # a process can be slow for its whole lifetime, so a regressed case is timed again in new processes
PYTEST_NO_TESTS_COLLECTED = 5

Timings = dict[str, list[float]]  # the seconds of each round, by case id


def export_commit(commit: str, directory: Path) -> None:
    """Extract the files of `commit` into `directory`."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        sys.exit(f"`git archive {commit}` failed; --base must name a commit of this repository")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    if not (directory / TIMING_SUBDIRECTORY / "gate.py").exists():
        sys.exit(f"{commit} has no {TIMING_SUBDIRECTORY}/gate.py, so it has no cases to compare")


def make_environment(tree_name: str, tree: Path) -> dict[str, str]:
    """Return the environment variables of the pytest process that imports the package from `tree`."""
    return os.environ | {
        "PYTHONPATH": str(tree / "src"),
        "PYTHONHASHSEED": "0",
        "SPARSEBENCH_CACHE": str(OUTPUT_DIRECTORY / "cache" / tree_name),
        "JAX_COMPILATION_CACHE_DIR": str(OUTPUT_DIRECTORY / "cache" / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def read_timings(path: Path) -> Timings:
    """Read pytest-benchmark's JSON file, which is empty if no case ran."""
    text = path.read_text()
    cases = json.loads(text)["benchmarks"] if text else []
    return {case["fullname"]: case["stats"]["data"] for case in cases}


def run_interleaved(trees: dict[str, Path], pytest_arguments: list[str], output_stem: Path) -> dict[str, Timings]:
    """Run the cases of both `trees` in two processes that alternate their rounds. Return the timings by tree name."""
    json_paths = {tree_name: Path(f"{output_stem}-{tree_name}.json") for tree_name in trees}
    log_paths = {tree_name: Path(f"{output_stem}-{tree_name}.log") for tree_name in trees}
    connections = socket.socketpair()
    processes = {}
    for process_index, (tree_name, tree) in enumerate(trees.items()):
        with connections[process_index] as connection, log_paths[tree_name].open("w") as log_file:
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--benchmark-quiet", *pytest_arguments]
            command += [f"--benchmark-json={json_paths[tree_name]}"]
            command += ["--turns", str(connection.fileno()), str(process_index)]
            processes[tree_name] = subprocess.Popen(
                command,
                cwd=tree / TIMING_SUBDIRECTORY,
                env=make_environment(tree_name, tree),
                pass_fds=[connection.fileno()],
                stdout=log_file,
                stderr=log_file,
            )
    exit_codes = {tree_name: process.wait() for tree_name, process in processes.items()}
    for tree_name, exit_code in exit_codes.items():
        if exit_code not in (0, PYTEST_NO_TESTS_COLLECTED):
            sys.exit(f"{log_paths[tree_name].read_text()}\npytest exited with code {exit_code} in the {tree_name} tree")
    return {tree_name: read_timings(path) for tree_name, path in json_paths.items()}


def compute_ratios(head: Timings, base: Timings) -> dict[str, float]:
    """Return the median ratio of `head` to `base` seconds for each case in both.

    The ratios are between adjacent rounds, so that a change in the machine's load affects both times.
    """
    ratios = {}
    for case_id in head.keys() & base.keys():
        round_pairs = zip(head[case_id], base[case_id], strict=False)
        ratios[case_id] = statistics.median(head_seconds / base_seconds for head_seconds, base_seconds in round_pairs)
    return ratios


def find_regressed_cases(ratios_by_case: dict[str, list[float]]) -> list[str]:
    """Return the ids of the cases whose ratio exceeds `MAX_SLOWDOWN_RATIO` in every attempt."""
    return sorted(case_id for case_id, ratios in ratios_by_case.items() if min(ratios) > MAX_SLOWDOWN_RATIO)


def compare_trees(trees: dict[str, Path], pytest_arguments: list[str]) -> tuple[Timings, dict[str, list[float]]]:
    """Return the head's timings in the first attempt, and each common case's ratio in each of its attempts."""
    retry_directory = OUTPUT_DIRECTORY / "retries"
    retry_directory.mkdir(parents=True, exist_ok=True)
    timestamp = f"{datetime.now(UTC):%Y%m%d-%H%M%S}"
    timings = run_interleaved(trees, pytest_arguments, OUTPUT_DIRECTORY / timestamp)
    ratios_by_case = {case_id: [ratio] for case_id, ratio in compute_ratios(**timings).items()}
    for attempt in range(1, MAX_ATTEMPTS):
        regressed_cases = find_regressed_cases(ratios_by_case)
        if not regressed_cases:
            break
        retry_timings = run_interleaved(trees, regressed_cases, retry_directory / f"{timestamp}-{attempt}")
        for case_id, ratio in compute_ratios(**retry_timings).items():
            ratios_by_case[case_id].append(ratio)
    return timings["head"], ratios_by_case


def format_case_name(case_id: str) -> str:
    return case_id.partition("::test_")[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--base", default="main", metavar="COMMIT", help="the commit to compare with (default: main)")
    parser.add_argument("--all", action="store_true", help="also run the cases marked `large`")
    options, pytest_arguments = parser.parse_known_args()
    if not options.all:
        pytest_arguments += ["-m", "not large"]

    with tempfile.TemporaryDirectory() as base_directory:
        export_commit(options.base, Path(base_directory))
        head_timings, ratios_by_case = compare_trees({"head": ROOT, "base": Path(base_directory)}, pytest_arguments)

    for case_id, round_seconds in head_timings.items():
        median_milliseconds = 1000 * statistics.median(round_seconds)
        ratios_text = ", ".join(f"{ratio:.2f}" for ratio in ratios_by_case.get(case_id, [])) or "new"
        print(f"{format_case_name(case_id):<64}{median_milliseconds:10.2f} ms   {ratios_text}")
    if not ratios_by_case:
        sys.exit(f"no selected case ran in both the working tree and {options.base}, so nothing was compared")
    regression_text = f"more than {MAX_SLOWDOWN_RATIO - 1:.0%} slower than {options.base}"
    if regressed_cases := find_regressed_cases(ratios_by_case):
        case_names = ", ".join(map(format_case_name, regressed_cases))
        sys.exit(f"{regression_text} in all {MAX_ATTEMPTS} attempts: {case_names}")
    print(f"none of {len(ratios_by_case)} cases is {regression_text}; the timings are in {OUTPUT_DIRECTORY}")


if __name__ == "__main__":
    main()
