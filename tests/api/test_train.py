"""Runs are repeatable, resumable and never stale, and one failure does not stop the rest."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLI_COMMAND,
    OFFLINE_METHODS,
    PROBE,
    ROOT,
    make_flat_arrays,
    make_method,
    read_scalars,
    run_cli,
    save_arrays,
    strip_timings,
    wait_until,
)

from sparsebench import SparsebenchError, reproduce, train
from sparsebench.cli.main import main
from sparsebench.execution.local import LocalExecutor
from sparsebench.storage.records import read_records
from sparsebench.studies.costs import make_synthetic_dataset
from sparsebench.tasks import get_task
from sparsebench.training.backends.jax_offline import JaxOfflineBackend
from sparsebench.training.loop import TrainingLoop

SMALL = {"hidden": [16], "learning_rate": 3e-3, "updates": 200}
BC_SOURCE = (ROOT / "algorithms/bc.py").read_text()
NAN_ON_SEED_1 = (
    "    def act(",
    """    def init(self, key, spec, init=init):
        scale = jnp.where(jnp.all(key == jax.random.fold_in(jax.random.PRNGKey(1), 0)), jnp.nan, 1.0)
        return init(self, key, spec)._replace(normalise=Normaliser(0.0, scale))

    def act(""",
)


def write_modified_bc(old="", new=""):
    assert old in BC_SOURCE
    Path("mine.py").write_text(BC_SOURCE.replace(old, new, 1))
    return "mine.py"


@pytest.fixture
def simulated_gpu(in_process, monkeypatch):
    """Schedule as if there were a GPU. The result lists each job's seeds and whether its worker may use the GPU."""
    jobs, run = [], LocalExecutor.run

    def record_jobs(self, submitted, on_progress):
        jobs.extend((job.function.args[1], self._use_accelerator) for job in submitted if job.affinity is not None)
        return run(self, submitted, on_progress)

    monkeypatch.setattr(LocalExecutor, "run", record_jobs)
    monkeypatch.setattr("sparsebench.execution.scheduler.may_have_accelerator", lambda: True)
    monkeypatch.setattr("sparsebench.execution.scheduler.detect_platform", lambda executor: "gpu")
    return jobs


def test_cli_and_python_give_the_same_records_for_any_worker_count():
    options = ["--seeds", 1, 2, "--updates", 200, "--set", "hidden=16", "--set", "learning_rate=3e-3"]
    process = run_cli("train", "iql", PROBE, *options, "--results", "cli", "--workers", 1, "--json")
    first, second = train("iql", PROBE, seeds=[1, 2], settings=SMALL, workers=2)
    assert list(map(strip_timings, read_records(Path("cli")))) == [strip_timings(first), strip_timings(second)]
    assert first.curve != second.curve
    assert [point.update for point in first.curve] == [50, 100, 150, 200]
    assert first.score == first.curve[-1].score == pytest.approx(100 * np.mean(first.successes))
    assert first.versions["mujoco"] == "3.17.0"

    line = json.loads(process.stdout.splitlines()[0])
    expected = {"method": "iql", "task": PROBE, "seed": 1, "status": "ok", "score": first.score}
    expected |= {"returns": first.returns, "successes": first.successes, "data_source": "bundled"}
    assert expected.items() <= line.items()
    assert len(line["returns"]) == 50
    assert line["train_seconds"] > 0


@pytest.mark.parametrize(
    ("run", "signal_number", "exit_code"),
    [
        (f"td3_bc {PROBE} --updates 8000", signal.SIGKILL, -9),
        (f"bc {PROBE} --updates 30000", signal.SIGINT, 130),
        ("failure_trpo control/hopper --steps 30000 --episodes 5", signal.SIGKILL, -9),
        # The buffer wraps around, and the checkpoints fall between the updates of one environment step.
        (
            "sac control/hopper --reward dense --steps 2502 --episodes 2 "
            "--set warmup_steps=300 buffer_size=700 environments=2 gradient_steps=3 batch_size=32",
            signal.SIGKILL,
            -9,
        ),
    ],
)
def test_interrupted_run_resumes_to_the_same_record(run, signal_number, exit_code, enable_interrupts):
    arguments = ["train", *run.split(), "--set", "hidden=32", "--results"]
    process = subprocess.Popen([*CLI_COMMAND, *arguments, "interrupted"], stderr=subprocess.DEVNULL)
    wait_until(lambda: list(Path("interrupted").rglob("*-seed0.safetensors")))
    process.send_signal(signal_number)
    assert process.wait() == exit_code
    assert not read_records(Path("interrupted"))
    assert "resuming from update" in run_cli(*arguments, "interrupted").stderr
    run_cli(*arguments, "uninterrupted")
    ((actual,), (expected,)) = read_records(Path("interrupted")), read_records(Path("uninterrupted"))
    assert strip_timings(actual) == strip_timings(expected)
    assert not list(Path("interrupted").rglob("*.replay"))
    events = read_scalars("interrupted")
    assert [event.value for event in events["eval/score"]] == pytest.approx([point.score for point in expected.curve])
    steps = [event.step for event in events["speed/updates_per_second"]]
    assert steps == sorted(steps)


def test_concurrent_commands_train_a_run_once():
    arguments = [*CLI_COMMAND, "train", "bc", PROBE, "--updates", "3000", "--set", "hidden=16", "--json"]
    first, second = (subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(2))
    assert json.loads(first.communicate()[0]) == json.loads(second.communicate()[0])  # including train_seconds


def test_run_is_reused_until_its_program_settings_or_data_change(in_process):
    arrays = make_flat_arrays()
    dataset = save_arrays(arrays)
    original = train(write_modified_bc(), PROBE, dataset=dataset, settings=SMALL)
    Path("mine.py").write_text("# A comment.\n" + BC_SOURCE.replace("observations", "states"))
    assert train("mine.py", PROBE, dataset=save_arrays(arrays, "moved.hdf5"), settings=SMALL) == original

    for old, new in [
        ("** 2", "** 4"),
        ("state.actor(state.normalise(observation))", "state.actor(observation)"),
        ("Steps.of(dataset)", "Steps.of(dataset)._replace(actions=-dataset.actions)"),
    ]:
        train(write_modified_bc(old, new), PROBE, dataset=dataset, settings=SMALL)
    train(write_modified_bc(), PROBE, dataset=dataset, settings=SMALL | {"learning_rate": 1e-3})
    train("mine.py", PROBE, dataset=save_arrays(arrays | {"actions": arrays["actions"] / 2}), settings=SMALL)
    assert [record.status for record in read_records(Path("runs"))] == ["ok"] * 6


@pytest.mark.parametrize("method", ["td3_bc", "preforl"])
def test_vectorised_seeds_match_single_seeds(method, simulated_gpu, compile_quickly):
    options = {"settings": SMALL | {"updates": 20}, "episodes": 10, "evaluations": 2}
    vectorised = train(method, PROBE, seeds=[0, 1, 2], results="vectorised", **options)
    assert simulated_gpu == [([0, 1, 2], True)]
    for actual in vectorised:
        (expected,) = train(method, PROBE, seeds=[actual.seed], **options)
        assert actual.curve[-1].metrics == pytest.approx(expected.curve[-1].metrics, rel=1e-3)
    assert vectorised[0].curve != vectorised[1].curve


@pytest.mark.parametrize(
    ("precision", "attribute"),
    [
        ("float32", "precision = [HIGHEST"),
        ("tensorfloat32", "precision = [HIGH,"),
        ("bfloat16", "lhs_precision_type = bf16"),
    ],
)
def test_accelerator_trains_in_the_requested_precision_and_acts_in_the_default(precision, attribute, monkeypatch):
    """The programs are only lowered, for the CPU."""
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    task = get_task(PROBE)
    backend = JaxOfflineBackend(make_method("bc"), task, make_synthetic_dataset(task), precision)
    assert backend.precision == precision
    for program in backend._lowered["_update_loop"], backend._lower_vectorised_loop(2):
        products = [line for line in program.as_text().splitlines() if "dot_general" in line]
        assert products
        assert all(attribute in line for line in products)
    assert attribute not in backend._lowered["_act"].as_text()


def test_accelerator_gets_only_offline_jax_runs(simulated_gpu, skip_figures):
    Path("study.toml").write_text(f"""title = "Two"
        methods = ["ppo", "bc"]
        tasks = ["{PROBE}"]
        budgets.quick = {{ seeds = [0, 1], episodes = 1, settings.all = {{ updates = 1, steps = 1 }} }}""")
    assert not reproduce(["study.toml"]).problems
    assert simulated_gpu == [([0, 1], True), ([0], False), ([1], False)]


def test_diverged_seed_fails_alone(simulated_gpu):
    method = write_modified_bc(*NAN_ON_SEED_1)
    process = run_cli("train", method, PROBE, "--seeds", 0, 1, 2, "--updates", 20, "--json")
    assert [json.loads(line)["status"] for line in process.stdout.splitlines()] == ["ok", "failed", "ok"]
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1] == "error: seed 1 failed: diverged by update 1: cloning_loss is not finite"
    assert [record.score for record in read_records(Path("runs")) if record.seed == 1] == [None]
    vectorised = train(method, PROBE, seeds=[0, 1, 2], settings=SMALL, results="vectorised")
    assert [record.status for record in vectorised] == ["ok", "failed", "ok"]


