"""Per-sample losses. Leading axes are batch axes throughout."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from dqn_jax.speed.layout import weighted_sum


@jax.jit
def squared(td_error: Array) -> Array:
    """Half the squared TD error, whose gradient is the error itself (Mnih 2013)."""
    chex.assert_type(td_error, float)
    return 0.5 * td_error**2


@jax.jit
def huber(td_error: Array) -> Array:
    """Squared up to 1 and linear beyond, so the gradient is the error clipped to [-1, 1] (Mnih 2015)."""
    chex.assert_type(td_error, float)
    size = jnp.abs(td_error)
    return jnp.where(size <= 1, 0.5 * td_error**2, size - 0.5)


@jax.jit
def categorical_kl(logits: Array, target_probabilities: Array) -> Array:
    """KL divergence of the predicted atoms [..., atoms] from the target's (Bellemare 2017)."""
    chex.assert_equal_shape([logits, target_probabilities])
    target_log = jnp.log(jnp.maximum(target_probabilities, 1e-30))
    return (target_probabilities * (target_log - jax.nn.log_softmax(logits))).sum(-1)


@jax.jit
def quantile_huber(quantiles: Array, target_samples: Array, fractions: Array | None = None) -> Array:
    """Quantile regression, summed over quantiles [..., n], averaged over samples [..., m] (Dabney 2018).

    `fractions` [..., n] says which quantiles they are; by default the midpoints of n equal parts.
    """
    chex.assert_equal_shape([quantiles[..., 0], target_samples[..., 0]])
    count = quantiles.shape[-1]
    fractions = (jnp.arange(count) + 0.5) / count if fractions is None else fractions
    error = target_samples[..., None, :] - quantiles[..., :, None]
    pairs = jnp.abs(fractions[..., None] - (error < 0)) * huber(error)
    return weighted_sum(pairs, jnp.full(pairs.shape[-1], 1 / pairs.shape[-1])).sum(-1)
