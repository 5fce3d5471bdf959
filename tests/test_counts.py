"""Regression tests that do not depend on timing: compilation counts, FLOPs, and results after ten updates.

After an intended change, `python tests/test_counts.py` rewrites counts.json. A change of results outdates `results/`.
"""

import json
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import PROBE, load_arrays, make_flat_arrays, make_method

from sparsebench.methods.discovery import list_methods
from sparsebench.methods.loading import load_method_class
from sparsebench.studies.costs import make_synthetic_dataset
from sparsebench.tasks import get_task
from sparsebench.tasks.policies import sample_actions
from sparsebench.training.worker import create_backend

pytestmark = pytest.mark.usefixtures("compile_quickly")

COUNTS_FILE = Path(__file__).with_name("counts.json")
JAX_METHODS = [name for name in list_methods() if load_method_class(name).library == "jax"]
SMALL_SETTINGS = {
    "updates": 10,
    "steps": 320,
    "warmup_steps": 16,
    "environments": 2,
    "rollout_steps": 16,
    "epochs": 1,
    "hidden": (16, 16),
    "batch_size": 16,
    "segments": 4,
    "segment_length": 4,
}


@contextmanager
def record_compilations():
    """Yield a list that receives one event per XLA compilation."""
    events = []

    def record_event(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def count_update_flops(name):
    """Return the FLOPs of one update with the default settings and HalfCheetah's observation and action sizes."""
    task = get_task("control/halfcheetah")
    backend = create_backend(make_method(name), task, make_synthetic_dataset(task))
    return int(backend.traced_update.lower().cost_analysis()["flops"])


def measure_counts(name):
    """Return the entry of counts.json for one method."""
    flops = count_update_flops(name)
    defaults = vars(make_method(name))
    method = make_method(name, **{key: value for key, value in SMALL_SETTINGS.items() if key in defaults})
    backend = create_backend(method, get_task(PROBE), load_arrays(make_flat_arrays()))
    with record_compilations() as compilations:
        backend.compile()
        runs = [(backend.init(0), backend.zero_metric_sums())]
        for start, stop in (0, 1), (1, 4), (4, 10):
            runs = backend.run_updates(runs, [0], start, stop)
        ((state, metric_sums),) = runs
        policy = backend.make_policy(state)
        actions = sample_actions(policy, np.linspace(-1, 1, 32, dtype=np.float32).reshape(16, 2)).reshape(-1, 2)
    behaviour = dict(zip(backend.metric_names, metric_sums[0], strict=True)) | dict(enumerate(actions[[0, -1]].ravel()))
    return {
        "compilations": len(compilations),
        "flops": flops,
        "behaviour": {str(key): float(f"{value:.6g}") for key, value in behaviour.items()},
    }


def test_counts_file_lists_exactly_the_builtin_jax_methods():
    assert sorted(json.loads(COUNTS_FILE.read_text())) == JAX_METHODS


@pytest.mark.parametrize("name", JAX_METHODS)
def test_counts_and_behaviour_are_unchanged(name):
    expected = json.loads(COUNTS_FILE.read_text()).get(name)
    assert expected, f"{name} is missing from {COUNTS_FILE.name}; run `python tests/test_counts.py` to add it"
    actual = measure_counts(name)
    assert actual["compilations"] == expected["compilations"]
    # JAX versions differ in minor operations, and processors differ in rounding.
    assert actual["flops"] == pytest.approx(expected["flops"], rel=1e-3)
    assert actual["behaviour"] == pytest.approx(expected["behaviour"], rel=2e-3, abs=1e-5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        lines = [f'"{name}": {json.dumps(measure_counts(name))}' for name in JAX_METHODS]
    COUNTS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
