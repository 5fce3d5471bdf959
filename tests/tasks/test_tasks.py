"""The protocols of the built-in tasks, checked against the simulators' state and D4RL's published references."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, load_arrays, make_flat_arrays

from sparsebench import DataError, data_info
from sparsebench.contract.data import Episode, RawDataset
from sparsebench.data.controllers import WaypointController
from sparsebench.data.policy_file import load_policy_file
from sparsebench.tasks import get_task, list_tasks
from sparsebench.tasks.adroit import REFERENCE_RETURNS, compute_success_flags
from sparsebench.tasks.control import count_new_milestones
from sparsebench.tasks.rollout import evaluate_policy, run_episodes

# The dense return and the sum of the last observation after 20 constant actions, under MuJoCo 3.17.0. The MuJoCo
# version is part of a run's identity. If any other change alters one of these values, increment the task's version.
PINNED_EPISODES = {
    "adroit/pen-human": (406.78436, 8.3435),
    "adroit/door-human": (-5.77932, 11.6024),
    "adroit/hammer-human": (-26.91821, 11.5481),
    "adroit/relocate-human": (-1.03104, 9.4304),
    "mujoco/hopper-medium": (14.82329, 0.1298),
    "mujoco/walker2d-medium": (15.20255, -10.7240),
    "mujoco/halfcheetah-medium": (-1.50663, 0.0610),
    "maze2d/umaze": (1.09919, 2.4788),
    "maze2d/medium": (0.03238, 1.4788),
    "maze2d/large": (0.00182, 0.4788),
    "metaworld/reach": (0.0, 7.8483),
    "probe/point": (0.0, 1.7599),
}


def make_constant_policy(task):
    return lambda _: np.tile(0.3 * np.cos(np.arange(task.action_size)), (task.environment_count, 1))


def make_random_policy(task):
    rng = np.random.default_rng(0)
    return lambda _: rng.uniform(-1, 1, (task.environment_count, task.action_size))


def make_episode(rewards, **flags):
    return Episode(np.zeros((len(rewards) + 1, 1)), np.zeros((len(rewards), 1)), np.array(rewards, float), **flags)


def make_episode_from_feature(values):
    """Return an episode whose observations have the single feature `values`."""
    step_count = len(values) - 1
    return Episode(np.array(values)[:, None], np.zeros((step_count, 1)), np.zeros(step_count))


@pytest.mark.parametrize("task_name", PINNED_EPISODES)
def test_constant_actions_give_pinned_episode(task_name):
    task = get_task(task_name)
    (episode,) = run_episodes(task, make_constant_policy(task), [7], horizon=20)
    actual = (task.dense_rewards(episode).sum(), episode.observations[-1].sum())
    assert actual == pytest.approx(PINNED_EPISODES[task_name], abs=2e-3)


def test_seed_determines_initial_state_across_processes_and_resets():
    task_names = ["adroit/door-human", "mujoco/hopper-medium", "maze2d/umaze", "metaworld/push", "probe/point"]
    script = (
        "import json; from sparsebench.tasks import get_task;"
        f"print(json.dumps([get_task(name).create_simulator().reset(1).tolist() for name in {task_names}]))"
    )
    expected_observations = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    for task_name, expected in zip(task_names, expected_observations, strict=True):
        task = get_task(task_name)
        simulator = task.create_simulator()
        assert simulator.reset(2).tolist() != expected, task_name
        simulator.step(np.ones(task.action_size))
        assert simulator.reset(1).tolist() == expected, task_name


@pytest.mark.parametrize("skill", ["door", "hammer", "relocate"])
def test_adroit_random_policy_matches_d4rl_random_return(skill):
    """With Gymnasium's sign of the distance term, these returns are 7 to 12 higher."""
    task = replace(get_task(f"adroit/{skill}-expert"), version=0)
    _, returns, _ = evaluate_policy(task, make_random_policy(task), list(range(8)))
    assert np.mean(returns) == pytest.approx(REFERENCE_RETURNS[skill][0], abs=3)


