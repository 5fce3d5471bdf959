"""From synthetic records with known scores to cells, aggregates and verdicts."""

import json
import math
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from helpers import ROOT, write_runs

from sparsebench import load_records, make_report
from sparsebench.cli.main import main
from sparsebench.report.agreement import compare_tables
from sparsebench.report.building import build_report
from sparsebench.report.formats.export import build_export_rows
from sparsebench.report.formats.text_tables import build_score_rows, build_score_table, list_footnotes
from sparsebench.report.formats.values import format_cell
from sparsebench.report.writing import list_figure_paths, render_text_files
from sparsebench.storage.store import RunStore
from sparsebench.studies.study import load_studies

WALKER, HOPPER = "mujoco/walker2d-medium", "mujoco/hopper-medium"


def get_report(study="mujoco", results="runs"):
    return build_report(load_studies(study), RunStore.open(results), include_other_runs=True)


def get_verdict(baseline):
    return next(verdict for verdict in get_report().verdicts if f"beats {baseline} " in verdict.claim)


def get_means(table):
    return {cell_key: cell.mean for cell_key, cell in table.cells.items() if cell.scores}


def test_table_has_each_cell_status_and_the_published_row():
    write_runs("preforl", WALKER, [10, 20, 60])
    write_runs("bc", WALKER, [10, None, 60])
    write_runs("iql", WALKER, [10, 20])
    write_runs("td3_bc", WALKER, [40, 50, 60], curve=[0.2, 0.5, 0.8, 1])
    write_runs("rebrac", WALKER, [0], status="not applicable", error="a reason", fingerprint=None)
    (table,) = get_report().tables
    rows = build_score_rows(table)
    index = [row.label for row in rows].index("walker2d-medium")
    measured, published = (dict(zip(table.methods, row.texts, strict=True)) for row in rows[index : index + 2])
    expected = {"preforl": "30.0 ± 26.5", "bc": "failed (1 of 3)", "iql": "missing (2 done)", "cde": "missing"}
    assert (expected | {"td3_bc": "50.0 ± 10.0 ^", "rebrac": "n/a"}).items() <= measured.items()
    assert (published["preforl"], published["rebrac"], published["bc"]) == ("98.0 ± 3.5", "42.0", "")
    expected_command = f"sparsebench reproduce mujoco --budget standard --tasks {WALKER} --methods cde"
    assert table.cells[WALKER, "cde"].command == expected_command
    assert list(table.summary.aggregates) == ["td3_bc", "preforl"]
    notes = " ".join(list_footnotes(table))
    facts = ["3 seeds", "50 episodes", "Budget: standard", "Data: bundled", "Not comparable", "a reason", "diverged"]
    assert [fact for fact in facts if fact not in notes] == []


@pytest.mark.parametrize(
    "options",
    [
        {"overrides": {"bias": 0.9}},
        {"overrides": {"updates": 10}},
        {"reward": "dense"},
        {"builtin": False},
        {"source": "official"},
        {"episodes": 5},
        {"evaluations": 9},
    ],
)
def test_run_with_other_options_never_enters_a_study_cell(options):
    write_runs("preforl", WALKER, [10, 20, 60], **options)
    study_table, other_table = get_report().tables
    assert not study_table.has_runs
    assert get_means(other_table) == {(WALKER, "preforl"): 30}


def test_variant_selects_the_runs_with_its_settings():
    write_runs("preforl", WALKER, [10, 20, 60])
    write_runs("preforl", WALKER, [1, 2, 3], overrides={"bias": 0.9})
    (table,) = get_report("ablations").tables
    assert get_means(table) == {(WALKER, "preforl"): 30, (WALKER, "bias 0.9"): 2}


@pytest.mark.parametrize(
    "change", [{"fingerprint": "other"}, {"mujoco_version": "3.18.0"}, {"protocol": {"threshold": 1}}]
)
def test_new_version_is_never_pooled_and_replaces_a_finished_one_only_when_complete(change):
    write_runs("preforl", WALKER, [10, 20, 60])
    write_runs("preforl", WALKER, [90], **change)
    assert list(map(get_means, get_report().tables)) == [{(WALKER, "preforl"): 30}, {(WALKER, "preforl"): 90}]
    write_runs("preforl", WALKER, [90, 91, 92], **change)
    assert get_report().tables[0].cells[WALKER, "preforl"].mean == 91
    write_runs("preforl", WALKER, [10, 20, 60])
    assert get_report().tables[0].cells[WALKER, "preforl"].mean == 30


