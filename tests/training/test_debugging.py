"""`train --debug`, and the live metrics."""

import subprocess
import traceback
from pathlib import Path

import numpy as np
import pytest
from helpers import CLI_COMMAND, PROBE, read_scalars

from sparsebench import new_method, train

pytestmark = pytest.mark.usefixtures("compile_quickly")

SMALL = {"hidden": [8], "batch_size": 8}
LOSS_LINES = {"jax": "    loss = jnp.mean(", "torch": "        loss = torch.mean("}


def write_template(library, old, inserted):
    """Write mine.py with a line `inserted` before the one that starts with `old`. Return its number."""
    before, _, after = new_method("mine", torch=library == "torch").read_text().partition(old)
    indentation = old.removesuffix(old.lstrip())
    Path("mine.py").write_text(f"{before}{indentation}{inserted}\n{old}{after}")
    return before.count("\n") + 1


def test_breakpoint_stops_with_concrete_values_only_in_debug_mode():
    line = write_template("jax", "        actor, metrics =", "breakpoint()")
    command = [*CLI_COMMAND, "train", "mine.py", PROBE, "--updates", "2", "--episodes", "1", "--set", "hidden=8"]
    script = "p 'step', int(step), batch.rewards.tolist()[:0]\nc\n" * 2
    process = subprocess.run([*command, "--debug"], input=script, capture_output=True, text=True, check=True)
    assert "('step', 0, [])" in process.stderr
    assert "('step', 1, [])" in process.stderr
    assert not Path("runs").exists()
    (record,) = train("mine.py", PROBE, updates=2)
    assert record.error.endswith(f"use `sparsebench train --debug` (mine.py, line {line})")


@pytest.mark.parametrize(
    ("library", "inserted"), [("jax", "jnp.log(-1 - weights)"), ("torch", "torch.log(-1 - weights)")]
)
def test_nan_raises_at_its_line(library, inserted, in_process):
    line = write_template(library, LOSS_LINES[library], inserted)
    with pytest.raises(FloatingPointError, match="nan") as raised:
        train("mine.py", PROBE, settings=SMALL, debug=True)
    frames = [frame for frame in traceback.extract_tb(raised.tb) if frame.filename.endswith("mine.py")]
    assert frames[-1].lineno == line


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("chunked_bc", {"updates": 3}),
        ("sac", {"steps": 23, "warmup_steps": 20}),
        ("mine.py", {"steps": 23, "warmup_steps": 20}),
    ],
)
def test_debug_run_has_the_numbers_of_a_compiled_run(method, settings, in_process):
    new_method("mine", off_policy=True, torch=True)
    options = {"settings": SMALL | settings, "episodes": 2, "evaluations": 1, "seeds": [4]}
    ((actual,), (expected,)) = (train(method, "probe/memory", debug=debug, **options) for debug in (True, False))
    assert actual.curve[0].metrics == pytest.approx(expected.curve[0].metrics, rel=1e-4)
    assert (actual.returns, actual.checkpoint) == (expected.returns, None)


def test_live_metrics_are_means_of_each_chunk_even_after_a_spike(in_process):
    write_template("jax", "        return state._replace", 'metrics = {"value": jnp.where(step == 0, 1e12, step)}')
    (record,) = train("mine.py", PROBE, updates=300, evaluations=2, settings=SMALL)
    events = read_scalars()
    steps = np.array([event.step for event in events["train/value"]])
    assert (steps[0], steps[-1]) == (1, 300)
    assert [event.value for event in events["train/value"][1:]] == pytest.approx((steps[:-1] + steps[1:] - 1) / 2)
    assert [event.step for event in events["eval/score"]] == [150, 300]
    assert events["eval/return"][-1].value == pytest.approx(np.mean(record.returns))
    assert Path("runs/tensorboard/.gitignore").read_text() == "*\n"
