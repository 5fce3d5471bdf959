"""A checkpoint restores its replay buffer exactly, and writes only the new transitions."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from sparsebench import SparsebenchError
from sparsebench.storage import checkpoints, replay_files
from sparsebench.storage.checkpoints import REPLAY_LEAF_NAMES, Checkpoint, CheckpointMetadata, RunState, resume_run

PATH = Path("run.safetensors")
ROW_SIZE, BLOCK_ROWS = 2, 8


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(replay_files, "BLOCK_SIZE", ROW_SIZE * BLOCK_ROWS)


def save_buffer(count, rows):
    state = RunState(0, [np.int32(count), rows], np.zeros(0))
    checkpoints.save_checkpoint(PATH, Checkpoint(CheckpointMetadata("", True, "", {}), state, REPLAY_LEAF_NAMES, None))


@pytest.mark.parametrize("capacity", [3, 16, 45])
def test_buffer_survives_interrupted_saves(capacity, monkeypatch):
    """After an interruption the run continues with other values, as it may on another processor."""
    rng = np.random.default_rng(capacity)

    def fail_randomly(function):
        def call(*arguments):
            if rng.random() < 0.15:
                raise InterruptedError
            function(*arguments)

        return call

    count, rows = 0, np.zeros((capacity, ROW_SIZE), np.float32)
    save_buffer(count, rows)
    saved_buffers = {0: rows.copy()}
    interruption_count = 0
    for _ in range(60):
        previous_count = count
        for _ in range(rng.choice([1, 3, 8, 50])):
            rows[count % capacity], count = rng.random(ROW_SIZE), count + 1
        saved_buffers[count] = rows.copy()
        with monkeypatch.context() as patch, suppress(InterruptedError):
            for module, name in [
                (replay_files, "write_atomically"),
                (checkpoints, "write_atomically"),
                (replay_files, "remove_other_blocks"),
            ]:
                patch.setattr(module, name, fail_randomly(getattr(module, name)))
            save_buffer(count, rows)
            assert len(list(Path("run.replay").iterdir())) <= capacity // BLOCK_ROWS + 2
            continue
        interruption_count += 1
        resumed_count, rows = resume_run(PATH).leaves
        assert resumed_count in (previous_count, count)
        count = int(resumed_count)
        np.testing.assert_array_equal(rows, saved_buffers[count])
    assert 10 < interruption_count < 50


def test_save_writes_only_the_incomplete_block_and_new_ones():
    rows = np.ones((1000, ROW_SIZE), np.float32)
    save_buffer(803, rows)
    old_files = {(path.name, path.stat().st_ino) for path in Path("run.replay").iterdir()}
    save_buffer(810, rows)
    new_files = {(path.name, path.stat().st_ino) for path in Path("run.replay").iterdir()} - old_files
    assert {name for name, _ in new_files} == {"808.safetensors", "810.safetensors"}
    assert PATH.stat().st_size < rows.nbytes / 10


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-4])])
def test_missing_or_truncated_block_is_reported(damage):
    save_buffer(20, np.ones((30, ROW_SIZE), np.float32))
    damage(Path("run.replay/16.safetensors"))
    with pytest.raises(SparsebenchError, match=r"run\.safetensors is damaged .* delete it"):
        resume_run(PATH)
