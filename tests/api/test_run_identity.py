"""A table's cell shows the runs of its own code, settings, task and data, and its command works."""

import json
import random
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import pytest
from helpers import PROBE, make_flat_arrays, save_arrays

from sparsebench import SparsebenchError, evaluate, make_report, reproduce, tasks, train
from sparsebench.cli.main import main
from sparsebench.report.building import build_report
from sparsebench.report.formats.text_tables import list_footnotes
from sparsebench.storage.records import read_records
from sparsebench.storage.store import RunStore
from sparsebench.studies.study import load_studies

pytestmark = pytest.mark.usefixtures("in_process", "skip_figures")

# A proportional controller whose gain is its setting times its data's mean action magnitude. It compiles quickly.
METHOD = '''"""{docstring}"""
from dataclasses import dataclass
import jax.numpy as jnp
from sparsebench.contract.method import OfflineMethod
from sparsebench.contract.settings import setting
{imports}

@dataclass(frozen=True)
class Controller(OfflineMethod):
    gain: float = setting({gain}, "{docstring}")
    limit: float | None = setting(1.0, "bound on actions")

    def prepare(self, dataset):
        return abs(dataset.actions).mean()

    def init(self, key, spec):
        return jnp.zeros(())

    def update(self, {variable}, data, key, step):
        return data + 0 * {variable}, {{"loss": {loss}}}

    def act(self, state, observation):
        return ({sign} * self.gain * state * (jnp.array([0.3, -0.2]) - observation)).clip(-1, self.limit)
'''
CRASH_MESSAGE = "the worker process died"
OPTIONS = {"updates": 1, "episodes": 3, "evaluations": 1, "progress": False}
BUDGET = "budgets.quick = {{ seeds = {seeds}, episodes = 3, evaluations = 1, settings.all.updates = 1 {options} }}"
ENVIRONMENT = """import gymnasium, numpy as np
class Constant(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))
    def reset(self, seed=None, options=None): return np.zeros(2, "f"), {{}}
    def step(self, action): return np.zeros(2, "f"), {reward}, False, False, {{}}
gymnasium.registry.pop("Constant-v0", None)
gymnasium.register("Constant-v0", Constant, max_episode_steps=5)
"""


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_method(path="method.py", **fields):
    defaults = {"docstring": "", "imports": "", "gain": 4.0, "variable": "state", "loss": "data", "sign": 1}
    write_file(path, METHOD.format(**defaults | fields))


def write_study(path="study.toml", methods=("method.py",), sections="", seeds=(0,), dataset=None, task=PROBE):
    options = f', source = "custom", datasets."{task}" = "{dataset}"' if dataset else ""
    budget = BUDGET.format(seeds=list(seeds), options=options)
    write_file(path, f'title = "Study"\nmethods = {json.dumps(methods)}\ntasks = ["{task}"]\n{budget}\n{sections}')


def write_dataset(path, action):
    arrays = make_flat_arrays()
    Path(path).parent.mkdir(exist_ok=True)
    save_arrays(arrays | {"actions": 0 * arrays["actions"] + action}, path)


def get_cells(study="study.toml", results="runs"):
    return {
        cell.method: cell for cell in build_report(load_studies(study), RunStore.open(results)).tables[0].cells.values()
    }


def get_cell(study="study.toml", results="runs"):
    (cell,) = get_cells(study, results).values()
    return cell


def get_other_cells(results="runs"):
    tables = build_report(load_studies("probe"), RunStore.open(results), include_other_runs=True).tables[1:]
    return [cell for table in tables for cell in table.cells.values() if cell.records]


def run_printed_command(command):
    program, *arguments = shlex.split(command)
    assert (program, main(arguments)) == ("sparsebench", 0)


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    """The name of a module that is importable from the test's directory."""
    name = f"module_{uuid4().hex}"
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name, None)


def test_method_files_with_equal_names_have_separate_cells():
    write_method("v1/method.py")
    write_method("v2/method.py", sign=-1)
    write_study(
        methods=["old", "new"], sections='variants = { old.method = "v1/method.py", new.method = "v2/method.py" }'
    )
    reproduce(["study.toml"])
    assert {label: cell.mean for label, cell in get_cells().items()} == {"old": 100, "new": 0}
    other_means = {cell.method: cell.mean for cell in get_other_cells()}
    assert other_means == {"method from v1/method.py": 100, "method from v2/method.py": 0}


