"""The rollouts that on-policy methods receive."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import HOPPER, PROBE

from sparsebench.contract.method import Rollout
from sparsebench.data.controllers import make_scripted_expert
from sparsebench.data.loading import load_random_failures
from sparsebench.tasks import get_task
from sparsebench.tasks.collector import CollectorState, RolloutCollector
from sparsebench.tasks.rollout import run_episodes


def make_collector(task, reward="sparse", count=3):
    return RolloutCollector(task, reward, 0, CollectorState.create(task, count))


def collect_rollout(collector, steps, scale=1.0):
    """Collect with pseudo-random actions that depend only on the observation."""

    def explore(observations, _):
        return scale * np.sin(1000 * observations[:, :1] + np.arange(collector.task.action_size))

    return Rollout(*collector.collect(explore, steps))


def test_transitions_stay_within_episodes_and_time_limit_is_not_termination():
    rollout = collect_rollout(make_collector(replace(get_task(PROBE), horizon=6)), 200, scale=1.5)
    displacements = rollout.next_observations - rollout.observations
    np.testing.assert_allclose(displacements, 0.2 * rollout.actions.clip(-1, 1), atol=1e-6)
    assert np.abs(rollout.actions).max() > 1  # the rollout stores unclipped actions
    np.testing.assert_array_equal(rollout.terminated, np.abs(rollout.next_observations).max(axis=-1) > 1)
    goal_distances = np.linalg.norm(rollout.next_observations - [0.3, -0.2], axis=-1)
    np.testing.assert_array_equal(rollout.rewards, goal_distances <= 0.3)
    is_continued = (rollout.next_observations[:-1] == rollout.observations[1:]).all(axis=-1)
    np.testing.assert_array_equal(is_continued, rollout.ended[:-1] == 0)
    for row in range(3):
        last_steps = np.flatnonzero(rollout.ended[:, row])
        lengths = np.diff(last_steps, prepend=-1)
        assert all((lengths == 6) | (rollout.terminated[last_steps, row] == 1))
    assert 0 < rollout.terminated.sum() < rollout.ended.sum()
    initial_observations = [*rollout.observations[0], *rollout.observations[1:][~is_continued]]
    assert len(set(map(tuple, initial_observations))) == len(initial_observations)


@pytest.mark.parametrize(
    "task_name", [PROBE, HOPPER, "control/halfcheetah", "maze2d/umaze", "adroit/door-expert", "metaworld/reach"]
)
def test_restored_collector_continues_exactly(task_name):
    task = replace(get_task(task_name), horizon=25)
    if task.requires_dataset:
        task = replace(task, threshold=8.0)
    expected_rollout = collect_rollout(make_collector(task, count=2), 60)
    collector = make_collector(task, count=2)
    first_rollout = collect_rollout(collector, 37)
    second_rollout = collect_rollout(RolloutCollector(task, "sparse", 0, collector.get_state()), 23)
    for expected, first, second in zip(expected_rollout, first_rollout, second_rollout, strict=True):
        np.testing.assert_array_equal(np.concatenate([first, second]), expected)


def test_sparse_mujoco_online_reward_follows_running_return():
    task = replace(get_task(HOPPER), threshold=8.0)
    sparse_rollout = collect_rollout(make_collector(task, "sparse", count=1), 100, scale=0.5)
    dense_rollout = collect_rollout(make_collector(task, "dense", count=1), 100, scale=0.5)
    episode_rewards = np.split(dense_rollout.rewards[:, 0], np.flatnonzero(dense_rollout.ended) + 1)
    assert len(episode_rewards) > 1
    expected_rewards = np.concatenate([np.cumsum(rewards) > 8 for rewards in episode_rewards])
    np.testing.assert_array_equal(sparse_rollout.rewards[:, 0], expected_rewards)
    assert 0 < sparse_rollout.rewards.mean() < 1


@pytest.mark.parametrize("task_name", [PROBE, "control/pendulum"])
def test_random_failures_have_uniform_actions_and_no_reward(task_name):
    failures = load_random_failures(get_task(task_name))
    assert failures.failed.all()
    assert not failures.rewards.any()
    assert 10_000 <= failures.info.steps < 10_200
    assert failures.actions.std() == pytest.approx(3**-0.5, rel=0.03)


def test_metaworld_success_ends_evaluation_episode_but_not_training_episode():
    task = get_task("metaworld/reach")
    expert = make_scripted_expert(task)
    rollout = Rollout(*make_collector(task, count=1).collect(lambda observations, _: expert(observations), 120))
    assert rollout.rewards.sum() > 20
    assert not rollout.ended.any()
    (episode,) = run_episodes(task, expert, [0])
    assert np.flatnonzero(episode.success).tolist() == [len(episode) - 1]


def test_withheld_rewards_are_a_random_fraction_of_the_dense_ones_for_any_rollout_length():
    task = get_task("withheld/pendulum")

    def collect_rewards(reward, rollout_steps):
        collector = RolloutCollector(task, reward, 0, CollectorState.create(task, 4))
        rollouts = [collector.collect(lambda *_: np.zeros((4, 1)), rollout_steps) for _ in range(1200 // rollout_steps)]
        return np.concatenate([rollout[2] for rollout in rollouts])

    rewards, dense_rewards = collect_rewards("sparse", 1200), collect_rewards("dense", 1200)
    is_given = rewards != 0
    np.testing.assert_array_equal(rewards[is_given], dense_rewards[is_given])
    assert is_given.mean() == pytest.approx(task.reward_probability, rel=0.25)
    assert (is_given[:200] != is_given[200:400]).any()
    np.testing.assert_array_equal(collect_rewards("sparse", 75), rewards)


def test_withheld_task_has_the_failures_of_its_milestone_task():
    withheld, milestones = (load_random_failures(get_task(f"{suite}/pendulum")) for suite in ("withheld", "control"))
    np.testing.assert_array_equal(withheld.observations, milestones.observations)
    assert withheld.failed.all()
