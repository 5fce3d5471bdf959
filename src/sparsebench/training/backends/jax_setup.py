"""Configures JAX for the current process."""

import jax

from sparsebench.files import get_cache_directory


def configure_jax() -> str:
    """Enable the compilation cache and float32 matrix products. Return the default platform."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Dispatching a small call to another thread costs more than the call. JAX reads no variable for this option.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")  # policies act on the CPU
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "float32")  # the precision that records state
    return jax.default_backend()


def get_device_name() -> str:
    return str(jax.devices()[0].device_kind)


def get_device_memory_bytes() -> int:
    """Return 0 for a CPU."""
    configure_jax()
    return int((jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0))
