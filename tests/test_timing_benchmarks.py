"""Checks that the package defines the names that benchmarks/timing uses, without running or importing those files."""

import ast
import pkgutil

import pytest
from helpers import ROOT

TIMING_FILES = sorted((ROOT / "benchmarks/timing").glob("*.py"))


def find_package_names(source):
    """Return the dotted names that `source` imports from sparsebench, and those of the attributes it reads on them."""
    nodes = list(ast.walk(ast.parse(source)))
    dotted_names_by_alias = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            dotted_names_by_alias |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    attribute_names = [
        f"{dotted_names_by_alias[node.value.id]}.{node.attr}"
        for node in nodes
        if isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Name)
        and node.value.id in dotted_names_by_alias
    ]
    dotted_names = {*dotted_names_by_alias.values(), *attribute_names}
    return sorted(name for name in dotted_names if name.split(".")[0] == "sparsebench")


def find_undefined_names(source):
    undefined_names = []
    for name in find_package_names(source):
        try:
            pkgutil.resolve_name(name)
        except ImportError, AttributeError:
            undefined_names.append(name)
    return undefined_names


@pytest.mark.parametrize("path", TIMING_FILES, ids=lambda path: path.name)
def test_timing_module_uses_only_defined_package_names(path):
    assert find_undefined_names(path.read_text()) == []


def test_undefined_modules_names_and_attributes_are_detected():
    source = """
import uninstalled_peer_library
import sparsebench.missing_module
from sparsebench.blocks import neighbours
from sparsebench.tasks import get_task

def build_index():
    from sparsebench.studies.costs import missing_function
    return neighbours.IVFIndex, neighbours.MissingClass
"""
    assert find_undefined_names(source) == [
        "sparsebench.blocks.neighbours.MissingClass",
        "sparsebench.missing_module",
        "sparsebench.studies.costs.missing_function",
    ]
