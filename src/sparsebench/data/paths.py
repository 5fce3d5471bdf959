"""Resolves dataset names and paths. The report uses this module, so it imports no third-party library."""

import os
from pathlib import Path

from sparsebench.errors import DataError

MINARI_METADATA_FILE = "metadata.json"
MINARI_HDF5_FILE = "main_data.hdf5"
# Part of the identity of the datasets that the project builds. Increment one when a recipe or a policy changes.
BUNDLED_DATA_VERSION = 1
REBUILT_DATA_VERSION = 1


def get_bundled_dataset_name(task_name: str) -> str:
    return f"sparsebench/{task_name}-v{BUNDLED_DATA_VERSION}"


def get_rebuilt_dataset_name(task_name: str) -> str:
    return f"sparsebench/{task_name}-rebuilt-v{REBUILT_DATA_VERSION}"


def get_minari_root() -> Path:
    """Return the directory in which Minari stores datasets by id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def find_custom_dataset(reference: str | os.PathLike[str]) -> tuple[str, Path]:
    """Return the name and the absolute path of the dataset that `reference` names: a path, or a local Minari id."""
    reference = os.fspath(reference)
    path = Path(reference).expanduser()
    if reference and path.exists():
        path = path.resolve()
        if path.name == MINARI_HDF5_FILE:
            path = path.parent
        has_minari_files = (path / MINARI_METADATA_FILE).exists() or (path / MINARI_HDF5_FILE).exists()
        is_minari_data_directory = path.name == "data" and has_minari_files
        name = path.parent.name if is_minari_data_directory else path.name
        return name, path
    minari_root = get_minari_root()
    if reference and (minari_root / reference / "data").is_dir():
        return reference, (minari_root / reference).resolve()
    raise DataError(
        f"dataset {reference} is not a file or directory, nor a Minari id under {minari_root}; "
        "fetch a Minari id with `minari download`, or set MINARI_DATASETS_PATH to the directory that contains it"
    )
