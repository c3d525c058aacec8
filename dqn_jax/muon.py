"""Muon (Jordan et al. 2024): each hidden layer moves along its momentum with all singular values made alike."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dqn_jax.speed.products import multiply

_MOMENTUM = 0.95
_POLYNOMIAL, _ITERATIONS = (3.4445, -4.775, 2.0315), 5  # takes a singular value in (0.002, 1] to about 1
_ADAM_SIZE = 0.2  # root mean square of a typical Adam step, so that learning rates mean about the same
_ADAM_SHARE = 0.25  # of the learning rate, for the weights that are left to Adam


def orthogonalize(matrix: Array, dtype: Any = jnp.float32) -> Array:
    """Nearly U V' of the matrix U S V', by Newton-Schulz iteration. Its two large products are in `dtype`.

    Iterating on the small Gram matrix takes a fifth of the arithmetic that iterating on the matrix does.
    """
    if len(matrix) < matrix.shape[1]:
        return orthogonalize(matrix.T, dtype).T
    gram = multiply(matrix.T, matrix, dtype)
    size, identity = jnp.sqrt(jnp.trace(gram)) + 1e-12, jnp.eye(len(gram))
    gram, total = gram / size**2, identity
    for index in range(_ITERATIONS):
        factor = _POLYNOMIAL[0] * identity + _POLYNOMIAL[1] * gram + _POLYNOMIAL[2] * gram @ gram
        gram, total = factor @ gram @ factor, total @ factor if index else factor
    return multiply(matrix, total / size, dtype)


def muon(
    rate: Any, epsilon: float, weight_decay: float, dtype: Any = jnp.float32
) -> optax.GradientTransformation:
    """Muon for the hidden layers' kernels, and Adam for the output layers, biases and norms."""

    def direction(momentum: Array, _: Any) -> Array:
        matrix = momentum.reshape(-1, momentum.shape[-1])
        with jax.default_matmul_precision("highest"):  # the Gram matrix squares every rounding error
            return (orthogonalize(matrix, dtype) * _ADAM_SIZE * max(matrix.shape) ** 0.5).reshape(
                momentum.shape
            )

    def role(path: Any, weights: Array) -> str:
        names = jax.tree_util.keystr(path, simple=True, separator="/")
        is_hidden = not names.startswith("head") or "hidden" in names
        return "muon" if names.endswith(("kernel", "recurrent")) and is_hidden else "adam"

    parts = {
        "muon": optax.chain(
            optax.trace(_MOMENTUM, nesterov=True),
            optax.stateless_with_tree_map(direction),
            optax.add_decayed_weights(weight_decay),
        ),
        "adam": optax.chain(optax.scale_by_adam(eps=epsilon), optax.scale(_ADAM_SHARE)),
    }
    by_role = optax.partition(parts, lambda params: jax.tree.map_with_path(role, params))
    return optax.chain(by_role, optax.scale_by_learning_rate(rate))