@pytest.mark.parametrize("fingerprint", ["code", None])
def test_success_outranks_a_later_failure(fingerprint):
    write_runs("preforl", WALKER, [10, 20, 60])
    write_runs("preforl", WALKER, [None], fingerprint=fingerprint)
    assert get_report().tables[0].cells[WALKER, "preforl"].mean == 30


def test_data_rebuilt_from_the_same_recipe_joins_the_row_with_a_note():
    write_runs("bc", WALKER, [1, 2, 3], checksum="aaaaaa")
    write_runs("preforl", WALKER, [91, 92, 93], checksum="bbbbbb")
    assert get_verdict("bc").effect.value == 90
    note = "bc on walker2d-medium: data from the same recipe, with checksum aaaaaa instead of bbbbbb."
    assert note in list_footnotes(get_report().tables[0])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"mujoco_version": "3.3.0"}, "run with MuJoCo 3.3.0, not 3.17.0"),
        ({"protocol": {"threshold": 1}}, "run with another threshold than preforl"),
    ],
)
def test_runs_under_other_conditions_stay_visible_but_are_not_compared(change, reason):
    write_runs("bc", WALKER, [1, 2, 3], **change)
    write_runs("iql", WALKER, [11, 12, 13], **change)
    write_runs("preforl", WALKER, [91, 92, 93])
    (table,) = get_report().tables
    assert [format_cell(table.cells[WALKER, method], 0) for method in ("bc", "preforl")] == ["2 ± 1 *", "92 ± 1"]
    assert f"bc, iql on walker2d-medium: {reason}." in list_footnotes(table)
    assert (get_verdict("bc").outcome, get_verdict("bc").basis) == ("not run", f"bc was {reason}")
    assert list(table.summary.aggregates) == ["bc", "iql"]


def test_table_names_each_mujoco_version_unless_its_tasks_use_none():
    write_runs("bc", WALKER, [10, 20, 30], mujoco_version="3.3.0")
    write_runs("bc", HOPPER, [10, 20, 30])
    write_runs("bc", "probe/point", [10], mujoco_version=None)
    study_table, probe_table = get_report().tables
    assert "Run with MuJoCo 3.3.0 and 3.17.0." in study_table.notes
    assert "MuJoCo" not in " ".join(probe_table.notes)


def test_other_runs_separate_settings_datasets_and_mujoco_versions():
    write_runs("mine", WALKER, [1, 3], source="custom", checksum="aaaaaa")
    write_runs("mine", WALKER, [5], source="custom", checksum="bbbbbb")
    write_runs("mine", WALKER, [7], source="custom", checksum="bbbbbb", overrides={"rate": 2})
    write_runs("mine", HOPPER, [9], source="custom")
    write_runs("mine", HOPPER, [11], source="custom", mujoco_version="3.3.0")
    assert get_means(get_report().tables[1]) == {
        (f"{WALKER} (sparsebench/{WALKER}-v1, aaaaaa)", "mine"): 2,
        (f"{WALKER} (sparsebench/{WALKER}-v1, bbbbbb)", "mine"): 5,
        (f"{WALKER} (sparsebench/{WALKER}-v1, bbbbbb)", "mine rate=2"): 7,
        (f"{HOPPER} (MuJoCo 3.17.0)", "mine"): 9,
        (f"{HOPPER} (MuJoCo 3.3.0)", "mine"): 11,
    }


def test_other_runs_keep_an_earlier_version_that_has_more_seeds():
    write_runs("mine", WALKER, [1, 3], fingerprint="aaaaaa")
    write_runs("mine", WALKER, [5], fingerprint="bbbbbb")
    assert get_means(get_report().tables[1]) == {(WALKER, "mine"): 5, (WALKER, "mine fingerprint=aaaaaa"): 2}


