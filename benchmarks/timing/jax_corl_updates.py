"""Serves timings of a JAX-CORL update: `jax_corl_updates.py CHECKOUT_DIRECTORY METHOD DATA.npz`."""

import importlib.util
import sys
from types import ModuleType
from unittest.mock import MagicMock

import jax
import numpy as np
from timers import serve_timing_requests


def import_algorithm(checkout_directory: str, module_name: str) -> ModuleType:
    """Import one of JAX-CORL's single-file algorithms, with its default configuration and without layer norm."""
    del sys.argv[1:]  # the module parses its configuration from the command line
    sys.modules |= {name: MagicMock() for name in ("d4rl", "gym", "wandb")}  # imported, but not used by an update
    spec = importlib.util.spec_from_file_location(module_name, f"{checkout_directory}/algos/{module_name}.py")
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    spec.loader.exec_module(module)
    module.nn.LayerNorm = lambda: lambda values: values  # sparsebench's and the papers' networks have no layer norm
    return module


def main() -> None:
    checkout_directory, method_name, data_path = sys.argv[1:]
    module_name = method_name.replace("_", "")
    module = import_algorithm(checkout_directory, module_name)

    arrays = dict(np.load(data_path))
    arrays["dones"] = arrays["dones_float"] = arrays["terminals"].astype(np.float32)
    dataset = jax.device_put(module.Transition(*(arrays[field] for field in module.Transition._fields)))
    config = module.config
    if method_name == "cql":
        config.action_dim = dataset.actions.shape[1]
        config.target_entropy = -config.action_dim

    key = jax.random.PRNGKey(0)
    create_train_state = getattr(module, f"create_{module_name}_train_state")
    state = create_train_state(key, dataset.observations[0], dataset.actions[0], config)
    algorithm = getattr(module, module_name.upper())()
    update_n_times = jax.jit(algorithm.update_n_times, static_argnums=3)

    def run_updates() -> int:
        nonlocal state, key
        key, update_key = jax.random.split(key)
        state, _ = jax.block_until_ready(update_n_times(state, dataset, update_key, config))
        return config.n_jitted_updates

    serve_timing_requests(run_updates)


if __name__ == "__main__":
    main()
