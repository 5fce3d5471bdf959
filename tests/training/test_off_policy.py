"""The runner's schedule and replay buffer for off-policy methods."""

from pathlib import Path

import numpy as np
import pytest
from helpers import PROBE, make_method, read_scalars

from sparsebench import SparsebenchError, train
from sparsebench.tasks import get_task
from sparsebench.training.backends.experience import ReplaySource

pytestmark = pytest.mark.usefixtures("compile_quickly")

COUNTING_METHOD = """
from dataclasses import dataclass
import jax.numpy as jnp
from sparsebench.blocks.sampling import Transitions
from sparsebench.contract.method import OffPolicyMethod

@dataclass(frozen=True)
class Counting(OffPolicyMethod):
    def needs(self):
        return ("rewards",)

    def prepare(self, dataset):
        return Transitions.of(dataset)

    def init(self, key, spec):
        return jnp.zeros(())

    def update(self, state, data, key, step, buffer):
        return state, {"step": step, "count": buffer.count, "episodes": len(data.starts)}

    def act(self, state, observation):
        return 0 * observation

    def explore(self, state, observation, key):
        return 0 * observation
"""


def test_schedule_dataset_and_event_steps(in_process):
    Path("counting.py").write_text(COUNTING_METHOD)
    settings = {"warmup_steps": 9, "environments": 3, "gradient_steps": 2}
    (record,) = train("counting.py", PROBE, steps=18, settings=settings, evaluations=6, episodes=1)
    assert [point.metrics["step"] for point in record.curve] == [0, 1, 2, 3, 4, 5]
    assert [point.metrics["count"] for point in record.curve] == [12, 12, 15, 15, 18, 18]
    assert record.curve[0].metrics["episodes"] == record.data.episodes
    events = read_scalars()["train/count"]
    assert [(event.step, event.value) for event in events] == [(count, count) for count in (12, 12, 15, 15, 18, 18)]


def test_buffer_holds_uniform_warm_up_actions_then_clipped_exploration_actions():
    task, method = get_task(PROBE), make_method("sac", steps=1000, warmup_steps=600, environments=2)
    source = ReplaySource(method, task, "sparse", 0, ReplaySource.create_leaves(method, task))
    for step in range(10):
        buffer = source.collect(lambda observations, _: np.tile([3.0, -0.5], (2, 1)), step)
    batch = buffer.get_batch(np.arange(buffer.count))
    assert np.histogram(batch.actions[:600], 4, (-1, 1))[0] == pytest.approx([300] * 4, abs=50)
    assert batch.actions[600:].tolist() == [[1, -0.5]] * 20
    np.testing.assert_allclose(batch.next_observations - batch.observations, 0.2 * batch.actions, atol=1e-6)
    np.testing.assert_array_equal(
        batch.rewards, np.linalg.norm(batch.next_observations - np.array([0.3, -0.2]), axis=1) <= 0.3
    )
    np.testing.assert_array_equal(batch.continues, np.abs(batch.next_observations).max(axis=1) <= 1)
    assert 0 < (1 - batch.continues).sum() < (1 - batch.has_next_action).sum() - 2  # some episodes were truncated


def test_run_that_would_end_in_its_warm_up_is_refused():
    with pytest.raises(SparsebenchError, match="steps must exceed warmup_steps; got 1000 and 5000"):
        train("sac", PROBE, steps=1000)
