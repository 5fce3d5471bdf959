"""The parts `offline` and `neighbours` of peers.py: comparisons with d3rlpy, JAX-CORL and faiss's flat index."""

import math
import os
import statistics
import subprocess
import sys
import time
import timeit
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import faiss
import jax
import numpy as np
import workloads
from timers import Timer, measure_median_milliseconds, measure_seconds_per_item, request_timing
from workloads import FASTEST_PRECISION, HALFCHEETAH

from sparsebench.blocks.neighbours import PROBE_COUNT, find_nearest_neighbours
from sparsebench.contract.data import Array, Dataset, Precision
from sparsebench.contract.method import Normaliser
from sparsebench.data.loading import DataRequest
from sparsebench.studies.costs import count_flops

TIMING_DIRECTORY = Path(__file__).parent
D3RLPY_PYTHON = Path(sys.prefix, "d3rlpy/bin/python")  # created by `commands_pre` in tox.ini
D3RLPY_METHODS = ["bc", "iql", "td3_bc", "rebrac", "cql"]
JAX_CORL_METHODS = ["iql", "td3_bc", "cql"]
PEER_SETTINGS = {"hidden": (256, 256), "batch_size": 256}  # the sizes that the peer libraries use
MATMUL_SHAPES = [(1024, 256), (2048, 256), (1024, 512)]  # of the left operand; the right operand is square
MATMUL_CALL_COUNT = 50
NEIGHBOUR_TASK_NAMES = ["mujoco/halfcheetah-medium", "mujoco/walker2d-medium"]
RECALL_TOLERANCE = 0.0005
FLAT_SEARCH_STRIDE = 10  # the flat index searches every tenth query, and its time is extrapolated


def measure_matmul_gflops(precision: Precision, row_count: int, width: int) -> float:
    """Return XLA's GFLOP/s for one matrix product with operands in `precision` and a float32 result."""
    matmul = jax.jit(partial(jax.numpy.dot, preferred_element_type="float32"))
    left = jax.random.normal(jax.random.key(0), (row_count, width), precision)
    right = jax.random.normal(jax.random.key(0), (width, width), precision)
    total_seconds = min(timeit.repeat(lambda: matmul(left, right).block_until_ready(), number=MATMUL_CALL_COUNT))
    flops = 2 * row_count * width**2
    return MATMUL_CALL_COUNT * flops / total_seconds / 1e9


def measure_peak_gflops(precision: Precision) -> int:
    return round(max(measure_matmul_gflops(precision, *shape) for shape in MATMUL_SHAPES))


def make_update_timer(method_name: str, dataset: Dataset, **settings: object) -> Timer:
    backend = workloads.make_backend(method_name, dataset, **settings)
    update_count = 10 if method_name == "cql" else 100  # a CQL update takes ten times as long as the others
    return partial(measure_seconds_per_item, workloads.make_update_workload(backend, update_count))


def get_peer_commands(method_name: str, data_path: Path) -> dict[str, list[str | Path]]:
    """Return the command of each peer library's timing server. JAX-CORL needs the environment variable `JAX_CORL`."""
    commands = {"d3rlpy": [D3RLPY_PYTHON, TIMING_DIRECTORY / "d3rlpy_updates.py", method_name, data_path]}
    if (checkout_directory := os.environ.get("JAX_CORL")) and method_name in JAX_CORL_METHODS:
        script_path = TIMING_DIRECTORY / "jax_corl_updates.py"
        commands["JAX-CORL"] = [sys.executable, script_path, checkout_directory, method_name, data_path]
    return commands


def compare_updates(method_name: str, dataset: Dataset, data_path: Path) -> dict[str, float]:
    """Return each implementation's milliseconds per update, and sparsebench's speed-up over each peer as `x PEER`."""
    timers = {
        "sparsebench": make_update_timer(method_name, dataset, **PEER_SETTINGS),
        "float32": make_update_timer(method_name, dataset, precision="float32", **PEER_SETTINGS),
    }
    peer_commands = get_peer_commands(method_name, data_path)
    with ExitStack() as exit_stack:
        for peer, command in peer_commands.items():
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            exit_stack.enter_context(process)
            request_timing(process, min_seconds=0)  # blocks until the peer has finished its warm-up
            timers[peer] = partial(request_timing, process)
        milliseconds = measure_median_milliseconds(timers)
    speedups = {f"x {peer}": round(milliseconds[peer] / milliseconds["sparsebench"], 2) for peer in peer_commands}
    return milliseconds | speedups


def compute_cql_utilisation(dataset: Dataset, update_milliseconds: float, peak_gflops: float) -> dict[str, float]:
    """Return the GFLOP of a CQL update's matrix products, and the fraction of `peak_gflops` that the update reaches."""
    backend = workloads.make_backend("cql", dataset, precision="float32", **PEER_SETTINGS)
    update_gflop = count_flops(backend.traced_update.jaxpr).matmul / 1e9
    achieved_gflops = update_gflop / (update_milliseconds / 1000)
    return {"GFLOP": round(update_gflop, 2), "share": round(achieved_gflops / peak_gflops, 2)}


def compare_preforl_with_bc(dataset: Dataset) -> dict[str, float]:
    """Return the milliseconds per update of PREFORL on 512 states, and of BC on as many."""
    timers = {
        "preforl": make_update_timer("preforl", dataset, segments=16, segment_length=32),
        "bc on 512": make_update_timer("bc", dataset, batch_size=512),
    }
    milliseconds = measure_median_milliseconds(timers)
    return milliseconds | {"ratio": round(milliseconds["preforl"] / milliseconds["bc on 512"], 2)}


