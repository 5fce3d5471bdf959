"""MetaWorld from state: a Sawyer arm with an observed goal and a new layout in every episode."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sparsebench.contract.data import Array, Episode, RawDataset
from sparsebench.errors import DataError
from sparsebench.tasks.base import BundledRecipe, Task
from sparsebench.tasks.environments import configure_mujoco
from sparsebench.tasks.simulators import StepResult

SKILLS = """
    assembly basketball bin-picking box-close button-press button-press-topdown button-press-topdown-wall
    button-press-wall coffee-button coffee-pull coffee-push dial-turn disassemble door-close door-lock
    door-open door-unlock drawer-close drawer-open faucet-close faucet-open hammer hand-insert handle-press
    handle-press-side handle-pull handle-pull-side lever-pull peg-insert-side peg-unplug-side
    pick-out-of-hole pick-place pick-place-wall plate-slide plate-slide-back plate-slide-back-side
    plate-slide-side push push-back push-wall reach reach-wall shelf-place soccer stick-pull stick-push
    sweep sweep-into window-close window-open
"""


class MetaWorldSimulator:
    """A MetaWorld environment whose reward is its success flag."""

    def __init__(self, environment: str) -> None:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

        with configure_mujoco():
            self.env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{environment}-goal-observable"](seed=0)
        # By default the environment repeats one layout, and `reset` ignores its seed.
        self.env._freeze_rand_vec = False
        self.env.seeded_rand_vec = True

    def reset(self, seed: int) -> Array:
        self.env.seed(seed)
        observation, _ = self.env.reset()
        return np.asarray(observation)

    def step(self, action: Array) -> StepResult:
        observation, _, _, _, info = self.env.step(action)
        success = bool(info["success"])
        return StepResult(observation, float(success), terminated=False, success=success)


@dataclass(frozen=True)
class MetaWorldTask(Task):
    has_rewards: ClassVar[bool] = False
    terminate_on_success: ClassVar[bool] = True
    environment_count: ClassVar[int] = 4
    bundled_recipe: ClassVar[BundledRecipe] = "scripted_expert"

    def create_simulator(self) -> MetaWorldSimulator:
        return MetaWorldSimulator(self.environment)

    def preprocess_episodes(self, raw_dataset: RawDataset) -> list[Episode]:
        """Without success flags, the rewards must be those flags. MetaWorld's shaped reward does not determine them."""
        unflagged_rewards = [episode.rewards for episode in raw_dataset.episodes if episode.success is None]
        if unflagged_rewards:
            rewards = np.concatenate(unflagged_rewards)
            if not (rewards.any() and np.isin(rewards, (0, 1)).all()):
                raise DataError(
                    f"the dataset has no infos/success, and its rewards (from {rewards.min():g} to {rewards.max():g}) "
                    f"are not flags of 0 and 1, so its successes on {self.name} are unknown; store MetaWorld's flag as "
                    "infos/success, or set it on the last step of each successful episode"
                )
        return raw_dataset.episodes


TASKS = [
    MetaWorldTask(f"metaworld/{skill}", f"{skill}-v3", horizon=500, observation_size=39, action_size=4)
    for skill in SKILLS.split()
]
