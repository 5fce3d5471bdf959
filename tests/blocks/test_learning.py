"""`Learner`'s optimisers against torch's."""

from functools import partial

import jax
import optax
import pytest
import torch

from sparsebench import SparsebenchError
from sparsebench.blocks.learning import Learner
from sparsebench.blocks.networks import Scalar

pytestmark = pytest.mark.usefixtures("compile_quickly")


def run_descent(loss, rates, **options):
    learner = Learner.create(Scalar(2.0), jax.random.key(0), **options)
    descend = jax.jit(lambda learner, rate: learner.descend(rate, lambda network: (loss(network()), {}))[0])
    for rate in rates:
        learner = descend(learner, rate)
    return learner


@pytest.mark.parametrize(
    ("options", "torch_optimiser"),
    [
        ({}, torch.optim.Adam),
        ({"optimiser": partial(optax.adamw, weight_decay=0.3)}, partial(torch.optim.AdamW, weight_decay=0.3)),
        ({"optimiser": partial(optax.sgd, momentum=0.5)}, partial(torch.optim.SGD, momentum=0.5)),
    ],
    ids=["default", "adamw", "sgd"],
)
def test_descend_matches_torch_with_a_decaying_rate(options, torch_optimiser):
    rates = [0.02 * 0.9**step for step in range(20)]
    parameter = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    optimiser = torch_optimiser([parameter])
    for rate in rates:
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        (parameter**4).backward()
        optimiser.step()
    learner = run_descent(lambda value: value**4, rates, **options)
    assert float(learner()) == pytest.approx(parameter.item(), rel=1e-4)
    assert not any(jax.tree.leaves(learner.reset_optimiser().opt_state))


def test_optimiser_with_a_line_search_gets_the_loss():
    learner = run_descent(lambda value: (value - 7) ** 2, [1.0] * 3, optimiser=optax.lbfgs)
    assert float(learner()) == pytest.approx(7, abs=1e-3)


def test_optimiser_with_its_own_rate_is_refused():
    with pytest.raises(SparsebenchError, match="function of the learning rate"):
        Learner.create(Scalar(), jax.random.key(0), optimiser=optax.adam(1e-3))
