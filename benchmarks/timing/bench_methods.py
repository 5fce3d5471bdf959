"""Times each method's update and compilation, with its default networks.

The gate matches cases between commits by file name, function name and parameter ids.
"""

import jax
import numpy as np
import pytest
import workloads

from sparsebench.contract.method import OffPolicyMethod, OnPolicyMethod
from sparsebench.methods.discovery import list_methods
from sparsebench.methods.loading import load_method_class

pytestmark = pytest.mark.parametrize("method_name", list_methods())


def compile_on_policy_update(method):
    """Return a function that runs `method.update` on a recorded rollout."""
    if method.library != "jax":
        pytest.skip(f"only JAX methods can be compiled; this one uses {method.library}")
    state, data = workloads.init_state_and_data(method)
    step = np.int32(method.updates // 2)
    rollout = workloads.make_recorded_rollout(method.rollout_steps, method.environments)
    arguments = jax.device_put((state, data, jax.random.PRNGKey(0), step, rollout))
    compiled_update = jax.jit(method.update).lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled_update(*arguments))


def test_update(method_name, select_by_size, time_workload):
    """One on-policy update without simulators, or two others, since some actors update on every second one."""
    method_class = load_method_class(method_name)
    settings = workloads.get_batch_settings(method_name, scale=select_by_size(1, 4))
    if issubclass(method_class, OnPolicyMethod):
        time_workload(compile_on_policy_update(method_class(**settings)))
    elif issubclass(method_class, OffPolicyMethod):  # with their simulator steps
        time_workload(workloads.make_online_workload(workloads.make_backend(method_name, None, **settings), 2))
    else:
        backend = workloads.make_backend(method_name, workloads.load_small_dataset(), **settings)
        time_workload(workloads.make_update_workload(backend, update_count=2))


@pytest.mark.large
def test_compilation(method_name, time_workload):
    """Tracing and compilation, without JAX's in-memory and persistent caches."""
    dataset = workloads.load_small_dataset()

    def compile_backend():
        jax.clear_caches()
        workloads.make_backend(method_name, dataset).compile()

    workloads.make_backend(method_name, dataset)  # imports the method and caches its neighbour table, if it has one
    with jax._src.config.enable_compilation_cache(False):
        time_workload(compile_backend, round_count=2, warm_up=False)
