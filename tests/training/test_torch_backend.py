"""Torch methods have the same guarantees as JAX methods."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PROBE, strip_timings

from sparsebench import evaluate, new_method, train
from sparsebench.api.check import plan_check
from sparsebench.training.backends.torch_state import flatten_state, restore_state
from sparsebench.training.worker import build_backend


@pytest.mark.parametrize("length", [{"updates": 300}, {"steps": 3000}])
def test_run_is_independent_of_worker_count_and_reloads(length):
    path = new_method("mine", torch=True, on_policy="steps" in length)
    first, second = (train(path, PROBE, seeds=[0, 1], results=str(count), workers=count, **length) for count in (1, 2))
    assert list(map(strip_timings, first)) == list(map(strip_timings, second))
    assert first[0].returns != first[1].returns
    assert evaluate(f"1/{first[0].checkpoint}", method=path).returns == first[0].returns


def test_fingerprint_follows_code_and_modules_but_not_comments(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = new_method("mine", torch=True).read_text() + "from torch_constants import SCALE\n"

    def compute_fingerprint(old="", new="", constants="SCALE = 1"):
        assert old in source
        Path("mine.py").write_text(source.replace(old, new))
        Path("torch_constants.py").write_text(constants)
        plan = plan_check("mine.py", {})
        return build_backend(plan).compute_fingerprint(plan.config.method.digest)

    expected = compute_fingerprint()
    assert (
        compute_fingerprint("An offline method", "Mine") == compute_fingerprint("data()\n", "data()  # a\n") == expected
    )
    assert compute_fingerprint(".square()", ".abs()") != expected
    assert compute_fingerprint(constants="SCALE = 10") != expected


def test_state_round_trips_through_arrays():
    def create_state():
        network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        scale = torch.rand(()).requires_grad_()
        optimiser = torch.optim.Adam([*network.parameters(), scale])
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, patience=0)
        return {"network": network, "scales": [scale], "optimiser": optimiser, "schedule": schedule, "count": 0}

    def update_state(state):
        state["count"] += 1
        state["optimiser"].zero_grad()
        (state["scales"][0] * state["network"](torch.eye(2)).exp()).sum().backward()
        state["optimiser"].step()
        state["schedule"].step(state["count"])
        return state

    original = update_state(update_state(create_state()))
    restored = restore_state(create_state(), flatten_state(original))
    for actual, expected in zip(
        flatten_state(update_state(restored)), flatten_state(update_state(original)), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
    assert restored["count"] == 3