def test_adroit_score_is_normalised_and_not_clipped():
    task = get_task("adroit/door-cloned")
    scores = [task.score(make_episode([dense_return])) for dense_return in (-56.512833, 2880.569309, 5817.651451)]
    assert scores == pytest.approx([0, 100, 200], abs=1e-4)


def test_pen_has_100_steps_and_no_reward_after_drop():
    task = get_task("adroit/pen-expert")
    episodes = list(run_episodes(task, make_random_policy(task), list(range(8))))
    assert {len(episode) for episode in episodes} == {100}
    is_dropped = np.concatenate([episode.observations[:-1, 26] < 0.075 for episode in episodes])
    rewards = np.concatenate([episode.rewards for episode in episodes])
    assert is_dropped.any()
    assert not rewards[is_dropped].any()
    assert rewards[~is_dropped].all()


def set_door_goal_error(env, error):
    env.data.qpos[env.door_hinge_addrs] = 1.5 - 0.3 * error


def set_hammer_goal_error(env, error):
    env.data.qpos[26] = 0.09 - 0.02 * error  # the nail's joint


def set_relocate_goal_error(env, error):
    env.model.site_pos[env.target_obj_site_id] = env.data.xpos[env.obj_body_id] + [0, 0, 0.2 * error]


def set_pen_orientation_error(env, error):
    import mujoco

    orientation = env.data.xquat[env.obj_body_id].copy()
    mujoco.mju_quatIntegrate(orientation, np.array([1.0, 0, 0]), 0.6 * error)
    env.model.body_quat[env.target_obj_body_id] = orientation


def set_pen_position_error(env, error):
    set_pen_orientation_error(env, 0)
    env.data.qpos[-6] += 0.15 * error  # one of the pen's slide joints


@pytest.mark.parametrize(
    ("skill", "set_goal_error"),
    [
        ("door", set_door_goal_error),
        ("hammer", set_hammer_goal_error),
        ("relocate", set_relocate_goal_error),
        ("pen", set_pen_orientation_error),
        ("pen", set_pen_position_error),
    ],
)
def test_adroit_success_flags_from_observations_match_simulator(skill, set_goal_error):
    """The goal error increases from 0 to 1, and crosses the success threshold at about 0.5."""
    task = get_task(f"adroit/{skill}-expert")
    simulator = task.create_simulator()
    results = []
    for error in np.linspace(0, 1, 20):
        simulator.reset(0)
        set_goal_error(simulator.env, error)
        results.append(simulator.step(np.zeros(task.action_size)))
    expected_flags = [result.success for result in results]
    assert set(expected_flags) == {True, False}
    observations = np.array([result.observation for result in results])
    assert compute_success_flags(skill, observations).tolist() == expected_flags


@pytest.mark.parametrize(
    ("skill", "published_return"), [("door", 3022), ("hammer", 16311), ("relocate", 4340), ("pen", 3473)]
)
def test_public_adroit_expert_matches_published_return(public_data, skill, published_return):
    task = get_task(f"adroit/{skill}-expert")
    seeds = list(range(64 if skill == "pen" else 8))  # the standard deviation of the pen's returns is half their mean
    policy = load_policy_file(public_data / f"policies/{skill}-expert.npz", task, None)
    _, returns, _ = evaluate_policy(task, policy, seeds)
    assert np.mean(returns) == pytest.approx(published_return, rel=0.25)


@pytest.mark.parametrize(("skill", "threshold"), [("pen", 20), ("door", 25), ("hammer", 25), ("relocate", 25)])
def test_adroit_success_needs_more_goal_steps_than_d4rl_threshold(skill, threshold):
    task = get_task(f"adroit/{skill}-human")
    for goal_step_count in threshold, threshold + 1:
        flags = np.isin(np.arange(60), 2 * np.arange(goal_step_count))  # they need not be consecutive
        episode = make_episode([-5] * 60, success=flags)
        assert task.is_success(episode) == (goal_step_count > threshold)
        assert task.sparse_rewards(episode).tolist() == flags.tolist()


def test_door_human_has_six_successes_by_d4rl_rule(door_human_directory):
    assert data_info("adroit/door-human").successful_episodes == 6


