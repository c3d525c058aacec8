"""Two parts of an update that a CPU and an accelerator do best in different ways, with equal results."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from dqn_jax.replay.windows import WINDOW_AXIS, Batch

_VALUES_PER_PIECE = 1e6  # of one end of the transitions: 32 on Atari. Far larger pieces leave the cache.


def changed_if(due: Array, change: Callable[[Any], Any], old: Any) -> Any:
    """`change(old) if due else old`. A branch would copy `old` on a CPU, and make the host wait for a GPU."""
    return lax.platform_dependent(
        cpu=lambda: lax.fori_loop(0, due.astype(jnp.int32), lambda _, tree: change(tree), old),
        default=lambda: optax.tree.where(due, change(old), old),
    )


def loss_and_gradient(
    loss: Callable[[Any, Batch], Any], params: Any, batch: Batch, *, separable: bool
) -> Any:
    """`jax.value_and_grad` of a loss with results beside it.

    `separable` promises that the loss is a mean over independent transitions, and that those results have an
    entry for each window in their last axis. A CPU then takes a large batch in pieces.
    """
    whole, (length, windows) = jax.value_and_grad(loss, has_aux=True), batch.steps.shape
    wanted = sum(length * x.size / len(x) for x in jax.tree.leaves(batch.obs)) / _VALUES_PER_PIECE
    pieces = next((n for n in range(int(wanted) + 1, 1, -1) if windows % n == 0), 1)
    if pieces == 1 or not separable:
        return whole(params, batch)

    def add_piece(total: Any, start: Array) -> Any:
        def cut(axis: int, field: Any) -> Any:
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, windows // pieces, axis), field)

        piece = jax.tree.map(cut, WINDOW_AXIS, batch)
        (mean, results), gradient = whole(params, piece)
        share = (piece.steps > 0).sum() / jnp.maximum((batch.steps > 0).sum(), 1)
        return optax.tree.add_scale(total, share, (mean, gradient)), results

    def in_pieces() -> Any:
        zero = jnp.zeros(()), optax.tree.zeros_like(params)
        (mean, gradient), results = lax.scan(add_piece, zero, jnp.arange(0, windows, windows // pieces))
        joined = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], windows), results)
        return (mean, joined), gradient

    return lax.platform_dependent(cpu=in_pieces, default=lambda: whole(params, batch))
