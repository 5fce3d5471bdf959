"""What commit d27c47e stored still opens, and the method files that it documents still run."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from helpers import ROOT

from sparsebench import SparsebenchError, data_info, evaluate, load_records, make_report, reproduce, train, tune
from sparsebench.storage.checkpoints import load_checkpoint, save_checkpoint
from sparsebench.storage.records import find_record_files, read_record
from sparsebench.storage.sweeps import find_sweep_files, read_sweep

pytestmark = pytest.mark.usefixtures("in_process", "skip_figures")

FIXTURES = ROOT / "tests/fixtures/format1"
TASK = "probe/guided"
RECORD_FILES = [path for path in find_record_files(FIXTURES / "runs" / TASK) if read_record(path).status == "ok"]
USER_METHOD_RECORD_FILES = [path for path in RECORD_FILES if not read_record(path).shipped]


def get_method_file(record):
    return None if record.shipped else FIXTURES / f"methods/{record.method}.py"


@pytest.fixture
def project(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("directory", [FIXTURES / "runs", ROOT / "results"], ids=["fixtures", "committed"])
def test_records_and_sweeps_keep_every_field(directory):
    documents = {path: read_record(path) for path in find_record_files(directory)}
    documents |= {path: read_sweep(path) for path in find_sweep_files(directory)}
    assert documents.keys() == set(directory.rglob("*.json"))
    for path, document in documents.items():
        assert json.loads(path.read_bytes()).items() <= json.loads(msgspec.json.encode(document)).items()


@pytest.mark.parametrize("path", RECORD_FILES, ids=lambda path: path.parent.name)
def test_checkpoint_evaluates_to_its_recorded_returns(path):
    record = read_record(path)
    assert evaluate(path, method=get_method_file(record)).returns == record.returns


@pytest.mark.parametrize("path", USER_METHOD_RECORD_FILES, ids=lambda path: path.parent.name)
def test_released_method_file_trains_to_its_recorded_metrics(path):
    """For a torch method, a deliberate change of these numbers needs a new `TORCH_BACKEND_VERSION`."""
    expected = read_record(path)
    dataset = FIXTURES / "collected" if expected.data_source == "custom" else None
    (actual,) = train(
        get_method_file(expected), TASK, settings=expected.changed, dataset=dataset, episodes=10, evaluations=2
    )
    assert (actual.status, actual.settings) == ("ok", expected.settings)
    # The tolerance is for other processors, whose rounding training amplifies.
    assert actual.curve[0].metrics == pytest.approx(expected.curve[0].metrics, rel=0.05, abs=0.01)


def test_collected_dataset_has_its_recorded_summary():
    record = read_record(next(FIXTURES.glob(f"runs/{TASK}/awac/*.json")))
    assert data_info(TASK, dataset=FIXTURES / "collected") == record.data


def test_report_shows_every_run_and_the_sweep(project):
    (table,) = make_report(["study.toml"]).tables
    assert [(cell.status, cell.mean) for cell in table.cells.values()] == [
        ("ok", 100),
        ("not applicable", None),
        ("ok", 100),
    ]
    report = make_report()
    shown_records = [record for table in report.tables for cell in table.cells.values() for record in cell.records]
    assert len(shown_records) == len(load_records()) == len(RECORD_FILES) + 1  # one run diverged
    assert len(report.tuning_comparisons[0].sweeps["bc"].trials) == 3


def test_new_run_supersedes_a_format_1_run_also_when_it_is_outdated(project, capsys):
    cell = reproduce(["study.toml"], methods=["awac"]).own.tables[0].cells[TASK, "awac"]
    assert "because it has format 1" in capsys.readouterr().err
    assert [record.format_version for record in cell.records] == [2]
    with Path("methods/awac.py").open("a") as file:
        file.write("EDITED = True\n")
    assert make_report(["study.toml"]).tables[0].cells[TASK, "awac"].status == "outdated"


def test_format_1_run_fills_no_cell_if_two_method_files_have_its_name(project):
    Path("v2").mkdir()
    shutil.copy("methods/awac.py", "v2")
    study = Path("study.toml").read_text().replace('"bc", "cpl"', '"new"')
    Path("study.toml").write_text(f'{study}[variants]\nnew.method = "v2/awac.py"\n')
    assert [cell.status for cell in make_report(["study.toml"]).tables[0].cells.values()] == ["missing", "missing"]


def test_shorter_tuning_keeps_a_format_1_sweep(project):
    (path,) = find_sweep_files(Path("runs"))
    content = path.read_bytes()
    tune("bc", TASK, trials=1, episodes=5, updates=100, settings={"hidden": [8]})
    assert path.read_bytes() == content


def test_reordered_state_fields_load_by_name(project):

    path = next(Path(f"runs/{TASK}/awac").glob("*.json"))
    source = Path("methods/awac.py").read_text()
    source = source.replace("    actor: Learner\n    critics: Learner\n", "    critics: Learner\n    actor: Learner\n")
    Path("methods/awac.py").write_text(source.replace("State(actor, critics,", "State(critics, actor,"))
    assert evaluate(path, method="methods/awac.py").returns == read_record(path).returns


def test_checkpoint_gets_the_previous_value_of_a_setting_that_it_lacks():
    (record,) = train("filtered_bc", TASK, updates=20, episodes=5, settings={"policy": "deterministic", "hidden": [8]})
    path = Path("runs", record.checkpoint)
    checkpoint = load_checkpoint(path)
    for name in "policy", "cloning_weight", "encoder":  # d27c47e did not have them
        del checkpoint.metadata.settings[name]
    save_checkpoint(path, checkpoint)
    assert evaluate(path, episodes=5).returns == record.returns


def test_later_format_is_refused_by_name():
    record_path = Path(shutil.copy(RECORD_FILES[0], "record.json"))
    record_path.write_text(record_path.read_text().replace('"format_version": 1', '"format_version": 99'))
    with safetensors.safe_open(FIXTURES / "runs" / read_record(RECORD_FILES[1]).checkpoint, "numpy") as file:
        safetensors.numpy.save_file({"totals": np.zeros(1)}, "checkpoint", file.metadata() | {"format_version": "99"})
    for path in record_path, "checkpoint":
        with pytest.raises(SparsebenchError, match=f"{path} has format 99, but this release reads formats up to 2"):
            evaluate(path)
