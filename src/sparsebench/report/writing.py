"""Renders a report in every format and writes it to its output directory."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sparsebench.report.formats.export import build_export_rows, render_csv
from sparsebench.report.formats.figures import list_figures, render_figures
from sparsebench.report.formats.html import render_html
from sparsebench.report.formats.latex import render_latex_document, render_latex_table
from sparsebench.report.formats.markdown import render_markdown
from sparsebench.report.manifest import sync_files, validate_paths
from sparsebench.report.model import Report

# The files that every report has.
COMMON_PATHS = ("report.html", "report.md", "report.tex", "aggregates.csv", "cells.csv", "claims.csv", "tuning.csv")


def list_figure_paths(report: Report) -> list[str]:
    """Return the relative paths of all PNG and PDF files, without rendering them."""
    figures = [figure for section in report.sections for figure in list_figures(section)]
    return [path for figure in figures for path in (figure.png_path, figure.pdf_path)]


def render_text_files(report: Report, images: Mapping[str, bytes]) -> dict[str, str]:
    """Return all text files by relative path. `images` maps each figure's `png_path` to the bytes to embed in HTML."""
    texts = {
        "report.html": render_html(report, images),
        "report.md": render_markdown(report),
        "report.tex": render_latex_document(report),
    }
    texts |= {f"tables/{table.name}.tex": render_latex_table(table) for table in report.tables}
    texts |= {f"{name}.csv": render_csv(rows) for name, rows in build_export_rows(report).items()}
    return texts


def validate_output_directory(directory: Path) -> None:
    """Raise the error of `write_report` early, if one of `COMMON_PATHS` in `directory` is not a report's file."""
    validate_paths(directory, COMMON_PATHS)


def write_report(report: Report, output_directory: Path) -> Report:
    """Replace the report in `output_directory`, and return it with that directory. Never overwrite another file."""
    images = {path: content for section in report.sections for path, content in render_figures(section).items()}
    texts = {path: text.encode() for path, text in render_text_files(report, images).items()}
    sync_files(output_directory, texts | images)
    return replace(report, output_directory=output_directory)
