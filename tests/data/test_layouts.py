"""The layouts of other libraries, and files that hold no dataset."""

import pickle
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from data.layouts import (
    assert_rejected,
    assert_same_episodes,
    make_episodes,
    omit_keys,
    read_episodes,
    remove_last_observations,
    to_d3rlpy1_arrays,
    to_d3rlpy2_arrays,
    to_d4rl_arrays,
    to_ogbench_arrays,
    to_replay_buffer_arrays,
    write_minari_dataset,
    write_robomimic,
)
from helpers import HOPPER, PROBE, ROOT, make_flat_arrays, save_arrays

from sparsebench import DataError, data_info
from sparsebench.data.loading import DataRequest

EPISODES = make_episodes([30, 12, 30, 7, 2, 3, 4, 5, 6, 8, 9, 30])  # `demo_10` sorts before `demo_2` as text
STREAMS = [make_episodes([30, 12, 30, -8], seed=1), make_episodes([9, 30, 30, 11], seed=2)]


def test_checksum_is_independent_of_layout_and_memory_order():
    arrays = to_d4rl_arrays(EPISODES)
    column_major_arrays = {key: np.asfortranarray(array) for key, array in arrays.items()}
    paths_with_last_observations = [
        save_arrays(arrays),
        save_arrays(column_major_arrays, "column_major.npz"),
        save_arrays(arrays, "hdf5_content.data"),
        write_robomimic(EPISODES),
        write_minari_dataset(EPISODES),
        write_minari_dataset(EPISODES, "legacy", is_legacy=True),
    ]
    paths_without_last_observations = [
        save_arrays(omit_keys(column_major_arrays, "next_observations"), "no_next.npz"),
        save_arrays(to_d3rlpy1_arrays(EPISODES), "d3rlpy1.h5"),
        save_arrays(to_d3rlpy2_arrays(EPISODES), "d3rlpy2.h5"),
    ]
    for paths in paths_with_last_observations, paths_without_last_observations:
        assert len({data_info(PROBE, dataset=path).checksum for path in paths}) == 1


def test_release_dataset_keeps_its_checksum():
    checksum = data_info("probe/guided", dataset=ROOT / "tests/fixtures/format1/collected").checksum
    assert checksum == "b20df7fd2d2ea81b7067d50d93d5b82352da69dc543d55e49d5a4d05f2b9d6e4"


@pytest.mark.parametrize("reference", ["legacy", "legacy/data", "legacy/data/main_data.hdf5"])
def test_minari_04_dataset_has_name_of_its_directory(reference):
    write_minari_dataset(EPISODES, "legacy", is_legacy=True)
    assert data_info(PROBE, dataset=reference).name == "legacy"


def test_minari_file_without_metadata_is_rejected():
    (write_minari_dataset(EPISODES) / "data/metadata.json").unlink()
    assert_rejected("dataset", "no metadata")


def test_robomimic_dones_on_every_solved_step_end_no_episode():
    with h5py.File(write_robomimic(EPISODES[:1]), "r+") as file:
        file["data/demo_0/dones"][[10, 11, 27, 28, 29]] = 1
    assert_same_episodes(read_episodes("data.hdf5"), [replace(EPISODES[0], terminated=True, truncated=False)])


def test_robomimic_discontinuity_is_rejected():
    with h5py.File(write_robomimic(EPISODES), "r+") as file:
        file["data/demo_2/next_obs/flat"][4] += 1
    assert_rejected("data.hdf5", "data/demo_2: next_obs at row 4 differs")


def test_robomimic_conversion_of_d4rl_has_no_last_observations():
    episodes = read_episodes(make_flat_arrays("mujoco/walker2d-medium"), "mujoco/walker2d-medium")
    path = write_robomimic(episodes, env_name="walker2d-medium-v2")
    dataset = DataRequest.of("mujoco/walker2d-medium", dataset=path).load()
    assert not dataset.has_last_observation.any()
    assert dataset.info.protocol["environment"] == "Walker2d-v2"
    assert_rejected(path, "made for walker2d", "mujoco/halfcheetah-medium")


