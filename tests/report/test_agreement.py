"""The comparison of a user's cells with the committed ones."""

import pytest

from sparsebench.report.agreement import compare_cells, compare_tables
from sparsebench.report.formats.text_tables import build_agreement_table, format_agreement_note
from sparsebench.report.model import Report, ResultTable, TableCell, index_cells


def make_cell(scores, method="bc"):
    return TableCell("task", method, "ok" if scores else "missing", dict(enumerate(scores)))


def make_table(name, **scores_by_method):
    cells = index_cells(make_cell(scores, method) for method, scores in scores_by_method.items())
    return ResultTable(name, "Title", "score", cells)


@pytest.mark.parametrize(
    ("first_scores", "second_scores", "expected"),
    [
        ([0], [100], "too few seeds"),
        ([0, 0], [100, 100], "too few seeds"),
        ([0, 1], [99, 100, 101], "too few seeds"),
        ([50], [50], "identical"),
        ([49, 50, 51], [49, 50, 51], "identical"),
        ([48, 50, 53], [49, 50, 51], "within seed noise"),
        ([0, 1, 2], [99, 100, 101], "different"),
    ],
)
def test_outcome_is_correct_in_both_directions(first_scores, second_scores, expected):
    first, second = make_cell(first_scores), make_cell(second_scores)
    assert compare_cells(first, second) == compare_cells(second, first) == expected


def test_only_cells_with_scores_in_both_tables_are_compared():
    user_tables = [make_table("shared", bc=[1], iql=[], cql=[1], cde=[1]), make_table("other", bc=[1])]
    agreement = compare_tables(user_tables, [make_table("shared", bc=[1], iql=[1], cql=[])])
    assert [(comparison.table.name, comparison.user_cell.method) for comparison in agreement] == [("shared", "bc")]


def test_too_few_seeds_is_counted_and_listed():
    user_table = make_table("table", bc=[0], iql=[20], cql=[50])
    agreement = compare_tables([user_table], [make_table("table", bc=[100], iql=[30], cql=[50])])
    report = Report("Your runs", [user_table], agreement=agreement)
    note = format_agreement_note(report)
    assert "Of 3 cells, 1 are identical to the committed ones, 0 within seed noise and 0 different." in note
    assert "too few seeds for a test (fewer than 3): 2." in note
    assert build_agreement_table(report)[1:] == [
        ["Title", "task", "bc", "0.0", "100.0", "too few seeds"],
        ["Title", "task", "iql", "20.0", "30.0", "too few seeds"],
    ]