def test_other_runs_keep_the_reference_score_with_two_datasets():
    for checksum in "aaaaaa", "bbbbbb":
        write_runs("mine", "maze2d/umaze", [2.96], source="custom", checksum=checksum)
    assert get_report().tables[1].summary.aggregates["mine"]["optimality_gap"].value == pytest.approx(1)


def test_aggregates_cover_shared_tasks_on_one_scale():
    write_runs("bc", "maze2d/umaze", [3.96] * 3)
    write_runs("bc", "maze2d/large", [0] * 3)
    write_runs("bc", "maze2d/medium", [99] * 3)
    write_runs("iql", "maze2d/umaze", [3.96] * 3)
    assert get_report("maze2d").tables[0].summary.aggregates["bc"]["mean"].value == pytest.approx(3.96)
    write_runs("iql", "maze2d/large", [2.69 / 2] * 3)
    aggregates = get_report("maze2d").tables[0].summary.aggregates
    assert [aggregates[method]["mean"].value for method in ("bc", "iql")] == pytest.approx([50, 75])


def test_verdict_outcomes_and_effect():
    for task in load_studies("mujoco")[0].config.tasks:
        write_runs("preforl", task, [49, 50, 51])
        write_runs("bc", task, [9, 10, 11])
        write_runs("iql", task, [97, 98, 99])
        write_runs("filtered_bc", task, [0, 50, 90])
    write_runs("cpl", WALKER, [0, 0, 0])  # published: 85.3
    write_runs("rebrac", WALKER, [0, 0, 0])
    write_runs("rebrac", HOPPER, [0, None, 0])
    verdicts = [get_verdict(baseline) for baseline in ("bc", "iql", "filtered BC", "cpl", "rebrac", "cde")]
    assert [verdict.outcome for verdict in verdicts] == ["supported", "contradicted", *["inconclusive"] * 3, "not run"]
    # Twelve variances of 1/3, over 6 tasks squared. With 24 degrees of freedom and 9 claims, t is 3.0468.
    assert verdicts[0].effect[:2] == pytest.approx((40, 40 - 50 / 19 - 3.0468 * math.hypot(1 / 3, 50 / 19)), abs=0.01)
    assert (verdicts[1].budget, verdicts[1].basis) == ("standard", "6 of 6 tasks, 3 seeds")
    assert verdicts[3].basis == "without walker2d-medium, where cpl is over 25 points below its published score"


def test_equals_claim_uses_worst_task_effect():
    for task, shift in (WALKER, 2), ("mujoco/halfcheetah-medium-expert", -3):
        write_runs("preforl", task, [3, 3, 3])
        write_runs("preforl", task, [3 + shift] * 3, overrides={"bias": 0.9})
    (verdict,) = [verdict for verdict in get_report("ablations").verdicts if verdict.effect]
    assert (verdict.claim[-8:], verdict.effect.value) == ("bias 0.9", 3)
    assert verdict.basis.startswith("the worst of 2 of 2 tasks")


def test_agreement_with_committed_runs():
    for method, scores in {"bc": [49, 50, 51], "iql": [48, 50, 53], "td3_bc": [9, 10, 11], "cde": [9, 10, 11]}.items():
        write_runs(method, WALKER, scores)
        write_runs(method, WALKER, [49, 50, 51], "committed", mujoco_version="3.3.0" if method == "cde" else "3.17.0")
    agreement = compare_tables(get_report().tables, get_report(results="committed").tables)
    assert [row.outcome for row in agreement] == ["identical", "within seed noise", "different", "not comparable"]


