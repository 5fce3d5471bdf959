"""Fingerprints: hashes of the code and data that determine a run's numbers."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsebench.files import compute_digest
from sparsebench.storage.config import KEY_LENGTH

# A torch method has no compiled program to hash. Increment this when a change to `blocks` or to the torch backend
# changes the numbers of torch methods.
TORCH_BACKEND_VERSION = 2

SYMBOL = re.compile(r'@(?:"[^"]*"|[\w$.]+)')
SYMBOL_DEFINITION = re.compile(rf"(?:module|func\.func(?: public| private)?) ({SYMBOL.pattern})")


def remove_symbol_names(program: str) -> str:
    """Number the functions that a StableHLO `program` defines, since JAX names them after Python functions."""
    replacements = {name: f"@{index}" for index, name in enumerate(SYMBOL_DEFINITION.findall(program))}
    return SYMBOL.sub(lambda match: replacements.get(match[0], match[0]), program)


def compute_jax_fingerprint(programs: Iterable[str], inputs: Iterable[Any]) -> str:
    """Any edit that can change a number changes the lowered programs or their inputs. Comments and names do not."""
    return compute_digest(
        *(remove_symbol_names(program).encode() for program in programs),
        *(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in inputs),
    )[:KEY_LENGTH]


def compute_torch_fingerprint(code_digest: str, data_checksum: str | None, torch_version: str) -> str:
    parts = code_digest, data_checksum, torch_version.partition("+")[0], TORCH_BACKEND_VERSION
    return compute_digest(repr(parts).encode())[:KEY_LENGTH]
