"""Prints the summary of a report or a sweep to standard output."""

import math

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console

from sparsebench.report.formats import text_tables
from sparsebench.report.formats.text_tables import TextTable
from sparsebench.report.model import Report, ResultTable, TuningComparison
from sparsebench.report.tuning import compare_sweeps
from sparsebench.storage.sweeps import Sweep
from sparsebench.studies.schema import format_setting_value

COLUMN_GAP = 3


def _create_console(width: int | None = None) -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=width)


def _print_text(text: str, style: str | None = None) -> None:
    _create_console().print(text, style=style, soft_wrap=True)


def _measure_width(rows: TextTable) -> int:
    return sum(max(map(cell_len, column)) + COLUMN_GAP for column in zip(*rows, strict=True)) - COLUMN_GAP


def _transpose_table(rows: TextTable) -> TextTable:
    transposed = [list(column) for column in zip(*rows, strict=True)]
    transposed[0][0] = ""  # it named the original first column
    return transposed


def _print_table(rows: TextTable, *, is_numeric: bool = True) -> None:
    """Print at full width, even in a narrower terminal, so that no number is truncated."""
    width = _measure_width(rows)
    table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, width=width)
    for index, name in enumerate(rows[0]):
        table.add_column(name, justify="right" if index > 0 and is_numeric else "left", no_wrap=True)
    for row in rows[1:]:
        table.add_row(*row)
    _create_console(width).print(table)


def _print_tuning_comparison(comparison: TuningComparison) -> None:
    _print_text(f"\n{comparison.heading}", "bold")
    _print_table(text_tables.build_tuning_table(comparison))
    for note in text_tables.list_tuning_notes(comparison):
        _print_text(note)


def _print_result_table(table: ResultTable) -> None:
    _print_text(f"\n{table.heading}: {table.metric}", "bold")
    rows = text_tables.build_score_table(table)
    if _measure_width(rows) > _create_console().width:
        rows = min(rows, _transpose_table(rows), key=_measure_width)
    _print_table(rows)
    for note in text_tables.list_footnotes_and_commands(table):
        _print_text(note)
    if table.summary and len(table.summary.tasks) > 1:
        column_count = 1 + len(text_tables.METRIC_LABELS)  # omits the probability of improvement
        _print_text("")
        _print_table([row[:column_count] for row in text_tables.build_aggregate_table(table, table.summary)])
        _print_text(text_tables.format_aggregate_note(table, table.summary))


def print_sweep(sweep: Sweep) -> None:
    """Print the trials from best to worst, then the score against the tuning budget."""
    rows = [["score", *sweep.ranges]]
    for trial in sorted(
        sweep.trials, key=lambda trial: -math.inf if trial.score is None else trial.score, reverse=True
    ):
        score = "failed" if trial.score is None else f"{trial.score:.2f}"
        rows.append([score, *map(format_setting_value, trial.settings.values())])
    _print_table(rows)
    (comparison,) = compare_sweeps([sweep])
    _print_tuning_comparison(comparison)


def print_report(report: Report) -> None:
    """Print the tables that have runs, and the verdicts after them so that they stay on the screen."""
    _print_text(f"\n=== {report.title} ===", "bold")
    for table in report.tables:
        if table.has_runs:
            _print_result_table(table)
    for comparison in report.tuning_comparisons:
        _print_tuning_comparison(comparison)
    if shown_verdicts := [verdict for verdict in report.verdicts if verdict.budget or verdict.is_added]:
        _print_text(f"\nVerdicts. {text_tables.format_verdict_counts(report)}", "bold")
        _print_table(text_tables.build_verdict_table(shown_verdicts), is_numeric=False)
        _print_text(" ".join(text_tables.list_verdict_notes(report)))
    if report.agreement:
        _print_text("\nAgreement with the committed results", "bold")
        if len(rows := text_tables.build_agreement_table(report)) > 1:
            _print_table(rows, is_numeric=False)
        _print_text(text_tables.format_agreement_note(report))
    _print_text(
        f"\nThe full report is {report.output_directory}/report.html, "
        "with Markdown, LaTeX, CSV and figures in the same directory."
    )
