"""The FLOP count behind `--dry-run`."""

from helpers import HOPPER, make_method

from sparsebench.studies.costs import count_flops, make_synthetic_dataset
from sparsebench.tasks import get_task
from sparsebench.training.worker import create_backend


def test_matmul_flops_of_an_update():
    """The backward pass costs twice the forward pass, apart from the gradient of the observations."""
    task, batch_size, width = get_task(HOPPER), 32, 48
    backend = create_backend(
        make_method("bc", hidden=(width, width), batch_size=batch_size), task, make_synthetic_dataset(task)
    )
    expected = 2 * batch_size * (2 * 11 * width + 3 * width * width + 3 * width * 3)
    assert count_flops(backend.traced_update.jaxpr).matmul == expected
