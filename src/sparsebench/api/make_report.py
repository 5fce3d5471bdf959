"""`make_report`: tables, statistics and verdicts from records, or from a file of scores."""

from collections.abc import Sequence
from pathlib import Path

from sparsebench.errors import SparsebenchError
from sparsebench.files import PathLike
from sparsebench.report.building import build_report, build_scores_report
from sparsebench.report.model import Report
from sparsebench.report.writing import write_report
from sparsebench.storage.records import find_record_files
from sparsebench.storage.store import COMMITTED_RESULTS, DEFAULT_RESULTS, RunStore
from sparsebench.storage.sweeps import find_sweep_files
from sparsebench.studies.study import load_studies


def _has_records(results: PathLike) -> bool:
    return bool(find_record_files(Path(results)) or find_sweep_files(Path(results)))


def get_output_directory(results: PathLike, out: PathLike | None) -> Path:
    if out is not None:
        return Path(out)
    return (
        Path(DEFAULT_RESULTS, "report", "committed") if RunStore.open(results).is_committed else Path(results, "report")
    )


def make_report(
    studies: Sequence[PathLike] = (),
    *,
    add: Sequence[PathLike] = (),
    results: PathLike | None = None,
    scores: PathLike | None = None,
    optimum: float | None = None,
    out: PathLike | None = None,
) -> Report:
    """Write a report and return it. The arguments are those of `sparsebench report`."""
    if scores is not None:
        if studies or add or results is not None:
            raise SparsebenchError("--scores cannot be combined with studies, --add or --results")
        return write_report(
            build_scores_report(Path(scores), optimum), Path(out or Path(DEFAULT_RESULTS, "report", "scores"))
        )
    if optimum is not None:
        raise SparsebenchError("--optimum requires --scores")
    loaded_studies = load_studies(studies, add)
    results = results or (DEFAULT_RESULTS if add or _has_records(DEFAULT_RESULTS) else COMMITTED_RESULTS)
    if not _has_records(results):
        raise SparsebenchError(f"there are no records in {results}")
    report = build_report(loaded_studies, RunStore.open(results), include_other_runs=not studies)
    return write_report(report, get_output_directory(results, out))
