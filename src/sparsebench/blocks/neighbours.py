"""Nearest-neighbour search, and cached tables of the neighbours of each successful step."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sparsebench.contract.data import Array, Dataset
from sparsebench.contract.method import Normaliser
from sparsebench.files import compute_digest, get_cache_directory, load_cache_entry

MAX_EXACT_PAIRS = 2e9  # exact search takes a few seconds for this many query-point pairs
MIN_INDEXED_POINTS = 10_000  # with fewer points, search is exact for any number of queries
PROBE_COUNT = 12  # inverted lists searched per query
CANDIDATE_COUNT = 10  # the nearest steps among which `find_lower_return_neighbours` selects
MIN_RETURN_GAP = 0.1  # as a fraction of the successful episode's return


def find_nearest_failures(dataset: Dataset, count: int = 1) -> Array:
    """Return the indices of the `count` failed steps nearest to each step of a successful episode, nearest first.

    Distance is Euclidean between standardised observations. The shape is (steps, count), and the rows of all other
    steps are 0. The table is computed once per dataset and cached.
    """
    is_failed = np.repeat(dataset.failed, dataset.lengths)
    return _load_table(
        dataset,
        f"failures-{count}",
        count,
        select_neighbours=lambda _: _search_episodes(dataset, dataset.failed, count),
        is_valid=lambda _, neighbours: is_failed[neighbours],
    )


def find_lower_return_neighbours(dataset: Dataset, count: int = 1) -> Array:
    """Return a table like that of `find_nearest_failures`, with neighbours from episodes of a lower return.

    The candidates are a step's `CANDIDATE_COUNT` nearest steps in the whole dataset. One qualifies if its episode is
    successful or failed, and has a return that is lower by `MIN_RETURN_GAP`. A row has the nearest `count` of those,
    padded with the step's own index. In a dataset without rewards, the return is 1 for a success and 0 for a failure.
    """
    returns = dataset.successful.astype(float) if dataset.step_rewards is None else dataset.returns
    step_returns = np.repeat(np.where(dataset.successful | dataset.failed, returns, np.nan), dataset.lengths)

    def has_lower_return(steps: Array, neighbours: Array) -> Array:
        gaps = step_returns[steps] - step_returns[neighbours]
        return np.asarray((gaps > 0) & (gaps >= MIN_RETURN_GAP * np.abs(step_returns[steps])))

    def select_neighbours(steps: Array) -> Array:
        candidates = _search_episodes(dataset, np.ones_like(dataset.failed), max(CANDIDATE_COUNT, count))
        qualifies = has_lower_return(steps, candidates)
        order = np.argsort(~qualifies, axis=1, kind="stable")[:, :count]
        return np.take_along_axis(np.where(qualifies, candidates, steps), order, axis=1)

    return _load_table(
        dataset,
        f"lower-return-{count}-{compute_digest(returns.data)[:12]}",  # the returns are sparse or dense
        count,
        select_neighbours,
        is_valid=lambda steps, neighbours: (neighbours == steps) | has_lower_return(steps, neighbours),
    )


def _load_table(
    dataset: Dataset,
    name: str,
    count: int,
    select_neighbours: Callable[[Array], Array],
    is_valid: Callable[[Array, Array], Array],
) -> Array:
    """Both functions take the indices of the successful steps as a column. `is_valid` detects a damaged cache entry."""
    steps = np.flatnonzero(np.repeat(dataset.successful, dataset.lengths))
    shape = len(dataset.actions), count

    def write_table(path: Path) -> None:
        table = np.zeros(shape, np.int32)
        table[steps] = select_neighbours(steps[:, None])
        np.save(path, table)

    def read_table(path: Path) -> Array:
        table = np.asarray(np.load(path, mmap_mode="r"))
        if table.shape != shape or table.dtype != np.int32:
            raise ValueError(f"{path} must hold int32 of shape {shape}; got {table.dtype} {table.shape}")
        if (table[steps] < 0).any() or not is_valid(steps[:, None], table[steps]).all():
            raise ValueError(f"{path} holds indices of steps that do not qualify")
        return table

    digest = compute_digest(dataset.info.checksum.encode(), Path(__file__).read_bytes())[:24]
    return load_cache_entry(get_cache_directory("neighbours") / f"{digest}-{name}.npy", write_table, read_table)


def _find_first_copies(dataset: Dataset) -> Array:
    """Return, for each step, its index in the first equal episode. Cloned data holds each demonstration many times."""
    first_start_by_digest: dict[str, int] = {}
    shifts = []
    for episode, (start, length) in enumerate(zip(dataset.starts, dataset.lengths, strict=True)):
        observations = dataset.observations[start + episode : start + episode + length]
        digest = compute_digest(
            observations.data,
            dataset.actions[start : start + length].data,
            dataset.failed[episode].tobytes(),
            dataset.successful[episode].tobytes(),
        )
        shifts.append(first_start_by_digest.setdefault(digest, start) - start)
    return np.arange(len(dataset.actions)) + np.repeat(shifts, dataset.lengths)


def _search_episodes(dataset: Dataset, episode_mask: Array, count: int) -> Array:
    """Return the `count` steps of the episodes in `episode_mask` nearest to each successful step. Copies count once."""
    first_copies = _find_first_copies(dataset)
    query_steps, query_indices = np.unique(
        first_copies[np.repeat(dataset.successful, dataset.lengths)], return_inverse=True
    )
    point_steps = np.unique(first_copies[np.repeat(episode_mask, dataset.lengths)])
    normalise: Any = Normaliser.of(dataset)  # annotated for JAX arrays, but also works on NumPy arrays
    queries, points = (
        normalise(dataset.observations[dataset.observation_rows[steps]]) for steps in (query_steps, point_steps)
    )
    return point_steps[find_nearest_neighbours(queries, points, count)][query_indices]


def find_nearest_neighbours(queries: Array, points: Array, count: int) -> Array:
    """Return the indices of each query's `count` nearest `points`. If fewer are found, the nearest is repeated."""
    import faiss

    if len(points) * len(queries) <= MAX_EXACT_PAIRS or len(points) < MIN_INDEXED_POINTS:
        _, indices = faiss.knn(queries, points, count)
    else:
        indices = IVFIndex(points).search(queries, count)
    return np.where(indices < 0, indices[:, :1], indices)


