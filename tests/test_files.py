"""Atomic writes and cache entries."""

import subprocess
import sys
from pathlib import Path

import pytest

from sparsebench.files import atomic_write_path, load_cache_entry, write_atomically

KILLED_WRITER = """
import os, pathlib
from sparsebench.files import atomic_write_path
with atomic_write_path(pathlib.Path("killed")) as path:
    path.write_text("partial")
    os._exit(1)
"""


def test_write_removes_what_a_killed_writer_left_but_not_an_active_write():
    subprocess.run([sys.executable, "-c", KILLED_WRITER], check=False)
    assert list(Path().glob(".partial-*/content"))
    with atomic_write_path(Path("outer")) as path:
        path.write_text("outer")
        write_atomically(Path("inner"), b"inner")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"outer": "outer", "inner": "inner"}


def test_failed_write_keeps_the_old_content():
    Path("target").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write_path(Path("target")) as path:
        path.write_text(f"{1 / 0}")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"target": "old"}


def test_cache_entry_is_built_once_and_again_if_damaged():
    values = iter(["1", "2"])

    def load_value():
        return load_cache_entry(
            Path("entry"), lambda path: path.write_text(next(values)), lambda path: int(path.read_text())
        )

    assert (load_value(), load_value()) == (1, 1)
    Path("entry").write_text("damaged")
    assert load_value() == 2
