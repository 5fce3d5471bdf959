"""Sparse-MuJoCo: locomotion rewarded only above the 75th percentile of the dataset's returns (Cen et al., 2024)."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from sparsebench.contract.data import Array, DataInfo, Episode, RawDataset
from sparsebench.errors import DataError
from sparsebench.tasks.base import Task
from sparsebench.tasks.environments import HALF_CHEETAH_WARNING, GymnasiumSimulator, configure_mujoco
from sparsebench.tasks.planar import PlanarRobotBatch

THRESHOLD_PERCENTILE = 75
STEPS_PER_POLICY = 1_000_000
# D4RL's random and expert returns (d4rl/infos.py).
REFERENCE_RETURNS = {
    "halfcheetah": (-280.178953, 12135.0),
    "hopper": (-20.272305, 3234.3),
    "walker2d": (1.629008, 4592.3),
}
FLAT_FILE_SUFFIXES = (".hdf5", ".h5", ".npz")


def _compile_with_mujoco_py_inertia(model_path: str) -> Any:
    """Compile a model in which a capsule of radius r and half-length l has the inertia of a cylinder of height 2l + r.

    MuJoCo did so up to version 2.1.0, the last that mujoco-py supports.
    """
    import mujoco

    spec, cylinder_spec = mujoco.MjSpec.from_file(model_path), mujoco.MjSpec.from_file(model_path)
    capsule_model = cylinder_spec.compile()
    for geom in cylinder_spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            capsule = capsule_model.geom(geom.id)
            radius, half_length, _ = capsule.size
            geom.type = mujoco.mjtGeom.mjGEOM_CYLINDER
            geom.fromto = np.full(6, np.nan)  # unset, because it would determine the length
            geom.size, geom.pos, geom.quat = [radius, half_length + radius / 2, 0], capsule.pos, capsule.quat
    cylinder_model = cylinder_spec.compile()
    spec.compiler.inertiafromgeom = False
    for index, body in enumerate(spec.bodies[1:], start=1):  # the first is the world
        source = cylinder_model.body(index)
        body.explicitinertial = True
        body.mass, body.inertia, body.ipos, body.iquat = source.mass[0], source.inertia, source.ipos, source.iquat
    return spec.compile()


class MujocoPySimulator(GymnasiumSimulator):
    """Stands in for a `-v2` environment, which needs mujoco-py: it is `-v4` with that engine's masses and inertias."""

    def __init__(self, environment: str) -> None:
        import mujoco

        super().__init__(environment.replace("-v2", "-v4"))
        with configure_mujoco(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", HALF_CHEETAH_WARNING)
            self.env.model = _compile_with_mujoco_py_inertia(self.env.fullpath)
        self.env.data = mujoco.MjData(self.env.model)


@dataclass(frozen=True)
class SparseMujocoTask(Task):
    threshold: float | None = None  # set by `fit`

    requires_dataset: ClassVar[bool] = True

    @property
    def variant(self) -> str:
        """The robot and its data tiers, such as `hopper-medium-expert`."""
        return self.name.removeprefix("mujoco/")

    @property
    def reference_returns(self) -> tuple[float, float]:
        """The success rate can change from 0 to 100 within 2% of the return, so tables show both."""
        return REFERENCE_RETURNS[self.variant.partition("-")[0]]

    @property
    def behaviour_policy_steps(self) -> dict[str, int]:
        robot, *tiers = self.variant.split("-")
        return {f"{robot}-{tier}": STEPS_PER_POLICY for tier in tiers}

    @property
    def d4rl_file_name(self) -> str:
        return f"{self.variant.replace('-', '_')}-v2.hdf5"

    def create_simulator(self) -> GymnasiumSimulator:
        simulator_class = MujocoPySimulator if self.environment.endswith("-v2") else GymnasiumSimulator
        return simulator_class(self.environment)

    def create_simulator_batch(self, row_count: int) -> PlanarRobotBatch:
        return PlanarRobotBatch(self.create_simulator().env, row_count)

    def is_protocol_outdated(self, protocol: Mapping[str, Any], data: DataInfo | None) -> bool:
        """Earlier releases scored D4RL's files on `-v4`, and no other flat file."""
        is_flat_file = data is not None and (
            data.source == "official" or data.name.lower().endswith(FLAT_FILE_SUFFIXES)
        )
        has_modern_masses = is_flat_file and protocol.get("environment", "").endswith("-v4")
        return has_modern_masses or super().is_protocol_outdated(protocol, data)

    def fit(self, raw_dataset: RawDataset) -> Self:
        returns = [
            _compute_running_returns(episode)[-1] for episode in raw_dataset.episodes if self.is_complete(episode)
        ]
        if not returns:
            raise DataError("the dataset has no complete episode: terminals and timeouts are never set")
        environment = self.environment
        if raw_dataset.origin == "d4rl":
            environment = environment.replace("-v5", "-v2")
        elif (raw_dataset.environment or "").endswith(("v2", "v3", "v4")):
            environment = environment.replace("-v5", "-v4")  # version 5 changed the survival bonus and a friction
        return replace(self, threshold=float(np.percentile(returns, THRESHOLD_PERCENTILE)), environment=environment)

    def sparse_rewards(self, episode: Episode) -> Array:
        assert self.threshold is not None, "threshold is None; call fit first"
        return _compute_running_returns(episode) > self.threshold

    def is_success(self, episode: Episode) -> bool:
        return bool(self.sparse_rewards(episode)[-1])


def _compute_running_returns(episode: Episode) -> Array:
    return np.cumsum(episode.rewards, dtype=np.float64)


TASKS = [
    SparseMujocoTask(
        name=f"mujoco/{robot.lower()}-{tier}",
        environment=f"{robot}-v5",
        horizon=1000,
        observation_size=observation_size,
        action_size=action_size,
    )
    for robot, observation_size, action_size in [("Hopper", 11, 3), ("Walker2d", 17, 6), ("HalfCheetah", 17, 6)]
    for tier in ("medium", "medium-expert")
]
