"""Downloads of official data, from a local server that replaces the official hosts."""

import hashlib
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import minari
import numpy as np
import pooch
import pytest
from helpers import HOPPER, make_flat_arrays, run_cli, save_arrays

from sparsebench import DataError, data_info
from sparsebench.data import official
from sparsebench.tasks import get_task, list_tasks

MINARI_URL_PATH = "datasets/farama-minari/D4RL/resolve/main"
DOOR = "adroit/door-human"
DOOR_DATA_DIRECTORY = Path("downloads/D4RL/door/human-v2/data")
ERROR_PAGE = b"<html>Maintenance</html>"


@pytest.fixture(autouse=True)
def retries(monkeypatch):
    """Replace pooch's delay before a retry with a call to `retries.callback`, and count the calls."""
    state = SimpleNamespace(count=0, callback=lambda: None)

    def record_retry(_):
        state.count += 1
        state.callback()

    monkeypatch.setattr(pooch.core, "time", SimpleNamespace(sleep=record_retry))
    return state


@pytest.fixture
def served_hopper_path(mirror_server, monkeypatch):
    """Serve a synthetic file, and pin its hash in place of that of D4RL's file."""
    arrays = make_flat_arrays(HOPPER) | {"rewards": np.arange(20.0)}
    path = save_arrays(arrays, mirror_server.directory / "hopper_medium-v2.hdf5")
    monkeypatch.setitem(official.D4RL_SHA256, path.name, hashlib.sha256(path.read_bytes()).hexdigest())
    return path


@pytest.fixture
def served_door_directory(mirror_server, record_gymnasium_dataset):
    directory = mirror_server.directory / MINARI_URL_PATH / "door/human-v2"
    record_gymnasium_dataset(directory, "AdroitHandDoor-v1", lengths=[3, 5])
    return directory / "data"


def list_names(directory="."):
    return sorted(path.name for path in Path(directory).iterdir())


def copy_to_downloads(path):
    DOOR_DATA_DIRECTORY.mkdir(parents=True)
    return Path(shutil.copy(path, DOOR_DATA_DIRECTORY))


def test_every_d4rl_file_has_pinned_hash():
    assert {get_task(name).d4rl_file_name for name in list_tasks()} - {None} == set(official.D4RL_SHA256)


def test_d4rl_file_is_downloaded_once_and_scored_on_v2(served_hopper_path):
    info = data_info(HOPPER, source="official")
    assert (info.source, info.steps, info.protocol["environment"]) == ("official", 20, "Hopper-v2")
    (local_path,) = Path("downloads").iterdir()
    assert stat.S_IMODE(local_path.stat().st_mode) == stat.S_IMODE(served_hopper_path.stat().st_mode)
    served_hopper_path.unlink()
    assert data_info(HOPPER, source="official") == info
    assert list_names() == ["downloads", "mirror"]


def test_minari_dataset_is_downloaded_to_minari_root(served_door_directory):
    info = data_info("adroit/door-human")
    assert (info.source, info.name) == ("official", "D4RL/door/human-v2")
    assert (info.episodes, info.steps, info.shortest_episode, info.longest_episode) == (2, 8, 3, 5)
    assert minari.load_dataset("D4RL/door/human-v2").total_episodes == 2


def test_interrupted_download_is_retried_and_leaves_no_file(mirror_server, served_hopper_path, retries):
    mirror_server.truncated_files.add(served_hopper_path.name)
    with pytest.raises(DataError, match="could not be downloaded"):
        data_info(HOPPER, source="official")
    assert (retries.count, list_names()) == (2, ["mirror"])
    retries.callback = mirror_server.truncated_files.clear
    assert data_info(HOPPER, source="official").steps == 20
    assert retries.count == 3


def test_valid_dataset_with_other_hash_is_not_kept(served_hopper_path):
    save_arrays(make_flat_arrays(HOPPER, seed=1), served_hopper_path)
    with pytest.raises(DataError, match="does not have the SHA-256 hash"):
        data_info(HOPPER, source="official")
    assert list_names() == ["mirror"]


