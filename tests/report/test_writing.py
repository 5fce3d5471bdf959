"""A report overwrites and removes only its own files."""

import hashlib
import itertools
import json
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sparsebench import SparsebenchError, make_report
from sparsebench.files import write_atomically
from sparsebench.report import manifest
from sparsebench.report.formats.figures import render_figures
from sparsebench.report.manifest import MANIFEST_NAME, sync_files
from sparsebench.report.model import Report, ResultTable, TableCell, index_cells
from sparsebench.report.summaries import summarise_table
from sparsebench.report.writing import (
    COMMON_PATHS,
    list_figure_paths,
    render_text_files,
    validate_output_directory,
    write_report,
)

OUTPUT = Path("out")
LEGACY_REPORT = Path(__file__).parent / "fixtures/legacy_report"  # written by commit d27c47e
SCORES = "method,task,seed,score\na,t,0,1\n"


def make_table_report(name="first", methods=("bc",), score=1.0):
    """The table has no summary, so the report has no figures."""
    cells = index_cells(TableCell("task", method, "ok", {0: score}) for method in methods)
    return Report("Your runs", [ResultTable(name, "Title", "score", cells)])


def read_tree(directory=OUTPUT):
    """Return each file's content by relative path, and None for each subdirectory."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def assert_conflict(expected_names, report=None):
    expected_tree = read_tree()
    with pytest.raises(SparsebenchError, match=f": {expected_names}; move them or choose another --out"):
        write_report(report or make_table_report(), OUTPUT)
    assert read_tree() == expected_tree


def assert_output_equals_fresh_report(report):
    write_report(report, Path("fresh"))
    assert read_tree() == read_tree(Path("fresh"))


def test_manifest_lists_hash_of_every_file():
    write_report(make_table_report(), OUTPUT)
    expected = {
        path: hashlib.sha256((OUTPUT / path).read_bytes()).hexdigest() for path in [*COMMON_PATHS, "tables/first.tex"]
    }
    assert json.loads((OUTPUT / MANIFEST_NAME).read_text()) == expected
    assert read_tree().keys() == {*expected, "tables", MANIFEST_NAME}


def test_new_report_replaces_previous_report():
    write_report(make_table_report("first"), OUTPUT)
    report = make_table_report("second", score=2.0)
    write_report(report, OUTPUT)
    assert_output_equals_fresh_report(report)


def test_outdated_files_and_emptied_directories_are_removed():
    sync_files(OUTPUT, {"figures/a.png": b"a", "tables/a.tex": b"a", "tables/edited.tex": b"a"})
    write_file("out/tables/edited.tex", "edited")
    write_file("out/notes.txt", "notes")
    sync_files(OUTPUT, {"report.md": b"b"})
    assert read_tree().keys() == {MANIFEST_NAME, "report.md", "notes.txt", "tables", "tables/edited.tex"}


def test_unlisted_files_are_not_overwritten():
    write_file("out/report.tex", "manuscript")
    write_file("out/tables/first.tex", "table")
    assert_conflict("report.tex, tables/first.tex")


def test_edited_file_is_not_overwritten():
    write_report(make_table_report(), OUTPUT)
    write_file("out/report.tex", "manuscript")
    assert_conflict("report.tex", make_table_report("second"))


def test_file_or_directory_of_wrong_type_is_a_conflict():
    write_file("out/tables", "text")
    Path("out/report.md").mkdir()
    assert_conflict("report.md, tables")


def test_unlisted_file_with_equal_content_is_adopted():
    write_report(make_table_report(), OUTPUT)
    (OUTPUT / MANIFEST_NAME).unlink()
    write_report(make_table_report(), OUTPUT)
    assert_output_equals_fresh_report(make_table_report())


def test_current_report_without_manifest_is_not_adopted_as_legacy():
    write_report(make_table_report(), OUTPUT)
    (OUTPUT / MANIFEST_NAME).unlink()
    write_file("out/report.md", Path("out/report.md").read_text() + "A comment.\n")
    assert_conflict("report.md")


def test_validation_raises_only_for_files_of_others():
    validate_output_directory(OUTPUT)
    assert not OUTPUT.exists()
    write_report(make_table_report(), OUTPUT)
    validate_output_directory(OUTPUT)
    write_file("out/claims.csv", "edited")
    with pytest.raises(SparsebenchError, match=r": claims\.csv; move them or choose another --out"):
        validate_output_directory(OUTPUT)
    with pytest.raises(SparsebenchError, match=r"claims\.csv is not a directory"):
        validate_output_directory(OUTPUT / "claims.csv/report")


@pytest.mark.parametrize("is_legacy", [False, True])
def test_report_succeeds_after_interruption_at_any_write(monkeypatch, is_legacy):
    def write_until_limit(path, content):
        if next(write_counter) == write_limit:
            raise KeyboardInterrupt
        write_atomically(path, content)

    monkeypatch.setattr(manifest, "write_atomically", write_until_limit)
    write_limit = None
    write_counter = itertools.count()
    sync_files(Path("fresh"), {"report.md": b"last"})
    for interrupted_index in range(5):  # the manifest, three files, and the manifest again
        if is_legacy:
            shutil.copytree(LEGACY_REPORT, OUTPUT)
        else:
            sync_files(OUTPUT, {"report.html": b"old", "report.md": b"old", "tables/old.tex": b"old"})
        write_limit = interrupted_index
        write_counter = itertools.count()
        with pytest.raises(KeyboardInterrupt):
            sync_files(OUTPUT, {"report.html": b"new", "report.md": b"new", "tables/new.tex": b"new"})
        write_limit = None
        sync_files(OUTPUT, {"report.md": b"last"})
        assert read_tree() == read_tree(Path("fresh"))
        shutil.rmtree(OUTPUT)


def test_concurrent_writers_all_succeed():
    def write_repeatedly(name):
        for _ in range(5):
            validate_output_directory(OUTPUT)
            sync_files(OUTPUT, dict.fromkeys([*COMMON_PATHS, f"tables/{name}.tex"], name.encode()))

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(write_repeatedly, "abc"))
    name = Path("out/report.md").read_text()
    sync_files(Path("fresh"), dict.fromkeys([*COMMON_PATHS, f"tables/{name}.tex"], name.encode()))
    assert read_tree() == read_tree(Path("fresh"))


@pytest.mark.parametrize("entry", ["../notes.txt", "tables/../../notes.txt", "..\\notes.txt", "{cwd}/notes.txt"])
def test_manifest_entry_outside_directory_is_rejected(entry):
    write_file("notes.txt", "notes")
    entries = {entry.format(cwd=Path.cwd()): hashlib.sha256(b"notes").hexdigest()}
    write_file(OUTPUT / MANIFEST_NAME, json.dumps(entries))
    with pytest.raises(SparsebenchError, match=r"is damaged .* outside the directory"):
        sync_files(OUTPUT, {"report.md": b"new"})
    assert Path("notes.txt").exists()


def test_report_file_outside_directory_is_rejected():
    with pytest.raises(SparsebenchError, match="must be inside the output directory"):
        write_report(make_table_report("../../first"), OUTPUT)


def test_file_behind_symbolic_link_is_not_removed():
    sync_files(OUTPUT, {"figures/a.png": b"a"})
    Path("out/figures").rename("paper")
    Path("out/figures").symlink_to("../paper")
    sync_files(OUTPUT, {"report.md": b"new"})
    assert Path("paper/a.png").exists()


@pytest.mark.parametrize("content", [b"", b"<<<<<<< HEAD", b"[]", b'{"report.md": 1}', b'{"\xff": "a"}'])
def test_damaged_manifest_is_reported(content):
    OUTPUT.mkdir()
    (OUTPUT / MANIFEST_NAME).write_bytes(content)
    with pytest.raises(SparsebenchError, match=f"{MANIFEST_NAME} is damaged"):
        sync_files(OUTPUT, {"report.md": b"new"})
    assert read_tree() == {MANIFEST_NAME: content}


def test_legacy_report_is_replaced():
    shutil.copytree(LEGACY_REPORT, OUTPUT)
    validate_output_directory(OUTPUT)
    write_report(make_table_report(), OUTPUT)
    assert_output_equals_fresh_report(make_table_report())


def test_user_files_in_legacy_report_are_kept():
    shutil.copytree(LEGACY_REPORT, OUTPUT)
    shutil.copy("out/tables/study-quick.tex", "out/tables/copy.tex")
    shutil.copy("out/figures/study-quick-profiles.png", "out/figures/study-quick-curves.png")
    write_file("out/figures/diagram.pdf", "diagram")
    write_report(make_table_report(), OUTPUT)
    assert {"tables/copy.tex", "figures/study-quick-curves.png", "figures/diagram.pdf"} <= read_tree().keys()


@pytest.mark.parametrize(
    ("old_text", "new_text"), [("\\end{document}", "Our discussion.\n\\end{document}"), ("{awac}", "{AWAC}")]
)
def test_edited_latex_in_legacy_report_is_not_overwritten(old_text, new_text):
    shutil.copytree(LEGACY_REPORT, OUTPUT)
    write_file("out/report.tex", Path("out/report.tex").read_text().replace(old_text, new_text))
    assert_conflict("report.tex")


def test_scores_input_in_legacy_report_is_not_overwritten():
    shutil.copytree(LEGACY_REPORT, OUTPUT)
    write_file("out/cells.csv", SCORES)
    with pytest.raises(SparsebenchError, match=r": cells\.csv; move"):
        make_report(scores="out/cells.csv", out=OUTPUT)
    assert Path("out/cells.csv").read_text() == SCORES


def test_leftovers_of_earlier_legacy_reports_can_be_overwritten_later():
    shutil.copytree(LEGACY_REPORT, OUTPUT)
    leftover_paths = [
        "tables/earlier-quick.tex",
        "figures/earlier-quick-curves.png",
        "figures/earlier-quick-curves.pdf",
    ]
    for path in leftover_paths:
        shutil.copy(OUTPUT / path.replace("earlier", "study"), OUTPUT / path)
    write_report(make_table_report(), OUTPUT)
    sync_files(OUTPUT, dict.fromkeys(leftover_paths, b"new"))
    assert {(OUTPUT / path).read_bytes() for path in leftover_paths} == {b"new"}


def test_texts_and_figure_paths_do_not_depend_on_rendering():
    report = make_table_report(methods=["bc", "iql"])
    (table,) = report.tables
    table.summary = summarise_table(table)
    texts = render_text_files(report, defaultdict(bytes))
    assert "(figures/first-profiles.png)" in texts["report.md"]
    assert texts["report.html"].count('src="data:image/png;base64,"') == 3
    assert list_figure_paths(report) == list(render_figures(table))
