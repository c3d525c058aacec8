"""From stored observations to what a torso reads: one float vector, and float images."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dqn_jax.envs.spaces import Part

_MOST_SPREADS = 10  # a feature that was quiet so far must not swamp the network before the next fit


class Encoder(nn.Module):
    """Takes the parts of observations, each [N, frame_stack, ...], and `padding` [N, frame_stack].

    Returns a vector [N, features] or an image [N, height, width, channels] if that is all there is, and
    otherwise a dict of `vector`, `image_0`, `image_1` and so on. Discrete parts are one-hot in the vector.
    """

    parts: tuple[Part, ...]
    normalize: bool = False  # by the `scaling` variables, which training/scaling.py fits
    refit: bool = False

    @nn.compact
    def __call__(self, obs: tuple[Array, ...], padding: Array | None = None) -> Any:
        vectors, images = [], []
        for index, (part, x) in enumerate(zip(self.parts, obs, strict=True)):
            if part.kind == "discrete":
                columns = zip(
                    jnp.unstack(x.reshape(*x.shape[:2], -1), axis=-1), part.low, part.span, strict=True
                )
                x = jnp.concatenate([jax.nn.one_hot(v - low, int(count)) for v, low, count in columns], -1)
            elif self.normalize:
                x = self._standardize(x, part, index)
            elif part.kind == "image":
                x = (x.astype(jnp.float32) - part.low[0]) * (1 / part.span[0])
            if (
                self.refit and padding is not None
            ):  # a stored zero is no observation, and must not be scaled as one
                x = jnp.where(padding.reshape(*padding.shape, *[1] * (x.ndim - 2)), 0, x)
            if part.kind == "image":
                height = 2 + part.height_axis
                x = jnp.moveaxis(x, (height, height + 1), (1, 2))
                images.append(x.reshape(*x.shape[:3], -1))
            else:
                vectors.append(x.reshape(len(x), -1).astype(jnp.float32))
        inputs = {f"image_{index}": image for index, image in enumerate(images)}
        if vectors:
            inputs["vector"] = jnp.concatenate(vectors, -1)
        return inputs if len(inputs) > 1 else inputs.popitem()[1]

    def _standardize(self, x: Array, part: Part, index: int) -> Array:
        low, span = (part.low[0], part.span[0]) if part.kind == "image" else (0.0, 1.0)
        shape = () if part.kind == "image" and not self.refit else part.spread_shape
        mean = self.variable("scaling", f"mean_{index}", jnp.full, part.shape, low, jnp.float32).value
        spread = self.variable("scaling", f"spread_{index}", jnp.full, shape, span, jnp.float32).value
        x = (x - mean) * (1 / jnp.where(spread > 0, spread, 1))
        return jnp.clip(x, -_MOST_SPREADS, _MOST_SPREADS) if self.refit else x


def token_of_feature(parts: tuple[Part, ...], frame_stack: int) -> tuple[int, ...]:
    """Numbers the encoded vector's entries by token: a token for each feature or discrete value."""
    sizes: list[int] = []
    for part in parts:
        if part.kind != "image":
            sizes += ([math.floor(n) for n in part.span] or [1] * part.size) * frame_stack
    return tuple(np.repeat(np.arange(len(sizes)), sizes).tolist())