def measure_offline_updates(temporary_directory: Path) -> dict[str, object]:
    """Measure milliseconds per update on HalfCheetah's 1M bundled steps, with sampling and without compilation."""
    data_request = DataRequest.of(HALFCHEETAH.name)
    dataset = data_request.load()
    data_path = workloads.write_flat_file(temporary_directory / "data.npz", data_request.read().episodes)
    peak_gflops = {precision: measure_peak_gflops(precision) for precision in ("float32", "bfloat16")}
    results: dict[str, object] = {"precision": FASTEST_PRECISION, "matrix GFLOP/s": peak_gflops}
    if checkout_directory := os.environ.get("JAX_CORL"):
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout_directory, text=True)
        results["JAX-CORL commit"] = commit.strip()

    comparisons = {method_name: compare_updates(method_name, dataset, data_path) for method_name in D3RLPY_METHODS}
    cql_utilisation = compute_cql_utilisation(
        dataset, comparisons["cql"]["sparsebench"], peak_gflops[FASTEST_PRECISION]
    )
    results |= comparisons
    results["cql against the limit"] = cql_utilisation
    results["preforl"] = compare_preforl_with_bc(dataset)
    return results


def measure_float32_updates(temporary_directory: Path) -> dict[str, object]:
    """Measure IQL and TD3+BC beside JAX-CORL."""
    if "JAX_CORL" not in os.environ:
        return {"skipped": "JAX_CORL does not name a checkout"}
    data_request = workloads.make_data_request(workloads.SMALL_STEP_COUNT)
    dataset, peak_gflops = data_request.load(), measure_peak_gflops("float32")
    results: dict[str, object] = {"matrix GFLOP/s": peak_gflops}
    for method_name in "iql", "td3_bc":
        backend = workloads.make_backend(method_name, dataset, precision="float32", **PEER_SETTINGS)
        command = get_peer_commands(method_name, data_request.custom[1])["JAX-CORL"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            request_timing(process, min_seconds=0)
            timer = partial(measure_seconds_per_item, workloads.make_update_workload(backend, 50))
            milliseconds = measure_median_milliseconds(
                {"sparsebench": timer, "JAX-CORL": partial(request_timing, process)}, 15
            )
        speedup = milliseconds["JAX-CORL"] / milliseconds["sparsebench"]
        results[method_name] = milliseconds | {"x JAX-CORL": round(speedup, 2)}
    return results


def time_ivf_flat(queries: Array, points: Array, expected_indices: Array, min_recall: float) -> tuple[float, float]:
    """Return the seconds and the recall of `IndexIVFFlat`, with as many lists, and enough probes for `min_recall`."""
    start_time = time.perf_counter()
    index = faiss.index_factory(points.shape[1], f"IVF{math.isqrt(len(points))},Flat")
    index.cp.niter, index.cp.max_points_per_centroid = 8, 48  # as in `IVFIndex`
    index.train(points)
    index.add(points)
    build_seconds = time.perf_counter() - start_time
    for probe_count in range(PROBE_COUNT - 2, index.nlist, 2):
        index.nprobe = probe_count
        start_time = time.perf_counter()
        _, indices = index.search(queries[::FLAT_SEARCH_STRIDE], 1)
        search_seconds = FLAT_SEARCH_STRIDE * (time.perf_counter() - start_time)
        if (recall := float(np.mean(indices == expected_indices))) >= min_recall - RECALL_TOLERANCE:
            break
    return build_seconds + search_seconds, recall


def compare_neighbour_search(dataset: Dataset) -> dict[str, float]:
    """Time the search for each successful state's nearest failed state, including the construction of the index."""
    observations = Normaliser.of(dataset)(dataset.observations[dataset.observation_rows])
    queries = observations[np.repeat(dataset.successful, dataset.lengths)]
    points = observations[np.repeat(dataset.failed, dataset.lengths)]

    start_time = time.perf_counter()
    flat_index = faiss.IndexFlatL2(observations.shape[1])
    flat_index.add(points)
    _, expected_indices = flat_index.search(queries[::FLAT_SEARCH_STRIDE], 1)
    flat_seconds = FLAT_SEARCH_STRIDE * (time.perf_counter() - start_time)

    search = partial(find_nearest_neighbours, queries, points, count=1)
    sparsebench_seconds = statistics.median(timeit.repeat(search, number=1, repeat=3))
    actual_indices = search()[::FLAT_SEARCH_STRIDE]
    recall = float(np.mean(actual_indices == expected_indices))
    ivf_seconds, ivf_recall = time_ivf_flat(queries, points, expected_indices, recall)
    results = {
        "queries": len(queries),
        "points": len(points),
        "sparsebench": sparsebench_seconds,
        "faiss flat": flat_seconds,
        "ratio": flat_seconds / sparsebench_seconds,
        "recall": recall,
        "faiss IVF": ivf_seconds,
        "faiss IVF recall": ivf_recall,
        "ratio to IVF": ivf_seconds / sparsebench_seconds,
    }
    return {name: round(value, 4) for name, value in results.items()}


def measure_neighbour_search(temporary_directory: Path) -> dict[str, object]:
    """Measure the seconds to build PREFORL's neighbour table for each task's bundled dataset."""
    return {name: compare_neighbour_search(DataRequest.of(name).load()) for name in NEIGHBOUR_TASK_NAMES}
