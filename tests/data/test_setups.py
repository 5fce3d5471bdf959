"""Data from other wrappers, options, mazes or action units is converted exactly or rejected by name."""

from dataclasses import replace
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from data.layouts import (
    assert_rejected,
    assert_same_episodes,
    make_episodes,
    read_episodes,
    to_d4rl_arrays,
    to_replay_buffer_arrays,
    write_minari_dataset,
    write_robomimic,
)
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec
from helpers import make_flat_arrays, save_arrays

from sparsebench.contract.data import Episode
from sparsebench.data.minari_format import write_minari
from sparsebench.tasks import get_task
from sparsebench.tasks.custom import CustomTask, CustomTaskConfig
from sparsebench.tasks.environments import import_gymnasium
from sparsebench.tasks.rollout import run_episodes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari warns about missing authors and links

PENDULUM = "control/pendulum"
UMAZE = "maze2d/umaze"
UMAZE_WITH_GOAL = [[1] * 5, [1, "g", 0, 0, 1], [1, 1, 1, 0, 1], [1, 0, 0, 0, 1], [1] * 5]
OPEN_MAZE = [[1] * 5, *[[1, 0, 0, 0, 1]] * 3, [1] * 5]
EPISODES = make_episodes([30] * 20)
ARRAYS = to_d4rl_arrays(EPISODES)


@pytest.fixture(autouse=True)
def set_minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def make_env(environment="Pendulum-v1", **options):
    return import_gymnasium(environment).make(environment, **options)


def make_custom_task(environment="Pendulum-v1", **fields):
    return CustomTask.of("mine/task", CustomTaskConfig(environment, "reward > -1", **fields))


def record_dataset(env, dataset_id="recorded-v0"):
    """Record 5 steps with Minari's `DataCollector`, and return the dataset's id."""
    with minari.DataCollector(env) as collector:
        collector.reset(seed=0)
        for _ in range(5):
            collector.step(np.full(env.action_space.shape, 0.1, np.float32))
        collector.create_dataset(dataset_id)
    return dataset_id


@pytest.mark.parametrize(
    ("wrapper", "options"),
    [
        (wrappers.RescaleAction, {"min_action": -1.0, "max_action": 1.0}),
        (wrappers.NormalizeObservation, {}),
        (wrappers.NormalizeReward, {}),
        (wrappers.ClipReward, {"min_reward": -1}),
        (wrappers.DelayObservation, {"delay": 1}),
        (wrappers.StickyAction, {"repeat_action_probability": 0.5}),
    ],
)
def test_transforming_wrapper_is_rejected(wrapper, options):
    dataset_id = record_dataset(wrapper(make_env(), **options))
    for task in PENDULUM, make_custom_task():
        assert_rejected(dataset_id, wrapper.__name__, task)


def test_passive_wrappers_and_options_are_accepted():
    env = make_env(render_mode="rgb_array", g=10, max_episode_steps=500)
    env = wrappers.FlattenObservation(wrappers.ClipAction(wrappers.RecordEpisodeStatistics(env)))
    expected_episodes = read_episodes(record_dataset(make_env(), "plain-v0"), PENDULUM)
    assert_same_episodes(read_episodes(record_dataset(env), PENDULUM), expected_episodes)


def test_custom_task_accepts_only_wrappers_that_its_id_registers(monkeypatch):
    wrapper_spec = wrappers.ClipReward.wrapper_spec(min_reward=-1, max_reward=None)
    entry_point = gymnasium.spec("Pendulum-v1").entry_point
    spec = EnvSpec("Clipped-v0", entry_point, max_episode_steps=200, additional_wrappers=(wrapper_spec,))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    task = make_custom_task(spec.id)
    assert read_episodes(record_dataset(make_env(spec.id), "same-v0"), task)
    assert read_episodes(record_dataset(wrappers.ClipReward(make_env(), -1), "wrapped-v0"), task)
    assert_rejected(
        record_dataset(wrappers.ClipReward(make_env(), -2), "other-v0"), 'ClipReward .*"min_reward": -2', task
    )
    assert_rejected(record_dataset(make_env(), "plain-v0"), "no transforming wrapper, .*ClipReward", task)


def test_options_must_equal_those_of_task():
    low_gravity_task = make_custom_task(options={"g": 5.0})
    dataset_id = record_dataset(make_env(g=5.0))
    assert read_episodes(dataset_id, low_gravity_task)
    assert_rejected(dataset_id, "g=5.0, but control/pendulum uses 10.0", PENDULUM)
    assert_rejected(dataset_id, "g=5.0, but mine/task uses 10.0", make_custom_task())
    assert_rejected(record_dataset(make_env(), "plain-v0"), "g=10.0, but mine/task uses 5.0", low_gravity_task)


def test_collected_dataset_stores_options_of_custom_task():
    task = make_custom_task(options={"g": 5.0})
    write_minari(Path("collected"), task, list(run_episodes(task, lambda rows: rows[:, :1], [0])), {})
    assert read_episodes("collected", task)
    assert_rejected("collected", "g=5.0", PENDULUM)


