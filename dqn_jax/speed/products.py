"""Convolutions and matrix products that are quick on CPUs too. Other devices use XLA's own, gradient included.

On a CPU, XLA's fastest kernel is the product of two row-major matrices. It is the only one that is quick inside
a compiled loop, and the only one that gains from bfloat16. So values and gradients are all brought to that form.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dqn_jax.speed import winograd
from dqn_jax.speed.layout import kept, stored

_product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
_LARGE_KERNEL = 2**17  # values; with fewer, a float32 gradient gains less than its added copies cost
_BLOCKS = range(128, 63, -1)  # rows of a kernel that stay in the cache together


def plain_convolve(x: Array, kernel: Array, stride: int, dtype: Any = jnp.float32) -> Array:
    """x [N, height, width, in] with a square kernel [side, side, in, out], unpadded, both rounded to `dtype`."""
    x, kernel, layout = x.astype(dtype), kernel.astype(dtype), ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", None, None, layout).astype(
        jnp.float32
    )


def plain_multiply(x: Array, kernel: Array, dtype: Any = jnp.float32) -> Array:
    """x [..., in] times kernel [in, out], both rounded to `dtype`."""
    return (x.astype(dtype) @ kernel.astype(dtype)).astype(jnp.float32)


def convolve(x: Array, kernel: Array, stride: int, dtype: Any = jnp.float32) -> Array:
    """Equal to `plain_convolve`, in value and gradient."""
    cpu, other = (functools.partial(f, stride=stride, dtype=dtype) for f in (_cpu_convolve, plain_convolve))
    return lax.platform_dependent(x, kernel, cpu=cpu, default=other)


def multiply(x: Array, kernel: Array, dtype: Any = jnp.float32) -> Array:
    """Equal to `plain_multiply`, in value and gradient."""
    if jnp.dtype(dtype) == jnp.float32 and kernel.size < _LARGE_KERNEL:
        if x.size > len(kernel):
            return x @ kernel
        # A CPU's default precision is exact too, and asking for the highest slows a single row eightfold.
        return lax.platform_dependent(
            x, kernel, cpu=functools.partial(jnp.matmul, precision="default"), default=jnp.matmul
        )

    def cpu(x: Array, kernel: Array) -> Array:
        return _multiply(x.reshape(-1, len(kernel)), kernel, dtype).reshape(*x.shape[:-1], -1)

    return lax.platform_dependent(x, kernel, cpu=cpu, default=functools.partial(plain_multiply, dtype=dtype))


def _cpu_convolve(x: Array, kernel: Array, stride: int, dtype: Any) -> Array:
    """First makes it a convolution of stride 1, over cells of stride x stride pixels."""
    reach = -(-len(kernel) // stride)
    rows, columns = ((size - len(kernel)) // stride + reach for size in x.shape[1:3])
    cells = _in_cells(jnp.moveaxis(kernel, -1, 0), stride, reach, reach)
    kernel = jnp.moveaxis(cells, 0, -1).reshape(reach, reach, -1, len(cells))
    # Winograd multiplies sums of pixels, which bfloat16 cannot hold.
    by_points = _held_in(dtype) == jnp.float32 and winograd.suits(len(x), kernel)
    if by_points:
        x, kernel = _rounded(x, dtype), _rounded(kernel, dtype)
    if stride > 1:
        # An exported policy plays one image at a time.
        x = (stored if len(x) > 1 else kept)(_in_cells(x, stride, rows, columns))
        x = x.reshape(len(x), rows, columns, -1)
    return winograd.convolve(x, kernel) if by_points else _convolve(x, kernel, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve(x: Array, kernel: Array, dtype: Any) -> Array:
    return _convolve_forward(x, kernel, dtype)[0]


def _convolve_forward(x: Array, kernel: Array, dtype: Any) -> Any:
    """Either the inputs or the outputs must be held once for each place in the kernel: the fewer are."""
    (count, height, width, channels), (side, *_, filters) = x.shape, kernel.shape
    x, rounded = kept(_rounded(x, dtype)), _rounded(kernel, dtype)
    rows, columns = height - side + 1, width - side + 1
    if not _shares(kernel):
        patches = _patches(x, side)
        y = kept(_product(patches, kept(rounded).reshape(-1, filters)))
        return y.reshape(count, rows, columns, filters), (patches, kernel)
    matrix = kept(rounded.reshape(side**2, channels, filters).swapaxes(0, 1).reshape(channels, -1))
    shares = kept(_product(x.reshape(-1, channels), matrix)).reshape(
        count, height, width, side, side, filters
    )
    y = sum(shares[:, i : i + rows, j : j + columns, i, j] for i, j in np.ndindex(side, side))
    return kept(y), (x.reshape(-1, channels), kernel)


def _convolve_backward(dtype: Any, saved: Any, gradient: Array) -> tuple[Array, Array]:
    (inputs, kernel), gradient = saved, stored(_rounded(gradient, dtype))
    (side, _, channels, filters), (count, rows, columns, _) = kernel.shape, gradient.shape
    height, width = rows + side - 1, columns + side - 1
    if not _shares(kernel):
        kernel_gradient = stored(_product(stored(gradient.reshape(-1, filters).T), inputs)).T
    else:  # in the inputs' grid, a place in the kernel is a shift along the flattened images
        in_grid = stored(
            stored(jnp.pad(gradient, [(0, 0), *[(0, side - 1)] * 2, (0, 0)])).reshape(-1, filters).T
        )
        shifts = [i * width + j for i, j in np.ndindex(side, side)]
        shifted = jnp.concatenate(
            [lax.pad(in_grid, jnp.zeros((), in_grid.dtype), [(0, 0, 0), (n, -n, 0)]) for n in shifts]
        )
        kernel_gradient = stored(_product(stored(shifted), inputs)).reshape(side**2, filters, channels).mT

    around = _patches(stored(jnp.pad(gradient, [(0, 0), *[(side - 1, side - 1)] * 2, (0, 0)])), side)
    mirrored = stored(_rounded(kernel[::-1, ::-1].mT, dtype)).reshape(-1, channels)
    x_gradient = stored(_product(around, mirrored)).reshape(count, height, width, channels)
    return x_gradient, stored(kernel_gradient).reshape(kernel.shape)


_convolve.defvjp(_convolve_forward, _convolve_backward)


def _shares(kernel: Array) -> bool:
    return kernel.shape[2] >= 2 * kernel.shape[3]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _multiply(x: Array, kernel: Array, dtype: Any) -> Array:
    return _multiply_forward(x, kernel, dtype)[0]


def _multiply_forward(x: Array, kernel: Array, dtype: Any) -> Any:
    x, kernel = kept((_rounded(x, dtype), _rounded(kernel, dtype)))
    return _by_blocks(x, kernel), (x, kernel)


def _multiply_backward(dtype: Any, saved: Any, gradient: Array) -> tuple[Array, Array]:
    (x, kernel), gradient = saved, stored(_rounded(gradient, dtype))
    x_gradient = stored(stored(_product(kernel, stored(gradient.T))).T)
    return x_gradient, stored(_product(stored(x.T), gradient))


_multiply.defvjp(_multiply_forward, _multiply_backward)


def _by_blocks(x: Array, kernel: Array) -> Array:
    """x times kernel. For a few rows, fetching a large kernel takes most of the time, and less in blocks."""
    block = next((size for size in _BLOCKS if len(kernel) % size == 0), None)
    if not (block and 8 <= len(x) <= 32 and kernel.size >= 4 * _LARGE_KERNEL and x.dtype == jnp.float32):
        return kept(_product(x, kernel))
    columns = kept(x.reshape(len(x), -1, block).swapaxes(0, 1))
    return kept(kept(_product(columns, kernel.reshape(len(columns), block, -1))).sum(0))


def _rounded(x: Array, dtype: Any) -> Array:
    x = x.astype(_held_in(dtype))
    return x if x.dtype == dtype else _to_nearest_bfloat16(x)


@jax.custom_jvp
def _to_nearest_bfloat16(x: Array) -> Array:
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


_to_nearest_bfloat16.defjvps(lambda change, *_: change)  # the gradient is not rounded with it


def _held_in(dtype: Any) -> Any:
    """The type that holds numbers rounded to `dtype`. Without bfloat16 instructions, float32 is quicker."""
    return jnp.dtype(dtype if _has_bfloat16() else jnp.float32)


@functools.cache
def _has_bfloat16() -> bool:
    return any("avx512_bf16" in path.read_text() for path in Path("/proc").glob("cpuinfo"))


def _patches(x: Array, side: int) -> Array:
    """What each output reads: [outputs, side * side * in]. A gather copies each row of a patch whole."""
    count, height, width, channels = x.shape
    tops, lefts = (np.arange(size - side + 1) for size in (height, width))
    in_image = (((tops[:, None, None] + np.arange(side)) * width + lefts[:, None]) * channels).ravel()
    starts = kept(jnp.arange(count)[:, None] * x[0].size + in_image.astype(np.int32)).reshape(-1, 1)
    numbers = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
    runs = lax.gather(x.ravel(), starts, numbers, (side * channels,), mode="promise_in_bounds")
    return kept(runs).reshape(-1, side**2 * channels)


def _in_cells(images: Array, side: int, rows: int, columns: int) -> Array:
    """[N, rows, columns, side, side, in]: squares of pixels, cut off or padded at the far edges."""
    count, height, width, _ = images.shape
    edges = [(0, 0, 0), (0, rows * side - height, 0), (0, columns * side - width, 0), (0, 0, 0)]
    cells = lax.pad(images, jnp.zeros((), images.dtype), edges).reshape(count, rows, side, columns, side, -1)
    return cells.swapaxes(2, 3)