def test_row_selects_its_own_source_and_is_not_run_without_its_download():
    tasks = ["adroit/door-expert", "adroit/pen-human", "adroit/pen-expert"]
    Path("study.toml").write_text(f"""title = "Sources"
        methods = ["bc"]
        tasks = {tasks}
        [budgets.standard]
        seeds = [0, 1, 2]
        episodes = 50
        source = "official"
        sources = {{ "adroit/door-expert" = "bundled", "adroit/pen-expert" = "rebuilt" }}
        notes."adroit/pen-expert" = "a note"
        settings.bc = {{ updates = 30_000, learning_rate = 1e-3 }}""")
    for task in tasks[:2]:
        write_runs("bc", task, [1, 2, 3])
    table, _ = get_report("study.toml").tables
    assert [format_cell(table.cells[task, "bc"], 0) for task in tasks] == ["2 ± 1", "not run", "missing"]
    footnotes = list_footnotes(table)
    assert "rebuilt for adroit/pen-expert" in footnotes[0]
    assert "adroit/pen-expert: a note" in footnotes
    assert any(note.startswith("pen-human: not run") for note in footnotes)


@pytest.mark.parametrize("declaration", ["", "comparable = true"])
def test_budget_is_comparable_with_the_paper_only_if_it_says_so(declaration):
    header = f'title = "T"\npublished = "P"\nmethods = ["bc"]\ntasks = ["{WALKER}"]\n'
    Path("study.toml").write_text(f"{header}[budgets.paper]\nseeds = [0]\nepisodes = 1\n{declaration}")
    assert ("Comparable with the paper." in get_report("study.toml").tables[0].notes) == bool(declaration)


def test_json_output_and_data_frame(capsys):
    write_runs("preforl", WALKER, [10, 20, 60], overrides={"bias": 0.9})
    assert main(["report", "ablations", "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    cells = [(cell["task"], cell["method"], cell["mean"], cell["seeds"]) for cell in output["cells"]]
    assert cells == [(WALKER, "bias 0.9", 30, 3)]
    expected = {
        "group": "ablations-standard",
        "method": "bias 0.9",
        "metric": "mean",
        "value": 30,
        "low": 10,
        "high": 60,
    }
    assert output["aggregates"][1] == pytest.approx(expected)
    assert {claim["verdict"] for claim in output["claims"]} == {"not run"}
    rows = load_records()[["seed", "score", "settings.bias"]].to_numpy().tolist()
    assert rows == [[0, 10, 0.9], [1, 20, 0.9], [2, 60, 0.9]]


def test_report_is_independent_of_record_paths(tmp_path, monkeypatch):
    write_runs("preforl", WALKER, [10, 20, 60])
    write_runs("bc", WALKER, [5, 25, 30])
    Path("moved/runs").mkdir(parents=True)
    for index, path in enumerate(sorted(Path("runs").rglob("*.json"), reverse=True)):
        shutil.copy(path, f"moved/runs/{index}-seed.json")
    contents = []
    for directory in tmp_path, tmp_path / "moved":
        monkeypatch.chdir(directory)
        contents.append({path: path.read_bytes() for path in make_report(["mujoco"]).output_directory.rglob("*.*")})
    assert contents[0] == contents[1]
    assert {path.suffix for path in contents[0]} >= {".md", ".html", ".tex", ".csv", ".png", ".pdf"}


def test_locomotion_table_shows_the_normalised_return_beside_the_success_rate():
    write_runs("bc", WALKER, [0, 0, 100], returns=[1.629008, 4592.3])  # D4RL's random and expert returns
    report = get_report()
    rows = build_score_table(report.tables[0])
    (index,) = [index for index, row in enumerate(rows) if row[0] == "dense return"]
    assert [rows[index - 1][:2], rows[index][1:3]] == [["walker2d-medium", "33.3 ± 57.7"], ["50.0 ± 0.0", ""]]
    assert [row["normalised_return"] for row in build_export_rows(report)["cells"] if row["mean"]] == [
        pytest.approx(50)
    ]


def test_committed_report_is_up_to_date():
    """If this fails: sparsebench report --results results --out reports"""
    report = build_report(load_studies([]), RunStore.open(ROOT / "results"), include_other_runs=True)
    texts = render_text_files(report, images=defaultdict(bytes))
    directory = ROOT / "reports"
    committed_paths = {path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*.*")}
    assert committed_paths == {*texts, *list_figure_paths(report)}
    for path, text in texts.items():
        committed_text = re.sub(r'(?<=base64,)[^"]*', "", (directory / path).read_text("utf-8"))
        assert text.splitlines() == committed_text.splitlines(), path
