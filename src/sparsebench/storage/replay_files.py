"""Stores a replay buffer beside its checkpoint, in blocks, so that a checkpoint writes only the new transitions.

Block k has transitions k * B to (k + 1) * B of the run, and is named after its last one. No file is overwritten: the
incomplete block gets a new name as it grows, so an interrupted save leaves the previous checkpoint's blocks intact.
"""

import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from sparsebench.contract.data import Array
from sparsebench.files import write_atomically

BLOCK_SIZE = 2**18  # float32 values


def _list_blocks(directory: Path, count: int, shape: tuple[int, ...]) -> dict[Path, range]:
    """Return the files of a ring buffer of `shape` after `count` transitions, with the transitions that it needs."""
    capacity, row_size = shape
    block_rows, oldest = max(BLOCK_SIZE // row_size, 1), max(count - capacity, 0)
    starts = range(oldest - oldest % block_rows, count, block_rows)
    blocks = [range(max(start, oldest), min(start + block_rows, count)) for start in starts]
    return {directory / f"{block.stop}.safetensors": block for block in blocks}


def _get_row_indices(block: range, capacity: int) -> Array:
    return np.arange(block.start, block.stop) % capacity


def write_new_blocks(directory: Path, count: int, rows: Array) -> None:
    for path, block in _list_blocks(directory, count, rows.shape).items():
        if not path.exists():
            write_atomically(path, safetensors.numpy.save({"rows": rows[_get_row_indices(block, len(rows))]}))


def remove_other_blocks(directory: Path, count: int, shape: tuple[int, ...]) -> None:
    """Remove the blocks that are older or newer than the buffer after `count` transitions."""
    if count:
        for path in set(directory.glob("*.safetensors")) - _list_blocks(directory, count, shape).keys():
            path.unlink()
    elif directory.exists():
        shutil.rmtree(directory)


def read_blocks(directory: Path, count: int, shape: tuple[int, ...]) -> Array:
    rows = np.zeros(shape, np.float32)
    for path, block in _list_blocks(directory, count, shape).items():
        rows[_get_row_indices(block, len(rows))] = safetensors.numpy.load_file(path)["rows"][-len(block) :]
    return rows
