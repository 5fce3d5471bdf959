"""Labels a raw dataset by a task's rules, and stores it as the flat arrays that training samples from."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from sparsebench.contract.data import Array, DataInfo, Dataset, Episode, RawDataset, Reward, Source
from sparsebench.files import compute_digest
from sparsebench.tasks.base import Task

INFO_FILE = "info.json"
# Derived from the observations, so they are not part of the checksum.
STATISTICS_FIELDS = ("observation_mean", "observation_std")
# The `Dataset` fields that are stored as `<field>.npy`. The rewards are in `sparse.npy` and `dense.npy`.
ARRAY_FIELDS = (
    "observations",
    "actions",
    "lengths",
    "terminated",
    "has_last_observation",
    "successful",
    "failed",
    *STATISTICS_FIELDS,
)


def save_labelled_dataset(directory: Path, task: Task, raw_dataset: RawDataset, source: Source, name: str) -> None:
    """Label a validated `raw_dataset` with a fitted `task`, and write it with one flat array in memory at a time."""
    episodes = [
        replace(episode, observations=task.encode(episode.observations))
        for episode in task.preprocess_episodes(raw_dataset)
    ]
    directory.mkdir()
    digests = []
    for field, array in _generate_arrays(task, episodes):
        np.save(directory / f"{field}.npy", array)
        if field not in STATISTICS_FIELDS:
            digests.append(compute_digest(array.data).encode())
        del array
    lengths = np.load(directory / "lengths.npy")
    info = DataInfo(
        task=task.name,
        source=source,
        name=name,
        episodes=len(episodes),
        steps=int(lengths.sum()),
        successful_episodes=int(np.load(directory / "successful.npy").sum()),
        failed_episodes=int(np.load(directory / "failed.npy").sum()),
        mean_return=float(np.mean([episode.rewards.sum() for episode in raw_dataset.episodes])),
        mean_score=float(np.mean([task.score(episode) for episode in episodes])),
        shortest_episode=int(lengths.min()),
        longest_episode=int(lengths.max()),
        checksum=compute_digest(*digests),
        protocol=task.get_protocol(),
        recipe=raw_dataset.recipe,
    )
    (directory / INFO_FILE).write_bytes(msgspec.json.encode(info))


def _generate_arrays(task: Task, episodes: list[Episode]) -> Iterator[tuple[str, Array]]:
    """Yield the name and the value of each stored array. The checksum depends on their order."""
    observation_dtype = np.uint8 if task.image_shape else np.float32
    yield "observations", np.concatenate([episode.observations for episode in episodes], dtype=observation_dtype)
    actions = np.concatenate([episode.actions for episode in episodes], dtype=np.float32)
    yield "actions", task.normalise_actions(actions, out=actions)
    del actions
    yield "sparse", np.concatenate([task.sparse_rewards(episode) for episode in episodes], dtype=np.float32)
    yield "dense", np.concatenate([task.dense_rewards(episode) for episode in episodes], dtype=np.float32)
    yield "lengths", np.array([len(episode) for episode in episodes], np.int32)
    yield "terminated", np.array([episode.terminated for episode in episodes])
    yield "has_last_observation", np.array([episode.has_last_observation for episode in episodes])
    successful = np.array([task.is_success(episode) for episode in episodes])
    yield "successful", successful
    yield "failed", ~successful & np.array([task.is_complete(episode) for episode in episodes])
    for field, statistic in zip(STATISTICS_FIELDS, task.compute_observation_statistics(episodes), strict=True):
        yield field, statistic.astype(np.float32)


def open_labelled_dataset(directory: Path, task: Task, reward: Reward) -> Dataset:
    """Memory-map the stored arrays, so that all processes share them. A missing or truncated file raises."""

    def map_array(field: str) -> Array:
        return np.asarray(np.load(directory / f"{field}.npy", mmap_mode="r"))

    return Dataset(
        info=msgspec.json.decode((directory / INFO_FILE).read_bytes(), type=DataInfo),
        step_rewards=map_array(reward) if task.has_rewards else None,
        **{field: map_array(field) for field in ARRAY_FIELDS},
    )
