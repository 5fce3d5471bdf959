"""Study files resolve to valid requests, or to an error that names the cause."""

from pathlib import Path

import pytest
from helpers import OFFLINE_METHODS, PROBE

from sparsebench import SparsebenchError, list_tasks
from sparsebench.studies.cell_requests import make_cell_requests
from sparsebench.studies.study import Study, list_studies, load_studies

STUDY = f"""
title = "Mine"
methods = ["bc", "cpl", "preforl"]
tasks = ["{PROBE}"]

[budgets.quick]
seeds = [0, 1]
episodes = 20
settings.all = {{ updates = 30, noise = 0.1 }}
"""


def get_requests(study, budget="quick"):
    return {(cell.task, cell.label): request for _, cell, request in make_cell_requests(load_studies(study), budget)}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("noise", "nois", "unknown setting 'nois'; nearest: noise"),
        ("settings.all", "settings.preforll", "nearest: preforl"),
        ('"cpl"', '"bc"', "budgets.quick.methods must be non-empty and unique"),
        ("[budgets.quick]", "[[claims]]\ntext='x'\nmethod='bc'\nagainst=['cpll']\n[budgets.quick]", "nearest: cpl"),
        ("0.1", '"1e-1"', "noise of preforl must have its TOML type: expected 0.1, got '1e-1'"),
        ("episodes", "episode", "unknown field `episode`"),
        ("[0, 1]", "[]", "at least one seed"),
        ('"Mine"', '"Mine', "line 2"),
    ],
)
def test_invalid_study_file_names_the_cause(old, new, message):
    Path("study.toml").write_text(STUDY.replace(old, new))
    with pytest.raises(SparsebenchError, match=message):
        get_requests("study.toml")


@pytest.mark.parametrize("name", list_studies())
def test_every_budget_resolves_and_filtered_bc_mirrors_preforl_on_every_task(name):
    study = Study.load(name)
    for budget in study.config.budgets:
        requests = get_requests(name, budget)
        if budget == "tuning":
            assert all(min(request.seeds) >= 100 for request in requests.values())
            continue
        assert all(len(request.seeds) >= 3 and max(request.seeds) < 100 for request in requests.values())
        for task in study.get_tasks(budget):
            if (
                not study.config.budgets[budget].archived
                and {(task, "filtered_bc"), (task, "preforl")} <= requests.keys()
            ):
                control_settings = vars(requests[task, "filtered_bc"].method)
                assert control_settings.items() <= vars(requests[task, "preforl"].method).items(), task


def test_quick_budget_covers_every_suite_and_method_without_a_download():
    requests = [request for _, _, request in make_cell_requests(load_studies([]), "quick", require_budget=False)]
    online_methods = {"ppo", "trpo", "gail", "pofd", "failure_ppo", "failure_trpo", "sac"}
    assert {request.loaded_method.name for request in requests} == {*OFFLINE_METHODS, *online_methods}
    suites = {name.split("/")[0] for name in list_tasks()} - {"metaworld-pixels", "metaworld-images"}  # need OpenGL
    assert {request.data_request.task.name.split("/")[0] for request in requests} == suites
    assert {request.data_request.source for request in requests} == {"bundled"}


def test_grid_has_a_column_for_each_combination():
    text = """title = "Grid"
        methods = ["bc", "sweep", "bias {bias}"]
        tasks = ["probe/point"]
        grids.sweep = { method = "iql", expectile = [0.5, 0.9], hidden = [[8], [8, 8]], discount = 0.9 }
        grids."bias {bias}" = { method = "preforl", bias = [0.1, 0.2] }
        budgets.quick = { seeds = [0], episodes = 1 }
        claims = [{ text = "{}", method = "bc", against = ["bias {bias}"] }]"""
    Path("grid.toml").write_text(text)
    requests = get_requests("grid.toml")
    labels = [f"sweep expectile={expectile} hidden={hidden}" for expectile in (0.5, 0.9) for hidden in ("8", "8,8")]
    assert [label for _, label in requests] == ["bc", *labels, "bias 0.1", "bias 0.2"]
    method = requests[PROBE, labels[-1]].method
    assert (method.expectile, method.hidden, method.discount) == (0.9, (8, 8), 0.9)
    assert Study.load("grid.toml").config.claims[0].against == ["bias 0.1", "bias 0.2"]
    Path("grid.toml").write_text(text.replace("[0.1, 0.2]", str([0.1] * 1001)))
    with pytest.raises(SparsebenchError, match="1000 combinations"):
        Study.load("grid.toml")


def test_precision_is_the_commands_then_the_budgets_then_the_machines(monkeypatch):
    monkeypatch.setattr("sparsebench.execution.config.get_fastest_precision", lambda: "bfloat16")
    standard, quick = (get_requests("maze2d", budget)["maze2d/umaze", "bc"] for budget in ("standard", "quick"))
    assert [standard.resolve_precision(precision) for precision in (None, "bfloat16")] == ["float32", "bfloat16"]
    assert quick.resolve_precision(None) == "bfloat16"
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    assert quick.resolve_precision(None) == "float32"


def test_study_settings_apply_to_every_budget_that_runs_their_method():
    Path("study.toml").write_text("""title = "Shared"
        methods = ["bc", "iql"]
        tasks = ["probe/point"]
        settings = { bc = { batch_size = 3, updates = 4 }, iql = { updates = 5 } }
        budgets.small = { seeds = [0], episodes = 1, methods = ["bc"], settings.bc = { updates = 1 } }
        budgets.large = { seeds = [0], episodes = 1 }""")
    small, large = (
        [request.method for request in get_requests("study.toml", name).values()] for name in ("small", "large")
    )
    assert [(method.batch_size, method.updates) for method in small + large] == [(3, 1), (3, 4), (256, 5)]
