"""Episode seeds, and episodes in parallel simulators."""

import numpy as np
import pytest
from helpers import PROBE

from sparsebench import SparsebenchError
from sparsebench.tasks import get_task
from sparsebench.tasks.rollout import SeedStream, make_episode_seeds, run_episodes


def test_episode_seeds_are_unique_across_runs_and_streams():
    episode_seeds = []
    for stream in SeedStream:
        for run_seed in range(5):
            episode_seeds += make_episode_seeds(stream, run_seed, 100)
    assert len(set(episode_seeds)) == len(episode_seeds)


def test_shorter_seed_list_is_prefix_of_longer_list():
    assert make_episode_seeds(SeedStream.SCORE, 3, 50)[:10] == make_episode_seeds(SeedStream.SCORE, 3, 10)


def test_parallel_episodes_equal_sequential_episodes():
    task = get_task(PROBE)
    batch_sizes = []

    def move_outwards(observations):
        batch_sizes.append(len(observations))
        return observations

    episodes = list(run_episodes(task, move_outwards, list(range(40))))
    assert len(batch_sizes) < sum(map(len, episodes)) / 5
    assert len({len(episode) for episode in episodes}) > 3
    for seed, episode in enumerate(episodes):
        (expected,) = run_episodes(task, move_outwards, [seed])
        np.testing.assert_array_equal(episode.observations, expected.observations)
        np.testing.assert_allclose(np.diff(episode.observations, axis=0), 0.1 * episode.actions, atol=1e-6)


@pytest.mark.parametrize(("actions", "message"), [(np.full((16, 2), np.nan), "not finite"), (np.zeros(2), "shape")])
def test_invalid_actions_are_rejected(actions, message):
    with pytest.raises(SparsebenchError, match=message):
        list(run_episodes(get_task(PROBE), lambda _: actions, [0]))
