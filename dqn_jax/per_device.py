"""Two parts of an update that a CPU and an accelerator do best in different ways, with equal results."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from dqn_jax.replay import Batch

# Of observations: 32 Atari transitions. Far larger pieces leave the cache, and take fresh memory at each call.
_BYTES_PER_PIECE = 2e6
_WINDOW_AXIS = Batch(obs=1, first=1, mask=1, memory=0, action=1, rewards=1, steps=1, terminated=1, weight=0)


def changed_if(due: Array, change: Callable[[Any], Any], old: Any) -> Any:
    """`change(old) if due else old`. A branch would copy `old` on a CPU, and make the host wait for a GPU."""
    return lax.platform_dependent(
        cpu=lambda: lax.fori_loop(0, due.astype(jnp.int32), lambda _, tree: change(tree), old),
        default=lambda: optax.tree.where(due, change(old), old),
    )


def loss_and_gradient(loss: Callable[[Any, Batch], Any], params: Any, batch: Batch) -> Any:
    """`jax.value_and_grad` of a (mean loss, each window's error) pair. A CPU takes a large batch in pieces."""
    whole, windows = jax.value_and_grad(loss, has_aux=True), batch.steps.shape[1]
    wanted = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(batch.obs)) / _BYTES_PER_PIECE
    pieces = next((n for n in range(int(wanted) + 1, 1, -1) if windows % n == 0), 1)
    if pieces == 1:
        return whole(params, batch)

    def add_piece(total: Any, start: Array) -> Any:
        def cut(axis: int, field: Any) -> Any:
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, windows // pieces, axis), field)

        piece = jax.tree.map(cut, _WINDOW_AXIS, batch)
        (mean, errors), gradient = whole(params, piece)
        share = (piece.steps > 0).sum() / jnp.maximum((batch.steps > 0).sum(), 1)
        return optax.tree.add_scale(total, share, (mean, gradient)), errors

    def in_pieces() -> Any:
        zero = jnp.zeros(()), optax.tree.zeros_like(params)
        (mean, gradient), errors = lax.scan(add_piece, zero, jnp.arange(0, windows, windows // pieces))
        return (mean, errors.ravel()), gradient

    return lax.platform_dependent(cpu=in_pieces, default=lambda: whole(params, batch))
