"""The layers that the networks share, and the choices that apply to all of them."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dqn_jax.speed.norms import norm_relu
from dqn_jax.speed.products import convolve, multiply


def _uniform(bound: float) -> Any:
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -bound, bound)


def _product(dtype: Any, offset: Array | None = None) -> Any:
    """A `dot_general` for nn.Dense, with any offset added to its kernel."""
    return lambda x, kernel, *_, **__: multiply(x, kernel if offset is None else kernel + offset, dtype)


class NormRelu(nn.Module):
    """LayerNorm over each pixel's channels, and ReLU."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return norm_relu(x, scale, self.param("bias", nn.initializers.zeros, x.shape[-1:]))


class NoisyDense(nn.Module):
    """A dense layer with learned, factorised Gaussian noise (Fortunato 2018).

    Without a `noise` random stream, as in evaluation, it uses the mean weights.
    """

    features: int
    noise_scale: float = 0.5
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs = x.shape[-1]
        mean, sigma = _uniform(inputs**-0.5), nn.initializers.constant(self.noise_scale * inputs**-0.5)
        kernel_sigma = self.param("kernel_sigma", sigma, (inputs, self.features))
        bias_sigma = self.param("bias_sigma", sigma, (self.features,))
        layer = functools.partial(nn.Dense, self.features, kernel_init=mean, bias_init=mean, name="mean")
        if not self.has_rng("noise"):
            return layer(dot_general=_product(self.dtype))(x)
        noise = jax.random.normal(self.make_rng("noise"), (inputs + self.features,))
        noise = jnp.sign(noise) * jnp.sqrt(jnp.abs(noise))
        offset = kernel_sigma * noise[:inputs, None] * noise[inputs:]
        return layer(dot_general=_product(self.dtype, offset))(x) + bias_sigma * noise[inputs:]


@dataclasses.dataclass(frozen=True)
class Style:
    """Makes layers with one number format, initialisation and noise. Call it inside a compact method."""

    dtype: str = "float32"  # of what is multiplied; sums and results are float32
    initializer: str = "lecun"
    noise_scale: float | None = None  # None for plain dense layers

    def dense(self, x: Array, features: int, name: str, *, use_bias: bool = True) -> Array:
        if self.noise_scale is not None:
            return NoisyDense(features, self.noise_scale, self.dtype, name=name)(x)
        initializers = self._initializers(x.shape[-1])
        return nn.Dense(features, use_bias, dot_general=_product(self.dtype), name=name, **initializers)(x)

    def conv(self, x: Array, features: int, kernel: int, stride: int, name: str) -> Array:
        initializers = self._initializers(kernel * kernel * x.shape[-1])

        def convolution(x: Array, weights: Array, *_: Any, **__: Any) -> Array:
            return convolve(x, weights, stride, self.dtype)

        shape = (features, (kernel, kernel), stride, "VALID")
        return nn.Conv(*shape, conv_general_dilated=convolution, name=name, **initializers)(x)

    def _initializers(self, fan_in: int) -> dict[str, Any]:
        kernel, bias = {
            "lecun": (_uniform((3 / fan_in) ** 0.5), nn.initializers.zeros),
            "uniform": (_uniform(fan_in**-0.5), _uniform(fan_in**-0.5)),
            "nips2013": (nn.initializers.normal(0.01), nn.initializers.constant(0.1)),
        }[self.initializer]
        return {"kernel_init": kernel, "bias_init": bias}
