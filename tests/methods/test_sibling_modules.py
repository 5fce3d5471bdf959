"""Modules beside a method or study file import without PYTHONPATH."""

import json
import sys
from pathlib import Path

import pytest
from helpers import PROBE, ROOT, run_cli

from sparsebench import SparsebenchError, collect, evaluate, make_report, reproduce
from sparsebench.api.check import plan_check
from sparsebench.contract.data import EnvironmentSetup, RawDataset
from sparsebench.data.environment_setup import _is_same_environment
from sparsebench.methods.loading import load_method
from sparsebench.storage.records import read_records
from sparsebench.studies.task_references import resolve_task

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")

# With a positive sign, it moves to the probe's goal.
METHOD = """from dataclasses import dataclass
import jax.numpy as jnp
from sparsebench.contract.method import OfflineMethod
{imports}

@dataclass(frozen=True)
class Controller(OfflineMethod):
    def init(self, key, spec): return jnp.zeros(())
    def update(self, state, data, key, step): return state, {{}}
    def act(self, state, observation):
        from helper import SIGN
        return (4 * SIGN * (jnp.array([0.3, -0.2]) - observation)).clip(-1, 1)
"""
ENVIRONMENT = """import gymnasium, numpy as np
class Constant(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))
    def reset(self, seed=None, options=None): return np.zeros(2), {}
    def step(self, action):
        import helper
        return np.zeros(2), helper.SIGN, False, False, {}
"""
STUDY = """title = "Study"
methods = ["first", "second"]
tasks = ["{task}"]
variants = {{ first.method = "{first}", second.method = "{second}" }}
new_tasks.mine = {{ environment = "registration:Sibling-v0", success = "reward > 0" }}
budgets.quick = {{ seeds = [0], episodes = 2, evaluations = 1, settings.all.updates = 1 }}
"""


def write_project(directory, sign=1, imports="", horizon=3):
    """Write a method and a custom task, which both depend on `helper.SIGN`."""
    files = {
        "method.py": METHOD.format(imports=imports),
        "helper.py": "from constants.signs import SIGN",
        "constants/__init__.py": "",
        "constants/signs.py": f"SIGN = {sign}",
        "environment.py": ENVIRONMENT,
        "registration.py": "import gymnasium\n"
        f"gymnasium.register('Sibling-v0', 'environment:Constant', max_episode_steps={horizon})",
        "study.toml": STUDY.format(task="mine", first="method.py", second="method.py"),
    }
    for name, source in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(source)


def get_sign(loaded_method):
    return loaded_method.method_class().act(None, 0)[0]


@pytest.mark.usefixtures("skip_figures")
def test_one_worker_gives_each_method_its_own_helper_and_an_edit_outdates_only_that_cell():
    write_project("a", 1)
    write_project("b", -1)
    Path("study.toml").write_text(STUDY.format(task=PROBE, first="a/method.py", second="b/method.py"))
    assert [cell.mean for cell in reproduce(["study.toml"], workers=1).own.tables[0].cells.values()] == [100, 0]
    assert not list(Path().rglob("__pycache__"))
    Path("b/constants/signs.py").write_text("SIGN = 2")
    first, second = make_report(["study.toml"]).tables[0].cells.values()
    assert (first.status, second.notes) == ("ok", ["outdated, because signs.py has changed"])


def test_sibling_outranks_a_module_on_the_path_and_is_imported_again_after_an_edit(monkeypatch):
    write_project("on_path", -1)
    monkeypatch.syspath_prepend("on_path")
    write_project("project", 1, imports="import constants.signs; assert constants.signs.SIGN")
    assert get_sign(load_method("project/method.py")) > 0
    write_project("project", -1)
    assert get_sign(load_method("project/method.py")) < 0


def test_sibling_that_is_on_the_path_is_one_module_with_the_same_code_hash(monkeypatch):
    for directory in "plain", "on_path":
        write_project(directory, imports="import only_here")
        Path(directory, "only_here.py").write_text("")
    expected = plan_check("plain/method.py", {}, PROBE).config.method
    assert list(expected.modules) == ["constants/__init__.py", "constants/signs.py", "helper.py", "only_here.py"]
    monkeypatch.syspath_prepend("on_path")
    try:
        assert plan_check("on_path/method.py", {}, PROBE).config.method.digest == expected.digest
        assert "only_here" in sys.modules
    finally:
        for name in "only_here", "helper", "constants", "constants.signs":
            sys.modules.pop(name, None)


def test_studies_with_equal_module_names_and_ids_keep_their_own_environments():
    write_project("a", 1, horizon=3)
    write_project("b", -1, horizon=4)
    load_method("a/method.py")
    resolved_tasks = [resolve_task(f"{directory}/study.toml:mine") for directory in "aba"]
    for resolved, expected in zip(resolved_tasks, [(3, 1), (4, -1), (3, 1)], strict=True):
        simulator = resolved.task.create_simulator()
        simulator.reset(0)
        assert (resolved.task.horizon, simulator.step(simulator.env.action_space.low).reward) == expected
        assert {"registration.py", "environment.py", "signs.py"} <= {path.name for path in resolved.module_files}


def test_dataset_with_another_id_is_matched_to_a_sibling_environment_by_its_entry_point():
    write_project("project")
    task = resolve_task("project/study.toml:mine").task
    setup = EnvironmentSetup(entry_point="environment:Constant")
    assert _is_same_environment(task, RawDataset([], "Renamed-v0", setup=setup), task.create_simulator().env)


def test_check_evaluate_and_collect_find_the_siblings():
    write_project("project")
    method, task = "project/method.py", "project/study.toml:mine"
    checks = json.loads(run_cli("check", method, "--updates", 10, "--json").stdout)
    assert "100% on" in json.dumps(checks)
    assert run_cli("train", method, PROBE, "--updates", 1, "--episodes", 2).returncode == 0
    checkpoint = f"runs/{read_records(Path('runs'))[0].checkpoint}"
    assert evaluate(checkpoint, method=method, task=task).returns == [3, 3]
    assert collect(task, policy=checkpoint, method=method, episodes=1, out="data").mean_return == 3


def test_files_in_the_working_directory_do_not_shadow_libraries():
    source = (ROOT / "algorithms/bc.py").read_text() + "import random, gymnasium\nrandom.seed, gymnasium.Env\n"
    for name in "random.py", "gymnasium.py":
        Path(name).write_text(source)
    process = run_cli("train", "random.py", "control/pendulum", "--updates", 1, "--episodes", 1, "--workers", 1)
    assert (process.returncode, "Traceback" in process.stderr) == (0, False), process.stderr
    assert read_records(Path("runs"))[0].config.method.modules == {}


@pytest.mark.parametrize(
    ("imports", "message"),
    [
        ("import helpr", r"line 4: .*No module named 'helpr'; install it, or put helpr\.py in .*project$"),
        ("import constants.sign", r"No module named 'constants\.sign'$"),
        ("from random import SIGN", r"random\.py is ignored because a library has the same name"),
        ("import random.signs", r"random\.py is ignored because a library has the same name"),
    ],
)
def test_failed_import_in_a_method_file_gives_a_hint(imports, message):
    write_project("project", imports=imports)
    Path("project/random.py").write_text("SIGN = 1")
    with pytest.raises(SparsebenchError, match=message):
        load_method("project/method.py")


def test_missing_environment_module_gives_a_hint():
    write_project("project")
    Path("project/registration.py").unlink()
    with pytest.raises(SparsebenchError, match=r"put registration\.py in .*project"):
        resolve_task("project/study.toml:mine")
