"""The batched locomotion simulators against Gymnasium's own `step`."""

from dataclasses import replace

import numpy as np
import pytest

from sparsebench.tasks import get_task, simulators
from sparsebench.tasks.planar import PlanarRobotBatch


@pytest.mark.parametrize(("version", "thread_count"), [("v5", 1), ("v5", 2), ("v4", 1), ("v2", 1)])
@pytest.mark.parametrize("robot", ["hopper", "walker2d", "halfcheetah"])
def test_batch_equals_gymnasium_bit_for_bit(robot, version, thread_count, monkeypatch):
    monkeypatch.setattr(simulators, "_thread_count", thread_count)
    task = get_task(f"mujoco/{robot}-medium")
    task = replace(task, environment=task.environment.replace("v5", version))
    batches = task.create_simulator_batch(3), simulators.SequentialBatch(task.create_simulator)
    assert isinstance(batches[0], PlanarRobotBatch)
    rng = np.random.default_rng(0)
    ended_rows, reset_count, max_speed = range(3), 0, 0
    for step in range(200):
        for row in ended_rows:
            np.testing.assert_array_equal(*(batch.reset(row, reset_count) for batch in batches))
            reset_count += 1
        rows = np.arange(3) if step % 2 else np.array([0, 2])
        actions = rng.uniform(-3, 3, (len(rows), task.action_size)).clip(-1, 1).astype(np.float32)
        actual, expected = (batch.step(rows, actions) for batch in batches)
        for actual_field, expected_field in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(actual_field, expected_field)
        ended_rows, max_speed = rows[expected.terminated], max(max_speed, np.abs(expected.observations).max())
    assert (reset_count > 3) == (robot != "halfcheetah")
    assert robot != "walker2d" or max_speed == 10  # the observations were clipped
