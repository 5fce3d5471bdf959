"""The task registry, and the properties by which a task states its suite's special cases."""

from collections import Counter
from dataclasses import asdict

import pytest

from sparsebench.tasks import get_task, list_tasks

TASKS = [get_task(name) for name in list_tasks()]


def test_suite_sizes():
    suite_sizes = Counter(name.split("/")[0] for name in list_tasks())
    assert suite_sizes == {
        "adroit": 12,
        "mujoco": 6,
        "maze2d": 3,
        "metaworld": 50,
        "metaworld-pixels": 50,
        "metaworld-images": 50,
        "control": 6,
        "withheld": 6,
        "probe": 3,
    }


def test_metaworld_environments_match_library():
    from metaworld.policies import ENV_POLICY_MAP

    assert {task.environment for task in TASKS if task.name.startswith("metaworld")} == set(ENV_POLICY_MAP)


@pytest.mark.parametrize(
    ("task_name", "sources", "recipe", "policy_steps"),
    [
        ("adroit/door-expert", ("bundled", "official", "rebuilt"), "policy_rollouts", {"door-expert": 200_000}),
        ("adroit/door-human", ("official", "rebuilt"), None, {}),
        ("adroit/pen-expert", ("official", "rebuilt"), None, {}),
        ("mujoco/hopper-medium", ("bundled", "official"), "policy_rollouts", {"hopper-medium": 1_000_000}),
        ("maze2d/large", ("bundled", "official"), "maze_controller", {}),
        ("metaworld-pixels/push", ("bundled",), "scripted_expert", {}),
        ("control/humanoid", ("bundled",), "policy_rollouts", {"humanoid-expert": 25_000}),
        ("control/pendulum", ("bundled",), "policy_rollouts", {"pendulum-expert": 5000}),
        ("probe/point", ("bundled",), "random_actions", {}),
        ("probe/guided", ("bundled",), "probe_controller", {}),
    ],
)
def test_task_declares_its_data_sources(task_name, sources, recipe, policy_steps):
    task = get_task(task_name)
    assert (task.sources, task.bundled_recipe, task.behaviour_policy_steps) == (sources, recipe, policy_steps)


def test_reference_scores_are_percentages_except_for_goal_counts_and_returns():
    rescaled_names = {task.name for task in TASKS if task.reference_scores != (0, 100)}
    assert rescaled_names == {name for name in list_tasks() if name.startswith(("maze2d/", "control/", "withheld/"))}
    assert get_task("maze2d/medium").reference_scores == (0, 2.85)
    assert get_task("control/pendulum").reference_scores == (-1267.22, -177.31)


def test_only_probe_and_pendulum_do_not_use_mujoco():
    assert {task.name for task in TASKS if not task.uses_mujoco} == {
        "probe/point",
        "probe/guided",
        "probe/memory",
        "control/pendulum",
        "withheld/pendulum",
    }


def test_only_cloned_tasks_have_demonstration_task():
    actual = {task.name: task.demonstration_task for task in TASKS if task.demonstration_task is not None}
    assert actual == {
        f"adroit/{skill}-cloned": f"adroit/{skill}-human" for skill in ("pen", "door", "hammer", "relocate")
    }


def test_pixel_task_has_matching_state_task():
    state_task = get_task("metaworld/push-wall")
    assert get_task("metaworld-pixels/push-wall").state_task == state_task
    assert state_task.state_task == state_task


def test_protocol_of_builtin_task_is_all_its_fields():
    assert all(task.get_protocol() == asdict(task) for task in TASKS)
