"""The recipes and the policies of the bundled datasets, and the relabelling of Minari's maze data."""

import hashlib
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from helpers import ROOT, assert_independent_of_blas_kernel

from sparsebench import DataError, data_info
from sparsebench.contract.data import Episode, RawDataset
from sparsebench.data import bundled
from sparsebench.data.controllers import WaypointController, make_scripted_expert
from sparsebench.data.loading import DataRequest
from sparsebench.data.paths import BUNDLED_DATA_VERSION
from sparsebench.data.policy_file import load_policy_file
from sparsebench.tasks import get_task, list_tasks, mujoco
from sparsebench.tasks.environments import make_unwrapped_environment
from sparsebench.tasks.rollout import SeedStream, evaluate_policy, make_episode_seeds, run_episodes

UMAZE = get_task("maze2d/umaze")
POLICY_PATHS = sorted((ROOT / "policies").glob("*.safetensors"))
# The SHA-256 of each policy file, by `BUNDLED_DATA_VERSION`.
POLICY_DIGESTS = {
    1: {
        "door-expert": "0ce3e14d96a6615bcc688b26eb2dc34ba63b5c2d6c5f5b95435c8d5413e14780",
        "halfcheetah-expert": "c44faade792e4f1b2aeaca805988375bc5f6a610ebd2c4735167e9d1bee1068d",
        "halfcheetah-medium": "68a3ce823e9b7d53718038f44db4c006610819cc9d4c71267a80fe776918bda4",
        "hopper-expert": "1a8b1dc856c22642f3a39b07d45e6e9f72141ec05dad3b30e158ee05b9473316",
        "hopper-medium": "d1b90e31750de12e2470aaaab2afa94769f3df1a62e88d5cd3bc39f5aed592ce",
        "humanoid-expert": "35d0c754073b3207a3cd5703ed25734cbc0923e88c70e91917e1c5259c270c24",
        "humanoidstandup-expert": "e6e470066973510cb7250eb9d02c001d190e5c7d3f3fed4dccb77c24da44e527",
        "pendulum-expert": "25fe725607d37124686fce6ae037f809798658f19de02d3cccb072bfba03a531",
        "walker2d-expert": "0317779c84f142e68089dc341a3d32ef2a3c360ed3bcf2adb19571af02b762cd",
        "walker2d-medium": "217bce95956698056a473dc49152399e14ec150eda3e999e0a4357ade9128fa8",
    }
}


def make_controller(task, noise_std=0.0):
    return WaypointController(task, np.random.default_rng(0), noise_std)


def evaluate_policy_file(path, task):
    """Return the deterministic policy's median dense return and success rate."""
    _, returns, successes = evaluate_policy(
        task, load_policy_file(path, task, None), list(range(task.environment_count))
    )
    return np.median(returns), np.mean(successes)  # rounding decides in which episodes HalfCheetah flips over


def test_policy_files_match_bundled_version():
    digests = {path.stem: hashlib.sha256(path.read_bytes()).hexdigest() for path in POLICY_PATHS}
    assert digests == POLICY_DIGESTS.get(BUNDLED_DATA_VERSION), (
        f"policies/ differs from the pins of version {BUNDLED_DATA_VERSION}. Bundled data is identified by "
        "its recipe, so after changing a policy, increment BUNDLED_DATA_VERSION and add its entry to POLICY_DIGESTS."
    )


def test_tasks_use_exactly_the_bundled_policy_files():
    used_paths = {path for name in list_tasks() for path in bundled.get_behaviour_policies(get_task(name))}
    assert {path.name for path in used_paths} == {path.name for path in POLICY_PATHS}


def test_locomotion_data_has_the_same_bytes_under_two_blas_kernels():
    script = """
import hashlib, numpy as np
from sparsebench.data.bundled import generate_policy_episodes
from sparsebench.tasks import get_task, mujoco
mujoco.STEPS_PER_POLICY = 100
episodes, _ = generate_policy_episodes(get_task("mujoco/hopper-medium"))
matrix = np.random.default_rng(0).normal(size=(16, 256))
for array in matrix @ matrix.T, episodes[0].observations:
    print(hashlib.sha256(array).hexdigest())
"""
    assert_independent_of_blas_kernel(script)


@pytest.mark.parametrize(("layout", "start"), [("umaze", (-1, 1)), ("medium", (-2.5, 2.5)), ("large", (-4.5, 3))])
def test_maze_starts_in_one_cell_and_away_from_its_goal(layout, start):
    simulator = get_task(f"maze2d/{layout}").create_simulator()
    observations = np.array([simulator.reset(seed) for seed in range(100)])
    assert np.abs(observations[:, :2] - start).max() <= 0.25
    assert np.linalg.norm(observations[:, :2] - observations[:, 4:], axis=1).min() > 0.45
    assert np.ptp(observations[:, 4:], axis=0).min() > 2


def test_maze_episodes_end_at_each_goal_without_termination():
    episodes, _ = bundled.generate_maze_episodes(UMAZE, steps=20_000)
    minari_mean_length = 1e6 / 13_210
    assert np.mean([len(episode) for episode in episodes]) == pytest.approx(minari_mean_length, rel=0.2)
    for episode in episodes:
        goal = episode.observations[0, 4:]
        assert (episode.observations[:-1, 4:] == goal).all()
        assert (episode.observations[-1, 4:] != goal).any()
        distances = np.linalg.norm(episode.observations[1:, :2] - goal, axis=1)
        np.testing.assert_array_equal(episode.rewards, distances <= 0.45)
        assert episode.rewards.sum() == 1
        assert not episode.terminated


