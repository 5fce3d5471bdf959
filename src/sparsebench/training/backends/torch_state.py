"""Converts a torch method's state to a flat list of arrays, and back.

The first array is the text of a Python literal: the state's structure, with `{index}` for each tensor, and the
tensors' names.
"""

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from sparsebench.blocks.tensors import to_tensors
from sparsebench.contract.data import Array
from sparsebench.contract.method import Spec
from sparsebench.contract.torch_method import State
from sparsebench.errors import SparsebenchError, record_source_location
from sparsebench.training.backends.base import Leaves


def create_state(method: Any, spec: Spec) -> State:
    with record_source_location(method.init):
        state = method.init(to_tensors(spec))
        flatten_state(state)  # raises if a checkpoint cannot hold it
    return state


def flatten_state(state: State) -> Leaves:
    if not isinstance(state, dict):
        raise SparsebenchError("init must return a dict of modules, optimisers and tensors")
    names: list[str] = []
    arrays: list[Array] = []

    def serialise_value(value: Any, name: str) -> Any:
        if hasattr(value, "state_dict"):
            value = value.state_dict()
        if isinstance(value, torch.Tensor):
            names.append(name)
            arrays.append(value.detach().numpy().copy())
            return {len(arrays)}  # unambiguous, because a state cannot hold a set
        if isinstance(value, Mapping):
            return {key: serialise_value(item, f"{name}/{key}".lstrip("/")) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [serialise_value(item, f"{name}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, np.generic):
            value = value.item()
        if not isinstance(value, bool | int | float | str | None):
            raise SparsebenchError(f"the state's {name} is a {type(value).__name__}, which a checkpoint cannot hold")
        return value

    structure = serialise_value(state, "")
    return [np.frombuffer(repr((structure, names)).encode(), np.uint8), *arrays]


class _NonFiniteFloatParser(ast.NodeTransformer):
    """`repr` writes `inf` and `nan` as names, which `literal_eval` refuses."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(float(node.id))


def _parse_header(leaves: Leaves) -> tuple[dict[str, Any], list[str]]:
    return ast.literal_eval(_NonFiniteFloatParser().visit(ast.parse(leaves[0].tobytes(), mode="eval")))


def get_leaf_names(leaves: Leaves) -> list[str]:
    _, tensor_names = _parse_header(leaves)
    return ["description", *tensor_names]


def restore_state(state: State, leaves: Leaves) -> State:
    """Load `leaves` into a `state` from `init`. This is done in place, because optimisers refer to its tensors."""

    def deserialise_value(stored: Any, target: Any = None) -> Any:
        if hasattr(target, "load_state_dict"):
            target.load_state_dict(deserialise_value(stored))
            return target
        if isinstance(stored, set):
            (index,) = stored
            tensor = torch.from_numpy(np.array(leaves[index]))
            if not isinstance(target, torch.Tensor):
                return tensor
            target.data = tensor
            return target
        if isinstance(stored, dict):
            return {key: deserialise_value(item, (target or {}).get(key)) for key, item in stored.items()}
        if isinstance(stored, list | tuple):
            targets = dict(enumerate(target or ()))
            items = [deserialise_value(item, targets.get(index)) for index, item in enumerate(stored)]
            return type(target)(*items) if hasattr(target, "_fields") else type(stored)(items)
        return stored

    structure, _ = _parse_header(leaves)
    return deserialise_value(structure, state)


@contextmanager
def evaluation_mode(state: State) -> Iterator[None]:
    """Disable gradients, and put every module in evaluation mode."""
    roots = [value for value in state.values() if isinstance(value, torch.nn.Module)]
    training_modules = [module for root in roots for module in root.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training_modules:
            module.training = True
