"""Tasks that a study file defines, with datasets in each supported format."""

import json
import shlex
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from helpers import run_cli, save_arrays
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from sparsebench import SparsebenchError, data_info, evaluate, load_policy, make_report, reproduce, train
from sparsebench.contract.data import Episode
from sparsebench.data.loading import DataRequest
from sparsebench.tasks.collector import CollectorState, RolloutCollector
from sparsebench.tasks.custom import CustomTask, CustomTaskConfig
from sparsebench.tasks.rollout import run_episodes

TASK_REFERENCE = "study.toml:mine/task"
LINE_TASK = {"environment": "line_environment:Line-v0", "success": "info.at_goal"}
LINE_OBSERVATION_SPACE = Dict({"position": Box(-99, 99, (1,)), "extra": Dict({"time": Box(0, 99, (1, 1))})})
LINE_SOURCE = '''
import gymnasium, numpy as np
from gymnasium.spaces import Box, Dict

class Line(gymnasium.Env):
    """Moves right at a speed in [0, 3], and truncates the episode itself after five steps."""
    observation_space = Dict({"position": Box(-99, 99, (1,)), "extra": Dict({"time": Box(0, 99, (1, 1))})})
    action_space = Box(0, 3, (1,))

    def reset(self, seed=None, options=None):
        self.position = np.zeros(1, np.float32)
        self.time = 0
        return {"position": self.position, "extra": {"time": [[0]]}}, {}

    def step(self, action):
        assert action in self.action_space
        self.position = self.position + action
        self.time += 1
        observation = {"position": self.position, "extra": {"time": [[self.time]]}}
        return observation, -1.0, False, self.time == 5, {"at_goal": self.position[0] > 10}

gymnasium.register("Line-v0", Line, max_episode_steps=50)
'''


def make_task(**fields):
    return CustomTask.of("mine/task", CustomTaskConfig(**fields))


def write_study(methods=("bc",), **task_fields):
    definition = "\n".join(f"{name} = {json.dumps(value)}" for name, value in task_fields.items())
    Path("study.toml").write_text(f"""title = "Custom"
        methods = {json.dumps(methods)}
        tasks = ["mine/task"]
        [budgets.quick]
        seeds = [0]
        episodes = 3
        settings.all = {{ updates = 300, hidden = [32], learning_rate = 0.01 }}
        [new_tasks."mine/task"]
        {definition}""")


@pytest.fixture
def line_module(tmp_path, monkeypatch):
    Path("line_environment.py").write_text(LINE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)


def write_line_dataset(data_format="hdf5"):
    """Write five steps at each of three speeds, without an environment spec. Only the fastest reaches the goal."""
    data_directory = Path("line_dataset/data").absolute()
    data_directory.parent.mkdir()
    storage = MinariStorage.new(data_directory, LINE_OBSERVATION_SPACE, Box(0, 3, (1,)), data_format=data_format)
    storage.update_metadata({"dataset_id": "line-v0", "minari_version": minari.__version__})
    times = np.arange(6, dtype=np.float32)
    storage.update_episodes(
        EpisodeBuffer(
            observations={"position": speed * times[:, None], "extra": {"time": times[:, None, None]}},
            actions=np.full((5, 1), speed, np.float32),
            rewards=[-1.0] * 5,
            terminations=[False] * 5,
            truncations=[False] * 4 + [True],
            infos={"at_goal": speed * times > 10, "unused": times},
        )
        for speed in (0.5, 1.5, 3)
    )


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari_dataset_with_nested_observations_equals_flat_file(line_module, data_format):
    task = make_task(**LINE_TASK)
    write_line_dataset(data_format)
    dataset = DataRequest.of(task, dataset="line_dataset").load()
    assert dataset.observations[-2:].tolist() == [[4, 12], [5, 15]]
    assert dataset.rewards.tolist() == [0] * 13 + [1, 1]
    assert dataset.actions[::5, 0] == pytest.approx([-2 / 3, 0, 1])

    times = np.tile(np.arange(5.0), 3)
    speeds = np.repeat([0.5, 1.5, 3], 5)
    arrays = {"actions": speeds, "rewards": -np.ones((15, 1)), "timeouts": 1.0 * (times == 4), "metadata/note": [1]}
    for field, field_times in ("observations", times), ("next_observations", times + 1):
        arrays |= {f"{field}/position": speeds * field_times, f"{field}/extra/time": field_times[:, None, None]}
    for file_name in "flat.npz", "flat.h5":
        path = save_arrays(arrays | {"infos/at_goal": speeds * (times + 1) > 10}, file_name)
        assert DataRequest.of(task, dataset=path).load_info().checksum == dataset.info.checksum
    with pytest.raises(SparsebenchError, match="infos/at_goal"):
        DataRequest.of(task, dataset=save_arrays(arrays)).load()


def test_study_trains_reports_and_evaluates_custom_task(line_module):
    write_line_dataset()
    write_study(["bc", "filtered_bc"], **LINE_TASK, dataset="line_dataset")
    result = reproduce(["study.toml"])
    assert not result.problems
    cell = list(result.own.tables[0].cells.values())[1]
    assert cell.mean == 100
    assert "already done" in run_cli(*shlex.split(cell.command)[1:]).stderr

    checkpoint = f"runs/{cell.records[0].checkpoint}"
    assert evaluate(checkpoint, task=TASK_REFERENCE).returns == [-5] * 3
    assert load_policy(checkpoint, task=TASK_REFERENCE)({"position": [0], "extra": {"time": [[0]]}})[0] > 2.5
    with pytest.raises(SparsebenchError, match="--task"):
        evaluate(checkpoint)

    write_study(["bc", "filtered_bc"], **LINE_TASK | {"success": "terminated"}, dataset="line_dataset")
    assert {cell.status for cell in make_report(["study.toml"]).tables[0].cells.values()} == {"missing"}


