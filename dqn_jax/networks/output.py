"""The last layers: features [N, size] to outputs [N, actions, K], always in float32."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dqn_jax.networks.layers import Style


class PlainHead(nn.Module):
    """One linear output for each action, or `size` of them for a distribution."""

    num_actions: int
    size: int = 1
    shared_bias: bool = False  # one bias for all actions (van Hasselt 2016)
    style: Style = Style()
    hidden_size: int = 0  # of a layer before the outputs, if any

    @nn.compact
    def __call__(self, features: Array) -> Array:
        if self.hidden_size:
            features = nn.relu(self.style.dense(features, self.hidden_size, "hidden"))
        exact = dataclasses.replace(self.style, dtype="float32")
        output = exact.dense(features, self.num_actions * self.size, "dense", use_bias=not self.shared_bias)
        output = output.reshape(*features.shape[:-1], self.num_actions, self.size)
        if self.shared_bias:
            output += self.param("bias", nn.initializers.zeros, (self.size,))
        return output


class DuelingHead(nn.Module):
    """Q = V + A - mean A (Wang 2016).

    With `stream_size`, value and advantage each get a hidden layer as in the paper, and the gradient that
    they send into the torso together is scaled by 1/sqrt(2).
    """

    num_actions: int
    size: int = 1
    stream_size: int = 0
    style: Style = Style()

    @nn.compact
    def __call__(self, features: Array) -> Array:
        if self.stream_size:
            constant = jax.lax.stop_gradient(features)
            features = constant + (features - constant) * 2**-0.5

        def stream(name: str, outputs: int) -> Array:
            x = features
            if self.stream_size:
                x = nn.relu(self.style.dense(x, self.stream_size, f"{name}_hidden"))
            return PlainHead(outputs, self.size, style=self.style, name=name)(x)

        value, advantage = stream("value", 1), stream("advantage", self.num_actions)
        return value + advantage - jnp.mean(advantage, axis=-2, keepdims=True)


class ImplicitHead(nn.Module):
    """IQN: another head, on the features times an embedding of each quantile's fraction (Dabney 2018)."""

    inner: nn.Module
    size: int
    cosines: int = 64

    @nn.compact
    def __call__(self, features: Array, fractions: Array | None = None) -> Array:
        """`fractions` is [N, size]; by default the midpoints of `size` equal parts."""
        fractions = (jnp.arange(self.size) + 0.5) / self.size if fractions is None else fractions
        waves = jnp.cos(jnp.pi * jnp.arange(self.cosines) * fractions[..., None])
        embedding = nn.relu(nn.Dense(features.shape[-1], name="embedding")(waves))
        output = self.inner((features[:, None] * embedding).reshape(-1, features.shape[-1]))
        return output.reshape(len(features), self.size, -1).swapaxes(1, 2)
