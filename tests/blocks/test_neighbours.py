"""The table of nearest failed steps against brute-force search, and its cache."""

import numpy as np
import pytest
from helpers import HOPPER, load_arrays, make_flat_arrays

from sparsebench.blocks import neighbours
from sparsebench.blocks.neighbours import find_lower_return_neighbours, find_nearest_failures


def search_brute_force(dataset, query_steps):
    """Return the three failed steps nearest to each of `query_steps`."""
    observations = dataset.observations[dataset.observation_rows].astype(float)
    observations /= observations.std(axis=0) + 1e-3
    failed_steps = np.flatnonzero(dataset.failed[dataset.episode_of_step])
    distances = (np.square(observations[failed_steps] - observations[step]).sum(axis=1) for step in query_steps)
    return np.array([failed_steps[row.argsort()[:3]] for row in distances])


def test_search_is_exact_on_small_data_and_cached(monkeypatch):
    arrays = make_flat_arrays(lengths=[50] * 8, successful=(1, 4))
    for field in ("observations", "next_observations"):
        arrays[field] *= np.array([100, 0.1], np.float32)
    dataset = load_arrays(arrays)
    query_steps = np.flatnonzero(dataset.successful[dataset.episode_of_step])
    table = find_nearest_failures(dataset, 3)
    np.testing.assert_array_equal(table[query_steps], search_brute_force(dataset, query_steps))
    monkeypatch.delattr(neighbours, "_search_episodes")
    np.testing.assert_array_equal(find_nearest_failures(dataset, 3), table)


CORRUPTIONS = {
    "empty": lambda path, table: path.write_bytes(b""),
    "truncated": lambda path, table: path.write_bytes(path.read_bytes()[:-8]),
    "wrong shape": lambda path, table: np.save(path, table[:, :1]),
    "wrong dtype": lambda path, table: np.save(path, table.astype(np.int64)),
    "zeroed": lambda path, table: np.save(path, np.zeros_like(table)),  # step 0 is in a successful episode
    "negative index": lambda path, table: np.save(path, np.full_like(table, -1)),
    "index out of range": lambda path, table: np.save(path, table + len(table)),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_damaged_cache_entry_is_rebuilt(corruption, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSEBENCH_CACHE", str(tmp_path / "cache"))
    dataset = load_arrays(make_flat_arrays())
    expected = find_nearest_failures(dataset, 2).copy()
    (path,) = (tmp_path / "cache/neighbours").glob("*.npy")
    original_content = path.read_bytes()
    CORRUPTIONS[corruption](path, expected)
    np.testing.assert_array_equal(find_nearest_failures(dataset, 2), expected)
    assert path.read_bytes() == original_content


def test_duplicate_episodes_are_searched_once():
    arrays = make_flat_arrays(lengths=(6, 6), successful=(0,), terminated=())
    dataset = load_arrays({name: np.concatenate([array] * 3) for name, array in arrays.items()})
    neighbour_actions = dataset.actions[find_nearest_failures(dataset, 3)[:6], 0]
    assert [len(set(actions)) for actions in neighbour_actions] == [3] * 6


def test_lower_return_neighbours_match_brute_force():
    lengths = [30] * 7 + [9]
    arrays = make_flat_arrays(lengths=lengths, terminated=())
    arrays["timeouts"][-1] = False  # the last episode is incomplete, so its return is unknown
    goal_step_counts = [20, 19, 18, 10, 10, 1, 0, 0]
    arrays["rewards"] = np.concatenate(
        [np.arange(length) < count for length, count in zip(lengths, goal_step_counts, strict=True)]
    )
    dataset = load_arrays(arrays)
    observations = arrays["observations"].astype(float) / (arrays["observations"].std(axis=0) + 1e-3)
    returns = np.repeat(goal_step_counts, lengths)
    expected = []
    for step in range(180):
        candidates = np.linalg.norm(observations - observations[step], axis=1).argsort()[:10]
        matches = [other for other in candidates if other < 210 and 10 * returns[other] <= 9 * returns[step]]
        expected.append([*matches, step, step][:2])
    actual = find_lower_return_neighbours(dataset, 2)[:180]
    np.testing.assert_array_equal(actual, expected)
    assert 0 < np.mean(actual == np.arange(180)[:, None]) < 1


def test_copies_of_a_demonstration_do_not_hide_its_lower_return_neighbours():
    arrays = make_flat_arrays(lengths=(4, 4), successful=(0,), terminated=(0, 1))
    expected = find_lower_return_neighbours(load_arrays(arrays))[:4]
    assert (expected >= 4).all()
    copies = load_arrays({name: np.concatenate([array] * 12) for name, array in arrays.items()})
    np.testing.assert_array_equal(find_lower_return_neighbours(copies)[88:92], expected)


def test_approximate_search_recall(monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_EXACT_PAIRS", 0)
    rng = np.random.default_rng(0)
    arrays = make_flat_arrays(HOPPER, lengths=[500] + [1000] * 20, terminated=(0,))
    # A four-dimensional manifold, since the states of a gait also lie on a low-dimensional one.
    arrays["observations"] = np.sin(rng.normal(size=(20_500, 4)) @ rng.normal(0, 0.5, (4, 11)))
    del arrays["next_observations"]
    arrays["rewards"] = np.arange(20_500) < 500
    dataset = load_arrays(arrays, HOPPER)
    actual = find_nearest_failures(dataset)[:500, 0]
    assert np.mean(actual == search_brute_force(dataset, range(500))[:, 0]) >= 0.99
