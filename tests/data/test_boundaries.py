"""Episode boundaries from end flags, next observations and the horizon."""

from dataclasses import replace

import numpy as np
import pytest
from data.layouts import (
    HORIZON,
    TASK,
    assert_rejected,
    assert_same_episodes,
    make_episode,
    make_episodes,
    omit_keys,
    read_episodes,
    remove_last_observations,
    to_autoreset_arrays,
    to_d3rlpy1_arrays,
    to_d4rl_arrays,
    to_qlearning_arrays,
    write_minari_dataset,
)
from helpers import HOPPER, make_flat_arrays, save_arrays

from sparsebench import data_info
from sparsebench.data import boundaries
from sparsebench.data.loading import DataRequest
from sparsebench.tasks.custom import CustomTask, CustomTaskConfig
from sparsebench.tasks.environments import import_gymnasium

EPISODES = make_episodes([30, 12, 30, 7, 30])  # the last rows are 29, 41, 71, 78 and 108
ARRAYS = to_d4rl_arrays(EPISODES)
ROWS = np.arange(109)
IS_END = ARRAYS["terminals"] | ARRAYS["timeouts"]
UNFLAGGED_ARRAYS = omit_keys(ARRAYS, "terminals", "timeouts", "next_observations")


@pytest.mark.parametrize(
    "flags",
    [
        {"terminal": ARRAYS["terminals"], "timeout": ARRAYS["timeouts"]},
        {"done": IS_END, "infos/TimeLimit.truncated": ARRAYS["timeouts"]},
        {"dones": IS_END},
        {"dones": IS_END, "timeouts": np.zeros(109)},
        {"not_dones": ~ARRAYS["terminals"], "timeouts": ARRAYS["timeouts"]},
        {"terminals": IS_END, "masks": ~ARRAYS["terminals"]},
        {"terminals": ARRAYS["terminals"], "timeouts": np.zeros(109), "episode_terminals": IS_END},
        {"terminals": ARRAYS["terminals"]},
    ],
    ids="+".join,
)
def test_flag_conventions_give_same_episodes(flags):
    assert_same_episodes(read_episodes(UNFLAGGED_ARRAYS | flags), remove_last_observations(EPISODES))


def test_next_observations_alone_delimit_full_length_episodes(monkeypatch):
    monkeypatch.setattr(boundaries, "CHUNK_SIZE", 20)  # some boundaries are at the end of a chunk
    episodes = make_episodes([30] * 4)
    assert_same_episodes(read_episodes(omit_keys(to_d4rl_arrays(episodes), "terminals", "timeouts")), episodes)


def test_rounding_in_next_observations_is_not_a_boundary():
    arrays = ARRAYS | {"next_observations": np.nextafter(ARRAYS["next_observations"], np.float32(9))}
    assert len(read_episodes(arrays)) == 5


def test_qlearning_export_keeps_no_observation_from_after_a_reset():
    episodes = read_episodes(to_qlearning_arrays(EPISODES))
    assert [len(episode) for episode in episodes] == [29, 12, 29, 7, 29]
    assert [episode.has_last_observation for episode in episodes] == [True, False, True, False, True]
    assert all(map(TASK.is_complete, episodes))


def test_qlearning_export_keeps_no_observation_after_terminal_on_last_row():
    episodes = read_episodes(to_qlearning_arrays(make_episodes([30, 12, -1])))
    assert [episode.has_last_observation for episode in episodes] == [True, False]


def test_interleaved_rows_are_rejected_even_if_episodes_end_in_same_state():
    episodes = make_episodes([30] * 4)
    for episode in episodes:
        episode.observations[20:] = 0
    order = np.arange(120).reshape(4, 30).T.ravel()
    arrays = {key: array[order] for key, array in to_d4rl_arrays(episodes).items()}
    assert_rejected(arrays, r"next_observations at row 0 differs.*\(steps, environments, ...\)")


def test_trajectory_split_at_goals_keeps_last_observations():
    trajectory = make_episode(np.random.default_rng(0), 3000, "interrupted")
    episodes = read_episodes(to_d4rl_arrays([trajectory]) | {"timeouts": np.arange(3000) % 25 == 24})
    assert [episode.has_last_observation for episode in episodes] == [True] * 120


def test_terminal_flag_repeated_until_timeout_is_one_episode():
    episodes = make_episodes([30] * 3)
    arrays = to_d4rl_arrays(episodes) | {"terminals": np.isin(np.arange(90), range(50, 60))}
    episodes[1] = replace(episodes[1], terminated=True, truncated=False)
    assert_same_episodes(read_episodes(arrays), episodes)
    assert_same_episodes(read_episodes(omit_keys(arrays, "next_observations")), remove_last_observations(episodes))


def test_d3rlpy_double_terminal_flag_is_one_episode():
    assert_same_episodes(read_episodes(to_d3rlpy1_arrays(EPISODES)), remove_last_observations(EPISODES))


def test_episode_may_outlast_horizon_if_flags_say_so():
    episodes = make_episodes([45, 100, 31])
    arrays = omit_keys(to_d4rl_arrays(episodes), "next_observations")
    assert_same_episodes(read_episodes(arrays), remove_last_observations(episodes))


