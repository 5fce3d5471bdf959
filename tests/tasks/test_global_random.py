"""Custom environments that draw from NumPy's or Python's global generator."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sparsebench.studies.task_references import resolve_task
from sparsebench.tasks.collector import CollectorState, RolloutCollector
from sparsebench.tasks.custom import RANDOM_DETECTION_CALLS
from sparsebench.tasks.rollout import run_episodes

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")

SOURCE = """import gymnasium, numpy as np
{imports}
class Noise(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    def __init__(self):
        self.offset = {offset}
    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        {reset}
        return np.zeros(1), {{}}
    def step(self, action):
        self.time += 1
        return np.array([self.offset + {noise}]), 0.0, False, False, {{}}
gymnasium.register("Noise-v0", Noise, max_episode_steps=120)
"""
STUDY = """title = "Noise"
methods = ["ppo"]
tasks = ["noise"]
new_tasks.noise = { environment = "noise:Noise-v0", success = "terminated" }
budgets.quick = { seeds = [0], episodes = 1 }
"""
VARIANTS = {
    "numpy": {"offset": "np.random.rand()", "noise": "np.random.normal()"},
    "python": {"imports": "from random import gauss", "offset": "gauss()", "noise": "gauss()"},
    "seeded in reset": {"reset": "np.random.seed(seed)", "noise": "np.random.rand()"},
    "only late in an episode": {"noise": f"(np.random.rand() if self.time > {RANDOM_DETECTION_CALLS + 10} else 0)"},
    "not visible in the source": {"noise": "getattr(np, 'random').rand()"},
}


def make_task(**fields):
    Path("noise.py").write_text(SOURCE.format(**{"imports": "", "offset": 0, "reset": ""} | fields))
    Path("study.toml").write_text(STUDY)
    return resolve_task("study.toml:noise").task


def record_observations(task, seeds):
    episodes = run_episodes(task, lambda observations: 0 * observations, seeds)
    return [tuple(episode.observations[:, 0]) for episode in episodes]


@pytest.mark.parametrize("variant", VARIANTS)
def test_episode_depends_only_on_its_seed(variant):
    task, seeds = make_task(**VARIANTS[variant]), [2**62 + index for index in range(10)]
    episodes = record_observations(task, seeds)
    assert len(set(episodes)) == len(seeds)
    new_task = replace(task, name="new")  # it has its own simulators
    assert record_observations(new_task, seeds[:-3:-1]) == episodes[:-3:-1]


@pytest.mark.parametrize("variant", ["numpy", "python"])
def test_restored_collector_continues_exactly(variant):
    task = make_task(**VARIANTS[variant])
    collector = RolloutCollector(task, "sparse", 0, CollectorState.create(task, 2))
    collector.collect(lambda observations, _: observations, 131)
    restored_collector = RolloutCollector(task, "sparse", 0, collector.get_state())
    actual, expected = (
        source.collect(lambda observations, _: observations, 5)[0] for source in (restored_collector, collector)
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("variant", ["python", "seeded in reset"])
def test_callers_generators_are_not_disturbed(variant):
    def draw_samples(run_environment):
        np.random.seed(0)
        random.seed(0)
        samples = [np.random.normal(), random.gauss()]  # each caches a second sample
        run_environment()
        return [*samples, *np.random.normal(size=3), random.gauss(), random.random()]

    assert draw_samples(lambda: record_observations(make_task(**VARIANTS[variant]), [0])) == draw_samples(lambda: None)


def test_environment_with_its_own_generator_stops_paying_for_the_swap(monkeypatch):
    task = make_task(noise="self.np_random.random() + np.random.default_rng(0).random()")
    record_observations(task, [0])
    monkeypatch.delattr("sparsebench.tasks.global_random.GlobalRandomState.activate")
    record_observations(task, [1])
