"""Compares a user's runs with the committed results."""

import numpy as np

from sparsebench.report.decision_rule import MIN_SEED_COUNT, DecisionRule, Samples
from sparsebench.report.model import AgreementOutcome, CellAgreement, ResultTable, TableCell


def compare_tables(user_tables: list[ResultTable], committed_tables: list[ResultTable]) -> list[CellAgreement]:
    """Compare every cell that has scores in both tables of the same name."""
    committed_cells = {table.name: table.cells for table in committed_tables}
    agreement = []
    for table in user_tables:
        for cell_key, user_cell in table.cells.items():
            committed_cell = committed_cells.get(table.name, {}).get(cell_key)
            if user_cell.scores and committed_cell and committed_cell.scores:
                outcome = compare_cells(user_cell, committed_cell)
                agreement.append(CellAgreement(table, user_cell, committed_cell, outcome))
    return agreement


def compare_cells(first: TableCell, second: TableCell) -> AgreementOutcome:
    """Two cells are different if Welch's interval of their difference excludes 0."""
    if not first.is_comparable(second):
        return "not comparable"
    if first.scores == second.scores:
        return "identical"
    if min(len(first.scores), len(second.scores)) < MIN_SEED_COUNT:
        return "too few seeds"
    samples = Samples.of(*([np.array(list(cell.scores.values()))] for cell in (first, second)))
    outcome, _ = DecisionRule(allows_collapse=False).decide(samples)
    return "within seed noise" if outcome == "inconclusive" else "different"
