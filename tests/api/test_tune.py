"""Tuning is separate from reported runs, and loses no trials."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import PROBE, run_cli

from sparsebench import evaluate, make_report, new_method, train, tune
from sparsebench.cli.main import main
from sparsebench.storage.sweeps import read_sweeps
from sparsebench.studies.trials import sample_trials
from sparsebench.tasks.rollout import SeedStream, make_episode_seeds

SMALL = {"updates": 50, "settings": {"hidden": [8]}, "episodes": 20}


def test_trials_cover_the_ranges_uniformly_and_extend():
    def list_values(requests):
        return [(request.method.expectile, request.method.inverse_temperature) for request in requests]

    ranges, fixed_names, requests = sample_trials("iql", PROBE, trials=900, settings={"hidden": [8]})
    assert (set(ranges), fixed_names) == ({"expectile", "inverse_temperature"}, ["hidden", "updates"])
    assert np.unique(list_values(requests), axis=0, return_counts=True)[1] == pytest.approx([100] * 9, abs=35)
    assert list_values(sample_trials("iql", PROBE).requests) == list_values(requests)[:20]
    assert set(sample_trials("iql", PROBE, settings={"expectile": 0.6}).ranges) == {"inverse_temperature"}


def test_trials_enter_no_table_and_use_no_reported_episode(in_process):
    sweep = tune("filtered_bc", PROBE, trials=3, **SMALL)
    report = make_report()
    (comparison,) = report.tuning_comparisons
    assert not any(table.has_runs for table in report.tables)
    assert comparison.sweeps == {"filtered_bc": sweep}
    assert Path("runs/report/figures", f"{comparison.name}-budget.png").exists()

    trial = sweep.trials[0]
    (reported,) = train(
        "filtered_bc", PROBE, seeds=[trial.seed], **SMALL | {"settings": SMALL["settings"] | trial.settings}
    )
    tuned = evaluate(next(Path("runs/tuning").rglob(f"*seed{trial.seed}.json")))
    assert tuned.score == trial.score
    assert tuned.returns != reported.returns
    tuning_seeds, scoring_seeds = (
        make_episode_seeds(stream, trial.seed, 1000) for stream in (SeedStream.TUNE, SeedStream.SCORE)
    )
    assert set(tuning_seeds).isdisjoint(scoring_seeds)


def test_more_trials_extend_a_sweep_and_fewer_keep_it(in_process, capsys):
    for trial_count, reused_count, stored_count in (2, 0, 2), (3, 2, 3), (1, 1, 3):
        assert (
            main(f"tune bc {PROBE} --trials {trial_count} --updates 5 --episodes 2 --set hidden=8 --json".split()) == 0
        )
        output = capsys.readouterr()
        assert (len(json.loads(output.out)["trials"]), output.err.count("already done")) == (trial_count, reused_count)
        assert [len(sweep.trials) for sweep in read_sweeps(Path("runs"))] == [stored_count]


def test_method_files_with_equal_names_have_separate_sweeps(in_process):
    for directory in "v1", "v2":
        tune(new_method(f"{directory}/mine"), PROBE, trials=1, **SMALL)
    assert len(read_sweeps(Path("runs"))) == 2


def test_failed_trial_counts_as_the_worst_score(in_process, skip_figures):
    path = new_method("mine")
    path.write_text(path.read_text().replace("search=(1e-4, 3e-4, 1e-3)", "search=(1e-2, 1e38)"))
    scores = [trial.score for trial in tune(path, PROBE, trials=4, **SMALL).trials]
    assert 0 < scores.count(None) < 4
    curve = make_report().tuning_comparisons[0].curves["mine"]
    assert curve[0].value == pytest.approx(np.mean([score or 0 for score in scores]), abs=3)


def test_dry_run_prints_only_json():
    plan = json.loads(run_cli("tune", "bc", PROBE, "--trials", 3, "--dry-run", "--json").stdout)
    assert [run["seed"] for run in plan["runs"]] == [2**31, 2**31 + 1, 2**31 + 2]
    assert plan["seconds"] == pytest.approx(sum(run["seconds"] for run in plan["runs"]))
    assert not list(Path().iterdir())
