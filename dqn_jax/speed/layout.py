"""Telling XLA where to write an array out. Left alone, it merges steps into loops that are slow on a CPU."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

kept = lax.optimization_barrier  # written out once, and not computed anew inside whatever reads it


def stored(x: Array) -> Array:
    """Writes `x` out in row-major order, so that XLA cannot fold a transpose into the next operation.

    It cannot be exported, so a policy's forward pass on one observation must not reach it.
    """
    return kept(with_layout_constraint(x, Layout(tuple(range(x.ndim)))))


def weighted_sum(x: Array, weights: Array) -> Array:
    """(x * weights).sum(-1), as a product. XLA would hand that sum, with all that leads to it, to a slow kernel."""
    return jnp.matmul(x, weights, precision="highest")