@pytest.mark.parametrize("is_compact", [False, True])
def test_ogbench_masks_are_success_flags(is_compact):
    solved_steps = [[], [10, 11], [28, 29]]
    episodes = [
        replace(episode, rewards=np.isin(range(30), steps) - 1.0)
        for episode, steps in zip(make_episodes([30] * 3), solved_steps, strict=True)
    ]
    dataset = DataRequest.of(PROBE, dataset=save_arrays(to_ogbench_arrays(episodes, is_compact))).load()
    assert np.flatnonzero(dataset.rewards).tolist() == [40, 41, 88, 89]
    assert (dataset.lengths.tolist(), dataset.terminated.tolist()) == ([30] * 3, [False, False, True])


def test_full_replay_buffer_omits_overwritten_episodes():
    arrays = to_replay_buffer_arrays(STREAMS, capacity=70)  # the first 10 steps are overwritten
    assert_same_episodes(read_episodes(arrays), STREAMS[0][1:] + STREAMS[1][2:])
    assert_rejected(omit_keys(arrays, "pos", "full"), "next_observations at row 9 of environment 0 differs")


def test_memory_optimised_replay_buffer_loads():
    arrays = omit_keys(to_replay_buffer_arrays(STREAMS, capacity=70), "next_observations")
    arrays["observations"][arrays["pos"]] = 9
    arrays["timeouts"][:] = 0  # `optimize_memory_usage` requires `handle_timeout_termination=False`
    assert_same_episodes(read_episodes(arrays), remove_last_observations(STREAMS[0][1:] + STREAMS[1][2:]))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (omit_keys(to_ogbench_arrays(EPISODES), "rewards", "masks") | {"qpos": [0]}, "OGBench dataset without rewards"),
        (omit_keys(to_d3rlpy1_arrays(EPISODES), "version") | {"create_mask": False}, "d3rlpy 0.x"),
        (to_d3rlpy2_arrays(EPISODES) | {"observations_0_0": [0]}, "observations_0 is a tuple"),
        (to_d3rlpy2_arrays(EPISODES) | {"num_episodes": 13}, "no field observations_12"),
        (to_d4rl_arrays(EPISODES) | {"episode_starts": [0], "advantages": [0]}, "RolloutBuffer"),
        ({"data/demo_0/states": [0], "data/demo_0/actions": [0]}, "dataset_states_to_obs"),
        (to_replay_buffer_arrays(STREAMS, 90) | {"dones": np.zeros((2, 90))}, r"dones has shape \(2, 90\)"),
        (
            {
                key: array.swapaxes(0, 1)
                for key, array in omit_keys(
                    to_replay_buffer_arrays(STREAMS, 80), "pos", "full", "next_observations"
                ).items()
            },
            "with steps first",
        ),
    ],
)
def test_unusable_layout_is_rejected_by_name(arrays, message):
    assert_rejected(arrays, message)


@pytest.mark.parametrize("file_name", ["data.npz", "data.hdf5"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "starts with b'<html>"),
        (b"\x93NUMPY\x01\x00", "single array"),
    ],
)
def test_other_content_is_described(file_name, content, message):
    Path(file_name).write_bytes(content)
    with pytest.raises(DataError, match=message) as error:
        data_info(HOPPER, dataset=file_name)
    assert "pickle" not in str(error.value)


@pytest.mark.parametrize(("file_name", "protocol"), [("buffer.pkl", 0), ("buffer.pkl", 5), ("buffer.npz", 4)])
def test_pickle_is_not_unpickled(tmp_path, file_name, protocol):
    class MarkerWriter:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    Path(file_name).write_bytes(pickle.dumps(MarkerWriter(), protocol))
    assert_rejected(file_name, "it is a pickle")
    assert not Path("marker").exists()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_statements_in_pickle_error_export_replay_buffer():
    buffer = SimpleNamespace(**to_replay_buffer_arrays(STREAMS, 100), device="cpu", n_envs=2)
    Path("buffer.pkl").write_bytes(pickle.dumps(buffer))
    with pytest.raises(DataError) as error:
        data_info(PROBE, dataset="buffer.pkl")
    exec("\n".join(re.findall("`(.*?)`", str(error.value))), {})
    assert_same_episodes(read_episodes("buffer.npz"), STREAMS[0] + STREAMS[1])


def test_loading_writes_nothing_to_working_directory(tmp_path):
    write_minari_dataset(EPISODES, id="Point-v1")
    save_arrays(to_d4rl_arrays(EPISODES))
    expected_paths = set(tmp_path.rglob("*"))
    for reference in "dataset", "data.npz":
        data_info(PROBE, dataset=reference)
    assert set(tmp_path.rglob("*")) == expected_paths
