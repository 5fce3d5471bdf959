"""Formats single values as text: estimates, cells and settings."""

from statistics import fmean, stdev

from sparsebench.report.model import Estimate, TableCell
from sparsebench.report.normalisation import compute_normalised_returns

OTHER_CONDITIONS_MARKER = "*"
OTHER_CONDITIONS_NOTE = (
    f"Cells marked {OTHER_CONDITIONS_MARKER} are not compared with the unmarked cells of their task."
)
STILL_IMPROVING_MARKER = "^"
STILL_IMPROVING_NOTE = f"{STILL_IMPROVING_MARKER} The learning curve was still rising."


def format_estimate(estimate: Estimate, decimal_places: int = 1, *, signed: bool = False) -> str:
    format_spec = f"{'+' if signed else ''}z.{decimal_places}f"
    if estimate.low is None:
        return f"{estimate.value:{format_spec}}"
    return f"{estimate.value:{format_spec}} [{estimate.low:{format_spec}}, {estimate.high:{format_spec}}]"


def format_mean_and_std(mean: float, std: float | None, decimal_places: int) -> str:
    text = f"{mean:z.{decimal_places}f}"
    return text if std is None else f"{text} ± {std:.{decimal_places}f}"


def format_cell(cell: TableCell, decimal_places: int) -> str:
    text = _format_result(cell, decimal_places)
    return f"{text} {OTHER_CONDITIONS_MARKER}" if cell.has_other_conditions else text


def format_normalised_return(cell: TableCell) -> str:
    returns = compute_normalised_returns(cell)
    return format_mean_and_std(fmean(returns), stdev(returns) if len(returns) > 1 else None, 1) if returns else ""


def _format_result(cell: TableCell, decimal_places: int) -> str:
    if cell.status == "outdated":
        scores = [record.score for record in cell.records if record.score is not None]
        has_mean = scores and len(scores) == len(cell.records)
        return f"outdated (was {fmean(scores):z.{decimal_places}f})" if has_mean else "outdated"
    if cell.status == "failed":
        failure_count = sum(record.status == "failed" for record in cell.records)
        return f"failed ({failure_count} of {len(cell.records)})"
    if cell.needs_download:
        return "not run"
    if cell.status == "not applicable":
        return "n/a"
    if cell.mean is None:
        return f"missing ({len(cell.records)} done)" if cell.records else "missing"
    text = format_mean_and_std(cell.mean, cell.std, decimal_places)
    return f"{text} {STILL_IMPROVING_MARKER}" if cell.is_still_improving else text