def test_one_successful_step_makes_metaworld_episode_successful():
    assert get_task("metaworld/push").score(make_episode([-5, -5, -5], success=np.array([False, True, False]))) == 100


def test_metaworld_data_without_flags_is_labelled_by_binary_rewards():
    dataset = load_arrays(make_flat_arrays("metaworld/push", successful=(2,)), "metaworld/push")
    assert dataset.successful.tolist() == [False, False, True, False]


@pytest.mark.parametrize("reward", [0, 3.5])
def test_metaworld_data_without_flags_or_binary_rewards_is_refused(reward):
    arrays = make_flat_arrays("metaworld/push")
    arrays["rewards"][:] = reward
    with pytest.raises(DataError, match="no infos/success"):
        load_arrays(arrays, "metaworld/push")
    assert load_arrays(arrays | {"infos/success": arrays["timeouts"]}, "metaworld/push").info.successful_episodes == 2


def test_sparse_mujoco_rewards_returns_above_75th_percentile():
    complete_episodes = [make_episode([total / 4] * 4, truncated=True) for total in (4, 8, 12, 16, 20)]
    incomplete_episode = make_episode([1])
    task = get_task("mujoco/hopper-medium").fit(RawDataset([*complete_episodes, incomplete_episode]))
    assert task.threshold == 16  # the incomplete episode is ignored
    assert task.sparse_rewards(complete_episodes[4]).tolist() == [0, 0, 0, 1]
    assert task.sparse_rewards(make_episode([10, 10, 10])).tolist() == [0, 1, 1]
    assert [task.score(episode) for episode in complete_episodes] == [0, 0, 0, 0, 100]
    assert task.score(make_episode([20, -10])) == 0  # success depends on the final return


@pytest.mark.parametrize(
    ("provenance", "version"), [({"origin": "d4rl"}, "v2"), ({"environment": "Walker2d-v3"}, "v4"), ({}, "v5")]
)
def test_sparse_mujoco_uses_simulator_version_of_dataset(provenance, version):
    task = get_task("mujoco/walker2d-medium").fit(RawDataset([make_episode([1], terminated=True)], **provenance))
    assert task.environment == f"Walker2d-{version}"


@pytest.mark.parametrize(
    ("robot", "expected_masses"),
    [("hopper", [3.534, 3.927, 2.714, 5.089]), ("walker2d", [3.534, 3.927, 2.714, 2.941, 3.927, 2.714, 2.941])],
)
def test_d4rl_file_is_scored_with_mujoco_py_masses(robot, expected_masses):
    task = get_task(f"mujoco/{robot}-medium")
    fitted_task = task.fit(RawDataset([make_episode([1], terminated=True)], origin="d4rl"))
    model = replace(task, **fitted_task.get_protocol()).create_simulator().env.model
    assert model.body_mass[1:] == pytest.approx(expected_masses, abs=1e-3)
    assert model.body_inertia[1, 0] == pytest.approx(3.534 * (3 * 0.05**2 + 0.45**2) / 12, rel=1e-3)
    assert task.create_simulator().env.model.body_mass[1] == pytest.approx(3.665, abs=1e-3)


@pytest.mark.parametrize(
    ("source", "name", "environment", "is_outdated"),
    [
        ("official", "hopper_medium-v2.hdf5", "Hopper-v4", True),
        ("custom", "hopper_medium-v2.hdf5", "Hopper-v4", True),
        ("official", "hopper_medium-v2.hdf5", "Hopper-v2", False),
        ("custom", "minari/hopper-v0", "Hopper-v4", False),
        ("custom", "mine.npz", "Hopper-v5", False),
    ],
)
def test_run_on_d4rl_file_with_modern_masses_is_outdated(source, name, environment, is_outdated):
    task = get_task("mujoco/hopper-medium")
    protocol = task.get_protocol() | {"environment": environment}
    assert task.is_protocol_outdated(protocol, SimpleNamespace(source=source, name=name)) == is_outdated


