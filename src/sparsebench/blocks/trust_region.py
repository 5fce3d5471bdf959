"""TRPO's policy step (Schulman et al., 2015).

    maximise  mean [ratio A] + entropy_weight entropy   subject to  mean KL(old_policy || policy) <= max_divergence

Conjugate gradient computes the natural gradient from Fisher-vector products. A backtracking line search starts from
the step that meets the constraint under the quadratic model. It accepts the first step whose exact KL divergence meets
the constraint and that increases the objective. If it accepts none, the policy is unchanged.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from sparsebench.blocks.actor_critic import ActorCritic, PolicyBatch
from sparsebench.blocks.distributions import Gaussian
from sparsebench.blocks.learning import Learner
from sparsebench.blocks.normalisation import standardise
from sparsebench.contract.method import Metrics
from sparsebench.contract.settings import Count, Fraction, Positive, Weight, setting


class LineSearchState(NamedTuple):
    iteration: jax.Array
    accepted: jax.Array
    kl_divergence: jax.Array
    flat_params: jax.Array  # those of the old policy until a step is accepted


@dataclass(frozen=True)
class TrustRegion(ActorCritic):
    """The base class of methods that optimise their policy with TRPO."""

    max_divergence: Positive = setting(
        0.01, "maximum mean KL divergence of a policy step (delta in TRPO)", search=(0.005, 0.01, 0.04)
    )
    conjugate_steps: Count = setting(15, "conjugate gradient iterations")
    damping: Weight = setting(0.1, "conjugate gradient damping, added to the diagonal of the Fisher matrix")
    backtracks: Count = setting(10, "maximum iterations of the line search")
    backtrack_factor: Fraction = setting(0.8, "factor on the step length in each iteration of the line search")
    learning_rate: Positive = setting(1e-3, "Adam learning rate of the critic", search=(3e-4, 1e-3))
    anneal: bool = setting(True, "decay learning_rate and max_divergence linearly to 0")
    batch_size: Count = setting(128, "minibatch size of the critic")

    def update_actor(
        self, actor: Learner, batch: PolicyBatch, key: jax.Array, step: jax.Array
    ) -> tuple[Learner, Metrics]:
        old_params, unravel = ravel_pytree(actor.params)
        max_kl = self.apply_linear_decay(self.max_divergence, step)
        old_policy = actor(batch.observations)
        advantages = standardise(batch.advantages)

        def compute_policy(flat_params: jax.Array) -> Gaussian:
            return actor.replace(params=unravel(flat_params))(batch.observations)

        def compute_objective(policy: Gaussian) -> jax.Array:
            ratios = jnp.exp(policy.log_prob(batch.actions) - batch.log_probs)
            return jnp.mean(ratios * advantages) + self.entropy_weight * policy.entropy()

        def compute_mean_kl(policy: Gaussian) -> jax.Array:
            return old_policy.kl_divergence(policy).mean()

        # At the old policy the Fisher matrix is J^T H J, where J is the Jacobian of the network and H is the Hessian
        # of the KL divergence with respect to the Gaussian's parameters.
        _, jvp = jax.linearize(compute_policy, old_params)
        vjp = jax.linear_transpose(jvp, old_params)
        _, hessian_vector_product = jax.linearize(jax.grad(compute_mean_kl), old_policy)

        def fisher_vector_product(vector: jax.Array) -> jax.Array:
            return vjp(hessian_vector_product(jvp(vector)))[0] + self.damping * vector

        old_objective, output_gradient = jax.value_and_grad(compute_objective)(old_policy)
        (gradient,) = vjp(output_gradient)
        direction, _ = jax.scipy.sparse.linalg.cg(fisher_vector_product, gradient, maxiter=self.conjugate_steps)
        full_step = direction * jnp.sqrt(2 * max_kl / (direction @ fisher_vector_product(direction) + 1e-12))

        def should_continue(search: LineSearchState) -> jax.Array:
            return (search.iteration < self.backtracks) & ~search.accepted

        def try_step(search: LineSearchState) -> LineSearchState:
            flat_params = old_params + self.backtrack_factor**search.iteration * full_step
            policy = compute_policy(flat_params)
            mean_kl = compute_mean_kl(policy)
            accepted = (mean_kl <= max_kl) & (compute_objective(policy) > old_objective)
            return LineSearchState(
                iteration=search.iteration + 1,
                accepted=accepted,
                kl_divergence=jnp.where(accepted, mean_kl, 0),
                flat_params=jnp.where(accepted, flat_params, old_params),
            )

        search = LineSearchState(
            iteration=jnp.zeros(()), accepted=jnp.zeros((), bool), kl_divergence=jnp.zeros(()), flat_params=old_params
        )
        search = jax.lax.while_loop(should_continue, try_step, search)
        metrics = {"divergence": search.kl_divergence, "accepted": search.accepted.astype(jnp.float32)}
        return actor.replace(params=unravel(search.flat_params)), metrics
