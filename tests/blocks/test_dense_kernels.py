"""The dense layers' matrix products against float64, and gradient accumulation against the full batch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import HOPPER, PROBE, init_state_and_data, load_arrays, make_flat_arrays, make_method

from sparsebench import load_policy, train
from sparsebench.blocks import learning
from sparsebench.blocks.dense_kernels import dense_matmul

pytestmark = pytest.mark.usefixtures("compile_quickly")


@pytest.mark.parametrize(
    ("row_count", "input_size", "output_size"),
    [(256, 256, 256), (33, 300, 256), (64, 256, 512), (256, 17, 256), (40, 256, 6), (9, 256, 1)],
)
@pytest.mark.parametrize("uses_bfloat16", [True, False])
def test_matmul_and_gradients_round_only_the_operands_of_wide_layers(row_count, input_size, output_size, uses_bfloat16):
    rng = np.random.default_rng(0)
    shapes = [(row_count, input_size), (input_size, output_size), (row_count, output_size)]
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    operand_dtype = torch.bfloat16 if uses_bfloat16 and min(input_size, output_size) >= 256 else torch.float32
    inputs, weights, gradient = (torch.tensor(array).to(operand_dtype).double().numpy() for array in arrays)

    def run_forward_and_backward(inputs, weights, gradient):
        outputs, vjp = jax.vjp(partial(dense_matmul, uses_bfloat16=uses_bfloat16), inputs, weights)
        return outputs, *vjp(gradient)

    expected_results = inputs @ weights, gradient @ weights.T, inputs.T @ gradient
    results = jax.jit(run_forward_and_backward)(*arrays)
    vmapped_results = jax.jit(jax.vmap(run_forward_and_backward))(*(np.stack([array, array]) for array in arrays))
    for actual, vmapped, expected in zip(results, vmapped_results, expected_results, strict=True):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, atol=2e-4)
        np.testing.assert_allclose(vmapped[1], expected, atol=2e-4)


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
def test_matmul_propagates_non_finite_inputs(value):
    assert not np.isfinite(dense_matmul(jnp.full((2, 256), value), jnp.ones((256, 256)), True)).any()


def test_record_stores_effective_precision_and_is_not_reused_for_another(in_process):
    def train_bc(precision, hidden):
        return train("bc", PROBE, updates=20, episodes=1, precision=precision, settings={"hidden": hidden})[0]

    bfloat16_record = train_bc("bfloat16", [256, 256])
    float32_record = train_bc("float32", [256, 256])
    narrow_record = train_bc("bfloat16", [64, 64])
    assert bfloat16_record.precision == "bfloat16"
    assert float32_record.precision == narrow_record.precision == "float32"
    bfloat16_loss = bfloat16_record.curve[-1].metrics["cloning_loss"]
    float32_loss = float32_record.curve[-1].metrics["cloning_loss"]
    actions = [load_policy(f"runs/{record.checkpoint}")(np.ones(2)) for record in (bfloat16_record, float32_record)]
    assert 0 < np.abs(actions[0] - actions[1]).max() < 0.02
    assert float32_loss == pytest.approx(bfloat16_loss, rel=1e-2)


def test_cql_microbatch_gradient_equals_full_batch_gradient(monkeypatch):
    method = make_method("cql", hidden=(16,), batch_size=32, action_samples=2, lagrange=True)
    state, data = init_state_and_data(method, load_arrays(make_flat_arrays(HOPPER), HOPPER))

    def run_update(max_activations, expect_microbatches):
        monkeypatch.setattr(learning, "MAX_MICROBATCH_ACTIVATIONS", max_activations)
        traced = jax.jit(lambda: method.update(state, data, jax.random.key(0), 0)).trace()
        assert ("f32[4,8,11]" in str(traced.jaxpr)) == expect_microbatches  # 4 microbatches of 8 observations
        updated_state, metrics = traced.lower().compile()()
        return jax.tree.leaves([updated_state.critics.opt_state.mu, metrics])

    microbatch_results = run_update(1000, expect_microbatches=True)
    full_batch_results = run_update(10**9, expect_microbatches=False)
    for actual, expected in zip(microbatch_results, full_batch_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
