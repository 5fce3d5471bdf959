"""The episode boundaries, labels, rewards and checksum of a loaded dataset."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import HOPPER, PROBE, load_arrays, make_flat_arrays, run_cli, save_arrays

from sparsebench import data_info
from sparsebench.blocks.sampling import scale_rewards_by_return_range
from sparsebench.data.loading import DataRequest
from sparsebench.data.minari_format import write_minari
from sparsebench.tasks import get_task


def test_each_step_is_followed_by_its_next_observation():
    arrays = make_flat_arrays()
    dataset = load_arrays(arrays)
    np.testing.assert_array_equal(dataset.observations[dataset.observation_rows], arrays["observations"])
    np.testing.assert_array_equal(dataset.observations[dataset.observation_rows + 1], arrays["next_observations"])
    np.testing.assert_array_equal(dataset.actions * 2, arrays["actions"])  # the probe's action limit is 2
    np.testing.assert_allclose(dataset.observation_mean, arrays["observations"].mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(dataset.observation_std, arrays["observations"].std(axis=0), rtol=1e-5)


def test_labels_and_returns_follow_episode_boundaries():
    dataset = load_arrays(make_flat_arrays())
    assert dataset.lengths.tolist() == [5, 1, 8, 6]
    assert dataset.terminated.tolist() == [False, True, True, False]
    assert dataset.returns.tolist() == [1, 0, 1, 0]
    assert dataset.successful.tolist() == [True, False, True, False]
    assert dataset.failed.tolist() == [False, True, False, True]
    assert scale_rewards_by_return_range(dataset).max() == 1000


def test_incomplete_last_episode_is_not_a_failure():
    arrays = make_flat_arrays()
    arrays["timeouts"][-1] = False
    info = load_arrays(arrays).info
    assert (info.episodes, info.successful_episodes, info.failed_episodes) == (4, 2, 1)


def test_dense_reward_changes_rewards_but_not_labels():
    arrays = make_flat_arrays(HOPPER) | {"rewards": np.arange(20.0)}  # returns 10, 5, 76, 99: the threshold is 81.75
    sparse_dataset = load_arrays(arrays, HOPPER)
    dense_dataset = load_arrays(arrays, HOPPER, "dense")
    assert np.flatnonzero(sparse_dataset.rewards).tolist() == [19]
    assert dense_dataset.rewards.tolist() == list(range(20))
    assert sparse_dataset.successful.tolist() == dense_dataset.successful.tolist() == [False, False, False, True]


def test_checksum_depends_on_content_but_not_on_file_format():
    arrays = make_flat_arrays()
    request = DataRequest.of(PROBE, dataset=save_arrays(arrays))
    checksum = request.load_info().checksum

    reformatted_arrays = {"rewards": arrays["rewards"][:, None], "terminals": arrays["terminals"].astype(float)}
    hdf5_path = save_arrays(arrays | reformatted_arrays | {"unused/field": [1]}, "other.HDF5")
    assert data_info(PROBE, dataset=hdf5_path).checksum == checksum

    write_minari(Path("minari"), get_task(PROBE), request.read().episodes, {})
    for reference in ("minari", "minari/data", "minari/data/main_data.hdf5"):
        info = data_info(PROBE, dataset=reference)
        assert (info.name, info.checksum) == ("minari", checksum)

    arrays["actions"][3, 0] += 1e-3
    assert data_info(PROBE, dataset=save_arrays(arrays)).checksum != checksum


def test_out_of_bounds_actions_are_clipped():
    arrays = make_flat_arrays()
    arrays["actions"][0] = [7, -7]
    assert load_arrays(arrays).actions[0].tolist() == [1, -1]


@pytest.mark.parametrize(("skill", "length"), [("door", 10), ("hammer", 10), ("relocate", 10), ("pen", 100)])
def test_adroit_dense_rewards_from_gymnasium_match_evaluation(record_gymnasium_dataset, skill, length):
    task = get_task(f"adroit/{skill}-human")
    buffers = record_gymnasium_dataset(Path("recorded"), task.environment, [length] * 3)
    simulator = task.create_simulator()
    expected_rewards = []
    for seed, buffer in enumerate(buffers):
        simulator.reset(seed)
        expected_rewards += [simulator.step(action).reward for action in buffer.actions]
    stored_rewards = np.concatenate([buffer.rewards for buffer in buffers])
    assert np.abs(stored_rewards - expected_rewards).max() > 0.01  # the stored rewards need the conversion
    dataset = DataRequest.of(task, dataset="recorded").load("dense")
    np.testing.assert_allclose(dataset.rewards, expected_rewards, atol=1e-5)


def test_official_door_human_statistics(door_human_directory):
    info = json.loads(run_cli("data", "info", "adroit/door-human", "--json").stdout)
    assert (info["episodes"], info["steps"], info["successful_episodes"]) == (25, 6729, 6)
    assert (info["shortest_episode"], info["longest_episode"], info["source"]) == (223, 300, "official")
    assert info["mean_return"] == pytest.approx(802.8, abs=0.05)
    dataset = DataRequest.of("adroit/door-human").load()
    assert dataset.rewards.sum() == 374
    assert not dataset.terminated.any()


def test_official_door_human_rewards_match_replay(door_human_directory):
    """The official file stores rewards with Gymnasium-Robotics' sign, so the conversion applies to it."""
    dataset = DataRequest.of("adroit/door-human").load("dense")
    simulator = get_task("adroit/door-human").create_simulator()
    simulator.reset(0)
    with h5py.File(door_human_directory / "data/main_data.hdf5") as file:
        attributes = file["episode_0"].attrs
        state = {name: attributes[f"options/initial_state_dict/{name}"] for name in ("qpos", "qvel", "door_body_pos")}
    simulator.env.set_env_state(state)
    expected_rewards = [simulator.step(action).reward for action in dataset.actions[:10]]
    np.testing.assert_allclose(dataset.rewards[:10], expected_rewards, atol=2e-3)