def test_dead_worker_fails_its_own_run_which_is_retried_next_time(tmp_path):
    crash_marker = tmp_path / "crash"
    crash_marker.touch()
    crash = (
        "import os\n"
        f"        if os.path.exists({str(crash_marker)!r}):\n"
        f"            os.remove({str(crash_marker)!r}), os.kill(os.getpid(), 9)\n"
        "        return Steps.of(dataset)"
    )
    method = write_modified_bc("return Steps.of(dataset)", crash)
    crashed, finished = train(method, PROBE, seeds=[0, 1], settings=SMALL, workers=1)
    assert (crashed.status, crashed.error, finished.status) == ("failed", "the worker process died (SIGKILL)", "ok")
    assert train(method, PROBE, seeds=[0, 1], settings=SMALL, workers=1)[1] == finished
    assert [record.status for record in read_records(Path("runs"))] == ["ok", "ok"]


def test_failed_record_reports_source_line(in_process):
    (record,) = train(write_modified_bc("** 2", "** typo"), PROBE, settings=SMALL)
    line = BC_SOURCE.partition("** 2")[0].count("\n") + 1
    assert record.error == f"NameError: name 'typo' is not defined (mine.py, line {line})"


def test_without_failures_preforl_adapts_and_cpl_is_not_applicable(in_process):
    dataset = save_arrays(make_flat_arrays(successful=range(4)))
    rule = {"state_rule": "nearest_failure"}
    (record,) = train("preforl", PROBE, dataset=dataset, settings=SMALL | rule | {"negatives": "both"})
    assert (record.status, record.settings["negatives"], record.adapted) == ("ok", "action", {"negatives": "both"})
    assert record.notes == ["action negatives only: the data has no failed episodes"]
    for method, settings in [("cpl", {}), ("preforl", rule | {"negatives": "state"})]:
        with pytest.raises(SparsebenchError, match=r"not applicable .* needs failed episodes"):
            train(method, PROBE, dataset=dataset, settings=settings)