def test_return_rule_rewards_only_last_step_of_episode(line_module):
    task = make_task(**LINE_TASK | {"success": "return > -6"})
    collector = RolloutCollector(task, "sparse", 0, CollectorState.create(task, 1))
    rewards = [collector.collect(lambda *_: -np.ones((1, 1)), 3)[2] for _ in range(4)]
    assert np.ravel(rewards).tolist() == [0, 0, 0, 0, 1] * 2 + [0, 0]


def test_task_without_dataset_trains_only_on_policy_methods(line_module):
    write_study(**LINE_TASK | {"success": "return > -6"})
    assert train("ppo", TASK_REFERENCE, steps=1, episodes=1)[0].score == 100
    with pytest.raises(SparsebenchError, match="has no dataset"):
        train("bc", TASK_REFERENCE)


@pytest.mark.parametrize(
    ("success", "expected_rewards"),
    [("terminated", [0, 0, 1]), ("reward > 1.5", [0, 1, 0]), ("return>2", [0, 0, 1]), ("return > 1e1", [0, 0, 0])],
)
def test_success_rule_defines_sparse_rewards(success, expected_rewards):
    episode = Episode(np.zeros((4, 3)), np.zeros((3, 1)), np.array([1, 2, -0.5]), terminated=True)
    assert make_task(environment="Pendulum-v1", success=success).sparse_rewards(episode).tolist() == expected_rewards


def test_task_uses_registered_time_limit_and_selected_observation_keys():
    task = make_task(environment="PointMaze_UMaze-v3", success="info.success", keys=["observation", "desired_goal"])
    (episode,) = run_episodes(task, lambda _: np.zeros((task.environment_count, 2)), [0])
    assert episode.observations.shape == (301, 6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"environment": "Pendlum-v1"}, "cannot be created"),
        ({"environment": "CartPole-v1"}, "Box actions"),
        ({"success": "won"}, "success must be"),
        ({"keys": ["goal"]}, "unknown observation key"),
    ],
)
def test_invalid_task_config_is_rejected(overrides, message):
    with pytest.raises(SparsebenchError, match=message):
        make_task(**{"environment": "Pendulum-v1", "success": "terminated"} | overrides)


def test_environment_modules_include_registration_class_bases_and_wrappers(line_module):
    Path("long_line.py").write_text("from line_environment import Line\nclass LongLine(Line): pass")
    Path("line_wrapper.py").write_text("import gymnasium\nclass LineWrapper(gymnasium.Wrapper): pass")
    Path("line_registry.py").write_text(
        "from gymnasium.envs.registration import WrapperSpec, register\n"
        "wrapper = WrapperSpec('LineWrapper', 'line_wrapper:LineWrapper', {})\n"
        "register('LongLine-v0', 'long_line:LongLine', max_episode_steps=5, additional_wrappers=(wrapper,))"
    )
    task = make_task(environment="line_registry:LongLine-v0", success="terminated")
    assert task.environment_modules == ("line_environment", "line_registry", "line_wrapper", "long_line")


@pytest.mark.parametrize("environment", ["Pendulum-v1", "gymnasium_robotics:AdroitHandDoor-v1"])
def test_environment_modules_exclude_libraries(environment):
    assert make_task(environment=environment, success="terminated").environment_modules == ()


def test_study_trains_on_flat_file_in_d3rlpy_layout():
    """d3rlpy 1 marks episode ends in `episode_terminals`, and stores no next observations."""
    rng = np.random.default_rng(0)
    arrays = {
        "observations": rng.normal(size=(40, 3)),
        "actions": rng.uniform(-2, 2, (40, 1)),
        "rewards": np.repeat([-1.0, -9.0, -2.0, -8.0], 10),
        "terminals": np.zeros(40),
        "episode_terminals": np.tile(np.arange(10) == 9, 4).astype(float),
        "discrete_action": False,
    }
    save_arrays(arrays, "pendulum.h5")
    write_study(["iql"], environment="Pendulum-v1", success="return > -50", dataset="pendulum.h5", horizon=10)
    info = data_info(TASK_REFERENCE)
    assert (info.episodes, info.steps, info.successful_episodes, info.failed_episodes) == (4, 40, 2, 2)
    assert info.mean_return == -50
    assert not reproduce(["study.toml"]).problems


def test_d3rlpy_pendulum_file_statistics(public_data):
    path = public_data / "flat-hdf5/pendulum_random_v1.1.0.h5"
    with h5py.File(path) as file:
        success_count = (file["rewards"][:].reshape(500, 199).sum(axis=1) > -1000).sum()
    info = DataRequest.of(make_task(environment="Pendulum-v1", success="return > -1000"), dataset=path).load_info()
    assert (info.episodes, info.steps, info.successful_episodes) == (500, 500 * 199, success_count)
    assert info.mean_return == pytest.approx(-1223.6, abs=0.05)


@pytest.mark.parametrize("environment", ["FetchReach-v4", "FetchPickAndPlace-v4"])
def test_fetch_episode_is_determined_by_its_seed(environment):
    task = make_task(environment=environment, success="info.is_success", horizon=5)
    simulator = task.create_simulator()
    first, other, same = ([simulator.reset(seed), simulator.step(np.ones(4)).observation] for seed in (0, 1, 0))
    np.testing.assert_array_equal(first, same)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("environment", "uses_mujoco"),
    [("Pendulum-v1", False), (LINE_TASK["environment"], False), ("Hopper-v5", True), ("PointMaze_UMaze-v3", True)],
)
def test_task_detects_whether_its_environment_uses_mujoco(line_module, environment, uses_mujoco):
    assert make_task(environment=environment, success="terminated").uses_mujoco == uses_mujoco
