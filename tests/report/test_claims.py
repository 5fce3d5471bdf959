"""The choice of the budget and the tasks that decide a claim, and the notes on its basis."""

from pathlib import Path

import pytest

from sparsebench.report.claims import compute_verdicts
from sparsebench.report.model import ResultTable, TableCell, index_cells
from sparsebench.report.normalisation import normalise_and_cap_scores
from sparsebench.studies.study import Study

TASKS = ["mujoco/hopper-medium", "mujoco/walker2d-medium", "mujoco/halfcheetah-medium"]
HIGH, LOW = [89, 90, 91] * 2, [9, 10, 11] * 2
# The results of the method and the baseline on one task: scores, or the status of a cell that has none.
WIN, LOSS = (HIGH, LOW), (LOW, HIGH)
FAILED, MISSING, INCOMPLETE = ("failed", LOW), ("missing", "missing"), (HIGH, "missing")


def make_cell(task, method, result):
    if isinstance(result, str):
        return TableCell(task, method, result)
    return TableCell(task, method, "ok", dict(enumerate(result)))


def make_table(budget, results):
    """The table has only the first `len(results)` tasks."""
    cells = []
    for task, (method_result, baseline_result) in zip(TASKS, results, strict=False):
        cells += [make_cell(task, "iql", method_result), make_cell(task, "bc", baseline_result)]
    return ResultTable(f"study-{budget}", "Study", "score", index_cells(cells), budget=budget)


def compute_verdict(small_results, large_results, claim_tasks=TASKS, published=None):
    Path("study.toml").write_text(
        f"""
        title = "Study"
        methods = ["iql", "bc"]
        tasks = {TASKS}
        budgets.small = {{ seeds = [0, 1, 2], episodes = 1 }}
        budgets.large = {{ seeds = [0, 1, 2], episodes = 2 }}
        claims = [{{ text = "IQL beats BC", method = "iql", against = ["bc"], tasks = {claim_tasks} }}]
        """
    )
    tables = [make_table("small", small_results), make_table("large", large_results)]
    tables[1].published = published or {}
    (verdict,) = compute_verdicts(Study.load("study.toml"), tables)
    return verdict


@pytest.mark.parametrize(
    ("small_results", "large_results", "expected_budget", "expected_outcome"),
    [
        pytest.param([WIN] * 3, [LOSS, MISSING, MISSING], "small", "supported", id="fewer tasks"),
        pytest.param([WIN] * 3, [LOSS, LOSS, INCOMPLETE], "small", "supported", id="one cell does not count"),
        pytest.param([WIN] * 3, [FAILED, MISSING, MISSING], "small", "supported", id="failure on fewer tasks"),
        pytest.param([WIN] * 3, [LOSS] * 3, "large", "contradicted", id="equal task counts"),
        pytest.param([WIN], [LOSS, LOSS, MISSING], "large", "contradicted", id="more tasks"),
        pytest.param([WIN] * 3, [WIN, WIN, FAILED], "large", "inconclusive", id="failed cell counts"),
        pytest.param([("failed", "missing")], [MISSING], "small", "inconclusive", id="only a failure"),
        pytest.param([INCOMPLETE], [MISSING], None, "not run", id="no completed task"),
    ],
)
def test_verdict_uses_budget_with_most_completed_tasks(small_results, large_results, expected_budget, expected_outcome):
    verdict = compute_verdict(small_results, large_results)
    assert (verdict.budget, verdict.outcome) == (expected_budget, expected_outcome)


def test_tasks_outside_claim_do_not_count():
    verdict = compute_verdict([WIN] * 3, [LOSS, MISSING, MISSING], claim_tasks=TASKS[:1])
    assert (verdict.table_name, verdict.basis) == ("study-large", "1 of 1 tasks, 6 seeds")
    assert verdict.effect.value == -80


@pytest.mark.parametrize(("published_score", "expected_effect"), [(35, 80 / 3), (35.1, 0)])
def test_task_is_left_out_if_its_baseline_is_far_below_the_published_score(published_score, expected_effect):
    verdict = compute_verdict(
        [MISSING], [WIN, (LOW, LOW), (LOW, LOW)], published={(TASKS[0], "bc"): (published_score, None)}
    )
    assert verdict.effect.value == pytest.approx(expected_effect)
    assert ("without hopper-medium, where bc is over 25 points below" in verdict.basis) == (expected_effect == 0)


def test_verdict_names_the_task_that_it_depends_on():
    verdict = compute_verdict([MISSING], [WIN, (LOW, LOW), (LOW, LOW)])
    assert (verdict.outcome, verdict.basis) == ("supported", "3 of 3 tasks, 6 seeds; changes without hopper-medium")


def test_estimated_seed_count_decides_the_claim():
    def compute_one_task_verdict(repeat_count):
        return compute_verdict([MISSING], [([49, 50, 51] * repeat_count, [39, 40, 41] * repeat_count)])

    assert compute_one_task_verdict(1).basis == "1 of 3 tasks, 3 seeds; about 15 seeds would decide it"
    assert [compute_one_task_verdict(count).outcome for count in (3, 5)] == ["inconclusive", "supported"]


def test_scores_are_capped():
    assert normalise_and_cap_scores("adroit/pen-human", [-20, 120, 900]).tolist() == [0, 120, 150]