def _group_indices_by_label(labels: Array, label_count: int) -> list[Array]:
    """Return, for each label, the flat indices at which `labels` holds it."""
    order = np.argsort(labels.astype(np.uint16), axis=None, kind="stable")  # a radix sort
    return np.split(order, np.cumsum(np.bincount(labels.ravel(), minlength=label_count))[:-1])


@contextmanager
def _force_blas() -> Iterator[None]:
    """Set `distance_compute_blas_threshold` to 0 so that faiss uses BLAS for small query batches (4x faster)."""
    import faiss

    previous_threshold = faiss.cvar.distance_compute_blas_threshold
    faiss.cvar.distance_compute_blas_threshold = 0
    try:
        yield
    finally:
        faiss.cvar.distance_compute_blas_threshold = previous_threshold


class IVFIndex:
    """An inverted file index. Unlike faiss's own, it searches a list for all its queries in one matrix product."""

    def __init__(self, points: Array) -> None:
        import faiss

        kmeans: Any = faiss.Kmeans(points.shape[1], math.isqrt(len(points)), niter=8, max_points_per_centroid=48)
        kmeans.train(points)
        _, labels = kmeans.assign(points)
        clusters = _group_indices_by_label(labels, kmeans.k)
        self.points = points
        self.inverted_lists = [cluster for cluster in clusters if len(cluster)]
        self.centroids = kmeans.centroids[[len(cluster) > 0 for cluster in clusters]]

    @_force_blas()
    def search(self, queries: Array, count: int) -> Array:
        """Return the indices of each query's `count` approximate nearest points, padded with -1."""
        import faiss

        probe_count = min(PROBE_COUNT, len(self.centroids))
        _, probed_lists = faiss.knn(queries, self.centroids, probe_count)
        probes_by_list = _group_indices_by_label(probed_lists, len(self.centroids))
        heap = faiss.ResultHeap(len(queries), count)
        for point_indices, probe_indices in zip(self.inverted_lists, probes_by_list, strict=True):
            query_indices = probe_indices // probe_count
            if len(query_indices):
                match_count = min(count, len(point_indices))
                distances, matches = faiss.knn(queries[query_indices], self.points[point_indices], match_count)
                heap.add_result_subset(query_indices, distances, point_indices[matches])
        heap.finalize()
        return heap.I
