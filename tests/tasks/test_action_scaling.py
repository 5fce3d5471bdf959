"""Per-dimension action scaling of custom tasks, and the format 1 runs that predate it."""

import shutil
from dataclasses import replace
from pathlib import Path

import minari
import numpy as np
import pytest
from helpers import ROOT, load_arrays, make_flat_arrays

from sparsebench import collect, evaluate, load_policy, make_report, reproduce, train
from sparsebench.data.loading import DataRequest, load_random_failures
from sparsebench.storage.records import read_record
from sparsebench.studies.task_references import resolve_task
from sparsebench.tasks.collector import CollectorState, RolloutCollector

pytestmark = [
    pytest.mark.usefixtures("project", "in_process", "skip_figures"),
    pytest.mark.filterwarnings("ignore:.*Overriding environment"),
]

UNEQUAL, EQUAL = "study.toml:mine/unequal", "study.toml:mine/equal"
LOW, HIGH = [0, -0.5], [4, 0.5]


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format1/custom", tmp_path, dirs_exist_ok=True)


def find_record_path(reference):
    return next(Path("runs", reference.partition(":")[2], "ppo").glob("*.json"))


def test_unit_interval_covers_exactly_the_bounds_of_each_dimension():
    task = replace(resolve_task(UNEQUAL).task, action_ranges="[[0.1, -7.3, 2], [100.7, -0.3, 2]]")
    bounds = np.float32([[0.1, -7.3, 2], [100.7, -0.3, 2]])
    np.testing.assert_array_equal(task.scale_actions(np.float32([[-1] * 3, [1] * 3])), bounds)
    np.testing.assert_array_equal(task.normalise_actions(bounds), [[-1, -1, 0], [1, 1, 0]])


def test_datasets_rollouts_and_random_actions_are_scaled_per_dimension():
    task = resolve_task(UNEQUAL).task
    arrays = make_flat_arrays()
    arrays["actions"][:] = 1, 0.5
    np.testing.assert_array_equal(load_arrays(arrays, task).actions[0], [-0.5, 1])

    collector = RolloutCollector(task, "dense", 0, CollectorState.create(task, 2))
    _, _, rewards, *_ = collector.collect(lambda observations, _: observations, 4)  # the optimal policy
    np.testing.assert_allclose(rewards, 0, atol=1e-6)

    actions = load_random_failures(replace(task, success="terminated")).actions
    assert actions.std(axis=0) == pytest.approx([3**-0.5] * 2, rel=0.05)
    assert actions.mean(axis=0) == pytest.approx([0, 0], abs=0.05)


def test_new_checkpoint_acts_in_the_simulators_units_everywhere():
    (record,) = train("ppo", UNEQUAL, steps=6144, settings={"hidden": [8]}, episodes=10, evaluations=1, results="new")
    checkpoint = f"new/{record.checkpoint}"
    assert record.score > read_record(find_record_path(UNEQUAL)).score + 50
    assert evaluate(checkpoint, task=UNEQUAL).returns == record.returns
    assert load_policy(checkpoint, task=UNEQUAL)([0, 0]) == pytest.approx([2, 0], abs=0.3)

    collect(UNEQUAL, policy=checkpoint, episodes=20, out="collected")
    space = minari.MinariDataset(Path("collected/data").absolute()).action_space
    assert (space.low.tolist(), space.high.tolist()) == (LOW, HIGH)
    episodes = DataRequest.of(resolve_task(UNEQUAL).task, dataset="collected").read().episodes
    assert np.mean([episode.actions for episode in episodes], axis=(0, 1)) == pytest.approx([2, 0], abs=0.5)


@pytest.mark.parametrize("reference", [UNEQUAL, EQUAL])
def test_format_1_checkpoint_evaluates_to_its_recorded_returns(reference):
    path = find_record_path(reference)
    record, task = read_record(path), resolve_task(reference).task
    assert evaluate(path, task=reference).returns == pytest.approx(record.returns, abs=1e-5)
    assert replace(task, **record.protocol) == task
    assert (task.get_protocol() == record.protocol) == (reference == EQUAL)


def test_loaded_format_1_policy_keeps_its_scaling():
    action = load_policy(find_record_path(UNEQUAL), task=UNEQUAL)([0, 0])
    assert 0 <= action[0] < 1  # a nearly untrained output of 0 would now mean 2


def test_only_format_1_runs_with_unequal_bounds_are_outdated_and_others_stay_comparable(capsys):
    (table,) = make_report(["study.toml"]).tables
    assert [cell.status for cell in table.cells.values()] == ["outdated", "outdated", "ok", "ok"]
    assert table.cells["mine/unequal", "ppo"].notes == ["outdated, because actions are now scaled per dimension"]
    assert table.metric == "success rate, %"
    assert not any("MuJoCo" in note for note in table.notes)

    (table,) = reproduce(["study.toml"], methods=["ppo"]).own.tables
    assert "MuJoCo" not in capsys.readouterr().err
    assert [cell.status for cell in table.cells.values()] == ["ok", "outdated", "ok", "ok"]
    assert not any(cell.has_other_conditions for cell in table.cells.values())
    assert table.cells["mine/equal", "ppo"].records[0].config.mujoco_version is None


def test_format_1_run_is_outdated_if_its_environment_cannot_be_created():
    Path("throttle.py").unlink()
    assert {cell.status for cell in make_report(["study.toml"]).tables[0].cells.values()} == {"outdated"}
