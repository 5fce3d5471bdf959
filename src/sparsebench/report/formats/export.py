"""Exports a report as rows of data, for JSON and CSV."""

import csv
import io
import re
from statistics import fmean
from typing import Any

from sparsebench.report.model import Report, ResultTable, TableCell, Verdict
from sparsebench.report.normalisation import compute_normalised_returns

ExportRow = dict[str, Any]


def _export_cell(table: ResultTable, cell: TableCell) -> ExportRow:
    record = cell.records[0] if cell.records else None
    returns = compute_normalised_returns(cell)
    return {
        "group": table.name,
        "task": cell.task,
        "method": cell.method,
        "status": cell.status,
        "mean": cell.mean,
        "std": cell.std,
        "seeds": len(cell.records or cell.scores),
        "rising": cell.is_still_improving,
        "metric": table.metric,
        "budget": table.budget,
        "episodes": record.episodes if record else None,
        "source": record.data_source if record else None,
        "checksum": record.data.checksum if record and record.data else None,
        "command": cell.command,
        "mujoco": record.config.mujoco_version if record else None,
        "normalised_return": fmean(returns) if returns else None,
    }


def _export_verdict(verdict: Verdict) -> ExportRow:
    effect, low, high = verdict.effect or (None, None, None)
    return {
        "claim": verdict.claim,
        "verdict": verdict.outcome,
        "study": verdict.study,
        "budget": verdict.budget,
        "basis": verdict.basis,
        "effect": effect,
        "low": low,
        "high": high,
    }


def build_export_rows(report: Report) -> dict[str, list[ExportRow]]:
    """Return the rows by JSON key, which is also the stem of the CSV file."""
    return {
        "aggregates": [
            {"group": table.name, "method": method, "metric": metric, **estimate._asdict()}
            for table in report.tables
            if table.summary
            for method, estimates in table.summary.aggregates.items()
            for metric, estimate in estimates.items()
        ],
        "cells": [_export_cell(table, cell) for table in report.tables for cell in table.cells.values()],
        "claims": [_export_verdict(verdict) for verdict in report.verdicts],
        "tuning": [
            {"group": comparison.name, "task": comparison.task, "method": label, "episodes": episode_count}
            | estimate._asdict()
            for comparison in report.tuning_comparisons
            for label, curve in comparison.curves.items()
            for episode_count, estimate in enumerate(curve, start=1)
        ],
    }


def _to_csv_value(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.10g}")  # the last digits depend on the processor
    if isinstance(value, str) and re.match(r"[=+\-@\t\r]", value):
        return f"'{value}"  # a spreadsheet would evaluate it as a formula
    return value


def render_csv(rows: list[ExportRow]) -> str:
    """Return the header and `rows`, or an empty string if there are no rows."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    if rows:
        writer.writerow(rows[0].keys())
    writer.writerows(map(_to_csv_value, row.values()) for row in rows)
    return output.getvalue()
