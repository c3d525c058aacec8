"""LayerNorm and ReLU in one, for the many short rows of channels that a convolution gives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dqn_jax.speed.layout import kept, weighted_sum

_EPSILON = 1e-6  # Flax's


@jax.custom_vjp
def norm_relu(x: Array, scale: Array, bias: Array) -> Array:
    """relu(LayerNorm(x)) over the last axis.

    Each sum stands alone. Otherwise XLA hands it, with all around it, to a CPU kernel that is slow on short rows.
    """
    return _forward(x, scale, bias)[0]


def _forward(x: Array, scale: Array, bias: Array) -> Any:
    rows = kept(x.reshape(-1, len(scale)))
    mean, square = _row_mean(rows), _row_mean(rows * rows)
    inverse = kept(jax.lax.rsqrt(jnp.maximum(square - mean**2, 0) + _EPSILON))
    normal = kept((rows - mean) * inverse)
    wide = normal.reshape(len(x), -1)  # long rows fill the processor's vectors
    repeats = wide.shape[1] // len(scale)
    y = kept(jnp.maximum(wide * kept(jnp.tile(scale, repeats)) + kept(jnp.tile(bias, repeats)), 0))
    return y.reshape(x.shape), (normal, inverse, scale, y)


def _backward(saved: Any, gradient: Array) -> tuple[Array, Array, Array]:
    normal, inverse, scale, y = saved
    passed = kept(jnp.where(y > 0, kept(gradient.reshape(y.shape)), 0)).reshape(normal.shape)
    weighted = kept(passed * normal)
    along, across = kept(
        (weighted_sum(passed, scale) / len(scale), weighted_sum(weighted, scale) / len(scale))
    )
    x_gradient = kept((passed * scale - along[:, None] - normal * across[:, None]) * inverse)
    return x_gradient.reshape(gradient.shape), weighted.sum(0), passed.sum(0)


norm_relu.defvjp(_forward, _backward)


def _row_mean(rows: Array) -> Array:
    return kept(rows.sum(-1))[:, None] / rows.shape[-1]
