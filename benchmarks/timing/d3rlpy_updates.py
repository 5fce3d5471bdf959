"""Serves timings of a d3rlpy update: `d3rlpy_updates.py METHOD DATA.npz`.

It runs in a separate virtual environment, because d3rlpy pins an older Gymnasium.
"""

import sys

import d3rlpy
import numpy as np
import torch
from d3rlpy import algos
from timers import serve_timing_requests

UPDATES_PER_CALL = 2  # TD3+BC and ReBRAC update their actors on every second update


def create_algorithm(method_name: str) -> algos.QLearningAlgoBase:
    """Create the algorithm with a batch size of 256. d3rlpy's default networks have two hidden layers of 256 units."""
    layer_norm_encoder = d3rlpy.models.VectorEncoderFactory([256, 256], use_layer_norm=True)
    configs = {
        "bc": algos.BCConfig(batch_size=256),
        "iql": algos.IQLConfig(),
        "td3_bc": algos.TD3PlusBCConfig(),
        "rebrac": algos.ReBRACConfig(batch_size=256, critic_encoder_factory=layer_norm_encoder),
        "cql": algos.CQLConfig(alpha_learning_rate=0),  # no Lagrange multiplier, as in sparsebench's default
    }
    return configs[method_name].create()


def main() -> None:
    method_name, data_path = sys.argv[1:]
    torch.set_num_threads(1)
    arrays = np.load(data_path)
    column_names = "observations", "actions", "rewards", "terminals", "timeouts"
    dataset = d3rlpy.dataset.MDPDataset(*(arrays[name] for name in column_names))
    algorithm = create_algorithm(method_name)
    algorithm.build_with_dataset(dataset)

    def run_updates() -> int:
        for _ in range(UPDATES_PER_CALL):
            algorithm.update(dataset.sample_transition_batch(algorithm.batch_size))
        return UPDATES_PER_CALL

    serve_timing_requests(run_updates)


if __name__ == "__main__":
    main()
