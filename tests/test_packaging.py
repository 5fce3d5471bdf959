"""The wheel, outside the checkout."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import PROBE, ROOT

import sparsebench
from sparsebench.studies.study import list_studies


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """Built from the source archive, so that both archives are tested."""
    directory = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, ROOT], check=True)
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture
def run_module(site_directory):
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    return lambda *arguments: subprocess.check_output([sys.executable, "-m", *arguments], env=environment, text=True)


def test_wheel_lists_and_trains(site_directory, run_module):
    assert str(site_directory) in run_module("pydoc", "sparsebench.algorithms.bc")
    assert json.loads(run_module("sparsebench", "list", "methods", "--json")) == sparsebench.list_methods()
    assert json.loads(run_module("sparsebench", "list", "studies", "--json")) == list_studies()
    assert (
        json.loads(run_module("sparsebench", "train", "preforl", PROBE, "--updates", "5", "--json"))["status"] == "ok"
    )
    assert run_module("sparsebench", "data", "info", "control/pendulum")  # from a bundled policy


def test_tutorial_runs_from_the_wheel(run_module):
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if language == "python":
            assert Path("awac.py").exists()
            assert block.count("\n") < 100
            Path("awac.py").write_text(block)
        else:
            run_module(*shlex.split(block))
    assert {path.name for path in Path("runs", PROBE).iterdir()} == {"awac"}  # no baseline was trained
    report = json.loads(run_module("sparsebench", "report", "probe", "--add", "awac.py", "--json"))
    means = {cell["method"]: cell["mean"] for cell in report["cells"]}
    assert len(means) == len(sparsebench.list_methods()) + 1
    assert means["awac"] > 75
    verdict = report["claims"][0]
    assert (verdict["claim"], verdict["verdict"]) == ("awac beats bc", "inconclusive")
    assert verdict["effect"] > 50
    assert "seeds would decide it" in verdict["basis"]
    assert {row["method"] for row in report["tuning"]} >= {"awac", "iql"}
    assert f"Tuning on {PROBE}" in Path("runs/report/report.html").read_text()


def test_documented_recurrent_policy_solves_the_memory_probe_from_the_wheel(run_module):
    """A policy without memory has the same last action for each of the four cues, so it scores about 25."""
    source, commands = re.findall(r"```(?:python|sh)\n(.*?)```", (ROOT / "docs/memory.md").read_text(), re.DOTALL)[:2]
    Path("recurrent_bc.py").write_text(source)
    scores = {}
    for command in commands.splitlines():
        line = json.loads(run_module(*shlex.split(command, comments=True), "--json"))
        scores[line["method"]] = line["score"]
    assert scores["recurrent_bc"] == 100
    assert scores["filtered_bc"] < 40
