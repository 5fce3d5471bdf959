"""The registry of built-in tasks. A simulator's library is imported only when the simulator is created."""

from sparsebench.errors import make_unknown_name_error
from sparsebench.tasks import adroit, control, maze2d, metaworld, mujoco, pixels, probe
from sparsebench.tasks.base import Task

_TASKS: dict[str, Task] = {
    task.name: task for suite in (adroit, mujoco, maze2d, metaworld, pixels, control, probe) for task in suite.TASKS
}


def list_tasks() -> list[str]:
    """Return the names of all built-in tasks."""
    return list(_TASKS)


def get_task(name: str) -> Task:
    """Return the built-in task called `name`."""
    if name not in _TASKS:
        raise make_unknown_name_error("task", name, _TASKS)
    return _TASKS[name]
