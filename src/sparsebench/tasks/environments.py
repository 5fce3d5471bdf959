"""Creates Gymnasium environments. Gymnasium is imported on first use."""

import contextlib
import io
import sys
from collections.abc import Iterator
from enum import IntEnum
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from sparsebench.contract.data import Array
from sparsebench.tasks.simulators import StepResult

HALF_CHEETAH_WARNING = "compiler attribute 'settotalmass' is deprecated"  # of Gymnasium's model, not the user's


def import_gymnasium(environment: str) -> Any:
    """Import and return Gymnasium. Also register Gymnasium-Robotics if the id `environment` is unknown."""
    import gymnasium

    if environment not in gymnasium.registry:
        # The import prints a notice about the reward sign that adroit.py restores.
        with contextlib.redirect_stderr(io.StringIO()):
            import gymnasium_robotics  # noqa: F401
    return gymnasium


def _patch_robotics_joint_types(mujoco: Any) -> None:
    """Give Gymnasium-Robotics 1.4.2, if it is imported, joint types that can equal a NumPy integer.

    It asserts `joint_type in (HINGE, SLIDE)`, which is always false for MuJoCo 3.17's enum, so Fetch cannot be created.
    """
    utilities: Any = sys.modules.get("gymnasium_robotics.utils.mujoco_utils")
    if utilities and isinstance(utilities.mujoco, ModuleType):
        members = {name: int(member) for name, member in mujoco.mjtJoint.__members__.items()}
        utilities.mujoco = SimpleNamespace(**vars(mujoco) | {"mjtJoint": IntEnum("mjtJoint", members)})


def _print_mujoco_warning(message: str) -> None:
    if not message.startswith(HALF_CHEETAH_WARNING):
        print(f"WARNING: {message}", file=sys.stderr)


@contextlib.contextmanager
def configure_mujoco() -> Iterator[None]:
    """Wrap the creation of an environment. From then on, MuJoCo writes no MUJOCO_LOG.TXT to the working directory."""
    import mujoco

    log_config = mujoco.MjLogConfig.get()
    log_config.logto_file = False
    log_config.set()
    _patch_robotics_joint_types(mujoco)
    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(previous_handler or _print_mujoco_warning)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)


def make_unwrapped_environment(environment: str, **options: Any) -> Any:
    """Create the Gymnasium environment with the id `environment`, without its wrappers."""
    gymnasium = import_gymnasium(environment)
    with configure_mujoco():
        # Pass the spec, because the id of an older version triggers an out-of-date warning.
        return gymnasium.make(gymnasium.registry[environment], **options).unwrapped


class GymnasiumSimulator:
    """An unmodified Gymnasium environment that has no success flag."""

    def __init__(self, environment: str) -> None:
        self.env = make_unwrapped_environment(environment)

    def reset(self, seed: int) -> Array:
        observation, _ = self.env.reset(seed=seed)
        return np.asarray(observation)

    def step(self, action: Array) -> StepResult:
        observation, reward, terminated, _, _ = self.env.step(action)
        return StepResult(observation, float(reward), terminated=bool(terminated), success=False)
