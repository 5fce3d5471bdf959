"""The cache entries of bundled and labelled datasets: reuse, invalidation and repair."""

import os

import numpy as np
import pytest
from helpers import PROBE, make_flat_arrays, save_arrays

from sparsebench.data.loading import DataRequest

BUNDLED_TASK = "control/pendulum"  # its dataset has only 25 episodes


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSEBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def truncate_file(path):
    os.truncate(path, path.stat().st_size - 8)


def get_file_versions(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def test_intact_entries_are_reused(cache_directory):
    request = DataRequest.of(BUNDLED_TASK)
    request.load()
    file_versions = get_file_versions(cache_directory)
    assert {"main_data.hdf5", "info.json"} <= {path.name for path in file_versions}
    request.load("dense")
    assert get_file_versions(cache_directory) == file_versions


@pytest.mark.parametrize(
    ("file_name", "damage_file"),
    [
        ("observations.npy", truncate_file),
        ("sparse.npy", truncate_file),
        ("lengths.npy", os.remove),
        ("info.json", truncate_file),
        ("info.json", os.remove),
    ],
)
def test_damaged_labelled_entry_is_rebuilt(cache_directory, file_name, damage_file):
    arrays = make_flat_arrays()
    request = DataRequest.of(PROBE, dataset=save_arrays(arrays))
    expected_info = request.load_info()
    (path,) = cache_directory.rglob(file_name)
    expected_content = path.read_bytes()
    damage_file(path)
    dataset = request.load()
    assert dataset.info == expected_info
    np.testing.assert_array_equal(dataset.observations[dataset.observation_rows], arrays["observations"])
    assert path.read_bytes() == expected_content


@pytest.mark.parametrize(
    ("file_name", "damage_file"),
    [("main_data.hdf5", truncate_file), ("main_data.hdf5", os.remove), ("metadata.json", truncate_file)],
)
def test_damaged_bundled_entry_is_rebuilt(cache_directory, file_name, damage_file):
    request = DataRequest.of(BUNDLED_TASK)
    expected_info = request.load_info()
    (path,) = cache_directory.rglob(file_name)
    expected_size = path.stat().st_size
    damage_file(path)
    assert request.load_info() == expected_info
    assert path.stat().st_size == expected_size


def test_modified_dataset_replaces_its_labelled_entry(cache_directory):
    request = DataRequest.of(PROBE, dataset=save_arrays(make_flat_arrays()))
    assert request.load_info().successful_episodes == 2
    save_arrays(make_flat_arrays(successful=(0, 1, 2)))
    assert request.load_info().successful_episodes == 3
    assert len(list(cache_directory.rglob("info.json"))) == 1