def test_dataset_matches_by_path_or_content_and_not_by_name():
    write_method()
    for name, action in ("expert", 1), ("idle", 0):
        write_dataset(f"{name}/data.npz", action)
        write_study(f"{name}.toml", dataset=f"{name}/data.npz")
    reproduce(["expert.toml"])
    assert (get_cell("expert.toml").mean, get_cell("idle.toml").status) == (100, "missing")
    reproduce(["idle.toml"])
    assert (get_cell("expert.toml").mean, get_cell("idle.toml").mean) == (100, 0)

    shutil.copy("expert/data.npz", "copy.npz")
    write_study("copy.toml", dataset="copy.npz")
    assert get_cell("copy.toml").mean == 100
    shutil.rmtree("idle")
    assert get_cell("idle.toml").mean == 0
    write_dataset("expert/data.npz", 0.5)
    assert get_cell("expert.toml").notes == ["outdated, because dataset data.npz has changed"]


def test_moved_project_keeps_its_cells_and_still_detects_edits(monkeypatch):
    write_method("project/method.py")
    write_study("project/study.toml")
    reproduce(["project/study.toml"], results="project/runs")
    monkeypatch.chdir(Path("project").rename("moved"))
    assert get_cell().mean == 100
    write_method(sign=-1)
    assert get_cell().status == "outdated"


def test_changed_default_outdates_the_cell_and_reuses_the_matching_run():
    write_method(gain=0.0)
    write_study(methods=["method.py", "tuned"], sections='variants.tuned = { method = "method.py", gain = 4.0 }')
    reproduce(["study.toml"])
    write_method(gain=4.0)
    write_study()
    assert get_cell().status == "outdated"
    reproduce(["study.toml"])
    assert (get_cell().mean, len(read_records(Path("runs")))) == (100, 2)


def test_documentation_changes_nothing_and_a_rename_needs_no_training():
    write_method()
    write_study(seeds=[0, 1])
    records = train("method.py", PROBE, seeds=[0, 1], **OPTIONS)
    write_method(docstring="Reworded.")
    assert get_cell().records == records
    write_method(variable="renamed")
    assert get_cell().status == "outdated"
    assert train("method.py", PROBE, **OPTIONS) == records[:1]
    assert get_cell().scores == {0: 100, 1: 100}


def test_edited_module_outdates_the_cell_and_starts_a_new_run(module_name, capsys):
    write_method(imports=f"from {module_name} import SIGN", sign="SIGN")
    write_study()
    write_file(f"{module_name}.py", "SIGN = 1")
    assert train("method.py", PROBE, **OPTIONS)[0].score == 100
    write_file(f"{module_name}.py", "SIGN = -1")
    assert get_cell().notes == [f"outdated, because {module_name}.py has changed"]
    assert train("method.py", PROBE, **OPTIONS | {"progress": True})[0].score == 0
    assert f"not reusing the earlier run, because the code of {module_name}.py changed" in capsys.readouterr().err


def test_edited_environment_outdates_the_cell_and_starts_a_new_run(module_name):
    write_method()
    write_dataset("data.npz", 1)
    task = f"""[new_tasks."my/task"]
        environment = "{module_name}:Constant-v0"
        success = "reward > 0.5"
        dataset = "data.npz"
        """
    write_study(sections=task, task="my/task")
    write_file(f"{module_name}.py", ENVIRONMENT.format(reward=1.0))
    reproduce(["study.toml"])
    assert get_cell().mean == 100
    run_printed_command(get_other_cells()[0].command)
    assert len(read_records(Path("runs"))) == 1
    write_file(f"{module_name}.py", ENVIRONMENT.format(reward=0.0))
    assert get_cell().status == "outdated"
    tasks.rollout._get_simulators.cache_clear()  # a worker would be a new process
    reproduce(["study.toml"])
    assert get_cell().mean == 0


@pytest.mark.parametrize("reason", ["the task's version", "the data's recipe"])
def test_new_task_or_recipe_version_outdates_the_cell(reason, monkeypatch):
    write_method()
    write_study()
    reproduce(["study.toml"])
    if reason == "the task's version":
        monkeypatch.setitem(tasks._TASKS, PROBE, replace(tasks.get_task(PROBE), version=99))
    else:
        monkeypatch.setattr("sparsebench.data.paths.BUNDLED_DATA_VERSION", 99)
    (table,) = make_report(["study.toml"]).tables
    assert f"method: outdated, because {reason} has changed." in list_footnotes(table)
    assert "| outdated (was 100.0) |" in Path("runs/report/report.md").read_text()


def test_crash_does_not_hide_a_finished_run_of_the_same_configuration(in_process):
    write_method()
    write_study()
    records = train("method.py", PROBE, **OPTIONS)
    in_process.append(CRASH_MESSAGE)
    assert train("method.py", PROBE, **OPTIONS) == records == get_cell().records


def test_file_edited_while_its_runs_are_queued_is_trained_as_it_was_hashed():
    write_method("edited.txt", sign=-1)
    write_method(imports="import shutil; shutil.copy('edited.txt', 'method.py')")  # edits itself when it is loaded
    write_study()
    assert train("method.py", PROBE, **OPTIONS)[0].score == 100
    assert get_cell().status == "outdated"


