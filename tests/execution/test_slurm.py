"""Studies on a real Slurm, and from two commands at once."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import CLI_COMMAND, PROBE, ROOT, strip_timings, wait_until

from sparsebench import SparsebenchError, reproduce
from sparsebench.execution import slurm as slurm_module
from sparsebench.execution.executor import Job
from sparsebench.storage.records import read_records

STUDY = f"""title = "Shared"
methods = ["slow.py", "ppo"]
tasks = ["{PROBE}"]
budgets.quick = {{ seeds = [0, 1], episodes = 5, settings.all = {{ updates = 400, steps = 4096, hidden = [8] }} }}
"""
# This method sleeps while the file `hold` exists, and logs each update.
SLOW_UPDATE = """import os, pathlib, time
        print(torch.initial_seed(), file=pathlib.Path("updates").open("a"))
        time.sleep(0.5 * (step > 100 and os.path.exists("hold")))
        if step == 0:  # when the program is built, so before any resuming
            pathlib.Path("pid").write_text(str(os.getpid()))
        batch = data()"""


@pytest.fixture
def expected_records():
    Path("slow.py").write_text((ROOT / "examples/offline_torch.py").read_text().replace("batch = data()", SLOW_UPDATE))
    Path("study.toml").write_text(STUDY)
    assert not reproduce(["study.toml"], results="local").problems
    Path("updates").unlink()
    return read_outcomes("local")


def read_outcomes(results="runs"):
    return list(map(strip_timings, read_records(Path(results))))


@pytest.fixture
def slurm(monkeypatch):
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("needs slurm-wlm")
    script = [ROOT / ".ci/slurm", "sh", "-c", "echo $SLURM_CONF; cat"]
    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster:
        configuration = cluster.stdout.readline().strip()
        assert configuration
        monkeypatch.setenv("SLURM_CONF", configuration)
        yield


def test_slurm_gives_the_local_records_after_a_requeue_and_a_timeout_signal(expected_records, slurm, request):
    Path("hold").touch()
    process = subprocess.Popen([*CLI_COMMAND, "reproduce", "study.toml", "--slurm", "time=30", "--workers", "1"])
    request.addfinalizer(process.kill)

    def count_resumes():
        return sum(log.read_text().count("resuming from update") for log in Path("runs/slurm").glob("*.out"))

    wait_until(lambda: Path("updates").exists() and len(Path("updates").read_text().split()) > 102)
    subprocess.run(["scontrol", "hold", "1_[1-3]"], check=True)
    subprocess.run(["scontrol", "requeue", "1_0"], check=True)  # kills it, as preemption does
    wait_until(lambda: count_resumes() == 1)
    os.kill(int(Path("pid").read_text()), signal.SIGUSR2)  # as near the time limit
    wait_until(lambda: count_resumes() == 2)
    Path("hold").unlink()
    subprocess.run(["scontrol", "release", "1_[1-3]"], check=True)
    assert process.wait(timeout=300) == 0
    assert read_outcomes() == expected_records


def test_slurm_job_imports_sibling_modules_and_is_not_shadowed_by_the_working_directory(slurm):
    Path("methods").mkdir()
    Path("methods/helper.py").write_text("")
    Path("in_working_directory.py").write_text("")
    Path("random.py").write_text("raise SystemExit(1)")
    Path("methods/mine.py").write_text((ROOT / "algorithms/bc.py").read_text() + "import helper, in_working_directory")
    Path("study.toml").write_text(STUDY.replace('"slow.py", "ppo"', '"methods/mine.py"').replace(" steps = 4096,", ""))
    subprocess.run([*CLI_COMMAND, "reproduce", "study.toml", "--slurm", "time=30"], check=True, timeout=300)
    assert [record.status for record in read_records(Path("runs"))] == ["ok", "ok"]


def test_interrupt_cancels_the_array(slurm, enable_interrupts):
    process = subprocess.Popen(
        [*CLI_COMMAND, "tune", "bc", PROBE, "--slurm", "begin=now+1hour"], stderr=subprocess.PIPE
    )
    assert b"submitted 20 runs" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130
    assert not subprocess.check_output(["squeue", "--noheader"])


def test_limit_holds_across_arrays_with_the_users_job_name_and_a_dead_controller_ends_the_wait(slurm, monkeypatch):
    def list_jobs_and_fail():
        command = ["squeue", "--array", "--noheader", "--sort=i", "--format=%j %E"]
        listings.append(subprocess.check_output(command, text=True).splitlines())

    listings = []
    monkeypatch.setattr(slurm_module, "MAX_ARRAY_SIZE", 2)
    monkeypatch.setattr(slurm_module, "CONTROLLER_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(slurm_module, "_list_queued_ids", list_jobs_and_fail)
    executor = slurm_module.SlurmExecutor({"begin": "now+1hour", "job_name": "mine"}, 1, Path("logs"), log=print)
    with pytest.raises(SparsebenchError, match="squeue has failed"):
        list(executor.run([Job(print) for _ in range(4)], print))
    assert listings == [["mine (null)"] * 2 + ["mine afterany:1_*(unfulfilled)"] * 2]
    assert not subprocess.check_output(["squeue", "--noheader"])


def test_concurrent_commands_on_one_study_lose_and_duplicate_no_run(expected_records):
    processes = [subprocess.Popen([*CLI_COMMAND, "reproduce", "study.toml", "--workers", "1"]) for _ in range(2)]
    assert [process.wait(timeout=300) for process in processes] == [0, 0]
    assert read_outcomes() == expected_records
    # Each update has its own torch seed. The first of seed 0 is also made whenever a program is built.
    seeds = Path("updates").read_text().split()
    assert (len(set(seeds)), len([seed for seed in seeds if seed != seeds[0]])) == (800, 799)
