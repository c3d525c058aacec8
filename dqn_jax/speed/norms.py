"""LayerNorm and ReLU in one, for the many short rows of channels that a convolution gives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier as _kept

_EPSILON = 1e-6  # Flax's
_dot = functools.partial(jnp.dot, precision="highest")


@jax.custom_vjp
def norm_relu(x: Array, scale: Array, bias: Array) -> Array:
    """relu(LayerNorm(x)) over the last axis.

    Each sum stands alone. Otherwise XLA hands it, with all around it, to a CPU kernel that is slow on short rows.
    """
    return _forward(x, scale, bias)[0]


def _forward(x: Array, scale: Array, bias: Array) -> Any:
    rows = _kept(x.reshape(-1, len(scale)))
    mean, square = _row_mean(rows), _row_mean(rows * rows)
    inverse = _kept(jax.lax.rsqrt(jnp.maximum(square - mean**2, 0) + _EPSILON))
    normal = _kept((rows - mean) * inverse)
    wide = normal.reshape(len(x), -1)  # long rows fill the processor's vectors
    repeats = wide.shape[1] // len(scale)
    y = _kept(jnp.maximum(wide * _kept(jnp.tile(scale, repeats)) + _kept(jnp.tile(bias, repeats)), 0))
    return y.reshape(x.shape), (normal, inverse, scale, y)


def _backward(kept: Any, gradient: Array) -> tuple[Array, Array, Array]:
    normal, inverse, scale, y = kept
    passed = _kept(jnp.where(y > 0, _kept(gradient.reshape(y.shape)), 0)).reshape(normal.shape)
    weighted = _kept(passed * normal)
    along, across = _kept((_dot(passed, scale) / len(scale), _dot(weighted, scale) / len(scale)))
    x_gradient = _kept((passed * scale - along[:, None] - normal * across[:, None]) * inverse)
    return x_gradient.reshape(gradient.shape), weighted.sum(0), passed.sum(0)


norm_relu.defvjp(_forward, _backward)


def _row_mean(rows: Array) -> Array:
    return _kept(rows.sum(-1))[:, None] / rows.shape[-1]
