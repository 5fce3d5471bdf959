"""A benchmark for reinforcement learning from sparse rewards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparsebench.errors import DataError, SparsebenchError

if TYPE_CHECKING:
    from sparsebench.api.check import check
    from sparsebench.api.collect import collect
    from sparsebench.api.data_info import data_info
    from sparsebench.api.evaluate import evaluate
    from sparsebench.api.load_policy import load_policy
    from sparsebench.api.load_records import load_records
    from sparsebench.api.make_report import make_report
    from sparsebench.api.new_method import new_method
    from sparsebench.api.reproduce import reproduce
    from sparsebench.api.train import train
    from sparsebench.api.tune import tune
    from sparsebench.api.verify import verify
    from sparsebench.methods.discovery import list_methods
    from sparsebench.tasks import list_tasks

__all__ = [
    "DataError",
    "SparsebenchError",
    "check",
    "collect",
    "data_info",
    "evaluate",
    "list_methods",
    "list_tasks",
    "load_policy",
    "load_records",
    "make_report",
    "new_method",
    "reproduce",
    "train",
    "tune",
    "verify",
]

# Functions are imported on first use, so that `--help` and `list` do not import JAX. Each of the others has a
# module of its own name in `api`.
_LAZY_IMPORTS = {"list_methods": "methods.discovery", "list_tasks": "tasks"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'sparsebench' has no attribute {name!r}")
    return getattr(import_module(f"sparsebench.{_LAZY_IMPORTS.get(name, f'api.{name}')}"), name)