@pytest.mark.parametrize("layout", ["umaze", "medium", "large"])
def test_maze_controller_score_does_not_depend_on_previous_episode(layout):
    task = get_task(f"maze2d/{layout}")
    seeds = list(range(task.environment_count))
    scores, _, _ = evaluate_policy(task, make_controller(task), seeds * 2)
    first_scores, second_scores = np.reshape(scores, (2, -1))
    assert first_scores.min() >= 1
    assert second_scores.mean() == pytest.approx(first_scores.mean(), abs=0.5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_maze_data_is_relabelled_to_match_simulator():
    """The environment reports a reached goal for one more row, and so do Minari's episodes."""
    (expected,) = run_episodes(UMAZE, make_controller(UMAZE, 0.5), [3], horizon=800)
    env = make_unwrapped_environment(UMAZE.environment, continuing_task=True, reset_target=True)
    rows = [env.reset(seed=3, options={"reset_cell": np.array([1, 1])})[0]] + [
        env.step(action)[0] for action in expected.actions
    ]
    stale_observations = np.array([[*row["observation"], *row["desired_goal"]] for row in rows], np.float32)
    assert (stale_observations != expected.observations).any()

    stops = [*np.flatnonzero(expected.rewards) + 1, 800]
    minari_episodes = [
        Episode(
            stale_observations[start : stop + 1], expected.actions[start:stop], np.zeros(stop - start), terminated=True
        )
        for start, stop in pairwise([0, *stops])
    ]
    episodes = UMAZE.preprocess_episodes(RawDataset(minari_episodes, UMAZE.environment, "gymnasium"))
    np.testing.assert_array_equal(np.concatenate([episode.rewards for episode in episodes]), expected.rewards)
    observations = np.concatenate([episode.observations[:-1] for episode in episodes])
    np.testing.assert_array_equal(observations, expected.observations[:-1])
    np.testing.assert_array_equal([episode.observations[-1] for episode in episodes], expected.observations[stops])
    assert not any(episode.terminated for episode in episodes)
    assert not UMAZE.is_complete(episodes[-1])


def test_metaworld_demonstrations_succeed_on_layouts_not_used_for_scoring():
    task = get_task("metaworld/door-open")
    dataset = DataRequest.of(task).load()
    assert (dataset.info.episodes, dataset.info.successful_episodes, dataset.info.source) == (50, 50, "bundled")
    assert dataset.info.recipe["expert_success_rate"] > 0.8
    assert np.abs(dataset.actions).max() == 1
    with pytest.raises(DataError, match="no rewards offline"):
        _ = dataset.rewards

    simulator = task.create_simulator()

    def get_initial_states(stream, count):
        return {simulator.reset(seed).astype(np.float32).tobytes() for seed in make_episode_seeds(stream, 0, count)}

    data_states = get_initial_states(SeedStream.DATA, 60)
    initial_observations = dataset.observations[dataset.observation_rows[dataset.starts]]
    assert {observation.tobytes() for observation in initial_observations} <= data_states
    assert not data_states & get_initial_states(SeedStream.SCORE, 50)


def test_scripted_expert_does_not_modify_observations():
    task = get_task("metaworld/door-open")  # MetaWorld's expert for this task writes to its argument
    observations = np.ones((1, task.observation_size), np.float64)
    make_scripted_expert(task)(observations)
    assert (observations == 1).all()


def test_expert_below_minimum_success_rate_is_rejected(monkeypatch):
    monkeypatch.setattr(bundled, "make_scripted_expert", lambda task: lambda _: np.zeros((task.environment_count, 4)))
    with pytest.raises(DataError, match="succeeded in 0 of 4 episodes"):
        bundled.generate_expert_demonstrations(replace(get_task("metaworld/push"), horizon=5), count=2)


def test_bundled_dataset_is_deterministic(tmp_path, monkeypatch):
    expected_info = data_info("probe/point")
    monkeypatch.setenv("SPARSEBENCH_CACHE", str(tmp_path))
    assert data_info("probe/point") == expected_info


@pytest.mark.parametrize(("robot", "min_return"), [("hopper", 3000), ("walker2d", 4000), ("halfcheetah", 6000)])
def test_medium_policy_has_about_half_of_expert_return(robot, min_return):
    task = get_task(f"control/{robot}")
    medium_return, _ = evaluate_policy_file(ROOT / f"policies/{robot}-medium.safetensors", task)
    expert_return, _ = evaluate_policy_file(ROOT / f"policies/{robot}-expert.safetensors", task)
    assert expert_return >= min_return
    assert 0.3 < medium_return / expert_return < 0.7


@pytest.mark.parametrize(
    "task_name", ["adroit/door-expert", "control/humanoid", "control/humanoidstandup", "control/pendulum"]
)
def test_expert_policy_succeeds(task_name):
    task = get_task(task_name)
    (path,) = bundled.get_behaviour_policies(task)
    _, success_rate = evaluate_policy_file(path, task)
    assert success_rate >= 0.8


def test_medium_expert_data_extends_medium_data_with_equally_many_expert_steps(monkeypatch):
    monkeypatch.setattr(mujoco, "STEPS_PER_POLICY", 3000)

    def generate_returns(task_name):
        episodes, _ = bundled.generate_policy_episodes(get_task(task_name))
        return [episode.rewards.sum() for episode in episodes]

    medium_returns = generate_returns("mujoco/halfcheetah-medium")
    mixture_returns = generate_returns("mujoco/halfcheetah-medium-expert")
    assert len(mixture_returns) == 6
    assert mixture_returns[:3] == medium_returns
    assert np.mean(mixture_returns[3:]) > np.mean(medium_returns)
