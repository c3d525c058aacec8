"""Winograd's convolution (Lavin and Gray 2016): the same sums, with about half of the multiplications.

An image is cut into overlapping tiles of 4x4 pixels. Taken as polynomials, a tile and the kernel multiply point
by point, so 16 matrix products do the work of 36.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dqn_jax.speed.layout import kept, stored

_POINTS, _TILE = np.array([0.0, 1.0, -1.0]), 4  # the fourth point is infinity


class _Sparse(NamedTuple):
    """The matrix that takes an image's pixels to each tile's value at each point, without its zeros."""

    points: np.ndarray
    pixels: np.ndarray
    factors: np.ndarray
    shape: tuple[int, int]


def suits(images: int, kernel: Array) -> bool:
    """With few images or channels, the way to the points and back costs more than it saves."""
    side, _, channels, filters = kernel.shape
    return 1 < side < _TILE and images >= 8 and channels >= 32 and filters >= 16


@jax.custom_vjp
def convolve(x: Array, kernel: Array) -> Array:
    """x [N, height, width, in] with a kernel [side, side, in, out], at stride 1 and unpadded."""
    return _forward(x, kernel)[0]


def _forward(x: Array, kernel: Array) -> Any:
    (count, height, width, _), (side, _, channels, filters) = x.shape, kernel.shape
    of_inputs, of_outputs, of_kernel = _matrices(height, width, side)
    tiles = _to_points(of_inputs, x)
    weights = kept(of_kernel @ kernel.reshape(side**2, -1)).reshape(-1, channels, filters)
    y = _to_pixels(of_outputs, kept(tiles @ weights))
    return y.reshape(count, height - side + 1, width - side + 1, filters), (tiles, weights, kernel)


def _backward(saved: Any, gradient: Array) -> tuple[Array, Array]:
    (tiles, weights, kernel), (count, rows, columns, _) = saved, gradient.shape
    height, width = rows + len(kernel) - 1, columns + len(kernel) - 1
    of_inputs, of_outputs, of_kernel = _matrices(height, width, len(kernel))
    gradient = _to_points(of_outputs, gradient)
    x_gradient = _to_pixels(of_inputs, kept(gradient @ stored(weights.mT)))
    weights_gradient = stored(stored(jnp.einsum("ptf,ptc->pfc", gradient, tiles)).mT)
    kernel_gradient = kept(of_kernel.T @ weights_gradient.reshape(_TILE**2, -1))
    return x_gradient.reshape(count, height, width, -1), kernel_gradient.reshape(kernel.shape)


convolve.defvjp(_forward, _backward)


def _to_points(matrix: _Sparse, images: Array) -> Array:
    """[N, height, width, channels] to [points, tiles * N, channels]."""
    pixels = kept(images).reshape(len(images), -1, images.shape[-1]).swapaxes(0, 1)
    values = _sparse_product(matrix.shape[0], matrix.points, matrix.pixels, matrix.factors, pixels)
    return stored(values).reshape(_TILE**2, -1, images.shape[-1])


def _to_pixels(matrix: _Sparse, values: Array) -> Array:
    """The transpose of `_to_points`, as [N, pixels, channels]."""
    values = values.reshape(matrix.shape[0], -1, values.shape[-1])
    pixels = _sparse_product(matrix.shape[1], matrix.pixels, matrix.points, matrix.factors, values)
    return stored(pixels.swapaxes(0, 1))


def _sparse_product(size: int, rows: np.ndarray, columns: np.ndarray, factors: np.ndarray, x: Array) -> Array:
    """A matrix of `size` rows, given by its entries, times x along its first axis. XLA makes one loop of it."""
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    terms = np.arange(len(rows)) - np.searchsorted(rows, rows)  # each entry's place among those of its row
    sources, scales = (np.zeros((terms.max() + 1, size), dtype) for dtype in (np.int32, np.float32))
    sources[terms, rows], scales[terms, rows] = columns[order], factors[order]  # a short row adds 0 * x[0]
    read = (x.at[source].get(mode="promise_in_bounds") for source in sources)
    return functools.reduce(jnp.add, map(jnp.multiply, scales[..., None, None], read, strict=True))


@functools.cache
def _matrices(height: int, width: int, side: int) -> tuple[_Sparse, _Sparse, np.ndarray]:
    """What takes the inputs, the outputs' gradient and the kernel to the points."""
    of_inputs, of_outputs = map(_on_both_axes, _along(height, side), _along(width, side), strict=True)
    return of_inputs, of_outputs, np.kron(_powers(side), _powers(side)).astype(np.float32)


def _along(size: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrices [points, tiles, pixels] of one axis, for inputs and outputs. The last tile may overhang."""
    step, results = _TILE - side + 1, size - side + 1
    starts = range(0, results, step)
    inputs = [np.linalg.inv(_powers(_TILE)).T @ np.eye(_TILE, size, start) for start in starts]
    outputs = [_powers(step) @ np.eye(step, results, start) for start in starts]
    return np.stack(inputs, 1), np.stack(outputs, 1)


def _on_both_axes(down: np.ndarray, across: np.ndarray) -> _Sparse:
    (point_y, tile_y, y), (point_x, tile_x, x) = np.argwhere(down).T[..., None], across.nonzero()
    grid = (_TILE, _TILE, down.shape[1], across.shape[1])
    points = np.ravel_multi_index((point_y, point_x, tile_y, tile_x), grid)
    pixels, factors = y * across.shape[2] + x, np.outer(down[down != 0], across[across != 0])
    shape = int(np.prod(grid)), down.shape[2] * across.shape[2]
    return _Sparse(points.ravel(), pixels.ravel(), factors.ravel(), shape)


def _powers(terms: int) -> np.ndarray:
    """Evaluates a polynomial with so many terms at each point. At infinity, its highest term is all."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])
