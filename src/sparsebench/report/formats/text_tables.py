"""Converts the parts of a report to rows of text and their notes, which each output format then lays out."""

from collections import Counter, defaultdict
from typing import NamedTuple, get_args

from sparsebench.report.decision_rule import MIN_SEED_COUNT
from sparsebench.report.formats.values import (
    OTHER_CONDITIONS_NOTE,
    STILL_IMPROVING_NOTE,
    format_cell,
    format_estimate,
    format_mean_and_std,
    format_normalised_return,
)
from sparsebench.report.model import (
    ClaimOutcome,
    Report,
    ResultTable,
    TableCell,
    TableSummary,
    TuningComparison,
    Verdict,
)
from sparsebench.report.tuning import ARM_COUNT
from sparsebench.studies.schema import format_settings

TextTable = list[list[str]]  # the first row is the header

METRIC_LABELS = {"iqm": "IQM", "mean": "Mean", "median": "Median", "optimality_gap": "Optimality gap"}
VERDICT_RULE_NOTE = (
    "The effect is the first method's mean minus the second's, averaged over tasks, in normalised points. Its "
    "95% interval is Welch's, widened for the number of claims in the study and for one unseen collapsed run. A claim "
    "is supported if the interval is inside the claimed range, and contradicted if it is entirely outside."
)
QUICK_BUDGET_NOTE = "Verdicts at the quick budget use small networks and a few tasks. They do not test the papers."
DENSE_RETURN_NOTE = "Dense returns are normalised as in D4RL: 0 is a random policy and 100 an expert."
BOOTSTRAP_NOTE = (
    "Intervals are 95% stratified bootstraps of the observed seeds. They are narrower than a verdict's, which also "
    "allows for few seeds, an unseen collapse and other claims."
)
TUNING_EPISODE_COUNTS = (1, 8, 50, 200)
TUNING_RULE_NOTE = (
    f"The score of the policy that a UCB bandit selects from {ARM_COUNT} trials after the given number of episodes. "
    "Brackets are 95% intervals over the trials."
)


class TableRow(NamedTuple):
    label: str
    texts: list[str]
    cells: list[TableCell] | None  # None in a row of returns or of published values


def get_decimal_places(table: ResultTable) -> int:
    means = [cell.mean or 0 for cell in table.cells.values()] + [mean for mean, _ in table.published.values()]
    largest_mean = max(map(abs, means))
    if largest_mean >= 1000:
        return 0
    if largest_mean >= 10 or "%" in table.metric:
        return 1
    return 2 if largest_mean > 1 else 3


def _get_task_labels(table: ResultTable) -> dict[str, str]:
    """Omit a common suite prefix in a study's table, whose title names the suite."""
    prefix = table.tasks[0].split("/")[0] + "/"
    if table.budget and all(task.startswith(prefix) for task in table.tasks):
        return {task: task.removeprefix(prefix) for task in table.tasks}
    return {task: task for task in table.tasks}


def build_score_header(table: ResultTable) -> list[str]:
    return ["method", *_get_task_labels(table).values()] if table.methods_as_rows else ["task", *table.methods]


def build_score_rows(table: ResultTable) -> list[TableRow]:
    """Return the measured rows, each followed by its dense returns and its published values if it has any."""
    if table.methods_as_rows:
        row_keys = {method: [(task, method) for task in table.tasks] for method in table.methods}
    else:
        task_labels = _get_task_labels(table)
        row_keys = {task_labels[task]: [(task, method) for method in table.methods] for task in table.tasks}
    decimal_places = get_decimal_places(table)
    rows = []
    for label, cell_keys in row_keys.items():
        cells = [table.cells[cell_key] for cell_key in cell_keys]
        rows.append(TableRow(label, [format_cell(cell, decimal_places) for cell in cells], cells))
        if any(returns := [format_normalised_return(cell) for cell in cells]):
            rows.append(TableRow("dense return", returns, None))
        published = [table.published.get(cell_key) for cell_key in cell_keys]
        if any(published):
            texts = [format_mean_and_std(*value, decimal_places) if value else "" for value in published]
            rows.append(TableRow("published", texts, None))
    return rows


def build_score_table(table: ResultTable) -> TextTable:
    return [build_score_header(table), *([row.label, *row.texts] for row in build_score_rows(table))]


def find_published_row_indices(table: ResultTable) -> frozenset[int]:
    """Return indices into the result of `build_score_table`."""
    return frozenset(index for index, row in enumerate(build_score_rows(table), start=1) if row.cells is None)


def list_footnotes(table: ResultTable) -> list[str]:
    """Return the table's notes, each distinct cell note with its cells, and the errors of failed runs."""
    footnotes = list(table.notes)
    cells = table.cells.values()
    if any(map(format_normalised_return, cells)):
        footnotes.append(DENSE_RETURN_NOTE)
    if any(cell.is_still_improving for cell in cells):
        footnotes.append(STILL_IMPROVING_NOTE)
    if any(cell.has_other_conditions for cell in cells):
        footnotes.append(OTHER_CONDITIONS_NOTE)
    cells_by_note = defaultdict(list)
    for cell in cells:
        for note in cell.notes:
            cells_by_note[note].append(cell)
    footnotes += [f"{_describe_cells(table, note_cells)}: {note}." for note, note_cells in cells_by_note.items()]
    return footnotes + [
        record.failure_message
        for cell in cells
        if cell.status == "failed"
        for record in cell.records
        if record.status == "failed"
    ]


