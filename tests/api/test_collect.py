"""`collect`: policy files, checkpoints and cloned data."""

import os
from pathlib import Path

import numpy as np
import pytest
from helpers import PROBE, ROOT, make_policy_arrays, run_cli, save_arrays

from sparsebench import DataError, SparsebenchError, collect, train
from sparsebench.data.loading import DataRequest
from sparsebench.data.policy_file import load_policy_file
from sparsebench.tasks import get_task
from sparsebench.tasks.rollout import SeedStream, make_episode_seeds


@pytest.fixture
def expert():
    return save_arrays(make_policy_arrays(), "expert.npz")


@pytest.fixture
def failing_policy():
    return save_arrays(make_policy_arrays(goal=(-0.9, 0.9)), "failing.npz")


def test_policy_file_is_evaluated_as_documented():
    arrays = make_policy_arrays(goal=(1, 1)) | {"obs_std": [2, 2], "obs_clip": 1, "n_hidden": 1, "activation": "relu"}
    arrays |= {"w0": [[1, -1], [1, 0]], "b0": [0, 0.25], "w_mean": [[1, -2], [5, 5]], "b_mean": [0, 1]}
    arrays |= {"squash": True, "out_scale": [3, 1], "out_shift": [0, 0.5]}
    # (2, 9) standardises to (0.5, 1), the hidden layer is (1.5, 0), and the head is (1.5, -2).
    policy = load_policy_file(save_arrays(arrays), get_task(PROBE), None)
    np.testing.assert_allclose(policy(np.array([[2, 9]])), [[2, np.tanh(-2) + 0.5]])


def test_action_noise_has_the_files_std(expert):
    actions = load_policy_file(expert, get_task(PROBE), np.random.default_rng(0))(np.tile([0.3, -0.2], (5000, 1)))
    assert actions.std() == pytest.approx(np.exp(-1), rel=0.03)


def test_collected_data_trains(expert, in_process):
    assert run_cli("data", "collect", PROBE, "--policy", expert, "--episodes", 30, "--out", "my data").returncode == 0
    (record,) = train("bc", PROBE, dataset="my data", updates=500, settings={"hidden": [32, 32], "learning_rate": 3e-3})
    assert (record.score, record.data_source, record.data.episodes) == (100, "custom", 30)


def test_seed_determines_the_data(expert):
    first, same, other = (
        collect(PROBE, policy=expert, episodes=5, out=f"data{index}", seed=seed) for index, seed in enumerate([1, 1, 2])
    )
    assert first.checksum == same.checksum != other.checksum


def test_mixture_return_is_between_those_of_its_policies(expert, failing_policy):
    low, mixed, high = (
        collect(PROBE, policy=files, episodes=21, out=f"data{index}")
        for index, files in enumerate([[failing_policy], [failing_policy, expert], [expert]])
    )
    assert low.mean_return < mixed.mean_return < high.mean_return
    returns = DataRequest.of(PROBE, dataset="data1").load().returns
    assert (returns > 15).tolist() == [False] * 11 + [True] * 10


def test_cloned_data_is_half_demonstrations_and_half_their_clone(expert, monkeypatch, in_process):
    monkeypatch.setattr("sparsebench.api.collect.CLONING_UPDATES", 300)
    collect(PROBE, policy=expert, episodes=5, out="demonstrations")
    info = collect(PROBE, demonstrations="demonstrations", episodes=20, out="cloned")
    demonstrations, cloned = (DataRequest.of(PROBE, dataset=name).load() for name in ("demonstrations", "cloned"))
    clone_step_count = cloned.lengths[:20].sum()
    assert 0 <= info.steps - 2 * clone_step_count < 30
    np.testing.assert_array_equal(
        cloned.actions[clone_step_count:], np.resize(demonstrations.actions, (info.steps - clone_step_count, 2))
    )
    assert cloned.successful[:20].mean() > 0.7


def test_clone_trains_in_a_single_threaded_worker(expert, monkeypatch):
    def train_clone(request, task, *_):
        action = 0.5 if os.environ.get("PJRT_NPROC") == "1" else -0.5
        return lambda _: np.full((task.environment_count, 2), action)

    monkeypatch.delenv("PJRT_NPROC", raising=False)
    monkeypatch.setattr("sparsebench.api.collect._train_clone", train_clone)
    collect(PROBE, policy=expert, episodes=1, out="demonstrations")
    collect(PROBE, demonstrations="demonstrations", episodes=1, out="cloned")
    assert DataRequest.of(PROBE, dataset="cloned").read().episodes[0].actions[0].tolist() == [0.5, 0.5]


def test_retry_removes_what_a_killed_command_left(expert):
    Path("out/.partial-killed/content").mkdir(parents=True)
    assert collect(PROBE, policy=expert, episodes=1, out="out").episodes == 1
    assert [path.name for path in Path("out").iterdir()] == ["data"]


def test_existing_files_are_never_overwritten(expert):
    with pytest.raises(SparsebenchError, match="already exists"):
        collect(PROBE, policy=expert, episodes=1, out=".")
    assert [path.name for path in Path().iterdir()] == ["expert.npz"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w_mean": np.zeros((3, 2))}, r"w_mean has shape \(3, 2\)"),
        ({"b_mean": np.array([0, np.nan])}, "b_mean has NaN"),
        ({"n_hidden": 1}, "no array 'b0'"),
        ({"activation": "gelu"}, "activation is gelu"),
        ({"env_id": "Hopper-v5"}, "made for Hopper-v5"),
        ({"source": np.array([{}])}, "pickle"),
    ],
)
def test_invalid_policy_file_is_refused_and_nothing_is_written(changes, message):
    with pytest.raises(DataError, match=message):
        collect(PROBE, policy=save_arrays(make_policy_arrays() | changes), episodes=1, out="out")
    assert not Path("out").exists()


@pytest.mark.parametrize(("method", "length"), [("iql", {"updates": 2000}), ("ppo", {"steps": 20_000})])
def test_checkpoint_collects_with_the_scored_policy(method, length, monkeypatch, in_process):
    (record,) = train(method, PROBE, episodes=10, settings=length | {"hidden": [16], "learning_rate": 3e-3})
    monkeypatch.setattr(
        "sparsebench.api.collect.make_episode_seeds", lambda *_: make_episode_seeds(SeedStream.SCORE, 0, 10)
    )
    deterministic, noisy = (
        collect(PROBE, policy=f"runs/{record.checkpoint}", episodes=10, out=out, deterministic=out == "deterministic")
        for out in ("deterministic", "noisy")
    )
    assert deterministic.mean_return == pytest.approx(np.mean(record.returns))
    assert deterministic.mean_return > 0
    assert (deterministic.checksum != noisy.checksum) == (method == "ppo")
    with pytest.raises(DataError, match="does not fit"):
        collect("control/pendulum", policy=f"runs/{record.checkpoint}", episodes=1, out="other")


@pytest.mark.parametrize("file", ["mine.py", "bc.py"])  # the second must not be taken for the built-in bc
def test_checkpoint_never_chooses_the_file_that_is_run(file, in_process):
    Path(file).write_text((ROOT / "algorithms/bc.py").read_text())
    (record,) = train(file, PROBE, updates=1)
    with pytest.raises(DataError, match="give its file with --method"):
        collect(PROBE, policy=f"runs/{record.checkpoint}", episodes=2, out="out")
    assert collect(PROBE, policy=f"runs/{record.checkpoint}", method=file, episodes=2, out="out").episodes == 2