def test_autoreset_rows_of_gymnasium_vector_environment_are_removed():
    envs = import_gymnasium("Pendulum-v1").make_vec("Pendulum-v1", 2)
    observations, _ = envs.reset(seed=0)
    rows = []
    for actions in np.random.default_rng(0).uniform(-2, 2, (450, 2, 1)):
        next_observations, rewards, terminated, truncated, _ = envs.step(actions)
        rows.append((observations, actions, rewards, terminated, truncated))
        observations = next_observations
    keys = "observations", "actions", "rewards", "terminations", "truncations"
    episodes = read_episodes(dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True)), "control/pendulum")
    assert [(len(episode), episode.truncated) for episode in episodes] == [(200, True), (200, True), (48, False)] * 2
    assert max(np.abs(np.diff(episode.observations[:, :2], axis=0)).max() for episode in episodes) <= 0.4


def test_autoreset_rows_after_terminal_states_are_removed():
    episodes = make_episodes([9, 12, 7])
    assert_same_episodes(read_episodes(to_autoreset_arrays(episodes)), episodes)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (ARRAYS | {"timeouts": np.isin(ROWS, [29, 108])}, "next_observations at row 71 differs"),
        (ARRAYS | {"terminals": ROWS == 41}, "next_observations at row 78 differs"),
        ({key: array[::-1] for key, array in ARRAYS.items()}, "next_observations at row 1 differs"),
        (ARRAYS | {"terminations": ROWS == 41}, "terminals and terminations differ at row 78"),
        (ARRAYS | {"truncations": ROWS == 29}, "timeouts and truncations differ at row 71"),
        (
            ARRAYS | {"terminals": np.isin(ROWS, [35, 41, 78]), "episode_terminals": IS_END},
            "terminals is set at row 35, but episode_terminals ends no episode there",
        ),
        (ARRAYS | {"terminals": np.isin(ROWS, [5, 6, 41, 78])}, "terminals is set at row 5 and the following row"),
        (ARRAYS | {"terminals": np.isin(ROWS, [5, 41, 78])}, "terminals is set at row 5, but timeouts at row 29"),
        (UNFLAGGED_ARRAYS | {"timeouts": ROWS >= 29}, "timeouts is set at row 29 and the following rows"),
        (
            UNFLAGGED_ARRAYS | {"terminals": ARRAYS["terminals"], "timeouts": ROWS == 71},
            "timeouts is not set at row 29, but the episode reaches the horizon",
        ),
        (UNFLAGGED_ARRAYS | {"dones": ROWS % 20 == 19}, "dones ends many episodes after exactly 20 steps"),
    ],
)
def test_conflicting_evidence_is_rejected_with_field_and_row(arrays, message):
    assert_rejected(arrays, message)


def test_unflagged_episodes_shorter_than_horizon_are_not_split_by_counting():
    arrays = omit_keys(to_d4rl_arrays(make_episodes([-29] * 10)), "timeouts", "next_observations")
    assert_rejected(arrays, "no flag ends an episode in the 290 rows from row 0, but the horizon is 30")


@pytest.mark.parametrize(
    ("lengths", "time_limit", "expected"),
    [
        ([30, -10, 30, -4], None, [True, False, True, False]),
        ([5, 8, 9, -4], None, [True, True, True, False]),
        ([-10, -4], 30, [False, False]),
        ([-29, -29, -4], None, [True, True, False]),  # one row fewer than the horizon, as in d3rlpy's files
        ([-20, -20, -4], None, [True, True, False]),  # the collector's own time limit
        ([-20, -4], 20, [True, False]),
        ([-20, -7, -4], None, [True, True, True]),  # the environment truncates its own episodes
    ],
)
def test_interrupted_episode_is_not_a_failure(lengths, time_limit, expected):
    episodes = [replace(episode, rewards=np.zeros(len(episode))) for episode in make_episodes(lengths)]
    path = write_minari_dataset(episodes, id=TASK.environment, max_episode_steps=time_limit)
    assert DataRequest.of(TASK, dataset=path).load().failed.tolist() == expected


def make_pendulum_arrays(lengths):
    arrays = make_flat_arrays("control/pendulum", lengths, successful=(), terminated=())
    return arrays | {"rewards": np.full(sum(lengths), -5.0)}


def test_interrupted_episode_is_not_a_success_by_its_short_return():
    task = CustomTask.of("mine/task", CustomTaskConfig("Pendulum-v1", "return > -200"))
    for lengths in [200, 10, 200, 3], [20, 10, 3]:
        info = DataRequest.of(task, dataset=save_arrays(make_pendulum_arrays(lengths))).load_info()
        assert (info.successful_episodes, info.failed_episodes) == (0, lengths.count(200))
    assert_rejected(make_pendulum_arrays([HORIZON] * 3), "time limit is 30 steps.* horizon = 30", task)


def test_interrupted_episode_does_not_lower_return_threshold():
    arrays = make_flat_arrays(HOPPER, [10, 20, 30, 1], terminated=(0, 1, 2)) | {"rewards": np.ones(61)}
    assert data_info(HOPPER, dataset=save_arrays(arrays)).protocol["threshold"] == 25
