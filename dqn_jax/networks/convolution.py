"""An unpadded convolution that is quick on CPUs too. Other devices use XLA's own, gradient included.

On a CPU, XLA's fast kernel takes only one layout and more than 16 channels. Inside a compiled loop it does not
bring the automatic gradient into that layout, and an update then takes ten times as long. An image with few
channels is regrouped into cells of pixels, for that kernel or, where it is quicker still, for matrix products.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

# Partial results are summed later, so bfloat16 must not round them.
_product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


def plain_convolve(x: Array, kernel: Array, stride: int, dilation: int = 1) -> Array:
    """x [N, height, width, in] with a square kernel [side, side, in, out]."""
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", None, (dilation, dilation), layout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """Equal to `plain_convolve`, in value and gradient."""
    cpu, other = (functools.partial(way, stride=stride) for way in (_cpu_forward, plain_convolve))
    return lax.platform_dependent(x, kernel, cpu=cpu, default=other)


def _backward(stride: int, inputs: tuple[Array, Array], gradient: Array) -> Any:
    def automatic(x: Array, kernel: Array, gradient: Array) -> Any:
        return jax.vjp(functools.partial(plain_convolve, stride=stride), x, kernel)[1](gradient)

    return lax.platform_dependent(
        *inputs, gradient, cpu=functools.partial(_cpu_backward, stride), default=automatic
    )


convolve.defvjp(lambda x, kernel, stride: (convolve(x, kernel, stride), (x, kernel)), _backward)


def _suits_products(kernel: Array, stride: int) -> bool:
    """Few channels, and a kernel of whole cells. Cells of under 64 values did not pay for their copies."""
    side, _, channels, _ = kernel.shape
    return channels <= 16 and side % stride == 0 and stride**2 * channels >= 64


def _cpu_forward(x: Array, kernel: Array, stride: int) -> Array:
    if _suits_products(kernel, stride):
        return _by_products(*_in_cells(x, kernel, stride))
    if max(kernel.shape[2:]) > 16:
        return plain_convolve(x, kernel, stride)
    cells, weights = _in_cells(x, kernel, stride)
    weights = weights.reshape(*weights.shape[:2], -1, kernel.shape[-1])
    return plain_convolve(cells.reshape(*cells.shape[:3], -1), weights, 1)


def _by_products(cells: Array, weights: Array) -> Array:
    """One product gives each cell's share of every output that reads it."""
    # An exported policy plays one image at a time, and may hold no layout constraint.
    store = _stored if len(cells) > 1 else lax.optimization_barrier
    reach, filters = len(weights), weights.shape[-1]
    matrix = store(weights.reshape(reach**2, -1, filters).swapaxes(0, 1)).reshape(-1, reach**2 * filters)
    shares = store(_product(store(cells).reshape(-1, len(matrix)), matrix))
    shares = shares.reshape(*cells.shape[:3], reach, reach, filters)
    rows, columns = (size - reach + 1 for size in cells.shape[1:3])
    outputs = sum(shares[:, i : i + rows, j : j + columns, i, j] for i, j in np.ndindex(reach, reach))
    return store(jnp.asarray(outputs, cells.dtype))


def _cpu_backward(stride: int, x: Array, kernel: Array, gradient: Array) -> tuple[Array, Array]:
    (cells, weights), from_cells = jax.vjp(functools.partial(_in_cells, stride=stride), x, kernel)
    x_gradient, _ = from_cells(
        (_cell_gradient(weights, gradient).reshape(cells.shape), jnp.zeros_like(weights))
    )
    if _suits_products(kernel, stride):
        _, kernel_gradient = from_cells((jnp.zeros_like(cells), _weight_gradient(cells, weights, gradient)))
        return x_gradient, _stored(kernel_gradient)
    # The kernel's gradient is a convolution too, in which the batch and the channels change places.
    swapped = _stored(x.transpose(3, 1, 2, 0)), _stored(gradient.transpose(1, 2, 0, 3))
    kernel_gradient = _stored(plain_convolve(*swapped, 1, stride))[:, : len(kernel), : len(kernel)]
    return x_gradient, kernel_gradient.transpose(1, 2, 0, 3)


def _cell_gradient(weights: Array, gradient: Array) -> Array:
    """Each output hands its gradient back to the cells that it read."""
    reach, filters = len(weights), gradient.shape[-1]
    shares = gradient.reshape(-1, filters) @ _stored(weights.reshape(-1, filters).T)
    shares = shares.reshape(*gradient.shape[:3], reach, reach, -1)
    moved = (_over_cells(shares[:, :, :, i, j], i, j, reach) for i, j in np.ndindex(reach, reach))
    return functools.reduce(jnp.add, moved)


def _weight_gradient(cells: Array, weights: Array, gradient: Array) -> Array:
    """A product for each image and each weights[i, j]. One over the whole batch is slower on two cores."""

    def as_matrices(images: Array) -> Array:
        return _stored(images).reshape(len(images), -1, math.prod(images.shape[3:]))

    reach, inputs, gradient = len(weights), as_matrices(cells), _stored(gradient)
    shifted = [as_matrices(_over_cells(gradient, i, j, reach)) for i, j in np.ndindex(reach, reach)]
    sums = [_stored(_product(outputs.mT, inputs)).sum(0).T for outputs in shifted]
    return jnp.stack(sums).reshape(weights.shape).astype(weights.dtype)


def _in_cells(x: Array, kernel: Array, stride: int) -> tuple[Array, Array]:
    """The same convolution with stride 1, over cells of stride x stride pixels. A kernel spans `reach` cells.

    Returns cells [N, rows, columns, stride, stride, in] and weights [reach, reach, stride, stride, in, out].
    """

    def fold(images: Array, rows: int, columns: int) -> Array:
        count, height, width, _ = images.shape
        edges = [(0, 0, 0), (0, rows * stride - height, 0), (0, columns * stride - width, 0), (0, 0, 0)]
        images = lax.pad(images, jnp.zeros((), images.dtype), edges)
        return images.reshape(count, rows, stride, columns, stride, -1).swapaxes(2, 3)

    reach = -(-len(kernel) // stride)
    rows, columns = ((size - len(kernel)) // stride + reach for size in x.shape[1:3])
    return fold(x, rows, columns), jnp.moveaxis(fold(jnp.moveaxis(kernel, -1, 0), reach, reach), 0, -1)


def _over_cells(outputs: Array, i: int, j: int, reach: int) -> Array:
    """Moves each output onto the cell that it reads through weights[i, j]."""
    return jnp.pad(outputs, [(0, 0), (i, reach - 1 - i), (j, reach - 1 - j), (0, 0)])


def _stored(x: Array) -> Array:
    """Writes `x` out in row-major order, so that XLA cannot fold a transpose into the next operation.

    That includes a reshape: a copy that both moves and merges axes is several times slower.
    """
    return lax.optimization_barrier(with_layout_constraint(x, Layout(tuple(range(x.ndim)))))
