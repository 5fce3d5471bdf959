"""Runs only where JAX has a CUDA plugin and the machine has a GPU."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import OFFLINE_METHODS, PROBE, ROOT

import sparsebench

pytestmark = pytest.mark.skipif(not (shutil.which("nvidia-smi") and find_spec("jax_plugins")), reason="needs a GPU")


@pytest.fixture(autouse=True)
def enable_gpu(monkeypatch):
    """Let the test's workers use the GPU."""
    monkeypatch.delenv("JAX_PLATFORMS")


@pytest.mark.parametrize("method", OFFLINE_METHODS)
def test_ten_updates_give_the_numbers_of_a_cpu(method, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    result = f"[test_counts.measure_counts({method!r})['behaviour'], jax.default_backend()]"
    script = f"import jax, json, test_counts; print(json.dumps({result}))"
    actual, backend = json.loads(subprocess.check_output([sys.executable, "-c", script], timeout=300))
    assert backend == "gpu"
    expected = json.loads((ROOT / "tests/counts.json").read_text())[method]["behaviour"]
    assert actual == pytest.approx(expected, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("method", ["iql", "preforl"])
def test_vectorised_seeds_learn_and_repeat_after_recompilation(method, monkeypatch, tmp_path):
    def train(results):
        monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / results / "compiled"))
        options = {"updates": 2000, "episodes": 20, "evaluations": 1, "workers": 2, "results": results}
        return sparsebench.train(method, PROBE, seeds=[0, 1, 2], **options)

    first, second = train("first"), train("second")
    assert all(record.hardware["device"] != "cpu" and record.score > 80 for record in first)
    assert len({str(record.curve) for record in first}) == 3
    assert [record.curve for record in first] == [record.curve for record in second]
    evaluation = sparsebench.evaluate(Path("first") / first[0].checkpoint, episodes=20)
    assert evaluation.returns == first[0].returns
