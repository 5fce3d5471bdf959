"""Identifies a dataset file's container and layout by its content, and calls the matching parser."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sparsebench.contract.data import RawDataset
from sparsebench.data.flat_format import parse_flat_file
from sparsebench.data.grouped_formats import parse_d3rlpy_file, parse_robomimic_file
from sparsebench.data.minari_format import parse_legacy_minari
from sparsebench.errors import DataError
from sparsebench.tasks.base import Task

HEADER_SIZE = 64
ZIP_SIGNATURE = b"PK"
HDF5_SIGNATURE = b"\x89HDF"
NPY_SIGNATURE = b"\x93NUMPY"
PICKLE_SIGNATURES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
PICKLE_SUFFIXES = (".pkl", ".pickle")  # protocols 0 and 1 have no signature
GIT_LFS_SIGNATURE = b"version https://git-lfs"
# The statements that convert the pickle of Stable-Baselines3's `save_replay_buffer`.
BUFFER_EXPORT_LINES = (
    "import numpy, pickle; fields = vars(pickle.load(open({path!r}, 'rb')))",
    "numpy.savez('buffer.npz', **{{k: v for k, v in fields.items() if isinstance(v, (numpy.ndarray, int))}})",
)


def read_array_file(path: Path, task: Task) -> RawDataset:
    """Read an npz or HDF5 file in any supported layout. Nothing is unpickled."""
    with path.open("rb") as stream:
        header = stream.read(HEADER_SIZE)
    if header.startswith(ZIP_SIGNATURE):
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            return _parse_layout(archive, task)
    import h5py

    if not header.startswith(HDF5_SIGNATURE) and not h5py.is_hdf5(path):  # the signature may follow a user block
        raise DataError(_describe_unsupported_file(path, header))
    with h5py.File(path, "r") as file:
        if "episode_0" in file:
            return parse_legacy_minari(file, task)
        if isinstance(file.get("data"), Mapping) and "actions" not in file:
            return parse_robomimic_file(file, task)
        return _parse_layout(file, task)


def _parse_layout(file: Mapping[str, Any], task: Task) -> RawDataset:
    return parse_d3rlpy_file(file, task) if "actions_0" in file else parse_flat_file(file, task)


def _describe_unsupported_file(path: Path, header: bytes) -> str:
    if not header:
        return "it is truncated to 0 bytes"
    if header.startswith(GIT_LFS_SIGNATURE):
        return "it is a Git LFS pointer, not the data; run `git lfs pull`"
    if header.startswith(NPY_SIGNATURE):
        return "it is an npy file with a single array; save named arrays with numpy.savez"
    if header.startswith(PICKLE_SIGNATURES) or path.suffix.lower() in PICKLE_SUFFIXES:
        statements = " and then ".join(f"`{line.format(path=str(path))}`" for line in BUFFER_EXPORT_LINES)
        return (
            "it is a pickle, which is never loaded because it can execute code; to export a Stable-Baselines3 replay "
            f"buffer that you trust, run {statements}"
        )
    return f"it is neither an npz nor an HDF5 file; it starts with {header[:32]!r}"