def test_force_replaces_a_finished_run_only_when_it_succeeds(in_process, monkeypatch):
    (original,) = train("bc", PROBE, settings=SMALL)
    checkpoint = Path("runs", original.checkpoint)
    original_bytes = checkpoint.read_bytes()

    def train_until(self, stop_step, train_until=TrainingLoop._train_until):
        if stop_step > 100:
            raise KeyboardInterrupt
        return train_until(self, stop_step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingLoop, "_train_until", train_until)
        train("bc", PROBE, settings=SMALL, force=True)
    assert checkpoint.read_bytes() == original_bytes
    assert len(list(checkpoint.parent.glob("*.safetensors"))) == 2
    in_process.append("out of memory")
    assert train("bc", PROBE, settings=SMALL, force=True)[0].error == "out of memory"
    assert train("bc", PROBE, settings=SMALL) == [original]

    (retrained,) = train("bc", PROBE, settings=SMALL, force=True)
    assert retrained.timings.finished > original.timings.finished
    assert strip_timings(retrained) == strip_timings(original)
    assert read_records(Path("runs")) == [retrained]
    assert list(checkpoint.parent.glob("*.safetensors")) == [checkpoint]


def test_dry_run_scales_with_run_length_and_trains_nothing(in_process, capsys):
    assert main(["train", "sac", PROBE, "--seeds", "0", "1", "--steps", "105000", "--dry-run", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert [(run["seed"], run["settings"]["steps"]) for run in plan["runs"]] == [(0, 105_000), (1, 105_000)]
    assert main(["train", "sac", PROBE, "--steps", "1005000", "--dry-run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["seconds"] == pytest.approx(10 * plan["seconds"] / 2, rel=0.2)
    assert not Path("runs").exists()


def test_finished_builtin_run_is_reused_without_data_or_tracing(in_process, monkeypatch):
    expected = train("bc", PROBE, seeds=[0, 1], settings=SMALL)
    Path(f"runs/{PROBE}/bc/index.jsonl").unlink()
    with monkeypatch.context() as patch:
        patch.delattr("sparsebench.studies.running.load_data")
        patch.delattr("sparsebench.training.worker.build_backend")
        assert train("bc", PROBE, seeds=[1, 0], settings=SMALL) == expected[::-1]
        assert len(Path(f"runs/{PROBE}/bc/index.jsonl").read_text().splitlines()) == 2
        for change in {"seeds": [1, 2]}, {"episodes": 3}, {"reward": "dense"}:
            with pytest.raises(NameError, match="load_data"):
                train("bc", PROBE, settings=SMALL, **change)
        patch.setattr("sparsebench.studies.finished_runs._hash_package", lambda: "edited")
        with pytest.raises(NameError, match="load_data"):
            train("bc", PROBE, settings=SMALL)


def test_forward_mode_derivative_trains_in_float32_where_the_default_is_bfloat16(in_process, compile_quickly):
    method = write_modified_bc("(actor(observations) -", "(sum(jax.jvp(actor, [observations], [0 * observations])) -")
    actual, expected = (
        train(method, PROBE, updates=2, episodes=1, precision=precision, results=precision)[0]
        for precision in ("bfloat16", "float32")
    )
    assert (actual.status, actual.precision, actual.fingerprint) == ("ok", "float32", expected.fingerprint)


def test_script_needs_no_main_guard():
    Path("script.py").write_text(f"import sparsebench; print(sparsebench.train('bc', '{PROBE}', updates=5)[0].status)")
    assert subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True).stdout == "ok\n"


def test_terminal_gets_a_progress_bar_with_the_remaining_time():
    reader, terminal = os.openpty()
    arguments = [*CLI_COMMAND, "train", "bc", PROBE, "--updates", "3000"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(arguments, stdout=terminal, stderr=terminal, env=environment)
    output = bytearray()

    def read_output():
        has_exited = process.poll() is not None
        while select.select([reader], [], [], 0)[0]:
            output.extend(os.read(reader, 4096))
        return has_exited

    try:
        wait_until(read_output)
    finally:
        process.kill()
        os.close(reader)
        os.close(terminal)
    assert all(
        text in output.decode()
        for text in ("━", "0:00:0", "training", "cloning_loss 0.", "score ", "(success rate, %)")
    )


def test_all_offline_methods_train_on_the_official_door_data(door_human_directory, in_process, compile_quickly):
    for method in OFFLINE_METHODS:
        (record,) = train(method, "adroit/door-human", updates=5, settings={"hidden": [16]}, episodes=1, evaluations=1)
        assert (record.status, record.error, record.data_source) == ("ok", None, "official")


def test_run_without_a_dataset_has_no_data_source(in_process):
    (record,) = train("ppo", "adroit/pen-human", steps=1, episodes=1, settings={"environments": 1, "rollout_steps": 8})
    assert (record.status, record.data_source, record.protocol["horizon"]) == ("ok", "none", 100)


def test_failures_can_come_from_a_dataset_without_successes(in_process):
    dataset = save_arrays(make_flat_arrays(successful=()))
    (record,) = train("failure_ppo", PROBE, dataset=dataset, steps=1, settings={"failures": "dataset"})
    assert (record.status, record.data.failed_episodes) == ("ok", 4)
    with pytest.raises(SparsebenchError, match="set failures=dataset"):
        train("failure_ppo", PROBE, dataset=dataset)
    with pytest.raises(SparsebenchError, match="no successes"):
        train("gail", PROBE, dataset=dataset)
