"""Reads and writes Minari datasets."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sparsebench.contract.data import Array, EnvironmentSetup, Episode, RawDataset
from sparsebench.data.checks import (
    parse_observations,
    to_matrix,
    to_vector,
    validate_environment,
    validate_finite,
    validate_length,
)
from sparsebench.data.paths import MINARI_HDF5_FILE, MINARI_METADATA_FILE
from sparsebench.errors import DataError, format_exception
from sparsebench.files import atomic_write_path
from sparsebench.tasks.base import Task
from sparsebench.tasks.custom import CustomTask

ARROW_FORMATS = ("arrow", "parquet")
REQUIRED_METADATA_KEYS = ("data_format", "total_episodes", "observation_space", "action_space")


def read_minari(data_directory: Path, task: Task) -> RawDataset:
    """Read the `data` directory of a Minari dataset."""
    if (data_directory / MINARI_METADATA_FILE).exists():
        metadata = json.loads((data_directory / MINARI_METADATA_FILE).read_bytes())
        return _parse_dataset(metadata, _open_episodes(data_directory, metadata, task.success_key), task)
    if not (data_directory / MINARI_HDF5_FILE).exists():
        raise DataError(f"a directory must be a Minari dataset, with data/{MINARI_METADATA_FILE}")
    import h5py

    with h5py.File(data_directory / MINARI_HDF5_FILE, "r") as file:
        return parse_legacy_minari(file, task)


def parse_legacy_minari(file: Any, task: Task) -> RawDataset:
    """Parse the open HDF5 file of Minari 0.4 or older, whose attributes hold the metadata."""
    metadata = dict(file.attrs)
    if "total_episodes" not in metadata:
        raise DataError(
            f"it has Minari's episodes but no metadata; pass the directory with data/{MINARI_METADATA_FILE}"
        )
    return _parse_dataset(metadata, (file[f"episode_{index}"] for index in range(metadata["total_episodes"])), task)


def _parse_dataset(metadata: dict[str, Any], stored_episodes: Iterable[Mapping[str, Any]], task: Task) -> RawDataset:
    episodes: list[Episode] = []
    try:
        for fields in stored_episodes:
            episodes.append(_parse_episode(fields, task))
    except (DataError, KeyError) as error:
        raise DataError(f"episode {len(episodes)}: {format_exception(error)}") from error
    if provenance := metadata.get("sparsebench"):
        setup = EnvironmentSetup(options=provenance.get("options"))
        return RawDataset(episodes, provenance["environment"], "sparsebench", provenance["recipe"], setup)
    env_spec = _parse_env_spec(metadata)
    wrapper_specs = env_spec.get("additional_wrappers")
    setup = EnvironmentSetup(
        entry_point=env_spec.get("entry_point"),
        options=env_spec.get("kwargs"),
        wrappers=None if wrapper_specs is None else [(spec["name"], spec.get("kwargs")) for spec in wrapper_specs],
        time_limit=env_spec.get("max_episode_steps"),
        action_bounds=_parse_action_bounds(metadata),
    )
    return RawDataset(episodes, env_spec.get("id"), "gymnasium" if env_spec else "unknown", setup=setup)


def _parse_env_spec(metadata: dict[str, Any]) -> dict[str, Any]:
    return json.loads(metadata.get("env_spec") or "{}") or {}


def _parse_action_bounds(metadata: dict[str, Any]) -> tuple[Array, Array] | None:
    space = json.loads(metadata.get("action_space") or "{}")
    if space.get("type") != "Box":
        return None
    return np.ravel(space["low"]), np.ravel(space["high"])


def _open_episodes(data_directory: Path, metadata: dict[str, Any], success_key: str) -> Iterable[dict[str, Any]]:
    """Return a lazy iterable over the stored fields of each episode."""
    from minari.dataset._storages import get_minari_storage
    from minari.serialization import deserialize_space

    # `minari.load_dataset` is unsafe here: if a space is missing, it imports and calls the entry point of `env_spec`.
    for key in "observation_space", "action_space":
        if key not in metadata:
            raise DataError(f"{MINARI_METADATA_FILE} has no {key}")
    storage = get_minari_storage(metadata["data_format"])(
        data_directory,
        deserialize_space(metadata["observation_space"]),
        deserialize_space(metadata["action_space"]),
        metadata.get("jpeg_encoding", True),
    )
    indices = range(metadata["total_episodes"])
    if metadata["data_format"] in ARROW_FORMATS:
        return _read_arrow_episodes(storage, indices, success_key)
    return storage.get_episodes(indices)


def _read_arrow_episodes(storage: Any, indices: range, success_key: str) -> Iterator[dict[str, Any]]:
    """Yield what `storage.get_episodes` would, with `success_key` as the only info.

    Minari 0.6 fails to decode a one-dimensional array that it wrote to an Arrow file's infos.
    """
    import pyarrow.dataset  # type: ignore[import-untyped]
    from minari.dataset._storages.arrow_storage import _decode_space

    for index in indices:
        table = pyarrow.dataset.dataset(
            storage.data_path / str(index), format=storage.FORMAT, ignore_prefixes=["_", ".", MINARI_METADATA_FILE]
        ).to_table(use_threads=False)
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        # The table has one row per observation, so the last row of each per-step column is padding.
        fields = {name: np.asarray(columns[name])[:-1] for name in ("rewards", "terminations", "truncations")}
        fields["observations"] = _decode_space(
            storage.observation_space, columns["observations"], storage.jpeg_encoding
        )
        fields["actions"] = _decode_space(storage.action_space, columns["actions"][:-1], storage.jpeg_encoding)
        infos = {}
        if "infos" in columns and success_key in columns["infos"].type.names:
            infos[success_key] = np.array(columns["infos"].field(success_key).to_pylist())
        yield {**fields, "infos": infos}


def _parse_episode(fields: Mapping[str, Any], task: Task) -> Episode:
    actions = to_matrix(fields["actions"], "actions")
    step_count = len(actions)
    terminations = _parse_flags(to_vector(fields["terminations"], "terminations"), "terminations", step_count)
    truncations = _parse_flags(to_vector(fields["truncations"], "truncations"), "truncations", step_count)
    if terminations[:-1].any():
        raise DataError(f"terminations is set at step {terminations.argmax()}, before the last step")
    if (steps := np.flatnonzero(truncations[:-1] & ~truncations[1:])).size:  # `TimeLimit` never clears the flag
        raise DataError(f"truncations is set at step {steps[0]}, but not at the following step")
    return Episode(
        parse_observations(fields["observations"], task),
        actions,
        to_vector(fields["rewards"], "rewards"),
        terminated=bool(terminations[-1:].any()),
        truncated=bool(truncations[-1:].any()),
        success=_parse_success_flags(fields.get("infos") or {}, task.success_key, step_count),
    )


def _parse_flags(values: Array, field: str, step_count: int) -> Array:
    validate_length(values, step_count, field, step_count)
    validate_finite(values, field)
    return values.astype(bool)


def _parse_success_flags(infos: Mapping[str, Any], key: str, step_count: int) -> Array | None:
    if key not in infos:
        return None
    field = f"infos/{key}"
    values = to_vector(infos[key], field)
    if len(values) == step_count + 1:  # the first entry is the info of the reset
        values = values[1:]
    return _parse_flags(values, field, step_count)


def write_minari(directory: Path, task: Task, episodes: list[Episode], recipe: dict[str, Any]) -> None:
    """Atomically write a dataset that `minari.MinariDataset(directory / "data")` opens.

    If a write fails, for example on a full disk, remove the directories that this call created and raise `DataError`.
    """
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        with atomic_write_path(directory / "data") as partial_directory:
            write_minari_files(partial_directory, task, episodes, recipe)
    except OSError as error:
        for path in new_directories:
            with suppress(OSError):
                path.rmdir()
        raise DataError(f"cannot write dataset {directory} ({format_exception(error)})") from error


def write_minari_files(data_directory: Path, task: Task, episodes: list[Episode], recipe: dict[str, Any]) -> None:
    """Create a dataset's `data` directory at the absolute path `data_directory`. The write is not atomic."""
    import minari
    from gymnasium.spaces import Box
    from minari.dataset.minari_storage import MinariStorage

    low, high = (0, 255) if task.raw_observation_dtype is np.uint8 else (-np.inf, np.inf)
    storage = MinariStorage.new(
        data_directory,
        observation_space=Box(low, high, task.raw_observation_shape, task.raw_observation_dtype),
        action_space=Box(*task.action_bounds, (task.action_size,)),
        jpeg_encoding=False,
    )
    (data_directory / MINARI_HDF5_FILE).write_bytes(_serialise_episodes(episodes, task.success_key))
    provenance = {"environment": task.environment, "recipe": recipe}
    if isinstance(task, CustomTask):
        provenance["options"] = json.loads(task.options)
    storage.update_metadata(
        {
            "dataset_id": f"sparsebench/{task.name}-v0",
            "minari_version": minari.__version__,
            "sparsebench": provenance,
            "total_episodes": len(episodes),
            "total_steps": sum(map(len, episodes)),
            "dataset_size": storage.get_size(),
        }
    )


