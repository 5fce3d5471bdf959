"""`reproduce`: studies from their files to their reports."""

import csv
import shlex
import shutil
import statistics
from pathlib import Path

import pytest
from helpers import PROBE, ROOT, make_flat_arrays, run_cli, save_arrays, write_runs

from sparsebench import SparsebenchError, make_report, reproduce
from sparsebench.api.dry_run import count_runs, plan_reproduce
from sparsebench.cli.main import main
from sparsebench.storage.records import read_records

MAZE = "maze2d/umaze"
STUDY = f"""
title = "Mine"
methods = ["bc", "cpl", "diverging.py", "preforl"]
tasks = ["{PROBE}"]

[budgets.quick]
source = "custom"
datasets = {{ "{PROBE}" = "data.npz" }}
seeds = [0, 1]
episodes = 20
settings.all = {{ updates = 30, hidden = [8], noise = 0.1, negatives = "both", state_rule = "nearest_failure" }}
"""


@pytest.fixture
def study_path(tmp_path):
    directory = tmp_path / "study"
    directory.mkdir()
    save_arrays(make_flat_arrays(successful=range(4)), directory / "data.npz")
    (directory / "diverging.py").write_text((ROOT / "algorithms/bc.py").read_text().replace("** 2", "* jnp.nan"))
    (directory / "mine.toml").write_text(STUDY)
    return directory / "mine.toml"


def test_study_prints_and_writes_each_cell_status(study_path):
    process = run_cli("reproduce", study_path, "--out", "out")
    assert process.returncode == 1
    rows = {row["method"]: row for row in csv.DictReader(Path("out/cells.csv").read_text().splitlines())}
    assert [row["status"] for row in rows.values()] == ["ok", "not applicable", "failed", "ok"]
    mean = statistics.mean(record.score for record in read_records(Path(f"runs/{PROBE}/preforl")))
    assert (float(rows["preforl"]["mean"]), rows["preforl"]["seeds"]) == (mean, "2")
    markdown = Path("out/report.md").read_text()
    for text in ("n/a", "failed (2 of 2)", f"{mean:.1f} ±", "Data: custom", "action negatives only"):
        assert text in markdown
        assert text in process.stdout

    assert run_cli("reproduce", study_path, "--out", "out").stderr.count("already done") == 4
    make_report([study_path], out="report-only")
    assert Path("out/report.md").read_text() == Path("report-only/report.md").read_text() == markdown


def test_cell_command_fills_a_missing_cell_and_finds_a_finished_one(in_process, skip_figures, capsys):
    def run_cell_command():
        table = reproduce(["probe"], methods=["bc"], progress=False).own.tables[0]
        assert main(shlex.split(table.cells[PROBE, "filtered_bc"].command)[1:]) == 0
        return capsys.readouterr()

    output = run_cell_command().out
    assert output.index("Committed results") < output.index("Your runs") < output.index("Of 2 cells")
    assert run_cell_command().err.count("already done") == 3


@pytest.fixture
def old_baselines(monkeypatch):
    """Committed results in which Maze2D's baselines ran on MuJoCo 3.3.0, and a method file to add."""
    for method, scores in {"bc": [1, 1.1, 1.2], "preforl": [3, 3.1, 3.2]}.items():
        write_runs(method, MAZE, scores, "committed", mujoco_version="3.3.0")
    monkeypatch.setattr("sparsebench.report.building.COMMITTED_RESULTS", Path("committed").resolve())
    shutil.copy(ROOT / "algorithms/bc.py", "mine.py")


def test_added_method_keeps_old_baselines_and_prints_how_to_compare(old_baselines, skip_figures, capsys):
    write_runs("mine", MAZE, [2, 2.1, 2.2])
    assert main(["report", "maze2d", "--add", "mine.py"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "1.10 ± 0.10 *" in output
    assert "mine beats bc not run bc was run with MuJoCo 3.3.0, not 3.17.0" in output
    assert "PREFORL beats bc on Maze2D inconclusive +50.5" in output
    assert "sparsebench reproduce maze2d --budget standard --add mine.py --methods bc filtered_bc" in output


def test_dry_run_includes_the_cost_of_baselines_that_must_be_retrained(old_baselines, monkeypatch):
    monkeypatch.setattr("sparsebench.api.dry_run.estimate_run_seconds", lambda requests, _: [10.0] * len(requests))
    write_runs("iql", MAZE, [1, 2, 3])
    added_group, baseline_group = plan_reproduce(["maze2d"], budget="standard", tasks=[MAZE], add=["mine.py"])
    assert (count_runs([added_group]), count_runs([baseline_group])) == ((3, 30), (24, 240))
    assert f"--tasks {MAZE} --methods bc filtered_bc cql td3_bc" in baseline_group.command


def test_missing_official_data_is_not_run_and_says_why(in_process, skip_figures):
    result = reproduce(["mujoco"], budget="paper", tasks=["mujoco/hopper-medium"], progress=False)
    (problem,) = result.problems
    assert "hopper_medium-v2.hdf5 is not at" in problem
    assert {verdict.outcome for verdict in result.own.verdicts} == {"not run"}


def test_missing_dataset_stops_only_its_row(study_path, in_process):
    text = STUDY.replace(f'["{PROBE}"]', f'["{PROBE}", "probe/guided"]')
    study_path.write_text(text.replace('"data.npz"', '"data.npz", "probe/guided" = "absent.npz"'))
    result = reproduce([study_path], methods=["bc"], progress=False)
    (problem,) = result.problems
    assert problem.startswith("probe/guided was not run: dataset absent.npz is not a file")
    assert [result.own.tables[0].cells[task, "bc"].status for task in (PROBE, "probe/guided")] == ["ok", "missing"]


def test_method_file_that_does_not_load_stops_no_other_method(study_path, in_process):
    (study_path.parent / "diverging.py").write_text("\nimport nothing_here\n")
    result = reproduce([study_path], methods=["bc", "diverging"])
    assert [result.own.tables[0].cells[PROBE, method].status for method in ("diverging", "bc")] == ["missing", "ok"]
    assert ["diverging.py, line 2" in problem for problem in result.problems] == [True]


def test_foreign_file_in_the_output_directory_is_refused_before_training(study_path):
    Path("paper").mkdir()
    Path("paper/report.tex").write_text("a manuscript")
    with pytest.raises(SparsebenchError, match=r"report\.tex"):
        reproduce([study_path], out="paper")
    assert not Path("runs").exists()


def test_dry_run_writes_nothing():
    process = run_cli("reproduce", "adroit", "--budget", "paper", "--dry-run", "--methods", "iql", "bc")
    assert "adroit/pen-human iql: 5 seeds x 1000000 updates, official data; about " in process.stdout
    assert "120 runs, about " in process.stdout
    assert not list(Path().iterdir())
