"""A binary classifier of steps: D(s, a) is the probability that a step is the agent's and not from reference data.

L = -mean log D(agent steps) - mean log (1 - D(reference steps)) - entropy_weight mean entropy(D)
"""

import jax
import jax.numpy as jnp

from sparsebench.blocks.learning import Learner, Network
from sparsebench.blocks.networks import Body, Value
from sparsebench.blocks.normalisation import RunningMeanStd
from sparsebench.blocks.sampling import Steps, flatten_time_axis
from sparsebench.contract.method import Metrics, Rollout, Spec


def create_discriminator(key: jax.Array, spec: Spec, hidden: tuple[int, ...]) -> Learner:
    """Create a tanh MLP from a concatenated observation and action to the logit of D."""
    return Learner.create(Value(Body(hidden, "tanh")), key, spec.observation_size + spec.action_size)


def discriminator_loss(discriminator: Network, batch: jax.Array, entropy_weight: float) -> tuple[jax.Array, Metrics]:
    """`batch[0]` holds the agent's steps and `batch[1]` the reference steps."""
    logits = discriminator(batch)
    loss = jax.nn.softplus(-logits[0]).mean() + jax.nn.softplus(logits[1]).mean()
    entropy = jnp.mean(jax.nn.softplus(logits) - logits * jax.nn.sigmoid(logits))
    accuracy = (jnp.mean(logits[0] > 0) + jnp.mean(logits[1] < 0)) / 2
    return loss - entropy_weight * entropy, {"discriminator_loss": loss, "accuracy": accuracy}


def update_discriminator(
    discriminator: Learner,
    rollout: Rollout,
    reference: Steps,
    key: jax.Array,
    *,
    normalise: RunningMeanStd,
    learning_rate: float,
    step_count: int,
    batch_size: int,
    entropy_weight: float,
) -> tuple[Learner, jax.Array, Metrics]:
    """Take `step_count` Adam steps, each on `batch_size` samples of `rollout` and as many of `reference`.

    Return the updated discriminator, its log D for each step of `rollout`, and metrics.
    """
    # Reference actions are clipped, so any unclipped action outside [-1, 1] would identify the agent.
    agent_inputs = jnp.concatenate([normalise(rollout.observations), rollout.actions.clip(-1, 1)], axis=-1)

    def sample_batch(batch_key: jax.Array) -> jax.Array:
        agent_key, reference_key = jax.random.split(batch_key)
        reference_batch = jnp.concatenate(reference.sample(reference_key, batch_size, normalise), axis=-1)
        agent_batch = jax.random.choice(agent_key, flatten_time_axis(agent_inputs), (batch_size,))
        return jnp.stack([agent_batch, reference_batch])

    batches = jax.vmap(sample_batch)(jax.random.split(key, step_count))
    discriminator, metrics = discriminator.fit(learning_rate, discriminator_loss, batches, entropy_weight)
    return discriminator, jax.nn.log_sigmoid(discriminator(agent_inputs)), metrics
