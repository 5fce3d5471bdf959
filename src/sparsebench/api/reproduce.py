"""`reproduce`: runs studies, and reports them beside the committed results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparsebench.api.make_report import get_output_directory
from sparsebench.contract.data import Precision
from sparsebench.execution.config import ExecutionConfig, validate_precision
from sparsebench.files import PathLike
from sparsebench.report.agreement import compare_tables
from sparsebench.report.building import build_report
from sparsebench.report.model import Report
from sparsebench.report.writing import validate_output_directory, write_report
from sparsebench.storage.store import COMMITTED_RESULTS, DEFAULT_RESULTS, RunStore
from sparsebench.studies.cell_requests import CellRequest, filter_cell_requests, make_cell_requests
from sparsebench.studies.requests import RunRequest, Skipped
from sparsebench.studies.running import record_inapplicable, run_requests
from sparsebench.studies.study import list_studies, load_studies


@dataclass(frozen=True)
class Reproduction:
    own: Report  # of the results directory, with its agreement with the committed results
    committed: Report | None  # None if only the user's studies were run, or with `add`
    problems: list[str]  # method files that do not load, missing data and failed runs


def _run_cells(
    cell_requests: list[CellRequest], store: RunStore, precision: Precision | None, execution: ExecutionConfig
) -> list[str]:
    """Return the problems."""
    problems = [request.reason for _, _, request in cell_requests if isinstance(request, Skipped)]
    requests = [request for _, _, request in cell_requests if isinstance(request, RunRequest)]
    for request, outcome in zip(requests, run_requests(requests, store, precision, execution), strict=True):
        if not isinstance(outcome, Skipped):
            problems += [record.failure_message for record in outcome if record.status == "failed"]
        elif outcome.cause == "not applicable":
            record_inapplicable(request, outcome)
        else:
            problems.append(f"{request.data_request.task.name} was not run: {outcome.reason}")
    return list(dict.fromkeys(problems))


def reproduce(
    studies: Sequence[PathLike] = (),
    *,
    budget: str = "quick",
    tasks: Sequence[str] = (),
    methods: Sequence[str] = (),
    add: Sequence[PathLike] = (),
    results: PathLike = DEFAULT_RESULTS,
    out: PathLike | None = None,
    workers: int | None = None,
    progress: bool = True,
    precision: str | None = None,
    slurm: Mapping[str, Any] | None = None,
) -> Reproduction:
    """Train what the studies lack and write their report. The arguments are those of `sparsebench reproduce`."""
    loaded_studies = load_studies(studies, add)
    cell_requests = filter_cell_requests(
        make_cell_requests(loaded_studies, budget, require_budget=bool(studies)), tasks, methods
    )
    resolved_precision, execution = validate_precision(precision), ExecutionConfig(workers, progress, slurm)
    builtin_studies = [] if add else [study for study in loaded_studies if study.reference in list_studies()]
    output_directory = get_output_directory(results, out)
    validate_output_directory(output_directory)
    if builtin_studies:
        validate_output_directory(output_directory / "committed")
    output_directory.mkdir(parents=True, exist_ok=True)  # fails before the training

    store = RunStore.open(results)
    problems = _run_cells(cell_requests, store, resolved_precision, execution)

    own_report, committed_report = build_report(loaded_studies, store), None
    if builtin_studies:
        committed_report = build_report(builtin_studies, RunStore(COMMITTED_RESULTS), include_other_runs=not studies)
        committed_report = write_report(committed_report, output_directory / "committed")
        own_report = replace(own_report, agreement=compare_tables(own_report.tables, committed_report.tables))
    return Reproduction(write_report(own_report, output_directory), committed_report, problems)
