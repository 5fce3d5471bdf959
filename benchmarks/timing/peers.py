"""Run the measurements behind docs/performance.md and docs/measurements.md, and write each to `measured/PART.json`.

Run it with `tox -e peers`, which installs the peer libraries, on an idle Linux machine.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import measure_locomotion
import measure_off_policy
import measure_offline
import measure_on_policy
import measure_precision
import measure_reports
import measure_system
from measure_system import AVAILABLE_CORES

from sparsebench.execution.executor import SINGLE_THREAD_ENVIRONMENT
from sparsebench.files import write_atomically
from sparsebench.storage import provenance

MEASURED_DIRECTORY = Path(__file__).parent / "measured"
# A part's function takes a temporary directory and returns its results. Their keys are those of the committed files.
TIMING_PARTS = {  # these start on one core
    "offline": measure_offline.measure_offline_updates,
    "neighbours": measure_offline.measure_neighbour_search,
    "rollouts": measure_on_policy.measure_throughput,
    "float32": measure_offline.measure_float32_updates,
    "locomotion": measure_locomotion.measure_locomotion,
    "sac_speed": measure_off_policy.measure_sac_speed,
    "bootstrap": measure_reports.measure_bootstrap,
    "reports": measure_reports.measure_report_generation,
    "simulators": measure_system.measure_simulator_overhead,
    "cores": measure_system.measure_core_scaling,
    "start_up": measure_system.measure_start_up,
    "loading": measure_system.measure_data_loading,
    "events": measure_system.measure_event_logging,
}
SCORE_PARTS = {  # these use all cores, and do not need an idle machine
    "learning": measure_on_policy.measure_final_returns,
    "sac_learning": measure_off_policy.measure_sac_learning,
    "precision": measure_precision.measure_precision_effect,
}
PARTS = TIMING_PARTS | SCORE_PARTS


def write_results(part_name: str, results: dict[str, object]) -> None:
    """Write `results` with their provenance to the part's file, and print them."""
    document = {
        "processor": provenance.get_processor_name(),
        "commit": provenance.get_commit(),
        "versions": provenance.get_versions(),
        "measured": results,
    }
    write_atomically(MEASURED_DIRECTORY / f"{part_name}.json", f"{json.dumps(document, indent=1)}\n".encode())
    print(part_name, *(f"{key}: {value}" for key, value in results.items()), sep="\n  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        choices=PARTS,
        metavar="PART",
        help=f"any of {', '.join(PARTS)} (default: all but {', '.join(SCORE_PARTS)}, which take hours)",
    )
    part_names = parser.parse_args().parts or list(TIMING_PARTS)
    # The libraries read these variables when they are imported, so the process restarts with them set.
    if any(os.environ.get(name) != value for name, value in SINGLE_THREAD_ENVIRONMENT.items()):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | SINGLE_THREAD_ENVIRONMENT)
    for part_name in part_names:
        os.sched_setaffinity(0, {max(AVAILABLE_CORES)} if part_name in TIMING_PARTS else AVAILABLE_CORES)
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_results(part_name, PARTS[part_name](Path(temporary_directory)))


if __name__ == "__main__":
    main()
