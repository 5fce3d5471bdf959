import contextlib
import functools
import http.server
import os
import signal
import socket
import sys
import threading
from concurrent.futures import Future
from ctypes.util import find_library
from pathlib import Path

import pytest

from sparsebench.execution.executor import configure_garbage_collector

PUBLIC_DATA = Path(__file__).parents[2] / "shared" / "data"
MODEL_HUB = os.environ.get("HF_ENDPOINT", "https://huggingface.co")


def pytest_configure():
    """Compilation dominates the tests' time. XLA reads its flags once, which can be during collection."""
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
    os.environ["OMP_NUM_THREADS"] = "1"  # torch's threads spin while the other test processes have the cores
    configure_garbage_collector()


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Keep the tests and their subprocesses off the network and out of the user's directories."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))  # held but not listening, so connections are refused
        for name in ("HF_ENDPOINT", "SPARSEBENCH_D4RL_URL", "SPARSEBENCH_DAPG_URL"):
            patch.setenv(name, f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        for name in ("SPARSEBENCH_CACHE", "MINARI_DATASETS_PATH", "D4RL_DATASET_DIR"):
            patch.setenv(name, str(root / name.lower()))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("JAX_PLATFORMS", "cpu")
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        from sparsebench.training.backends.jax_setup import configure_jax

        configure_jax()
        yield


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_process(monkeypatch):
    """Run jobs in the test's process, which saves the start of a worker. Add to the result to crash the next jobs."""
    from sparsebench import SparsebenchError
    from sparsebench.execution.local import LocalExecutor
    from sparsebench.training import worker

    crash_messages = []

    def run(self, jobs, on_progress):
        worker._last_prepared = None
        for job in jobs:
            future = Future()
            try:
                if crash_messages and job.affinity is not None:
                    raise SparsebenchError(crash_messages.pop())
                future.set_result(job.function(functools.partial(on_progress, job)))
            except SparsebenchError as error:
                future.set_exception(error)
            yield job, future

    monkeypatch.setattr(LocalExecutor, "run", run)
    monkeypatch.setattr(LocalExecutor, "start_workers", lambda self: None)
    monkeypatch.setattr("sparsebench.execution.local.prestart_worker", contextlib.nullcontext)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # cached bytecode misses an edit made within one second
    return crash_messages


@pytest.fixture
def compile_quickly():
    """Compile without LLVM's optimisations in this process: a third faster, for programs that run a few times."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def enable_interrupts():
    """Give child processes the default SIGINT action. They would inherit an ignored one, as under `tox &`."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def skip_figures(monkeypatch):
    """Write reports with empty images. Rendering takes about a second per table."""
    from sparsebench.report.formats.figures import list_figures

    def render_figures(section):
        return {path: b"" for figure in list_figures(section) for path in (figure.png_path, figure.pdf_path)}

    monkeypatch.setattr("sparsebench.report.writing.render_figures", render_figures)


@pytest.fixture(scope="session")
def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip("needs the public datasets and policies in ../shared/data")
    return PUBLIC_DATA


@pytest.fixture
def door_human_directory(public_data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(public_data / "minari"))
    return public_data / "minari/D4RL/door/human-v2"


@pytest.fixture
def mirror_server(tmp_path, monkeypatch):
    """Serve `directory` on loopback in place of the official hosts, with the `truncated_files` cut short."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            output.write(source.read(100 if Path(self.path).name in server.truncated_files else -1))

        def log_message(self, *_):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "mirror"))
    server.directory, server.truncated_files = tmp_path / "mirror", set()
    server.directory.mkdir()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in ("HF_ENDPOINT", "SPARSEBENCH_D4RL_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
    for name in ("MINARI_DATASETS_PATH", "D4RL_DATASET_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "downloads"))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def rendering(monkeypatch):
    """Processes that the test starts may fetch the encoder: the one download in the tests."""
    if not find_library("OSMesa"):
        pytest.skip("needs OSMesa")
    monkeypatch.setenv("HF_ENDPOINT", MODEL_HUB)
