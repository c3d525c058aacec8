"""Torsos without memory: inputs [N, ...] to features [N, size]."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dqn_jax.errors import UsageError
from dqn_jax.networks.layers import NormRelu, Style

ConvLayers = tuple[tuple[int, int, int], ...]  # filters, kernel side, stride
CONVOLUTIONS: dict[str, ConvLayers] = {
    "nips2013": ((16, 8, 4), (32, 4, 2)),
    "nature2015": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    "data_efficient": ((32, 5, 5), (64, 5, 5)),
    "small": ((16, 4, 4), (32, 2, 2)),
}


class MLP(nn.Module):
    """Dense layers with ReLU."""

    hidden_sizes: tuple[int, ...] = (64, 64)
    layer_norm: bool = False
    style: Style = Style()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, size in enumerate(self.hidden_sizes):
            x = self.style.dense(x, size, f"dense_{index}")
            if self.layer_norm:
                x = nn.LayerNorm(name=f"norm_{index}")(x)
            x = nn.relu(x)
        return x


class ConvNet(nn.Module):
    """Convolutions with ReLU on each image, then dense layers on them and on any vector beside them."""

    layers: ConvLayers | None = None  # None fits them to each image
    hidden_sizes: tuple[int, ...] = (256,)
    layer_norm: bool = False
    style: Style = Style()
    conv_norm: bool = False

    @nn.compact
    def __call__(self, inputs: Any) -> Array:
        features = []
        for image_index, x in enumerate(jax.tree.leaves(inputs)):
            layers = () if x.ndim == 2 else self.layers or fitted_layers(*x.shape[1:3])
            for index, (filters, kernel, stride) in enumerate(layers):
                if min(x.shape[1:3]) < kernel:
                    raise UsageError("the image is too small for these convolutions: use convolutions=auto")
                x = self.style.conv(x, filters, kernel, stride, f"conv_{image_index}_{index}")
                x = NormRelu(name=f"norm_{image_index}_{index}")(x) if self.conv_norm else nn.relu(x)
            features.append(x.reshape(len(x), -1))
        return MLP(self.hidden_sizes, self.layer_norm, self.style, name="mlp")(jnp.concatenate(features, -1))


class Nips2013(ConvNet):
    """The torso of Mnih et al. 2013."""

    layers: ConvLayers | None = CONVOLUTIONS["nips2013"]


class Nature2015(ConvNet):
    """The torso of Mnih et al. 2015."""

    layers: ConvLayers | None = CONVOLUTIONS["nature2015"]
    hidden_sizes: tuple[int, ...] = (512,)


def fitted_layers(height: int, width: int) -> ConvLayers:
    """The 2013 layers for large images and finer ones for small, then halvings to at most 16x16 cells."""
    side = min(height, width)
    layers = list(CONVOLUTIONS["nips2013"] if side >= 64 else ((16, 4, 2), (32, 3, 2)) if side >= 16 else ())
    layers = layers or [(16, 3, 1)]
    for _, kernel, stride in layers:
        height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
    while height * width > 256 and min(height, width) >= 3:
        layers.append((32, 3, 2))
        height, width = (height - 1) // 2, (width - 1) // 2
    return tuple(layers)
