"""Renders a report as one self-contained HTML page without scripts."""

import base64
from collections.abc import Mapping
from typing import NamedTuple

import jinja2

from sparsebench.report.formats import text_tables
from sparsebench.report.formats.figures import COLOURS, list_figures
from sparsebench.report.formats.values import format_cell
from sparsebench.report.model import Report, TableCell
from sparsebench.studies.schema import format_setting_value

PLOT_WIDTH = 440
PLOT_HEIGHT = 150


class CurvePlot(NamedTuple):
    """The learning curves of one cell."""

    polylines: dict[int, list[tuple[float, float]]]  # by seed, in SVG coordinates
    min_score: float
    max_score: float
    last_update: int


def _build_curve_plot(cell: TableCell) -> CurvePlot | None:
    records = [record for record in cell.records if record.curve]
    if not records:
        return None
    scores = [point.score for record in records for point in record.curve]
    min_score = min(*scores, 0)
    max_score = max(scores) if max(scores) > min_score else min_score + 1
    last_update = max(record.curve[-1].update for record in records)
    polylines = {
        record.seed: [
            (
                round(PLOT_WIDTH * point.update / last_update, 1),
                round(PLOT_HEIGHT * (1 - (point.score - min_score) / (max_score - min_score)), 1),
            )
            for point in record.curve
        ]
        for record in records
    }
    return CurvePlot(polylines, min_score, max_score, last_update)


def render_html(report: Report, images: Mapping[str, bytes]) -> str:
    """`images` maps each figure's `png_path` to the bytes to embed."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sparsebench.report.formats", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    cells = [cell for table in report.tables for cell in table.cells.values()]
    anchors = {id(cell): f"cell-{index}" for index, cell in enumerate(cells)}
    return environment.get_template("page.html").render(
        report=report,
        text_tables=text_tables,
        build_curve_plot=_build_curve_plot,
        encode_image=lambda figure: base64.b64encode(images[figure.png_path]).decode(),
        format_cell=format_cell,
        format_setting_value=format_setting_value,
        get_anchor=lambda cell: anchors[id(cell)],
        list_figures=list_figures,
        colours=COLOURS,
        plot_width=PLOT_WIDTH,
        plot_height=PLOT_HEIGHT,
    )
