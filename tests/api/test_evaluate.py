"""`evaluate` and `load_policy`."""

import json
import shutil
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
from helpers import HOPPER, PROBE, make_flat_arrays, run_cli, save_arrays

from sparsebench import SparsebenchError, evaluate, load_policy, train
from sparsebench.tasks import get_task
from sparsebench.tasks.rollout import SeedStream, make_episode_seeds

SMALL = {"hidden": [32], "learning_rate": 3e-3}


@pytest.fixture
def record(in_process):
    return train("bc", "probe/guided", seeds=[3], updates=300, episodes=7, settings=SMALL)[0]


@pytest.fixture
def record_path(record):
    return next(Path("runs/probe").rglob("*.json"))


@pytest.fixture
def hopper_record(in_process):
    dataset = save_arrays(make_flat_arrays(HOPPER, successful=(0,)))
    return train("bc", HOPPER, dataset=dataset, updates=1, episodes=2, settings=SMALL)[0]


def test_evaluate_repeats_the_recorded_returns_and_writes_gif(record, record_path):
    process = run_cli("evaluate", record_path, "--video", "video.gif", "--json")
    assert json.loads(process.stdout)["returns"] == record.returns
    assert imageio.imread("video.gif").shape[1:3] == (320, 320)


def test_checkpoint_alone_holds_the_scored_policy(record):
    checkpoint = shutil.copy(f"runs/{record.checkpoint}", "moved.safetensors")
    shutil.rmtree("runs")
    assert evaluate(checkpoint).returns[:7] == record.returns
    assert evaluate(checkpoint, seed=4, episodes=7).returns != record.returns
    assert len(set(record.returns)) > 2


def test_loaded_policy_acts_on_single_observations_and_batches(record, record_path):
    policy, simulator = load_policy(record_path), get_task(PROBE).create_simulator()
    observation, episode_return = simulator.reset(make_episode_seeds(SeedStream.SCORE, 3, 1)[0]), 0
    for _ in range(30):
        observation, reward, *_ = simulator.step(policy(observation))
        episode_return += reward
    assert episode_return == record.returns[0] > 0
    assert policy(np.zeros((5, 3, 2))).shape == (5, 3, 2)
    with pytest.raises(SparsebenchError, match="has shape"):
        policy(np.zeros(3))


def test_evaluate_names_an_invalid_video_or_missing_checkpoint(record_path):
    with pytest.raises(SparsebenchError, match="must end in"):
        evaluate(record_path, video="video.avi")
    shutil.rmtree("runs/checkpoints")
    with pytest.raises(SparsebenchError, match="not in its results directory"):
        evaluate(record_path)


def test_evaluate_restores_success_threshold(hopper_record):
    result = evaluate(shutil.copy(f"runs/{hopper_record.checkpoint}", "moved"), episodes=2)
    assert (result.score, result.returns) == (100, hopper_record.returns)


def test_evaluate_writes_mp4(hopper_record, rendering):
    assert run_cli("evaluate", f"runs/{hopper_record.checkpoint}", "--video", "my video.MP4").returncode == 0
    frames = imageio.imread("my video.MP4", plugin="FFMPEG")
    assert np.abs(frames[0].astype(int) - frames[-1]).mean() > 0.5
