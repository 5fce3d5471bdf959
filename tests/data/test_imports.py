"""The modules that importing the data and task packages loads."""

import subprocess
import sys

import pytest

SIMULATOR_PACKAGES = {"gymnasium", "gymnasium_robotics", "metaworld", "mujoco"}


@pytest.mark.parametrize(
    ("module_names", "forbidden_modules"),
    [
        ("sparsebench.data.paths", {"numpy", "filelock", "sparsebench.files", "sparsebench.tasks"}),
        ("sparsebench.tasks.collector, sparsebench.tasks.custom", {"jax", "sparsebench.data", *SIMULATOR_PACKAGES}),
        ("sparsebench.data.loading", {"jax", *SIMULATOR_PACKAGES}),
    ],
)
def test_import_loads_no_heavy_module(module_names, forbidden_modules):
    script = f"import sys, {module_names}; print(*sys.modules)"
    loaded_modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded_modules & forbidden_modules
