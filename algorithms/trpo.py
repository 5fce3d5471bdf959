"""Trust Region Policy Optimization (Schulman et al., 2015) on the task's reward.

`blocks/trust_region.py` has the equations and the policy step, which other methods share.

The defaults are sb3-contrib's, with normalised observations and rewards.

Departures.
- `max_divergence` decays linearly, like the learning rate of `ppo`. The final checkpoint is scored, and under a
  constant KL constraint a converged policy keeps changing.
- The critic's gradient is clipped.
- The normalisers are updated once per rollout, not once per step.
"""

from sparsebench.blocks.trust_region import TrustRegion


class TRPO(TrustRegion):
    pass
