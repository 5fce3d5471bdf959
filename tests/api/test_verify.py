"""`verify` passes an honest record and fails a wrong one."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import PROBE, ROOT, write_runs
from msgspec.structs import replace

from sparsebench import SparsebenchError, train, verify
from sparsebench.api.verify import _sample_records
from sparsebench.cli.main import main
from sparsebench.report.verification import compare_records
from sparsebench.storage.records import find_record_files, read_records

pytestmark = pytest.mark.usefixtures("in_process", "compile_quickly")

OPTIONS = {"updates": 20, "episodes": 5, "evaluations": 1, "settings": {"hidden": [8]}}


def test_planted_score_fails_and_the_original_is_identical(capsys):
    train("bc", PROBE, **OPTIONS)
    (path,) = find_record_files(Path("runs"))
    assert [run.outcome for run in verify(path).runs] == ["identical"]
    document = json.loads(path.read_text())
    for changes in {"score": 99.0}, {"score": 100.0, "returns": [1.0] * 5, "successes": [True] * 5}:
        path.write_text(json.dumps(document | changes))
        assert main(["verify", str(path)]) == 1
        assert capsys.readouterr().out.startswith("different")


def test_record_of_a_users_method_needs_its_unedited_file():
    shutil.copy(ROOT / "algorithms/bc.py", "mine.py")
    train("mine.py", PROBE, **OPTIONS)
    (path,) = find_record_files(Path("runs"))
    with pytest.raises(SparsebenchError, match="give its file with --method"):
        verify(path)
    assert verify(path, method="mine.py").runs[0].outcome == "identical"
    Path("mine.py").write_text(Path("mine.py").read_text().replace("** 2", "** 4"))
    with pytest.raises(SparsebenchError, match=r"mine\.py has changed"):
        verify(path, method="mine.py")


@pytest.mark.parametrize(("score", "expected"), [(62.0, "within seed noise"), (62.3, "different"), (37.7, "different")])
def test_tolerance_is_a_prediction_interval_from_the_other_seeds(score, expected):
    """The other seeds have a standard deviation of 2, and t is 4.303: the tolerance is 12.17."""
    write_runs("bc", PROBE, [50])
    (stored,) = read_records(Path("runs"))
    assert compare_records(stored, replace(stored, score=score, returns=[1.0]), [48, 50, 52], 1)[0] == expected


def test_sample_is_seeded_and_has_only_current_standard_runs_without_a_download(monkeypatch):
    monkeypatch.setattr("sparsebench.api.verify.COMMITTED_RESULTS", Path("runs").resolve())
    for method in "bc", "iql":
        write_runs(method, "maze2d/umaze", [1, 2, 3])
    write_runs("bc", "maze2d/large", [1, 2, 3], mujoco_version="3.3.0")
    write_runs("bc", "maze2d/medium", [1, 2, 3], episodes=7)
    write_runs("bc", "adroit/pen-human", [1, 2, 3], source="rebuilt")
    assert sorted(_sample_records(0, None)) == find_record_files(Path("runs/maze2d/umaze").resolve())
    assert _sample_records(1, 4) == _sample_records(1, 4) != _sample_records(2, 4)