@pytest.mark.parametrize(
    ("file_name", "content"),
    [("metadata.json", ERROR_PAGE), ("metadata.json", b'{"error": "rate limit"}'), ("main_data.hdf5", ERROR_PAGE)],
)
def test_error_page_is_retried_and_not_kept(served_door_directory, retries, file_name, content):
    served_path = served_door_directory / file_name
    valid_content = served_path.read_bytes()
    served_path.write_bytes(content)
    with pytest.raises(DataError, match=f"{file_name} .the response is not the expected file"):
        data_info(DOOR)
    assert list_names() == ["mirror"]
    retries.callback = lambda: served_path.write_bytes(valid_content)
    assert data_info(DOOR).steps == 8


@pytest.mark.parametrize("file_name", ["metadata.json", "main_data.hdf5"])
def test_partial_minari_directory_is_completed(served_door_directory, file_name):
    local_path = copy_to_downloads(served_door_directory / file_name)
    expected_inode = local_path.stat().st_ino
    (served_door_directory / file_name).unlink()
    assert data_info(DOOR).steps == 8
    assert local_path.stat().st_ino == expected_inode
    assert list_names(DOOR_DATA_DIRECTORY) == ["main_data.hdf5", "metadata.json"]


@pytest.mark.parametrize("file_name", ["metadata.json", "main_data.hdf5"])
def test_damaged_file_in_partial_minari_directory_is_reported_and_not_replaced(served_door_directory, file_name):
    local_path = copy_to_downloads(served_door_directory / file_name)
    local_path.write_bytes(ERROR_PAGE)
    with pytest.raises(DataError, match=f"{file_name} is damaged"):
        data_info(DOOR)
    assert (list_names(DOOR_DATA_DIRECTORY), local_path.read_bytes()) == ([file_name], ERROR_PAGE)


def test_file_created_during_download_is_not_replaced(mirror_server, served_hopper_path, retries):
    local_path = Path("downloads", served_hopper_path.name)
    mirror_server.truncated_files.add(served_hopper_path.name)
    retries.callback = lambda: (mirror_server.truncated_files.clear(), local_path.write_text("copied by the user"))
    with pytest.raises(DataError, match="another program created"):
        data_info(HOPPER, source="official")
    assert (list_names("downloads"), local_path.read_text()) == ([local_path.name], "copied by the user")


def test_damaged_official_file_is_reported_and_not_deleted(served_hopper_path):
    local_path = Path("downloads", served_hopper_path.name)
    data_info(HOPPER, source="official")
    truncated_content = local_path.read_bytes()[:1000]
    local_path.write_bytes(truncated_content)
    with pytest.raises(DataError, match="is truncated"):
        data_info(HOPPER, source="official")
    assert local_path.read_bytes() == truncated_content


def test_failed_download_does_not_fall_back_to_bundled_data(mirror_server, retries):
    with pytest.raises(DataError, match=r"D4RL/pointmaze/umaze-v2 .*HTTP 404"):
        data_info("maze2d/umaze", source="official")
    assert retries.count == 0


def test_refused_connection_is_not_retried(retries):
    with pytest.raises(DataError, match="ConnectionError"):
        data_info("maze2d/umaze", source="official")
    assert retries.count == 0


@pytest.mark.parametrize(
    ("task_name", "dataset_name", "root_variable"),
    [
        ("adroit/pen-cloned", "D4RL/pen/cloned-v2", "MINARI_DATASETS_PATH"),
        ("mujoco/walker2d-medium-expert", "walker2d_medium_expert-v2.hdf5", "D4RL_DATASET_DIR"),
    ],
)
def test_connection_failure_prints_one_line_with_alternatives(task_name, dataset_name, root_variable):
    result = run_cli("train", "iql", task_name, "--source", "official", "--seeds", 0, 1, 2)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert dataset_name in line
    assert root_variable in line
    assert "--dataset" in line
