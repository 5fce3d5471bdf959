"""Proximal Policy Optimization (Schulman et al., 2017) on the task's reward.

`blocks/proximal.py` has the equations and the policy step, which other methods share.

The defaults are Stable-Baselines3's, with normalised observations and rewards and a linearly decaying learning rate.

Departures.
- The actor and the critic have separate optimisers and gradient clipping, so there is no value loss coefficient.
- The normalisers are updated once per rollout, not once per step.
"""

from sparsebench.blocks.proximal import Proximal


class PPO(Proximal):
    pass
