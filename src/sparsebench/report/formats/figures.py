"""Plots a table's statistics and tuning curves with rliable, as PNG and PDF.

matplotlib and `rliable.plot_utils` are slow to import, so only the functions that plot import them.
"""

import io
import warnings
from collections.abc import Callable
from functools import partial
from textwrap import fill
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.report.formats.text_tables import BOOTSTRAP_NOTE, METRIC_LABELS
from sparsebench.report.model import Estimate, ReportSection, ResultTable, TableSummary, TuningComparison

# Okabe and Ito's colour-blind-safe palette without yellow, then four colours of Paul Tol's.
COLOURS = [
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
    "#777777",
    "#882255",
    "#000000",
    "#999933",
    "#332288",
    "#DDCC77",
]
LINE_STYLES = ["solid", "dashed", "dotted", "dashdot"]  # the next one is used each time the colours repeat
RC_PARAMS = {"text.parse_math": False, "font.size": 8, "pdf.fonttype": 42, "savefig.dpi": 110, "savefig.bbox": "tight"}
FOOTNOTE_CHARACTERS_PER_INCH = 18
FONT_SIZES = {"labelsize": "large", "ticklabelsize": "large"}


class Figure(NamedTuple):
    name: str
    caption: str
    plot: Callable[[], Any]  # creates the matplotlib figure

    @property
    def png_path(self) -> str:
        return f"figures/{self.name}.png"

    @property
    def pdf_path(self) -> str:
        return f"figures/{self.name}.pdf"

    @property
    def url(self) -> str:
        return quote(self.png_path)


def list_figures(section: ReportSection) -> list[Figure]:
    """Return the figures without plotting them. A table has none unless it has two methods to compare."""
    if isinstance(section, TuningComparison):
        return [Figure(f"{section.name}-budget", "Score against tuning budget", partial(_plot_tuning_curves, section))]
    summary = section.summary
    if not summary or not summary.improvement_probabilities:
        return []
    plots = [
        ("aggregates", "Aggregates with their intervals", _plot_aggregates),
        ("profiles", "Performance profiles", _plot_performance_profiles),
        ("improvement", "Probability of improvement", _plot_improvement_probabilities),
    ]
    if summary.iqm_curves:
        plots.append(("curves", "Sample efficiency", _plot_iqm_curves))
    return [
        Figure(f"{section.name}-{suffix}", caption, partial(plot, section.heading, summary))
        for suffix, caption, plot in plots
    ]


def render_figures(section: ReportSection) -> dict[str, bytes]:
    """Return the PNG and PDF files of `list_figures(section)` by relative path."""
    figures = list_figures(section)
    if not figures:
        return {}
    import matplotlib.pyplot as plt

    files = {}
    with (
        plt.style.context(["default", RC_PARAMS]),
        plt.ioff(),
        warnings.catch_warnings(action="ignore", category=UserWarning),  # missing glyphs and zero-width axis limits
    ):
        for figure in figures:
            plot = figure.plot()
            if isinstance(section, ResultTable):
                _add_footnote(plot, BOOTSTRAP_NOTE)
            bounding_box = plot.get_tightbbox().padded(0.1)
            files[figure.png_path] = _encode_plot(plot, "png", bounding_box, metadata={"Software": None})
            files[figure.pdf_path] = _encode_plot(plot, "pdf", bounding_box, metadata={"CreationDate": None})
            plt.close(plot)
    return files


def _add_footnote(plot: Any, text: str) -> None:
    box = plot.get_tightbbox()  # in inches
    width, height = plot.get_size_inches()
    lines = fill(text, round(box.width * FOOTNOTE_CHARACTERS_PER_INCH))
    plot.text(box.x0 / width, (box.y0 - 0.05) / height, lines, va="top", size="small", color="#555555")


def _encode_plot(plot: Any, file_format: str, bounding_box: Any, metadata: dict[str, None]) -> bytes:
    buffer = io.BytesIO()
    plot.savefig(buffer, format=file_format, bbox_inches=bounding_box, metadata=metadata)
    return buffer.getvalue()


def _split_estimates(estimates: dict[str, list[Estimate]]) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return values and intervals in rliable's layout. A missing interval gets zero width, which hides it."""
    values = {}
    intervals = {}
    for name, series in estimates.items():
        columns = np.array(
            [[estimate.value if field is None else field for field in estimate] for estimate in series]
        ).T
        values[name] = columns[0]
        intervals[name] = columns[1:]
    return values, intervals


def _assign_colours(methods: list[str]) -> dict[str, str]:
    return {method: COLOURS[index % len(COLOURS)] for index, method in enumerate(methods)}


