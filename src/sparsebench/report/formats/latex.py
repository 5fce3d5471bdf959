"""Renders a report as LaTeX tables, which need the packages booktabs and graphicx."""

import re
from collections.abc import Mapping

from sparsebench.report.formats import text_tables
from sparsebench.report.formats.text_tables import TextTable
from sparsebench.report.model import Report, ResultTable

ESCAPE_SEQUENCES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}
PRINTED_NAMES = {
    "bc": "BC",
    "cde": "CDE",
    "chunked_bc": "Chunked BC",
    "cpl": "CPL",
    "cql": "CQL",
    "failure_ppo": "Failure-PPO",
    "failure_trpo": "Failure-TRPO",
    "filtered_bc": "Filtered BC",
    "fql": "FQL",
    "gail": "GAIL",
    "iql": "IQL",
    "pofd": "POfD",
    "ppo": "PPO",
    "preforl": "PREFORL",
    "rebrac": "ReBRAC",
    "sac": "SAC",
    "td3_bc": "TD3+BC",
    "trpo": "TRPO",
}
PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage[T1]{fontenc}
\usepackage{booktabs,graphicx,lmodern}
\begin{document}
"""


def _escape_character(character: str) -> str:
    if character in ESCAPE_SEQUENCES:
        return ESCAPE_SEQUENCES[character]
    if character.isascii() or (character.isalpha() and ord(character) < 256):
        return character
    return f"[U+{ord(character):04X}]"  # pdfLaTeX fails on characters beyond Latin-1, which its fonts lack


def _escape_text(text: str) -> str:
    return "".join(map(_escape_character, " ".join(text.split()))).replace("--", "-{}-")


def _render_row(row: list[str], commands: list[str]) -> str:
    # The braces prevent a leading [ or * from being parsed as an option of the preceding line break.
    texts = (
        f"{command}{{{_escape_text(PRINTED_NAMES.get(text, text))}}}"
        for text, command in zip(row, commands, strict=True)
    )
    return " & ".join(texts) + r" \\"


def _select_font_commands(table: ResultTable) -> dict[tuple[int, int], str]:
    """Set each task's best comparable mean in bold, and published values and returns in italics."""
    best_means: dict[str, float] = {}
    for cell in table.cells.values():
        if cell.mean is not None and not cell.has_other_conditions:
            best_means[cell.task] = max(best_means.get(cell.task, cell.mean), cell.mean)
    commands: dict[tuple[int, int], str] = {}
    for row_index, row in enumerate(text_tables.build_score_rows(table), start=1):
        if row.cells is None:
            commands |= {(row_index, column): r"\textit" for column in range(len(row.texts) + 1)}
        for column, cell in enumerate(row.cells or [], start=1):
            if cell.mean is not None and cell.mean == best_means.get(cell.task) and not cell.has_other_conditions:
                commands[row_index, column] = r"\textbf"
    return commands


def _render_float(
    caption: str,
    rows: TextTable,
    notes: list[str],
    *,
    name: str,
    alignment: str = "r",
    fonts: Mapping[tuple[int, int], str] | None = None,
) -> str:
    """`fonts` has LaTeX commands by row and column."""
    header, *body = (
        _render_row(row, [(fonts or {}).get((index, column), "") for column in range(len(row))])
        for index, row in enumerate(rows)
    )
    label = re.sub(r"[^A-Za-z0-9]+", "-", name)
    lines = [
        r"\begin{table}[!ht]",
        r"\centering\small",
        rf"\caption{{{_escape_text(caption)}}}\label{{tab:{label}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{alignment * (len(rows[0]) - 1)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize\raggedright {_escape_text(' '.join(notes))}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def render_latex_table(table: ResultTable) -> str:
    text = _render_float(
        f"{table.heading}: {table.metric}",
        text_tables.build_score_table(table),
        text_tables.list_footnotes(table),
        name=table.name,
        fonts=_select_font_commands(table),
    )
    if table.summary:
        rows = text_tables.build_aggregate_table(table, table.summary)
        note = text_tables.format_aggregate_note(table, table.summary)
        text += _render_float(f"{table.heading}: aggregates", rows, [note], name=f"{table.name}-aggregates")
    return text


def render_latex_document(report: Report) -> str:
    verdict_page = ""
    for index, (study, verdicts) in enumerate(report.verdicts_by_study):
        rows = text_tables.build_verdict_table(verdicts)
        notes = text_tables.list_verdict_notes(report) if index == 0 else []
        verdict_page += _render_float(f"Verdicts: {study}", rows, notes, name=f"verdicts-{index + 1}", alignment="l")
    pages = [verdict_page] if verdict_page else []
    pages += map(render_latex_table, report.tables)
    for comparison in report.tuning_comparisons:
        rows = text_tables.build_tuning_table(comparison)
        pages.append(
            _render_float(comparison.heading, rows, text_tables.list_tuning_notes(comparison), name=comparison.name)
        )
    return PREAMBLE + "\\clearpage\n".join(pages) + "\\end{document}\n"
