"""Renders a report as one page of GitHub Flavoured Markdown."""

import re

from sparsebench.report.formats import text_tables
from sparsebench.report.formats.figures import list_figures
from sparsebench.report.formats.text_tables import TextTable
from sparsebench.report.model import Report, ReportSection, ResultTable


def _escape_text(text: str) -> str:
    # An underscore inside a word needs no escape.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _render_row(row: list[str], is_italic: bool) -> str:
    texts = [f"*{_escape_text(text)}*" if text and is_italic else _escape_text(text) for text in row]
    return f"| {' | '.join(texts)} |"


def _render_table(rows: TextTable, *, is_numeric: bool = True, italic_rows: frozenset[int] = frozenset()) -> str:
    header, *body = (_render_row(row, index in italic_rows) for index, row in enumerate(rows))
    alignment = "--:|" if is_numeric else ":--|"
    delimiter_row = "|:--|" + alignment * (len(rows[0]) - 1)
    return "\n".join([header, delimiter_row, *body])


def _render_list(items: list[str]) -> str:
    return "\n".join(f"- {_escape_text(item)}" for item in items)


def _render_images(section: ReportSection) -> list[str]:
    return [f"![{figure.caption}]({figure.url})" for figure in list_figures(section)]


def _render_table_section(table: ResultTable) -> list[str]:
    blocks = [
        f"## {_escape_text(table.heading)}",
        f"Unit: {_escape_text(table.metric)}.",
        _render_table(text_tables.build_score_table(table), italic_rows=text_tables.find_published_row_indices(table)),
        _render_list(text_tables.list_footnotes(table)),
    ]
    if commands := table.fill_commands:
        code_block = "\n".join(f"    {' '.join(command.splitlines())}" for command in commands)
        blocks += ["To complete the table:", code_block]
    if table.summary:
        blocks.append(_render_table(text_tables.build_aggregate_table(table, table.summary)))
        blocks.append(_escape_text(text_tables.format_aggregate_note(table, table.summary)))
    if images := _render_images(table):
        blocks += ["<details><summary>Figures</summary>", *images, "</details>"]
    return blocks


def render_markdown(report: Report) -> str:
    blocks = [f"# {_escape_text(report.title)}"]
    if report.verdicts:
        sentences = [text_tables.format_verdict_counts(report), *text_tables.list_verdict_notes(report)]
        blocks += ["## Verdicts", " ".join(sentences)]
    for study, verdicts in report.verdicts_by_study:
        blocks.append(f"### {_escape_text(study)}")
        blocks.append(_render_table(text_tables.build_verdict_table(verdicts), is_numeric=False))
    if report.agreement:
        blocks += ["## Agreement with the committed results", text_tables.format_agreement_note(report)]
        if len(rows := text_tables.build_agreement_table(report)) > 1:
            blocks.append(_render_table(rows, is_numeric=False))
    for table in report.tables:
        blocks += _render_table_section(table)
    for comparison in report.tuning_comparisons:
        blocks += [
            f"## {_escape_text(comparison.heading)}",
            _render_table(text_tables.build_tuning_table(comparison)),
            _render_list(text_tables.list_tuning_notes(comparison)),
            *_render_images(comparison),
        ]
    return "\n\n".join(blocks) + "\n"
