"""Where and how runs are trained."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, cast, get_args

from sparsebench.contract.data import Precision
from sparsebench.errors import validate_integer, validate_names
from sparsebench.execution.local import count_cores
from sparsebench.execution.slurm import validate_slurm_installation
from sparsebench.storage.provenance import get_fastest_precision


def may_have_accelerator() -> bool:
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms != "cpu"
    return any(map(find_spec, ["jax_plugins", "libtpu"]))


def get_default_precision() -> Precision:
    """The caller chooses the default, not each worker, so that a cell's seeds agree on a mixed cluster."""
    return "float32" if may_have_accelerator() else get_fastest_precision()


def validate_precision(precision: str | None) -> Precision | None:
    validate_names("precision", [precision] if precision else [], get_args(Precision))
    return cast(Precision | None, precision)


@dataclass(frozen=True)
class ExecutionConfig:
    workers: int | None = None  # the limit on parallel runs
    show_progress: bool = True
    slurm_options: Mapping[str, Any] | None = None  # None to train on this machine

    def __post_init__(self) -> None:
        if self.workers is not None:
            validate_integer("workers", self.workers)
        if self.slurm_options is not None:
            validate_slurm_installation()

    @property
    def local_worker_count(self) -> int:
        """With Slurm, local workers only load data."""
        worker_count = self.workers or count_cores()
        return worker_count if self.slurm_options is None else min(worker_count, count_cores())