@pytest.mark.parametrize(
    ("options", "method_fields", "reason"),
    [
        ({"settings": {"gain": 2.0}}, {}, "gain changed from 4.0 to 2.0"),
        ({"episodes": 4}, {}, "episodes changed from 3 to 4"),
        ({}, {"sign": -1}, "the code of method.py changed"),
        ({"dataset": "other.npz"}, {}, "the dataset changed"),
    ],
)
def test_log_says_why_a_run_is_not_reused(options, method_fields, reason, capsys):
    write_dataset("data.npz", 1)
    write_dataset("other.npz", 0.5)
    base_options = OPTIONS | {"progress": True, "dataset": "data.npz", "seeds": [0, 1]}
    write_method()
    train("method.py", PROBE, **base_options)
    assert "not reusing" not in capsys.readouterr().err
    write_method(**method_fields)
    train("method.py", PROBE, **base_options | options)
    assert capsys.readouterr().err.count(f"not reusing the earlier run, because {reason}\n") == 1


def test_evaluate_accepts_only_code_that_gives_the_stored_actions():
    write_method()
    (record,) = train("method.py", PROBE, **OPTIONS)
    checkpoint = f"runs/{record.checkpoint}"
    write_method(variable="renamed", loss="2 * data")
    assert evaluate(checkpoint, method="method.py").returns == record.returns
    write_method(sign=0.5)
    with pytest.raises(SparsebenchError, match=r"method\.py is not the code that trained checkpoint"):
        evaluate(checkpoint, method="method.py")


def test_printed_commands_work_with_directories_spaces_dashes_and_other_results():
    write_method("my study/methods/method.py")
    write_dataset("my study/data.npz", 1)
    variant = 'variants."-lr" = { method = "methods/method.py", gain = -4.0 }'
    write_study("my study/study.toml", ["methods/method.py", "-lr"], variant, dataset="data.npz")
    study, results = "my study/study.toml", "my runs"
    for cell in get_cells(study, results).values():
        run_printed_command(cell.command)
    assert {label: cell.mean for label, cell in get_cells(study, results).items()} == {"method": 100, "-lr": 0}

    train("my study/methods/method.py", PROBE, settings={"limit": None}, results=results, **OPTIONS)
    for cell in [*get_cells(study, results).values(), *get_other_cells(results)]:
        run_printed_command(cell.command)  # trains into runs/
    actual, expected = (
        {(record.key, *record.returns) for record in read_records(Path(path))} for path in ("runs", results)
    )
    assert actual == expected
    assert len(actual) == 3


def test_unrelated_json_files_are_ignored_and_a_damaged_record_is_named():
    write_method()
    write_study()
    reproduce(["study.toml"])
    write_file("runs/config-seed0.json", '{"learning_rate": 0.1}')
    write_file("runs/logs/notes-seeds.json", "not JSON")
    write_file("runs/wandb-sweep.json", '{"method": "bayes"}')
    assert get_cell().mean == 100
    (path,) = Path("runs", PROBE).rglob("*.json")
    path.write_text(path.read_text()[:100])
    with pytest.raises(SparsebenchError, match=f"{path.name} is damaged"):
        get_cell()


@pytest.mark.parametrize("seed", range(4))
def test_cell_shows_what_train_last_returned_or_outdated(seed, in_process):
    """After any sequence of edits, reverts, failures and reruns."""
    variants = [{}, {"sign": -1}, {"gain": 1.0}, {"variable": "renamed"}, {"loss": "jnp.nan"}, {"loss": "undefined"}]
    rng = random.Random(seed)
    write_study(seeds=[0, 1])
    last_returned = {}  # by the index of the file's variant
    statuses = set()
    for _ in range(30):
        index = rng.randrange(len(variants))
        write_method(**variants[index], docstring=str(rng.random()))
        is_trained = rng.random() < 0.5
        if is_trained:
            in_process.extend([CRASH_MESSAGE] * rng.choice([0, 0, 1, 2]))
            last_returned[index] = train("method.py", PROBE, seeds=[0, 1], **OPTIONS)
        cell = get_cell()
        statuses.add(cell.status)
        if index not in last_returned:
            assert cell.status == ("outdated" if last_returned else "missing")
        elif cell.status == "outdated":  # a failure's record is removed once a version of the file succeeds
            assert not is_trained
            assert "failed" in {record.status for record in last_returned[index]}
        else:
            assert cell.records
            for actual in cell.records:
                expected = last_returned[index][actual.seed]
                # A finished run of the same program outranks a crash, also if it was trained before a rename.
                assert actual == expected or (actual.status, expected.error) == ("ok", CRASH_MESSAGE)
    assert statuses >= {"ok", "failed", "outdated"}
