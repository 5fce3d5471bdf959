"""Resolves a task and a data source to a validated, labelled dataset. Each file is parsed once and then cached."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import get_args

from sparsebench.contract.data import DataInfo, Dataset, RawDataset, Reward, Source
from sparsebench.data.action_units import convert_actions
from sparsebench.data.array_files import read_array_file
from sparsebench.data.bundled import collect_random_failures, locate_bundled_dataset
from sparsebench.data.checks import validate_episodes
from sparsebench.data.environment_setup import validate_setup
from sparsebench.data.labelling import open_labelled_dataset, save_labelled_dataset
from sparsebench.data.minari_format import read_minari
from sparsebench.data.official import locate_official_dataset
from sparsebench.data.paths import find_custom_dataset
from sparsebench.data.rebuilt import locate_rebuilt_dataset
from sparsebench.data.time_limits import mark_interrupted_episodes
from sparsebench.errors import DataError, SparsebenchError, format_exception, make_unknown_name_error
from sparsebench.files import PACKAGE_DIRECTORY, compute_digest, get_cache_directory, load_cache_entry
from sparsebench.tasks import get_task
from sparsebench.tasks.base import Task

# The packages whose code determines the content of a labelled dataset.
LABELLING_PACKAGES = ("contract", "data", "tasks")
INPUT_DIGEST_FILE = "input-digest.txt"


@dataclass(frozen=True)
class DataRequest:
    """A task and the dataset to use for it. Creating a request neither reads nor builds data."""

    task: Task
    source: Source
    custom: tuple[str, Path] | None = None  # the name and the path of a user's dataset
    missing_reason: str | None = None  # the error message, if the user's dataset was not found

    @classmethod
    def of(
        cls,
        task: Task | str,
        source: str | None = None,
        dataset: str | os.PathLike[str] | None = None,
        required: bool = True,
    ) -> DataRequest:
        """Create a request. Unless `required`, a `dataset` that does not exist raises only when it is read."""
        if isinstance(task, str):
            task = get_task(task)
        if source is not None and source not in get_args(Source):
            raise make_unknown_name_error("source", source, ["official", "rebuilt", "bundled"])
        if dataset is not None:
            if source not in (None, "custom"):
                raise SparsebenchError(f"pass either --source {source} or --dataset, not both")
            try:
                return cls(task, "custom", find_custom_dataset(dataset))
            except DataError as error:
                if required:
                    raise
                return cls(task, "custom", missing_reason=str(error))
        for available_source in task.sources:
            if source in (None, available_source):
                return cls(task, available_source)
        raise DataError(f"{task.name} has no {source} data; use --source {task.sources[0]}, or your own with --dataset")

    def locate(self) -> tuple[str, Path]:
        """Return the dataset's name, and its file or Minari `data` directory. Download or build it if necessary."""
        if self.custom:
            name, path = self.custom
        elif self.source == "official":
            name, path = locate_official_dataset(self.task)
        elif self.source == "rebuilt":
            name, path = locate_rebuilt_dataset(self.task)
        elif self.source == "bundled":
            name, path = locate_bundled_dataset(self.task)
        else:
            raise DataError(
                self.missing_reason or f"{self.task.name} has no dataset; set one in its study file, or pass --dataset"
            )
        if (path / "data").is_dir():
            path /= "data"
        return name, path

    def read(self) -> RawDataset:
        """Parse and validate the dataset, without labelling or caching it."""
        _, path = self.locate()
        read_dataset = read_minari if path.is_dir() else read_array_file
        try:
            raw_dataset = read_dataset(path, self.task)
            validate_episodes(self.task, raw_dataset.episodes)
            validate_setup(self.task, raw_dataset)
            raw_dataset = mark_interrupted_episodes(self.task, convert_actions(self.task, raw_dataset))
        except DataError as error:
            raise DataError(f"dataset {path}: {error}") from error
        except MemoryError:
            raise
        except Exception as error:  # the HDF5, zip and JSON readers each raise their own types
            raise DataError(
                f"dataset {path} is truncated, damaged or in an unsupported format ({format_exception(error)})"
            ) from error
        if self.source == "official" and self.task.d4rl_file_name:
            return replace(raw_dataset, origin="d4rl")
        return raw_dataset

    def load(self, reward: Reward = "sparse") -> Dataset:
        """Return the labelled dataset, from the cache if it is current."""
        name, path = self.locate()

        def label_dataset(directory: Path) -> None:
            raw_dataset = self.read()
            save_labelled_dataset(directory, self.task.fit(raw_dataset), raw_dataset, self.source, name)

        return _load_cached_dataset(
            self.task,
            reward,
            cache_key=(self.task, self.source, name, path),
            input_paths=sorted(path.rglob("*")) if path.is_dir() else [path],
            label_dataset=label_dataset,
        )

    def load_info(self) -> DataInfo:
        return self.load().info


def load_random_failures(task: Task) -> Dataset:
    """Return episodes of a uniformly random policy that fail the success rule of a fitted `task`."""

    def label_dataset(directory: Path) -> None:
        raw_dataset = RawDataset(collect_random_failures(task), origin="sparsebench")
        save_labelled_dataset(directory, task, raw_dataset, "bundled", "random play")

    return _load_cached_dataset(
        task, "sparse", cache_key=(task, version("mujoco")), input_paths=[], label_dataset=label_dataset
    )


def _compute_input_digest(input_paths: list[Path]) -> str:
    """Hash the sizes and timestamps of `input_paths`, and the code that reads and labels them."""
    file_stats = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, input_paths)]
    sources = [
        path.read_bytes()
        for package in LABELLING_PACKAGES
        for path in sorted((PACKAGE_DIRECTORY / package).glob("*.py"))
    ]
    return compute_digest(repr(file_stats).encode(), *sources)


def _load_cached_dataset(
    task: Task, reward: Reward, *, cache_key: object, input_paths: list[Path], label_dataset: Callable[[Path], None]
) -> Dataset:
    """Open the cache entry of `cache_key`. Call `label_dataset` first if the entry is missing, damaged or outdated."""
    input_digest = _compute_input_digest(input_paths)

    def build_entry(directory: Path) -> None:
        label_dataset(directory)
        (directory / INPUT_DIGEST_FILE).write_text(input_digest)

    def read_entry(directory: Path) -> Dataset:
        if (directory / INPUT_DIGEST_FILE).read_text() != input_digest:
            raise DataError(f"cache entry {directory} is outdated")
        return open_labelled_dataset(directory, task, reward)

    entry_name = compute_digest(repr(cache_key).encode())[:24]
    return load_cache_entry(get_cache_directory("labelled") / entry_name, build_entry, read_entry)