def _serialise_episodes(episodes: list[Episode], success_key: str) -> memoryview:
    """Return the content of Minari's HDF5 file.

    It is built in memory because HDF5 crashes with a segmentation fault after one of its own disk writes fails.
    """
    import h5py

    buffer = io.BytesIO()
    with h5py.File(buffer, "w", track_order=True) as file:
        for index, episode in enumerate(episodes):
            group = file.create_group(f"episode_{index}")
            group.attrs.update(id=index, total_steps=len(episode))
            is_last_step = np.arange(len(episode)) == len(episode) - 1
            group["observations"] = episode.observations
            group["actions"] = episode.actions
            group["rewards"] = episode.rewards
            group["terminations"] = is_last_step & episode.terminated
            group["truncations"] = is_last_step & episode.truncated
            infos = group.create_group("infos")
            if episode.success is not None:
                infos[success_key] = np.append(False, episode.success)  # the first entry is the info of the reset
    return buffer.getbuffer()


def validate_minari_files(data_directory: Path) -> None:
    """Raise if a file that `write_minari_files` wrote is missing or truncated. This reads no episode."""
    validate_minari_hdf5(data_directory / MINARI_HDF5_FILE, data_directory / MINARI_METADATA_FILE)


def validate_minari_metadata(metadata_path: Path, task: Task) -> None:
    """Raise unless `metadata_path` holds the metadata of a Minari dataset of the environment of `task`."""
    metadata = json.loads(metadata_path.read_bytes())
    if missing_keys := [key for key in REQUIRED_METADATA_KEYS if key not in metadata]:
        raise DataError(f"{MINARI_METADATA_FILE} has no {missing_keys[0]}")
    validate_environment(task, _parse_env_spec(metadata).get("id"))


def validate_minari_hdf5(hdf5_path: Path, metadata_path: Path) -> None:
    """Raise unless `hdf5_path` is a complete HDF5 file with the number of episodes that `metadata_path` states."""
    import h5py

    expected_count = json.loads(metadata_path.read_bytes())["total_episodes"]
    with h5py.File(hdf5_path, "r") as file:  # HDF5 compares the file's size with its header
        episode_count = sum(key.startswith("episode_") for key in file)
    if episode_count != expected_count:
        raise DataError(f"{MINARI_HDF5_FILE} has {episode_count} episodes; {MINARI_METADATA_FILE} has {expected_count}")
