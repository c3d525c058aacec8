"""A few random numbers from a key, for a fraction of the cost of `jax.random` in a small compiled loop."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def uniform(key: Array, count: int) -> Array:
    """In [0, 1). On a CPU, JAX's own generator is a loop that cannot be fused with what reads it."""
    first, second = jax.random.key_data(key)
    bits = _mixed(_mixed(_mixed(first) + second) + np.arange(count, dtype=np.uint32))
    return (bits >> 8).astype(jnp.float32) / 2**24


def _mixed(x: Array) -> Array:
    """MurmurHash3's finaliser (Austin Appleby, public domain)."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
