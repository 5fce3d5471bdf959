"""Reading and writing Minari datasets."""

import json
import subprocess
import sys
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from helpers import PROBE, make_policy_arrays, save_arrays
from minari.data_collector import EpisodeBuffer

from sparsebench import DataError, data_info
from sparsebench.contract.data import Episode
from sparsebench.data.loading import DataRequest
from sparsebench.data.minari_format import write_minari
from sparsebench.tasks import get_task

OBSERVATIONS = np.array([[1, 2], [3, 4]], np.float32)
ONE_STEP_EPISODE = Episode(OBSERVATIONS, OBSERVATIONS[:1] / 2, np.ones(1), terminated=True, success=np.array([True]))
MAIN_SCRIPT = "import sys; from sparsebench.cli.main import main; sys.exit(main(sys.argv[1:]))"


def run_with_file_size_limit(max_bytes, script, *arguments):
    """Run a Python script in a subprocess in which writes beyond `max_bytes` fail, as on a full disk."""
    pytest.importorskip("resource")
    set_limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_bytes}, {max_bytes}))"
    # -B, because the limit would also truncate bytecode files.
    command = [sys.executable, "-B", "-c", f"{set_limit}\n{script}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)


def test_minari_opens_written_dataset(tmp_path):
    write_minari(tmp_path, get_task(PROBE), [ONE_STEP_EPISODE] * 2, {})
    dataset = minari.MinariDataset(tmp_path / "data")
    assert (dataset.total_episodes, dataset.total_steps) == (2, 2)
    assert list(dataset.storage.get_episode_metadata([1])) == [{"id": 1, "total_steps": 1}]
    _, episode = dataset.iterate_episodes()
    np.testing.assert_array_equal(episode.observations, OBSERVATIONS)
    assert (episode.terminations.tolist(), episode.truncations.tolist()) == ([True], [False])
    assert episode.infos["success"].tolist() == [False, True]
    np.testing.assert_array_equal(DataRequest.of(PROBE, dataset=tmp_path).load().observations[:2], OBSERVATIONS)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari warns about missing authors and links
def test_minari_id_without_environment_spec_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    lengths = list(range(1, 13))
    buffers = [
        EpisodeBuffer(
            observations=np.zeros((length + 1, 2)),
            actions=np.ones((length, 2)),
            rewards=[1.0] * length,
            terminations=[0] * length,
            truncations=[1] * length,
        )
        for length in lengths
    ]
    space = Box(-2, 2, (2,), np.float64)
    minari.create_dataset_from_buffers("mine/point-v0", buffers, observation_space=space, action_space=space)
    assert DataRequest.of(PROBE, dataset="mine/point-v0").load().lengths.tolist() == lengths


def test_environment_spec_is_never_executed(tmp_path, monkeypatch):
    """Minari creates the environment of a dataset that lacks a space, which imports the spec's entry point."""
    Path("marker_environment.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    write_minari(Path("dataset"), get_task(PROBE), [ONE_STEP_EPISODE], {})
    metadata_path = Path("dataset/data/metadata.json")
    metadata = json.loads(metadata_path.read_text())
    del metadata["sparsebench"]
    metadata["env_spec"] = EnvSpec("Point-v1", entry_point="marker_environment:Point").to_json()

    metadata_path.write_text(json.dumps(metadata))
    assert DataRequest.of(PROBE, dataset="dataset").read().environment == "Point-v1"
    del metadata["observation_space"]
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(DataError, match="has no observation_space"):
        data_info(PROBE, dataset="dataset")
    assert not Path("marker").exists()

    # Control: Minari's own reader does import the module.
    with pytest.raises(AttributeError, match="Point"):
        minari.MinariDataset(metadata_path.parent)
    assert Path("marker").exists()
    del sys.modules["marker_environment"]


@pytest.mark.parametrize("max_bytes", [100, 50_000], ids=["metadata", "episodes"])
def test_failed_write_raises_data_error_and_leaves_nothing(max_bytes):
    script = """
from pathlib import Path
from sparsebench.data.minari_format import write_minari
from sparsebench.errors import DataError
from sparsebench.tasks import get_task
from sparsebench.tasks.rollout import run_episodes

task = get_task("probe/point")
episodes = list(run_episodes(task, lambda observations: -observations, list(range(100))))
try:
    write_minari(Path("parent/dataset"), task, episodes, {})
except DataError as error:
    print(error)
"""
    result = run_with_file_size_limit(max_bytes, script)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "cannot write dataset parent/dataset (OSError: [Errno 27] File too large)\n"
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "command", [f"data collect {PROBE} --policy policy.npz --episodes 100 --out output", "data info control/pendulum"]
)
def test_cli_reports_failed_write_as_one_line(command, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSEBENCH_CACHE", str(tmp_path / "cache"))
    save_arrays(make_policy_arrays(), "policy.npz")
    result = run_with_file_size_limit(50_000, MAIN_SCRIPT, *command.split())
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: cannot write dataset")
    assert "File too large" in line
    assert not [*Path().rglob("data"), *Path().rglob(".partial-*")]
