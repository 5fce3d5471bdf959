"""Policies with a carry and a key: each episode is independent of the others, in every command."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import PROBE

from sparsebench import SparsebenchError, collect, evaluate, load_policy, new_method, train
from sparsebench.api.check import plan_check
from sparsebench.data.loading import DataRequest
from sparsebench.tasks import get_task
from sparsebench.tasks.probe import ProbeTask
from sparsebench.tasks.rollout import SeedStream, make_episode_seeds, run_episodes
from sparsebench.training.checks import CheckFailed, MethodChecker
from sparsebench.training.policies import restore_policy

pytestmark = pytest.mark.usefixtures("compile_quickly")

# The first action is the step count, in hundredths. The second mixes the network, the episode's draw and the step's.
HOOKS = {
    "jax": """
    def init_carry(self, state, key):
        return 0, jax.random.uniform(key)

    def act_with_carry(self, state, carry, observation, key):
        count, offset = carry
        mixture = state.actor(observation)[0] + offset + jax.random.uniform(key) - 1
        return (count + 1, offset), jnp.array([count / 100, mixture / 2])
""",
    "torch": """
    def init_carry(self, state):
        return [state["normalise"].mean[0].zero_(), torch.rand(())]

    def act_with_carry(self, state, carry, observation):
        count, offset = carry
        action = torch.stack([count / 100, (state["actor"](observation)[0] + offset + torch.rand(()) - 1) / 2])
        count += 1
        return carry, action
""",
}


def write_method(library, old="", new=""):
    path = new_method("mine", torch=library == "torch")
    assert old in HOOKS[library]
    path.write_text(path.read_text().partition("\n    def act(")[0] + HOOKS[library].replace(old, new))
    return path


def get_step_counts(actions):
    return np.round(50 * np.asarray(actions)[..., 0]).tolist()  # the probe's actions are scaled by 2


@pytest.fixture(params=HOOKS)
def record(request, in_process):
    (record,) = train(write_method(request.param), PROBE, updates=2, evaluations=1, settings={"hidden": [32]})
    assert record.error is None
    return record


def test_episodes_are_independent_of_batching_in_training_evaluate_and_collect(record, monkeypatch):
    task, checkpoint = get_task(PROBE), Path("runs", record.checkpoint)
    seeds = make_episode_seeds(SeedStream.SCORE, 0, 50)
    policy = restore_policy(checkpoint, task, method_file="mine.py")
    episodes = list(run_episodes(task, policy, seeds))
    assert len(set(map(len, episodes))) > 3  # so rows are reused at different times
    assert all(get_step_counts(episode.actions) == list(range(len(episode))) for episode in episodes)
    second_actions = np.concatenate([episode.actions[:, 1] for episode in episodes])
    assert len(set(second_actions)) > 0.99 * len(second_actions)
    assert [episode.rewards.sum() for episode in episodes] == record.returns
    assert evaluate(checkpoint, method="mine.py").returns == record.returns

    for actual, expected in zip(run_episodes(task, policy, seeds[::-3]), episodes[::-3], strict=True):
        np.testing.assert_array_equal(actual.actions, expected.actions)
    with monkeypatch.context() as patch:
        patch.setattr(ProbeTask, "environment_count", 3)
        for actual, expected in zip(run_episodes(replace(task, version=0), policy, seeds[:7]), episodes, strict=False):
            np.testing.assert_allclose(actual.actions, expected.actions, atol=1e-5)

    collect(PROBE, out="collected", episodes=20, policy=checkpoint, method="mine.py")
    collected = DataRequest.of(PROBE, dataset="collected").read().episodes
    assert [get_step_counts(episode.actions) for episode in collected] == [
        list(range(len(episode))) for episode in collected
    ]


def test_loaded_policy_requires_reset_and_resets_selected_rows(record):
    policy, observations = load_policy(f"runs/{record.checkpoint}", method="mine.py"), np.zeros((3, 2))
    with pytest.raises(SparsebenchError, match=r"call policy\.reset\(\) at the start"):
        policy(observations)
    policy.reset(seed=5)
    first_actions = policy(observations)
    assert len(set(first_actions[:, 1])) == 3
    assert get_step_counts(policy(observations)) == [1, 1, 1]
    policy.reset(mask=[False, True, False])
    assert get_step_counts(policy(observations)) == [2, 0, 2]
    with pytest.raises(SparsebenchError, match="got 1 rows for 3 episodes"):
        policy(observations[0])
    policy.reset(seed=5)
    np.testing.assert_allclose(policy(observations[0]), first_actions[0], atol=1e-6)

    source = Path("mine.py").read_text()
    Path("mine.py").write_text(source.replace("count + 1", "count + 2").replace("count += 1", "count += 2"))
    with pytest.raises(SparsebenchError, match="gives other actions"):  # although its first step is the same
        load_policy(f"runs/{record.checkpoint}", method="mine.py")


def test_check_detects_memory_outside_the_carry():
    write_method("torch", "count, offset = carry", 'count, offset = state["normalise"].mean[0], carry[1]')
    with pytest.raises(CheckFailed, match="keep all memory in the carry"):
        MethodChecker(plan_check("mine.py", {})).check_repeatability()


@pytest.mark.parametrize(
    ("library", "old", "new", "message"),
    [
        ("jax", "count + 1,", "count + 0.5,", r"turns the carry from \('int32\[\]', .* into \('float32\[\]'"),
        ("jax", "(count + 1, offset), jnp", "jnp", "must return the next carry and the action"),
        ("torch", "carry, action\n", "carry, action[None]\n", r"shape torch.Size\(\[1, 2\]\); expected \(2,\)"),
    ],
)
def test_invalid_result_is_reported_at_the_hook(library, old, new, message):
    line = write_method(library, old, new).read_text().partition("def act_with_carry")[0].count("\n") + 1
    with pytest.raises(SparsebenchError, match=rf"{message}.*mine\.py, line {line}"):
        MethodChecker(plan_check("mine.py", {})).run_checks()
