import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from sparsebench.tasks.environments import import_gymnasium


@pytest.fixture
def record_gymnasium_dataset():
    """A function that records random actions in an unmodified environment, in the format of the official datasets.

    Episode i is reset with seed i. The function returns the episode buffers.
    """

    def record_dataset(directory, environment, lengths):
        env = import_gymnasium(environment).make(environment)
        rng = np.random.default_rng(0)
        buffers = []
        for seed, length in enumerate(lengths):
            initial_observation, _ = env.reset(seed=seed)
            actions = rng.uniform(-1, 1, (length, *env.action_space.shape)).astype(np.float32)
            observations, rewards, _, _, infos = zip(*map(env.step, actions), strict=True)
            buffers.append(
                EpisodeBuffer(
                    observations=np.array([initial_observation, *observations]),
                    actions=actions,
                    rewards=np.array(rewards),
                    terminations=np.zeros(length, bool),
                    truncations=np.arange(length) == length - 1,
                    infos={"success": np.array([False] + [info["success"] for info in infos])},
                )
            )
        directory.mkdir(parents=True)
        storage = MinariStorage.new(directory.absolute() / "data", env.observation_space, env.action_space, env.spec)
        storage.update_metadata({"dataset_id": directory.name, "minari_version": minari.__version__})
        storage.update_episodes(buffers)
        return buffers

    return record_dataset
