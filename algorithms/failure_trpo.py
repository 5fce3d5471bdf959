"""Learning from failure with TRPO: "Ours (TRPO)" of Wu and Cao, "On-Policy Reinforcement Learning From Failure
via Sparse Reward Densification" (AAMAS 2025).

`blocks/densification.py` has the paper's equations, the sign convention and the departures. The rest is `trpo`.
"""

from dataclasses import dataclass

from sparsebench.blocks.densification import Densified
from sparsebench.blocks.trust_region import TrustRegion


@dataclass(frozen=True)
class FailureTRPO(Densified, TrustRegion):
    pass
