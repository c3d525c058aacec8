"""Writing to many places of an array at once.

If a place may occur twice, XLA keeps a GPU deterministic by writing the places one after another.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def scatter(array: Array, index: Any, values: Array) -> Array:
    """array[index] = values, which has one entry for each place. Where a place repeats, the last is kept."""
    return lax.platform_dependent(
        cpu=lambda: array.at[index].set(values, mode="promise_in_bounds"),
        default=lambda: in_parallel(array, index, values),
    )


def in_parallel(array: Array, index: Any, values: Array) -> Array:
    """A maximum is the same in any order, so it can pick each place's last entry."""
    entries = jnp.arange(values.size).reshape(values.shape)
    last = jnp.full(array.shape, -1).at[index].max(entries, mode="promise_in_bounds")
    return jnp.where(last >= 0, jnp.ravel(values)[last], array)
