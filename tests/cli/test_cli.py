"""The command line's lists, exit codes and error messages."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PROBE

from sparsebench.cli.main import main


def test_list_prints_methods_and_settings(capsys):
    assert main(["list", "methods", "--json"]) == 0
    names = {"bc", "filtered_bc", "cpl", "preforl", "cql", "iql", "td3_bc", "rebrac", "cde"}
    names |= {"ppo", "trpo", "gail", "pofd", "failure_ppo", "failure_trpo"}
    assert set(json.loads(capsys.readouterr().out)) >= names
    assert main(["list", "settings", "iql"]) == 0
    assert "0.8 on adroit/*" in capsys.readouterr().out


def test_lists_and_reports_need_neither_jax_nor_a_simulator():
    script = (
        "import sys; from sparsebench.cli.main import main;"
        "codes = [main(command.split()) for command in ('list tasks', 'list methods', 'report metaworld')];"
        "sys.exit(any(codes) or bool({'jax', 'mujoco', 'gymnasium'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"train prefrol {PROBE}", "unknown method 'prefrol'; nearest: preforl"),
        (f"train TD3+BC {PROBE}", "nearest: td3_bc"),
        ("train bc door-human", "nearest: adroit/door-human"),
        ("train bc metaworld/socer", "nearest: metaworld/soccer"),
        (f"train iql {PROBE} --set expectle=0.9", "unknown iql setting 'expectle'; nearest: expectile"),
        (f"train preforl {PROBE} --set negatives=actions", "nearest: action"),
        (f"train bc {PROBE} --set hidden", "NAME=VALUE"),
        (f"train bc {PROBE} --source offical", "nearest: official"),
        (f"train bc {PROBE} --source official", "has no official data"),
        (f"train bc {PROBE} --source bundled --dataset .", "not both"),
        (f"train bc {PROBE} --dataset nowhere", "not a file or directory"),
        (f"train bc {PROBE} --reward shaped", "unknown reward"),
        (f"train bc {PROBE} --seeds -1", "a seed must be"),
        (f"train bc {PROBE} --episodes 0", "episodes must be"),
        (f"train bc {PROBE} --workers 0", "workers must be"),
        (f"train missing.py {PROBE}", "does not exist"),
        ("train iql metaworld/push", "not applicable to metaworld/push: it needs rewards"),
        (f"train ppo {PROBE} --updates 5", "given in steps, not updates"),
        (f"train bc {PROBE} --steps 5", "given in updates, not steps"),
        (f"train ppo {PROBE} --dataset .", "would not use the dataset"),
        ("train bc", "required: TASK"),
        (f"data collect {PROBE} --episodes 5 --out here", "--policy"),
        ("reproduce probe --methods iq", "nearest: iql"),
        ("reproduce probe --add iql", "already has a method called iql"),
        ("reproduce probe --precision half", "unknown precision"),
        ("reproduce probe --slurm gpu", "--slurm takes NAME=VALUE"),
        ("new iql", "already exists"),
        ("new 2fast", "starts with a letter"),
        (f"tune bc {PROBE} --set learning_rate=0.1", "nothing to tune"),
        (f"tune bc {PROBE} --trials 0", "trials must be"),
        ("tune iql metaworld/push", "not applicable"),
        ("evaluate nowhere.json", "not a file"),
        ("report --results nowhere", "no records in nowhere"),
        ("report --scores nowhere.csv", "No such file"),
        ("reproduce maze", "nearest: maze2d"),
        ("reproduce --budget quik", "nearest: quick"),
    ],
)
def test_bad_input_prints_one_line_and_writes_nothing(arguments, message, capsys):
    assert main(arguments.split()) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "message"), [("x = 1\n1 / 0", "line 2: ZeroDivisionError"), ("def", "SyntaxError"), ("", "exactly one")]
)
def test_method_file_that_does_not_load_exits_with_2(text, message, capsys):
    Path("mine.py").write_text(text)
    assert main(["train", "mine.py", PROBE]) == 2
    assert message in capsys.readouterr().err
