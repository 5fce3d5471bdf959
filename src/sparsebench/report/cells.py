"""Builds table cells from selected runs, and marks those that cannot be compared with the rest of their row."""

from collections.abc import Iterable
from dataclasses import replace

from sparsebench.report.model import TableCell
from sparsebench.report.selection import Selection
from sparsebench.storage.records import Record

OTHER_VERSIONS_NOTE = "runs of other versions of its code or data are not included"


def build_cell(task: str, label: str, selection: Selection, seed_count: int) -> TableCell:
    records = [run.record for run in selection.runs]
    if selection.outdated_reasons:
        note = f"outdated, because {' and '.join(selection.outdated_reasons)}"
        records = [record for record in records if record.status != "not applicable"]
        return TableCell(task, label, "outdated", records=records, notes=[note])
    cell = TableCell.from_records(task, label, records, seed_count)
    if selection.newer_versions or selection.older_versions or selection.has_outdated_versions:
        return replace(cell, notes=[*cell.notes, OTHER_VERSIONS_NOTE])
    return cell


def _parse_version(version: str | None) -> list[int]:
    return [int(part) for part in (version or "").split(".") if part.isdigit()]


def _rank_reference(cell: TableCell) -> tuple[list[int], bool, str]:
    """The highest rank has the conditions that a new run would most probably have."""
    record = cell.records[0]
    return _parse_version(record.config.mujoco_version), record.data is not None, record.timings.finished


def describe_incomparability(record: Record, reference: Record) -> str:
    """Say which of the conditions of `record` differs from those of `reference`."""
    actual, expected = record.config.conditions, reference.config.conditions
    if len({actual.mujoco_version, expected.mujoco_version} - {None}) > 1:
        return f"run with MuJoCo {actual.mujoco_version}, not {expected.mujoco_version}"
    if actual.protocol_hash != expected.protocol_hash:
        protocol = record.protocol
        names = [name for name in protocol | reference.protocol if protocol.get(name) != reference.protocol.get(name)]
        return f"run with another {', '.join(names)} than {reference.method}"
    return f"trained on other data than {reference.method}"


def label_row(cells: list[TableCell]) -> list[TableCell]:
    """Mark the cells whose conditions differ from the row's newest, and note data that has another checksum."""
    finished_cells = [cell for cell in cells if cell.conditions]
    if not finished_cells:
        return cells
    reference_cell = max(finished_cells, key=_rank_reference)
    reference = reference_cell.records[0]

    def label_cell(cell: TableCell) -> TableCell:
        if not cell.conditions:
            return cell
        record = cell.records[0]
        if not cell.is_comparable(reference_cell):
            note = describe_incomparability(record, reference)
            return replace(cell, has_other_conditions=True, notes=[*cell.notes, note])
        if record.data and reference.data and record.data.checksum != reference.data.checksum:
            checksums = f"{record.data.checksum[:6]} instead of {reference.data.checksum[:6]}"
            note = f"data from the same recipe, with checksum {checksums}"
            return replace(cell, notes=[*cell.notes, note])
        return cell

    return [label_cell(cell) for cell in cells]


def format_mujoco_versions(cells: Iterable[TableCell]) -> list[str]:
    """Return the note that names a table's MuJoCo versions, if it has any. Trajectories differ between them."""
    versions = {record.config.mujoco_version for cell in cells for record in cell.records}
    names = sorted(filter(None, versions), key=_parse_version)
    return [f"Run with MuJoCo {' and '.join(names)}."] if names else []