def _annotate_lines(axes: Any, title: str, methods: list[str], plotted_methods: list[str]) -> None:
    """Add the title and legend. Line styles follow the index in `methods`, so they agree between figures."""
    for line, method in zip(axes.lines, plotted_methods, strict=True):
        line.set_linestyle(LINE_STYLES[methods.index(method) // len(COLOURS) % len(LINE_STYLES)])
    axes.legend(
        axes.lines, plotted_methods, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, handlelength=3.5
    )
    axes.set_title(title, fontsize="large")


def _plot_tuning_curves(comparison: TuningComparison) -> Any:
    from rliable import plot_utils

    methods = list(comparison.curves)
    values, intervals = _split_estimates(comparison.curves)
    episode_counts = np.arange(1, len(values[methods[0]]) + 1)
    axes = plot_utils.plot_sample_efficiency_curve(
        episode_counts,
        values,
        intervals,
        colors=_assign_colours(methods),
        figsize=(5, 3),
        marker="",
        xlabel="Episodes used for policy selection",
        ylabel=f"Score ({comparison.metric})",
        **FONT_SIZES,
    )
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    _annotate_lines(axes, comparison.heading, methods, methods)
    return axes.figure


def _plot_aggregates(heading: str, summary: TableSummary) -> Any:
    from rliable import plot_utils

    methods = list(summary.aggregates)
    estimates = {method: list(summary.aggregates[method].values()) for method in reversed(methods)}
    values, intervals = _split_estimates(estimates)
    figure, panels = plot_utils.plot_interval_estimates(
        values,
        intervals,
        list(METRIC_LABELS.values()),
        colors=_assign_colours(methods),
        xlabel="",
        subfigure_width=2.2,
        row_height=0.3,
    )
    figure.set_figheight(0.5 + 0.28 * len(methods))
    for panel in panels:
        panel.use_sticky_edges = False
        panel.tick_params(labelsize="large")
        panel.title.set_fontsize("x-large")
        panel.margins(x=0.08)
    panels[1].annotate(
        f"{heading}: {summary.unit}",
        xy=(1, 0),
        xytext=(0, -32),
        xycoords="axes fraction",
        textcoords="offset points",
        ha="center",
        size="large",
    )
    return figure


def _plot_performance_profiles(heading: str, summary: TableSummary) -> Any:
    from rliable import plot_utils

    methods = list(summary.aggregates)
    values, intervals = _split_estimates(summary.performance_profiles)
    axes = plot_utils.plot_performance_profiles(
        values,
        summary.thresholds,
        intervals,
        colors=_assign_colours(methods),
        alpha=0.1,
        figsize=(5, 3),
        xlabel=f"Threshold ({summary.unit})",
        ylabel="Fraction of runs above the threshold",
        **FONT_SIZES,
    )
    _annotate_lines(axes, heading, methods, methods)
    return axes.figure


def _plot_improvement_probabilities(heading: str, summary: TableSummary) -> Any:
    from rliable import plot_utils

    colours = _assign_colours(list(summary.aggregates))
    probabilities = summary.improvement_probabilities
    baselines = list(reversed(probabilities))
    estimates = {f"{summary.reference_method}\0{baseline}": [probabilities[baseline]] for baseline in baselines}
    values, intervals = _split_estimates(estimates)
    axes = plot_utils.plot_probability_of_improvement(
        {pair: value[0] for pair, value in values.items()},
        {pair: interval[:, 0] for pair, interval in intervals.items()},
        pair_separator="\0",
        figsize=(4, 0.6 + 0.28 * len(baselines)),
        colors=[colours[baseline] for baseline in baselines],
        xticks=[0, 0.25, 0.5, 0.75, 1],
        xlabel="Probability that a run of the left method beats one of the right",
        left_ylabel="",
        right_ylabel="",
        **FONT_SIZES,
    )
    axes.axvline(0.5, color="grey", linestyle="dotted")
    axes.set_xlim(-0.02, 1.02)
    axes.set_title(heading, fontsize="large")
    return axes.figure


def _plot_iqm_curves(heading: str, summary: TableSummary) -> Any:
    from rliable import plot_utils

    methods = list(summary.aggregates)
    axes: Any = None
    for method, curve in summary.iqm_curves.items():  # one call each, because their lengths may differ
        progress_percentages = 100 * np.arange(1, len(curve) + 1) / len(curve)
        values, intervals = _split_estimates({method: curve})
        axes = plot_utils.plot_sample_efficiency_curve(
            progress_percentages,
            values,
            intervals,
            colors=_assign_colours(methods),
            figsize=(5, 3),
            ax=axes,
            marker=".",
            xlabel="Training progress, %",
            ylabel=fill(f"IQM ({summary.unit})", 32),
            **FONT_SIZES,
        )
    _annotate_lines(axes, heading, methods, list(summary.iqm_curves))
    return axes.figure
