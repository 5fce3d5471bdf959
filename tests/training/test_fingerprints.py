"""A JAX fingerprint depends on operations, not on Python names."""

import jax
import jax.numpy as jnp

from sparsebench.training.fingerprints import compute_jax_fingerprint


def test_function_names_do_not_change_the_fingerprint_but_call_targets_do():
    def compute_fingerprint(name, first=jnp.sin, second=jnp.cos):
        def inner(values):
            return first(values)

        def outer(values):
            return jax.jit(inner)(values) - jax.jit(second)(values)

        inner.__name__, outer.__name__ = f"{name}_inner", f"{name}_outer"
        program = jax.jit(outer).lower(jnp.eye(2)).as_text()
        assert f"{name}_inner" in program
        return compute_jax_fingerprint([program], [])

    assert compute_fingerprint("old") == compute_fingerprint("new")
    assert compute_fingerprint("old") != compute_fingerprint("old", jnp.cos, jnp.sin)
    assert compute_jax_fingerprint(["custom_call @lapack_a"], []) != compute_jax_fingerprint(
        ["custom_call @lapack_b"], []
    )
