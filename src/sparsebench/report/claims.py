"""Tests a study's claims against its tables. docs/reports.md explains the rule."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sparsebench.report.cells import describe_incomparability
from sparsebench.report.decision_rule import CANDIDATE_SEED_COUNTS, DecisionRule, Samples
from sparsebench.report.model import ClaimOutcome, Estimate, ResultTable, TableCell, Verdict
from sparsebench.report.normalisation import get_score_cap, normalise_and_cap_scores
from sparsebench.studies.schema import Claim
from sparsebench.studies.study import Study, get_method_name

MAX_BASELINE_SHORTFALL = 25  # normalised points below its published score
OUTCOME_SEVERITY = {"supported": 0, "inconclusive": 1, "contradicted": 2}

CellPair = tuple[TableCell, TableCell]  # the claim's method and its baseline, on one task


def compute_verdicts(study: Study, tables: list[ResultTable]) -> Iterator[Verdict]:
    """Yield a verdict per claim and baseline. `tables` are ordered from the cheapest budget to the most expensive.

    The claims of `--add` come first. They are corrected as a separate family, so they change no other verdict.
    """
    added_labels = set(map(get_method_name, study.added_methods))
    comparisons = [
        (claim.method in added_labels, claim, baseline) for claim in study.config.claims for baseline in claim.against
    ]
    family_sizes = Counter(is_added for is_added, _, _ in comparisons)
    for is_added, claim, baseline in sorted(comparisons, key=lambda comparison: not comparison[0]):
        verdict = Verdict(study.config.title, _format_claim(claim, baseline), "not run", "", is_added=is_added)
        rule = DecisionRule(claim.relation, claim.margin, family_sizes[is_added])
        yield _complete_verdict(verdict, claim, baseline, claim.tasks or study.config.tasks, tables, rule)


def _complete_verdict(
    verdict: Verdict, claim: Claim, baseline: str, tasks: list[str], tables: list[ResultTable], rule: DecisionRule
) -> Verdict:
    """Use the budget with the most completed `tasks`, and among equals the most expensive."""
    candidates = []
    missing_reason = "no task has both methods' runs"
    for table in reversed(tables):
        pairs = []
        for method_cell, baseline_cell in _get_cell_pairs(table, tasks, claim.method, baseline):
            if method_cell.is_comparable(baseline_cell):
                pairs.append((method_cell, baseline_cell))
            else:
                missing_reason = (
                    f"{baseline} was {describe_incomparability(baseline_cell.records[0], method_cell.records[0])}"
                )
        if _find_failed_cell(pairs) or _count_completed_pairs(pairs):
            candidates.append((table, pairs))
    if not candidates:
        return verdict._replace(basis=missing_reason)
    table, pairs = max(candidates, key=lambda candidate: _count_completed_pairs(candidate[1]))  # the first of equals
    verdict = verdict._replace(outcome="inconclusive", budget=table.budget, table_name=table.name)

    if failed_cell := _find_failed_cell(pairs):  # excluding the task would favour the method that failed on it
        return verdict._replace(basis=f"{failed_cell.method} has a failed run on {failed_cell.task}")
    pairs = [pair for pair in pairs if all(cell.scores for cell in pair)]
    excluded = [pair for pair in pairs if claim.relation != "equals" and _is_below_published(table, pair[1])]
    notes = []
    if excluded:
        reason = f"{baseline} is over {MAX_BASELINE_SHORTFALL} points below its published score"
        notes.append(f"without {_format_tasks(excluded)}, where {reason}")
    if pairs := [pair for pair in pairs if pair not in excluded]:
        is_per_task = claim.relation == "equals" and claim.per_task
        outcome, effect, note = _judge_pairs(pairs, rule, is_per_task)
        verdict = verdict._replace(outcome=outcome, effect=effect)
        basis = f"{len(pairs)} of {len(tasks)} tasks, {len(pairs[0][0].scores)} seeds"
        notes = [f"the worst of {basis}" if is_per_task else basis, *notes, note]
    return verdict._replace(basis="; ".join(filter(None, notes)))


def _judge_pairs(pairs: list[CellPair], rule: DecisionRule, is_per_task: bool) -> tuple[ClaimOutcome, Estimate, str]:
    """Return the outcome, the effect, and a note on the seeds that it needs or on the tasks that it depends on."""
    method_scores, baseline_scores = (
        [normalise_and_cap_scores(cell.task_name, list(cell.scores.values())) for cell in cells]
        for cells in zip(*pairs, strict=True)
    )
    samples, indices = Samples.of(method_scores, baseline_scores), range(len(pairs))
    rule = replace(rule, max_effect=max(get_score_cap(cell.task_name) for cell, _ in pairs))

    def decide(samples: Samples) -> tuple[ClaimOutcome, Estimate]:
        if not is_per_task:
            return rule.decide(samples)
        task_rule = replace(rule, claim_count=rule.claim_count * len(pairs))
        results = [task_rule.decide(samples.select_tasks([index])) for index in range(samples.means.shape[1])]
        return max(results, key=lambda result: (OUTCOME_SEVERITY[result[0]], abs(result[1].value)))

    def is_decided_by(seed_count: int) -> bool:
        seed_counts = np.maximum(samples.seed_counts, seed_count)
        return decide(samples._replace(seed_counts=seed_counts))[0] != "inconclusive"

    outcome, effect = decide(samples)
    notes = []
    if outcome == "inconclusive" and effect.low is not None:
        seed_count = next(filter(is_decided_by, CANDIDATE_SEED_COUNTS), None)
        notes.append(
            f"about {seed_count} seeds would decide it"
            if seed_count
            else f"{CANDIDATE_SEED_COUNTS[-1]} seeds would not decide it"
        )
    if len(pairs) > 1:
        subsets = [samples.select_tasks([other for other in indices if other != index]) for index in indices]
        if decisive := [pair for pair, subset in zip(pairs, subsets, strict=True) if decide(subset)[0] != outcome]:
            notes.append(f"changes without {'any one task' if decisive == pairs else _format_tasks(decisive, ' or ')}")
    return outcome, effect, "; ".join(notes)


def _is_below_published(table: ResultTable, cell: TableCell) -> bool:
    if (published := table.published.get((cell.task, cell.method))) is None:
        return False
    mean, published_mean = normalise_and_cap_scores(cell.task_name, [cell.mean, published[0]])
    return bool(mean < published_mean - MAX_BASELINE_SHORTFALL)


def _format_tasks(pairs: list[CellPair], separator: str = ", ") -> str:
    return separator.join(cell.task.rpartition("/")[2] for cell, _ in pairs)


def _format_claim(claim: Claim, baseline: str) -> str:
    if "{}" in claim.text or len(claim.against) == 1:
        return claim.text.replace("{}", baseline)
    return f"{claim.text}: {baseline}"


def _get_cell_pairs(table: ResultTable, tasks: list[str], method: str, baseline: str) -> list[CellPair]:
    return [
        (table.cells[task, method], table.cells[task, baseline])
        for task in tasks
        if (task, method) in table.cells and (task, baseline) in table.cells
    ]


def _find_failed_cell(pairs: list[CellPair]) -> TableCell | None:
    return next((cell for pair in pairs for cell in pair if cell.status == "failed"), None)


def _count_completed_pairs(pairs: list[CellPair]) -> int:
    return sum(all(cell.scores or cell.status == "failed" for cell in pair) for pair in pairs)