def test_robomimic_options_are_compared():
    episodes = read_episodes(make_flat_arrays(PENDULUM), PENDULUM)
    assert_rejected(write_robomimic(episodes, env_name="Pendulum-v1", g=5.0), "g=5.0", PENDULUM)


def test_unknown_environment_is_accepted_only_by_custom_task():
    path = write_minari_dataset(read_episodes(make_flat_arrays(PENDULUM), PENDULUM), id="HeavyPendulum-v0")
    assert read_episodes(path, make_custom_task())
    assert_rejected(path, "made for HeavyPendulum-v0", PENDULUM)


@pytest.mark.parametrize(
    ("task_name", "environment", "options", "message"),
    [
        ("control/hopper", "Hopper-v5", {"healthy_z_range": (0.7, np.inf), "width": 64, "reset_noise_scale": 0}, None),
        ("control/hopper", "Hopper-v4", {"ctrl_cost_weight": 1e-3}, None),
        ("control/hopper", "Hopper-v5", {"frame_skip": 8}, "frame_skip=8"),
        ("control/hopper", "Hopper-v5", {"terminate_when_unhealthy": False}, "terminate_when_unhealthy=false"),
        ("adroit/door-human", "AdroitHandDoorSparse-v1", {}, 'reward_type="sparse"'),
        (
            UMAZE,
            "PointMaze_UMaze-v3",
            {"continuing_task": True, "reset_target": True, "max_episode_steps": 10**6},
            None,
        ),
        (UMAZE, "PointMaze_UMazeDense-v3", {"maze_map": UMAZE_WITH_GOAL}, None),
        (UMAZE, "PointMaze_UMaze-v3", {"maze_map": OPEN_MAZE}, "maze_map"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_options_of_builtin_tasks(task_name, environment, options, message):
    dataset_id = record_dataset(make_env(environment, **options))
    if message:
        assert_rejected(dataset_id, message, task_name)
    else:
        assert read_episodes(dataset_id, task_name)


def test_flat_file_from_other_maze_is_rejected():
    task = get_task("maze2d/medium")
    arrays = to_d4rl_arrays(list(run_episodes(task, lambda rows: rows[:, 4:].clip(-1, 1), [0, 1, 2, 3], horizon=50)))
    assert read_episodes(arrays, task)
    assert_rejected(arrays, "walls of maze2d/umaze", UMAZE)


@pytest.mark.parametrize(
    "actions",
    [
        100 * ARRAYS["actions"],
        np.degrees(ARRAYS["actions"]),
        ARRAYS["actions"] * [1, 100],
        (4 * ARRAYS["actions"]).clip(-5, 5),
    ],
    ids=["percent", "degrees", "one dimension", "clipped to other bounds"],
)
def test_actions_in_larger_units_are_rejected(actions):
    assert_rejected(ARRAYS | {"actions": actions}, r"actions spans .* the bounds \[-2, 2\]")


@pytest.mark.parametrize("std", [0.5, 2, 5])
def test_unclipped_gaussian_actions_are_clipped(std):
    actions = np.random.default_rng(0).normal(0.5, std, (600, 2)).astype(np.float32)
    episodes = read_episodes(ARRAYS | {"actions": actions})
    np.testing.assert_array_equal(np.concatenate([episode.actions for episode in episodes]), actions.clip(-2, 2))


def test_unclipped_scripted_expert_is_accepted():
    """Its median action in one dimension is 13 times the bound."""
    from metaworld.policies import ENV_POLICY_MAP

    task = get_task("metaworld/handle-press")
    simulator, policy = task.create_simulator(), ENV_POLICY_MAP[task.environment]()
    observations, actions = [simulator.reset(0)], []
    for _ in range(task.horizon):
        actions.append(policy.get_action(observations[-1].copy()))
        observations.append(simulator.step(actions[-1]).observation)
    assert np.abs(actions).max() > 10
    assert read_episodes(to_d4rl_arrays([Episode(np.array(observations), np.array(actions), np.ones(500))]), task)


def test_actions_that_span_unit_range_need_stated_units():
    arrays = ARRAYS | {"actions": ARRAYS["actions"] / 2}
    assert_rejected(arrays, r"actions spans \[-1, 1\].*actions_are_scaled")
    assert_same_episodes(read_episodes(arrays | {"actions_are_scaled": True}), EPISODES)
    unscaled_episodes = [replace(episode, actions=episode.actions / 2) for episode in EPISODES]
    assert_same_episodes(read_episodes(save_arrays(arrays | {"actions_are_scaled": False})), unscaled_episodes)


def test_replay_buffer_with_small_actions_needs_stated_units():
    arrays = to_replay_buffer_arrays([EPISODES], capacity=700)
    assert_rejected(arrays | {"actions": arrays["actions"] / 2}, "actions fits both .*actions_are_scaled")


def test_minari_action_space_with_other_bounds_is_rejected():
    episodes = [replace(episode, actions=episode.actions / 4) for episode in EPISODES]
    assert_rejected(write_minari_dataset(episodes, action_limit=1), r"actions has the space \[-1, 1\]")
    assert read_episodes(write_minari_dataset(episodes, "wider", action_limit=10))