def _describe_cells(table: ResultTable, cells: list[TableCell]) -> str:
    """Group methods that have the same tasks. Name a complete row or column by its label only."""
    tasks_by_method = defaultdict(list)
    for cell in cells:
        tasks_by_method[cell.method].append(cell.task)
    methods_by_tasks = defaultdict(list)
    for method, method_tasks in tasks_by_method.items():
        methods_by_tasks[tuple(method_tasks)].append(method)
    task_labels = _get_task_labels(table)
    descriptions = []
    for tasks, methods in methods_by_tasks.items():
        method_names = ", ".join(methods)
        task_names = ", ".join(task_labels[task] for task in tasks)
        if list(tasks) == table.tasks:
            descriptions.append(method_names)
        elif methods == table.methods:
            descriptions.append(task_names)
        else:
            descriptions.append(f"{method_names} on {task_names}")
    return "; ".join(descriptions)


def list_footnotes_and_commands(table: ResultTable) -> list[str]:
    commands = [f"To complete the table: {command}" for command in table.fill_commands]
    return list_footnotes(table) + commands


def build_aggregate_table(table: ResultTable, summary: TableSummary) -> TextTable:
    decimal_places = get_decimal_places(table) if summary.unit == table.metric else 1
    probabilities = summary.improvement_probabilities
    header = ["method", *METRIC_LABELS.values()]
    if probabilities:
        header.append(f"P({summary.reference_method} is better)")
    rows = [header]
    for method, estimates in summary.aggregates.items():
        row = [method, *(format_estimate(estimate, decimal_places) for estimate in estimates.values())]
        if probabilities:
            row.append(format_estimate(probabilities[method], 2) if method in probabilities else "")
        rows.append(row)
    return rows


def format_aggregate_note(table: ResultTable, summary: TableSummary) -> str:
    has_intervals = any(estimates["iqm"].low is not None for estimates in summary.aggregates.values())
    sentences = [
        f"Over {len(summary.tasks)} of {len(table.tasks)} tasks; unit: {summary.unit}.",
        f"The optimality gap is measured to {summary.optimum:g}.",
        BOOTSTRAP_NOTE if has_intervals else "One seed gives no interval.",
    ]
    if excluded_tasks := [task for task in table.tasks if task not in summary.tasks]:
        sentences.append(f"Excluded because a method has no comparable score: {', '.join(excluded_tasks)}.")
    return " ".join(sentences)


def build_verdict_table(verdicts: list[Verdict]) -> TextTable:
    rows = [["claim", "verdict", "effect", "budget", "basis"]]
    for verdict in verdicts:
        effect = format_estimate(verdict.effect, signed=True) if verdict.effect else ""
        rows.append([verdict.claim, verdict.outcome, effect, verdict.budget or "", verdict.basis])
    return rows


def format_verdict_counts(report: Report) -> str:
    counts = Counter(verdict.outcome for verdict in report.verdicts)
    outcome_counts = ", ".join(f"{counts[outcome]} {outcome}" for outcome in get_args(ClaimOutcome))
    return f"{len(report.verdicts)} claims: {outcome_counts}."


def list_verdict_notes(report: Report) -> list[str]:
    if any(verdict.budget == "quick" for verdict in report.verdicts):
        return [VERDICT_RULE_NOTE, QUICK_BUDGET_NOTE]
    return [VERDICT_RULE_NOTE]


def build_agreement_table(report: Report) -> TextTable:
    """Return the cells that are not identical."""
    rows = [["table", "task", "method", "yours", "committed", "agreement"]]
    for table, user_cell, committed_cell, outcome in report.agreement:
        if outcome != "identical":
            texts = [format_cell(cell, get_decimal_places(table)) for cell in (user_cell, committed_cell)]
            rows.append([table.heading, user_cell.task, user_cell.method, *texts, outcome])
    return rows


def format_agreement_note(report: Report) -> str:
    counts = Counter(comparison.outcome for comparison in report.agreement)
    sentences = [
        f"Of {len(report.agreement)} cells, {counts['identical']} are identical to the committed ones, "
        f"{counts['within seed noise']} within seed noise and {counts['different']} different."
    ]
    if counts["too few seeds"]:
        sentences.append(
            f"Unequal, with too few seeds for a test (fewer than {MIN_SEED_COUNT}): {counts['too few seeds']}."
        )
    if counts["not comparable"]:
        sentences.append(
            f"Not compared, because MuJoCo's version, the protocol or the data differs: {counts['not comparable']}."
        )
    sentences.append(
        "Another processor rounds differently, which has the effect of new seeds; "
        "about 1 cell in 20 then differs by chance."
    )
    return " ".join(sentences)


def build_tuning_table(comparison: TuningComparison) -> TextTable:
    rows = [["method", "trials", *(f"after {episode_count}" for episode_count in TUNING_EPISODE_COUNTS)]]
    for label, sweep in comparison.sweeps.items():
        curve = comparison.curves[label]
        decimal_places = 1 if abs(curve[-1].value) >= 10 else 2
        texts = [format_estimate(curve[episode_count - 1], decimal_places) for episode_count in TUNING_EPISODE_COUNTS]
        rows.append([label, str(len(sweep.trials)), *texts])
    return rows


def list_tuning_notes(comparison: TuningComparison) -> list[str]:
    notes = [f"{TUNING_RULE_NOTE} Unit: {comparison.metric}. {comparison.description}"]
    for label, sweep in comparison.sweeps.items():
        sentences = [f"{label}: {format_settings(sweep.fixed)}, {sweep.episodes} episodes per trial."]
        if sweep.best:
            sentences.append(f"Best trial: {format_settings(sweep.best.settings)}.")
        if failure_count := sum(not trial.scores for trial in sweep.trials):
            sentences.append(f"Failed trials, which count as the worst score: {failure_count}.")
        notes.append(" ".join(sentences))
    return notes
