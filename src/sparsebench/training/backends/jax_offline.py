"""Compiles an offline JAX method for one dataset."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparsebench.blocks.dense_kernels import use_dense_kernels
from sparsebench.contract.data import Dataset, Precision
from sparsebench.contract.method import Method, has_carry
from sparsebench.errors import SparsebenchError, record_source_location
from sparsebench.storage.provenance import has_only_avx2
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import Policy
from sparsebench.training.backends.base import (
    KeyStream,
    Leaves,
    RunStates,
    TrainingBackend,
    make_spec,
    validate_actions,
    validate_metrics,
)
from sparsebench.training.backends.jax_acting import init_carries, make_episodic_policy, step_episodes, to_strong_type
from sparsebench.training.fingerprints import compute_jax_fingerprint

# Without this option XLA chooses kernels by timing them, so results vary between compilations.
GPU_OPTIONS: dict[str, Any] = {"xla_gpu_deterministic_ops": True}
ACCELERATOR_MATMUL_PRECISIONS = {"float32": "float32", "tensorfloat32": "tensorfloat32", "bfloat16": "BF16_BF16_F32"}
# With AVX2, `dense_matmul` is faster on Eigen's float32 products than on YNNPACK's, the default.
EIGEN_MATMUL_OPTIONS: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
# `init` runs once, so its compilation takes far longer than its execution.
CPU_INIT_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": 1}


def derive_key(seed: jax.Array, stream: KeyStream) -> jax.Array:
    return jax.random.fold_in(jax.random.PRNGKey(seed), int(stream))


def flatten_with_names(state: Any) -> tuple[list[str], Leaves, Any]:
    """Return the names, leaves and structure of a pytree."""
    paths_and_leaves, structure = jax.tree.flatten_with_path(state)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths_and_leaves]
    return names, [leaf for _, leaf in paths_and_leaves], structure


class JaxOfflineBackend(TrainingBackend):
    """The compiled functions take flat lists of arrays, which are cheap to pass and put no field names in programs."""

    _input_structure: Any
    _state_structure: Any
    _uses_dense_kernels = False

    def __init__(
        self, method: Method, task: Task, dataset: Dataset | None, precision: Precision = "float32", debug: bool = False
    ) -> None:
        """With `debug`, nothing is traced or compiled. The caller then disables `jit`."""
        self.method = method
        self.task = task
        self.spec = make_spec(task, dataset)
        self.metric_names = []
        with record_source_location(method.prepare):
            data = method.prepare(dataset) if dataset else None
            self._host_inputs, self._input_structure = jax.tree.flatten((self.spec, data))
            unique_inputs = {id(array): array for array in self._host_inputs}  # samplers may share an array
            device_inputs = {identity: jax.device_put(array) for identity, array in unique_inputs.items()}
        self.inputs = [device_inputs[id(array)] for array in self._host_inputs]
        # The policy acts on the CPU, beside its simulators, so it rounds as it does when loaded from a checkpoint.
        self._cpu = jax.devices("cpu")[0]
        self._jitted_update = jax.jit(self._update)
        self._lowered: dict[str, Any] = {}  # by the name of the method of this class
        self._compiled: dict[str, Callable[..., Any]] = {}
        self._last_group: tuple[list[Leaves], Leaves] = [], []  # each seed's leaves, and the device's stacked copy
        if not debug:
            self._lower_programs(precision)

    def _lower_programs(self, precision: Precision) -> None:
        with record_source_location(self.method.init):
            traced_init = jax.jit(self._init).trace(self.inputs, np.uint32(0))
        self._state_shapes = traced_init.out_info
        self._lowered["_init"] = traced_init.lower()
        with jax.default_device(self._cpu):
            self._lower_acting()
        if jax.default_backend() != "cpu":
            with jax.default_matmul_precision(ACCELERATOR_MATMUL_PRECISIONS[precision]):
                self._lower_training()
            self.precision = precision
            return
        try:
            with use_dense_kernels(precision == "bfloat16") as scope:
                self._lower_training()
        except Exception:
            if not scope.is_used:
                raise
            jax.clear_caches()  # they hold traces with `dense_matmul`, which lacks forward-mode derivatives
            self._lower_training()
        else:
            self._uses_dense_kernels = scope.is_used
            self.precision = "bfloat16" if scope.is_used and scope.uses_bfloat16 else "float32"

    def _get_compiler_options(self, program_name: str) -> dict[str, Any] | None:
        if jax.default_backend() != "cpu":
            return GPU_OPTIONS if jax.default_backend() == "gpu" else None
        if program_name.startswith("_update") and self._uses_dense_kernels and self.precision == "float32":
            return EIGEN_MATMUL_OPTIONS if has_only_avx2() else None
        return CPU_INIT_OPTIONS if program_name == "_init" else None

    def _lower(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Lower a method of this class, and return the shapes of its result."""
        lowered = self._lowered[function.__name__] = jax.jit(function).lower(*arguments)
        return lowered.out_info

    def _get_compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the compiled form of a method of this class. In debug mode it has none."""
        return self._compiled[function.__name__] if self._lowered else function

    def _lower_acting(self) -> None:
        row_count = self.task.environment_count
        observations = np.zeros((row_count, self.task.observation_size), np.float32)
        if has_carry(self.method):
            keys, time_steps = np.zeros((row_count, 2), np.uint32), np.zeros(row_count, np.int32)
            carries = self._lower(self._init_carries, self._state_shapes, keys)
            self._lower(self._step_episodes, self._state_shapes, carries, observations, keys, time_steps)
        else:
            with record_source_location(self.method.act):
                self._lower(self._act, self._state_shapes, observations)

    def compute_fingerprint(self, code_digest: str) -> str:
        return compute_jax_fingerprint((lowered.as_text() for lowered in self._lowered.values()), self._host_inputs)

    def _trace_update(self, *experience: Any) -> None:
        """Trace one update, validate the state that it returns, and set `metric_names`."""
        with record_source_location(self.method.update):
            self.traced_update = self._jitted_update.trace(
                self._state_shapes, self.inputs, np.uint32(0), np.int32(0), *experience
            )
            new_shapes, metrics = self.traced_update.out_info
            for name, *leaves in zip(self._leaf_names, self._state_shapes, new_shapes, strict=True):
                old_type, new_type = (f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves)
                if old_type != new_type:
                    raise SparsebenchError(
                        f"update turns {name} from {old_type} into {new_type}, so it would recompile"
                    )
        self.metric_names = sorted(metrics)

    def _lower_training(self) -> None:
        self._trace_update()
        seed, step = np.uint32(0), np.int32(0)
        self._lower(self._update_loop, self._state_shapes, self.zero_metric_sums(), self.inputs, seed, step, step)

    def _init(self, inputs: Leaves, seed: jax.Array) -> Leaves:
        spec, _ = self._input_structure.unflatten(inputs)
        state = self.method.init(derive_key(seed, KeyStream.INIT), spec)
        self._leaf_names, leaves, self._state_structure = flatten_with_names(state)
        return [to_strong_type(leaf) for leaf in leaves]

    def _update(
        self, leaves: Leaves, inputs: Leaves, seed: jax.Array, step: jax.Array, *experience: Any
    ) -> tuple[Leaves, Any]:
        _, data = self._input_structure.unflatten(inputs)
        key = jax.random.fold_in(derive_key(seed, KeyStream.UPDATE), step)
        result = self.method.update(self._state_structure.unflatten(leaves), data, key, step, *experience)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise SparsebenchError("update must return the new state and a dict of metrics")
        state, metrics = result
        validate_metrics(metrics)
        if jax.tree.structure(state) != self._state_structure:
            raise SparsebenchError(
                "update must return a state with the same structure as init's, or it would recompile"
            )
        return jax.tree.leaves(state), metrics

    def _update_and_sum(self, leaves: Leaves, metric_sums: jax.Array, *arguments: Any) -> tuple[Leaves, jax.Array]:
        leaves, metrics = self._jitted_update(leaves, *arguments)
        metric_sums = self.set_metric_names(metrics, metric_sums)
        return leaves, metric_sums + jnp.array([metrics[name] for name in self.metric_names], jnp.float32)

    def _update_loop(
        self, leaves: Leaves, metric_sums: jax.Array, inputs: Leaves, seed: jax.Array, start: jax.Array, stop: jax.Array
    ) -> tuple[Leaves, jax.Array]:
        # The bounds are arguments, so one compilation serves chunks of every size.
        return jax.lax.fori_loop(
            start, stop, lambda step, carry: self._update_and_sum(*carry, inputs, seed, step), (leaves, metric_sums)
        )

    def _act(self, leaves: Leaves, observations: jax.Array) -> jax.Array:
        actions = self.method.act(self._state_structure.unflatten(leaves), observations)
        validate_actions(actions, observations, self.task)
        return actions

    def _init_carries(self, leaves: Leaves, episode_keys: jax.Array) -> Any:
        return init_carries(self.method, self._state_structure.unflatten(leaves), episode_keys)

    def _step_episodes(self, leaves: Leaves, *rows: Any) -> tuple[Any, jax.Array]:
        return step_episodes(self.method, self.task, self._state_structure.unflatten(leaves), *rows)

    def _lower_vectorised_loop(self, seed_count: int) -> Any:
        shapes = [jax.ShapeDtypeStruct((seed_count, *leaf.shape), leaf.dtype) for leaf in self._state_shapes]
        metric_sums = np.stack([self.zero_metric_sums()] * seed_count)
        seeds, step = np.zeros(seed_count, np.uint32), np.int32(0)
        vectorised_loop = jax.jit(jax.vmap(self._update_loop, in_axes=(0, 0, None, 0, None, None)))
        with jax.default_matmul_precision(ACCELERATOR_MATMUL_PRECISIONS[self.precision]):
            return vectorised_loop.lower(shapes, metric_sums, self.inputs, seeds, step, step)

    def compile(self, seed_count: int = 1) -> None:
        for name, lowered in self._lowered.items():
            is_vectorised = name == "_update_loop" and seed_count > 1
            cache_key = f"{name} x{seed_count}" if is_vectorised else name
            if cache_key not in self._compiled:
                program = self._lower_vectorised_loop(seed_count) if is_vectorised else lowered
                self._compiled[cache_key] = program.compile(self._get_compiler_options(name))

    def get_leaf_names(self, leaves: Leaves) -> list[str]:
        return self._leaf_names

    def init(self, seed: int) -> Leaves:
        return self._get_compiled(self._init)(self.inputs, np.uint32(seed))

    def run_updates(self, states: RunStates, seeds: Sequence[int], start: int, stop: int) -> RunStates:
        """Several seeds run under `vmap`."""
        bounds = np.int32(start), np.int32(stop)
        if len(seeds) == 1:
            new_state = self._get_compiled(self._update_loop)(*states[0], self.inputs, np.uint32(seeds[0]), *bounds)
            return [jax.block_until_ready(new_state)]
        host_leaves, device_leaves = self._last_group
        if [id(leaves) for leaves, _ in states] != list(map(id, host_leaves)):
            device_leaves = [np.stack(arrays) for arrays in zip(*(leaves for leaves, _ in states), strict=True)]
        metric_sums = np.stack([sums for _, sums in states])
        device_leaves, metric_sums = self._compiled[f"_update_loop x{len(seeds)}"](
            device_leaves, metric_sums, self.inputs, np.array(seeds, np.uint32), *bounds
        )
        stacked_leaves = jax.device_get(device_leaves)  # for checkpoints and evaluation
        host_leaves = [[leaf[index] for leaf in stacked_leaves] for index in range(len(seeds))]
        self._last_group = host_leaves, device_leaves
        return list(zip(host_leaves, np.asarray(metric_sums), strict=True))

    def make_normalised_policy(self, leaves: Leaves) -> Policy:
        method_leaves = jax.device_put(leaves[: len(self._leaf_names)], self._cpu)
        if has_carry(self.method):
            init, step = self._get_compiled(self._init_carries), self._get_compiled(self._step_episodes)
            return make_episodic_policy(partial(init, method_leaves), partial(step, method_leaves))
        act = self._get_compiled(self._act)
        return lambda observations: np.asarray(act(method_leaves, observations))