def test_half_cheetah_prints_no_warning_and_mujoco_writes_no_log_file():
    script = """
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from sparsebench.tasks import get_task
for version in "v5", "v2":
    env = replace(get_task("mujoco/halfcheetah-medium"), environment=f"HalfCheetah-{version}").create_simulator().env
    assert abs(env.model.body_mass.sum() - 14) < 1e-9
env.data.qvel[:] = 1e20
env.step(env.action_space.low)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "deprecated" not in process.stdout + process.stderr
    assert "unstable" in process.stdout + process.stderr  # other warnings are still shown
    assert not list(Path().iterdir())


def test_fall_terminates_episode():
    task = get_task("mujoco/hopper-medium")
    (episode,) = run_episodes(task, make_random_policy(task), [0])
    assert (episode.terminated, episode.truncated) == (True, False)
    assert len(episode) < 1000


def test_horizon_truncates_episode():
    task = get_task("mujoco/halfcheetah-medium")
    (episode,) = run_episodes(task, make_random_policy(task), [0])
    assert (episode.terminated, episode.truncated) == (False, True)
    assert len(episode) == 1000


def test_metaworld_samples_new_goal_in_each_episode():
    task = get_task("metaworld/reach")
    episodes = run_episodes(task, make_constant_policy(task), list(range(60)), horizon=1)
    goals = {tuple(episode.observations[0, -3:]) for episode in episodes}
    assert len(goals) == 60  # more than the 50 layouts of MetaWorld's benchmark classes


def test_maze_step_matches_gymnasium():
    task = get_task("maze2d/umaze")
    (episode,) = run_episodes(task, WaypointController(task, np.random.default_rng(0), 0.5), [3], horizon=1000)
    env = task.create_simulator().env
    env.reset(seed=3, options={"reset_cell": np.array([1, 1])})
    for step, action in enumerate(episode.actions):
        observation, reward, *_ = env.step(action)
        assert episode.rewards[step] == reward
        assert np.array_equal(episode.observations[step + 1], np.float32([*observation["observation"], *env.goal]))
    assert episode.rewards.sum() > 5


def test_maze_simulator_deletes_its_model_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    get_task("maze2d/umaze").create_simulator()
    assert not list(tmp_path.glob("*.xml"))


def test_each_milestone_is_counted_once():
    assert count_new_milestones(np.array([-1.5, 0.9, 1.0, 0.2, 1.5, 3.1, 2.0])).tolist() == [0, 0, 1, 0, 0, 2, 0]


@pytest.mark.parametrize("robot", ["halfcheetah", "hopper", "humanoid", "walker2d"])
def test_distance_from_observations_matches_simulator(robot):
    task = replace(get_task(f"control/{robot}"), version=0)
    policy = load_policy_file(ROOT / f"policies/{robot}-expert.safetensors", task, None)
    (episode,) = run_episodes(task, policy, [0], horizon=300)
    simulator = task.create_simulator()
    simulator.reset(0)
    initial_position = simulator.env.data.qpos[0]
    for action in episode.actions:
        simulator.step(action)
    distance = simulator.env.data.qpos[0] - initial_position
    assert distance > task.metres
    assert replace(task, metres=0.01).sparse_rewards(episode).sum() / 100 == pytest.approx(distance, rel=0.03)


def test_standup_rewards_new_heights():
    episode = make_episode_from_feature([0.1, 0.29, 0.31, 0.2, 0.35, 0.41])
    assert get_task("control/humanoidstandup").sparse_rewards(episode).tolist() == [0, 1, 0, 0, 1]


def test_pendulum_rewards_angles_within_18_degrees():
    episode = make_episode_from_feature(np.cos(np.radians([0, 19, 17, -17, 180])))
    assert get_task("control/pendulum").sparse_rewards(episode).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("task_name", [name for name in list_tasks() if name.startswith("control/")])
def test_control_task_sizes_match_simulator_spaces(task_name):
    task = get_task(task_name)
    env = task.create_simulator().env
    assert env.observation_space.shape == (task.observation_size,)
    assert env.action_space.high == pytest.approx([task.action_limit] * task.action_size)
