"""Times the code outside the methods: neighbour search, sampling, simulators, data, statistics and start-up.

The gate matches cases between commits by file name, function name and parameter ids.
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import workloads
from workloads import HALFCHEETAH, PIXEL_TASK_NAME, SMALL_STEP_COUNT, STATE_TASK_NAMES

from sparsebench.blocks.neighbours import IVFIndex, find_nearest_neighbours
from sparsebench.blocks.sampling import Trajectories
from sparsebench.contract.method import Normaliser
from sparsebench.data.loading import DataRequest
from sparsebench.data.minari_format import write_minari
from sparsebench.report.statistics import compute_aggregates
from sparsebench.tasks import get_task
from sparsebench.tasks.collector import CollectorState, RolloutCollector

TASK_NAMES = [*STATE_TASK_NAMES, pytest.param(PIXEL_TASK_NAME, marks=pytest.mark.large)]
EXACT_SEARCH_QUERY_COUNT = 5000  # few enough that `find_nearest_neighbours` uses exact search
SAMPLED_BATCH_COUNT = 50


@pytest.fixture
def step_count(select_by_size):
    return select_by_size(SMALL_STEP_COUNT, 200_000)


@pytest.fixture
def dataset(step_count):
    return workloads.make_data_request(step_count).load()


@pytest.fixture
def queries_and_points(dataset):
    """The standardised observations of the successful episodes, and those of the other episodes."""
    observations = Normaliser.of(dataset)(dataset.observations[dataset.observation_rows])
    is_successful = np.repeat(dataset.successful, dataset.lengths)
    return observations[is_successful], observations[~is_successful]


def test_neighbour_build(queries_and_points, time_workload):
    _, points = queries_and_points
    time_workload(lambda: IVFIndex(points))


def test_neighbour_search(queries_and_points, time_workload):
    queries, points = queries_and_points
    index = IVFIndex(points)
    time_workload(lambda: index.search(queries, count=1))


def test_neighbour_exact_search(queries_and_points, time_workload):
    queries, points = queries_and_points
    time_workload(lambda: find_nearest_neighbours(queries[:EXACT_SEARCH_QUERY_COUNT], points, count=1))


@pytest.mark.parametrize(
    "sample_segments", [Trajectories.sample_subsequences, Trajectories.sample_windows], ids=["scattered", "contiguous"]
)
def test_segment_sampling(sample_segments, dataset, select_by_size, time_workload):
    trajectories = jax.device_put(Trajectories.of(dataset, dataset.successful))
    keys = jax.random.split(jax.random.key(0), SAMPLED_BATCH_COUNT)
    segment_count, segment_length = select_by_size((16, 32), (64, 100))
    normalise = Normaliser.of(dataset)

    @jax.jit
    def sample_batches(sampler):
        return jax.lax.map(lambda key: sample_segments(sampler, key, segment_count, segment_length, normalise), keys)

    time_workload(lambda: jax.block_until_ready(sample_batches(trajectories)))


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_evaluation(task_name, select_by_size, time_workload):
    task = get_task(task_name)
    policy = workloads.make_untrained_policy(task)
    workload = workloads.make_rollout_workload(task, policy, horizon=select_by_size(10, 50))
    time_workload(workload, round_count=select_by_size(10, 3))


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_rollout(task_name, select_by_size, time_workload):
    """On-policy collection from two simulators, with zero actions and a reset every 10 steps."""
    task = replace(get_task(task_name), horizon=10)
    simulator_count = 2
    actions = np.zeros((simulator_count, task.action_size))
    collector = RolloutCollector(task, "dense", seed=0, state=CollectorState.create(task, simulator_count))
    rollout_steps = select_by_size(20, 200)
    time_workload(lambda: collector.collect(lambda *_: actions, rollout_steps), round_count=select_by_size(10, 3))


def test_data_building(select_by_size, time_workload):
    """Collecting episodes and writing them as a Minari dataset."""

    def build_dataset():
        with tempfile.TemporaryDirectory() as directory:
            write_minari(Path(directory), HALFCHEETAH, workloads.collect_episodes(select_by_size(2000, 32_000)), {})

    time_workload(build_dataset, round_count=select_by_size(10, 3))


@pytest.mark.parametrize("file_format", ["npz", "minari"])
def test_data_loading(file_format, step_count, time_workload, tmp_path):
    """Reading, validating and labelling a file that has no cache entry."""
    episodes = workloads.get_cached_episodes(step_count)
    if file_format == "npz":
        path = workloads.write_flat_file(tmp_path / "data.npz", episodes)
    else:
        write_minari(tmp_path, HALFCHEETAH, episodes, {})
        path = tmp_path / "data/main_data.hdf5"
    data_request = DataRequest.of(HALFCHEETAH.name, dataset=path)

    def load_uncached_dataset():
        path.touch()  # a new modification time invalidates the cache entry
        data_request.load()

    time_workload(load_uncached_dataset)


def test_data_from_the_cache(step_count, time_workload):
    time_workload(workloads.make_data_request(step_count).load)


def test_bootstrap(select_by_size, time_workload):
    task_count, seed_count = select_by_size((6, 3), (24, 5))
    scores = list(np.random.default_rng(0).gamma(3, 20, (task_count, seed_count)))
    time_workload(lambda: compute_aggregates(scores, optimum=100))


@pytest.mark.parametrize("arguments", ["--help", "list methods", "train bc probe/point --updates 1 --episodes 1"])
def test_start_up(arguments, time_workload):
    command = [sys.executable, "-m", "sparsebench", *arguments.split()]

    def run_cli():
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run(command, cwd=directory, capture_output=True, check=True)

    run_cli()  # fills the dataset and compilation caches
    time_workload(run_cli, round_count=3 if arguments.startswith("train") else 10, warm_up=False)
