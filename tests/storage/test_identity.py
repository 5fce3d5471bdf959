"""Code hashes, the user's modules behind them, and portable paths."""

import tomllib
from pathlib import Path

import pytest
from helpers import ROOT

from sparsebench.methods.code import find_user_modules, hash_source
from sparsebench.storage.config import MethodIdentity
from sparsebench.storage.identity import EQUIVALENT_CODE_FILE, hash_dataset_files, is_same_code
from sparsebench.storage.paths import from_portable_path, to_portable_path

SOURCE = '''"""A module."""
rate: float = setting(0.1, "a rate", search=(0.1, 0.2))
def compute_loss(values):
    """A loss."""
    return sum(values) ** 2  # squared
'''


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("A module", "Another", True),
        ('    """A loss."""\n', "", True),
        ("# squared", "", True),
        ("a rate", "the learning rate", True),
        ("(0.1, 0.2)", "(0.3,)", True),
        ("sum(values)", "sum(\n values,\n)", True),
        ("\n", "\r\n", True),
        ("** 2", "** 3", False),
        ("setting(0.1", "setting(0.2", False),
        ("return", "return return", False),
    ],
)
def test_code_hash_ignores_only_documentation_and_formatting(old, new, is_same):
    assert (hash_source(SOURCE.replace(old, new).encode()) == hash_source(SOURCE.encode())) == is_same


def test_code_hash_is_stable_between_releases():
    """Another value outdates every stored run."""
    assert hash_source(SOURCE.encode()) == "3899014c8194e892"


def test_user_modules_are_followed_transitively_and_libraries_are_not(tmp_path, monkeypatch):
    files = {
        "hashed_package/__init__.py": "",
        "hashed_package/first.py": "from . import second\nimport numpy.linalg, json",
        "hashed_package/second.py": "def get_value():\n    from hashed_constants import VALUE",
        "hashed_package/unused.py": "",
        "hashed_constants.py": "VALUE = 1",
    }
    Path("hashed_package").mkdir()
    for name, source in files.items():
        Path(name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    source = b"import jax, sys, not_installed, sparsebench.blocks.learning\nfrom hashed_package.first import second"
    assert set(find_user_modules(source).values()) == {tmp_path / name for name in files if "unused" not in name}
    assert list(find_user_modules(b"from sparsebench.algorithms.ppo import PPO").values()) == [
        ROOT / "algorithms/ppo.py"
    ]


def test_equivalent_code_lists_the_current_hash_of_each_method():
    for name, hashes in tomllib.loads(EQUIVALENT_CODE_FILE.read_text()).items():
        code_hash = hash_source((ROOT / f"algorithms/{name}.py").read_bytes())
        assert code_hash in hashes, f"{name}.py now has the hash {code_hash}; see {EQUIVALENT_CODE_FILE.name}"


def test_format_1_run_of_a_builtin_method_is_outdated_by_an_unlisted_edit():
    method, source = MethodIdentity(name="bc", builtin=True), (ROOT / "algorithms/bc.py").read_bytes()
    assert is_same_code(method, hash_source(source))
    assert not is_same_code(method, hash_source(source + b"EDITED = True"))


def test_portable_paths(tmp_path):
    expected = {
        tmp_path / "ideas/method.py": "../ideas/method.py",
        ROOT / "algorithms/bc.py": "sparsebench:algorithms/bc.py",
    }
    for path, portable_path in expected.items():
        assert to_portable_path(path, tmp_path / "runs") == portable_path
        assert from_portable_path(portable_path, tmp_path / "runs") == path


def test_dataset_hash_follows_content(tmp_path):
    first, second = tmp_path / "first.npz", tmp_path / "second.npz"
    first.write_text("a")
    second.write_text("a")
    assert hash_dataset_files(first) == hash_dataset_files(second)
    second.write_text("bb")
    assert hash_dataset_files(first) != hash_dataset_files(second)
