"""Invalid data is rejected before training, with an error that names the field and the episode."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import PROBE, load_arrays, make_flat_arrays, run_cli, save_arrays

from sparsebench import DataError, data_info, train
from sparsebench.blocks.sampling import Transitions
from sparsebench.data.loading import DataRequest
from sparsebench.data.minari_format import write_minari
from sparsebench.tasks import get_task


def write_minari_dataset(task_name=PROBE):
    """Write the episodes of `make_flat_arrays` to `minari/`, and return the path of the HDF5 file."""
    episodes = DataRequest.of(task_name, dataset=save_arrays(make_flat_arrays(task_name))).read().episodes
    write_minari(Path("minari"), get_task(task_name), episodes, {})
    return Path("minari/data/main_data.hdf5")


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
@pytest.mark.parametrize("field", ["observations", "next_observations", "actions", "rewards"])
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (np.inf, "an infinite value")])
def test_non_finite_value_is_rejected(suffix, field, value, description):
    arrays = make_flat_arrays()
    arrays[field][9] = value
    with pytest.raises(DataError, match=f"episode 2: {field} has {description} at step 3"):
        data_info(PROBE, dataset=save_arrays(arrays, f"data.{suffix}"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"actions": np.zeros((20, 3))},
            r"episode 0: actions has rows of shape \(3,\), but probe/point requires \(2,\)",
        ),
        ({"observations": np.zeros((20, 5)), "next_observations": None}, "episode 0: observations has rows of shape"),
        ({"next_observations": np.zeros((20, 5))}, "next_observations has shape"),
        ({"rewards": np.zeros((20, 2))}, "rewards has shape"),
        ({"rewards": np.zeros(19)}, "rewards has 19 rows; expected 20 for 20 actions"),
        ({"timeouts": np.zeros(21)}, "timeouts has 21 rows"),
        ({"rewards": np.array(["1"] * 20)}, "rewards is not a numeric array"),
        ({"actions": None}, "no field actions"),
        (dict.fromkeys(["terminals", "timeouts", "next_observations"]), "neither terminals nor timeouts"),
        (dict.fromkeys(make_flat_arrays(), np.zeros(0)), "no episodes"),
    ],
)
def test_malformed_flat_file_is_rejected(overrides, message):
    arrays = {name: array for name, array in (make_flat_arrays() | overrides).items() if array is not None}
    with pytest.raises(DataError, match=message):
        load_arrays(arrays)


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("observations", np.zeros((8, 2)), "observations has 8 rows; expected 9 for 8 actions"),
        ("actions", np.full((8, 2), np.nan), "actions has NaN at step 0"),
        ("rewards", np.zeros(7), "rewards has 7 rows"),
        ("terminations", np.ones(8, bool), "terminations is set at step 0"),
        ("truncations", np.arange(8) == 3, "truncations is set at step 3"),
        ("infos/success", np.zeros(3), "infos/success has 3 rows"),
        ("rewards", None, ".*rewards"),
    ],
)
def test_malformed_minari_episode_is_rejected(field, values, message):
    with h5py.File(write_minari_dataset(), "r+") as file:
        file.pop(f"episode_2/{field}", None)
        if values is not None:
            file[f"episode_2/{field}"] = values
    with pytest.raises(DataError, match=f"episode 2: {message}"):
        data_info(PROBE, dataset="minari")


def test_directory_without_minari_metadata_is_rejected(tmp_path):
    with pytest.raises(DataError, match="must be a Minari dataset"):
        data_info(PROBE, dataset=tmp_path)


@pytest.mark.parametrize("remaining_fraction", [0, 0.5, 0.99])
@pytest.mark.parametrize("file_format", ["npz", "hdf5", "minari"])
def test_file_truncated_after_caching_is_rejected(file_format, remaining_fraction):
    path = write_minari_dataset() if file_format == "minari" else save_arrays(make_flat_arrays(), f"data.{file_format}")
    assert data_info(PROBE, dataset=path).steps == 20
    path.write_bytes(path.read_bytes()[: int(remaining_fraction * path.stat().st_size)])
    with pytest.raises(DataError, match="is truncated"):
        data_info(PROBE, dataset=path)


def test_dataset_of_other_environment_with_equal_sizes_is_rejected():
    write_minari_dataset("mujoco/walker2d-medium")
    with pytest.raises(DataError, match="made for Walker2d-v5"):
        data_info("mujoco/halfcheetah-medium", dataset="minari")


def test_pickled_array_is_not_unpickled(tmp_path):
    marker_path = tmp_path / "marker"

    class MarkerWriter:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    with pytest.raises(DataError, match="allow_pickle"):
        load_arrays(make_flat_arrays() | {"rewards": np.array([MarkerWriter()] * 20)})
    assert not marker_path.exists()


def test_dataset_without_successes_is_summarised_but_not_trained_on():
    path = save_arrays(make_flat_arrays(successful=()))
    assert data_info(PROBE, dataset=path).successful_episodes == 0
    with pytest.raises(DataError, match="no successes: none of its 4 episodes"):
        train("bc", PROBE, dataset=path)
    assert not Path("runs").exists()


def test_rewards_only_on_steps_without_next_observation_are_rejected():
    arrays = make_flat_arrays(terminated=())
    del arrays["next_observations"]
    with pytest.raises(DataError, match="add next_observations"):
        Transitions.of(load_arrays(arrays))


def test_cli_prints_data_error_as_one_line():
    arrays = make_flat_arrays()
    arrays["actions"][5] = np.nan
    result = run_cli("train", "bc", PROBE, "--dataset", save_arrays(arrays), "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == f"error: dataset {Path('data.npz').resolve()}: episode 1: actions has NaN at step 0\n"
