"""Torsos with memory: (memory [B, ...], inputs [T, B, ...], first [T, B]) to (memory, features [T, B, size]).

A memory of None stands for zeros. BUILD_NOTES.md gives our reading of the MTQN paper (Han et al. 2024).
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dqn_jax.errors import UsageError
from dqn_jax.networks.feedforward import MLP, ConvNet
from dqn_jax.networks.layers import Style
from dqn_jax.speed.layout import kept

MAX_TOKENS = 1024  # attention's time and memory grow with the square


def activate_gates(x: Array, sigmoids: int) -> list[Array]:
    """Cuts the last axis into equal parts, and returns the sigmoid of all but the last, and tanh of that."""
    # sigmoid(x) = (1 + tanh(x / 2)) / 2, and one stored tanh of the whole array is vectorised; slices are not.
    halves = np.repeat(np.float32([0.5] * sigmoids + [1]), x.shape[-1] // (sigmoids + 1))
    *gates, candidate = jnp.split(kept(jnp.tanh(x * halves)), sigmoids + 1, axis=-1)
    return [0.5 + 0.5 * gate for gate in gates] + [candidate]


class MemoryGate(nn.Module):
    """c' = f * c + i * z, in place of a residual connection. Each token has its own memory vector c.

    The input gate i, forget gate f and candidate z read a sublayer's input, its output and c.
    A cell whose gates stick at 1 grows by 1 a step. `bounded` scales i by 1 - f, which keeps c within ±1.
    """

    kind: str = "memory"  # or an ablation: "zeroed", "unread", "residual"
    style: Style = Style()
    bounded: bool = False

    @nn.compact
    def __call__(self, memory: Array, x: Array, sublayer_output: Array, first: Array) -> tuple[Array, Array]:
        if self.kind == "residual":
            return memory, x + sublayer_output
        width = x.shape[-1]
        drive = self.style.dense(jnp.concatenate([x, sublayer_output], -1), 3 * width, "input")
        reads_memory = self.kind == "memory"
        if reads_memory:
            recurrent = self.param("recurrent", nn.initializers.normal(0.5 * width**-0.5), (width, 3 * width))

        def step(c: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            gates, starts = now
            c = jnp.where(starts[:, None, None] | (self.kind == "zeroed"), 0, c)
            i, f, z = activate_gates(gates + c @ recurrent if reads_memory else gates, sigmoids=2)
            c = f * c + ((1 - f) * i if self.bounded else i) * z
            return c, c

        # Only the gates are sequential: attention has already run on all time steps at once.
        return jax.lax.scan(step, memory, (drive, first))


class SelfAttention(nn.Module):
    """Multi-head attention among the tokens [..., tokens, width] of one time step."""

    heads: int
    style: Style = Style()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        projected = self.style.dense(x, 3 * x.shape[-1], "query_key_value")
        query, key, value = jnp.unstack(projected.reshape(*x.shape[:-1], 3, self.heads, -1), axis=-3)
        weights = nn.softmax(jnp.einsum("...qhd,...khd->...hqk", query, key) * query.shape[-1] ** -0.5)
        mixed = jnp.einsum("...hqk,...khd->...qhd", weights, value)
        return self.style.dense(mixed.reshape(x.shape), x.shape[-1], "output")


class MemoryTransformer(nn.Module):
    """MTQN's torso: tokens with positions, then blocks of attention and feed-forward layers, each gated."""

    width: int = 16
    heads: int = 2
    blocks: int = 1
    patch_size: int = 0  # 0 cuts an image's longer side in four, into patches of at least 8 pixels
    token_of_feature: tuple[int, ...] | None = None  # None gives each entry of a vector its own token
    gate: str = "memory"
    dtype: Any = jnp.float32
    readout_size: int = 0  # of a dense layer on all tokens, if any
    bounded_memory: bool = False

    @nn.compact
    def __call__(self, memory: Array | None, inputs: Any, first: Array) -> tuple[Array, Array]:
        style = Style(self.dtype)
        embedded = [
            self._embed_vector(part) if part.ndim == 3 else self._embed_patches(part, style, index)
            for index, part in enumerate(jax.tree.leaves(inputs))
        ]
        x = jnp.concatenate(embedded, axis=2)
        x += self.param("positions", nn.initializers.normal(0.5), x.shape[2:])
        if memory is None:
            memory = jnp.zeros((x.shape[1], 2 * self.blocks, *x.shape[2:]))

        memories = []
        for index in range(2 * self.blocks):
            y = nn.LayerNorm(name=f"norm_{index}")(x)
            if index % 2 == 0:
                y = SelfAttention(self.heads, style, name=f"attention_{index // 2}")(y)
            else:
                y = nn.relu(style.dense(y, 2 * self.width, f"expand_{index // 2}"))
                y = style.dense(y, self.width, f"contract_{index // 2}")
            gate = MemoryGate(self.gate, style, self.bounded_memory, name=f"gate_{index}")
            c, x = gate(memory[:, index], x, y, first)
            memories.append(c)
        features = nn.LayerNorm(name="norm_out")(x).reshape(*first.shape, -1)
        if self.readout_size:
            features = MLP((self.readout_size,), True, style, name="readout")(features)
        return jnp.stack(memories, axis=1), features

    def _embed_vector(self, vector: Array) -> Array:
        vector = jnp.arcsinh(vector)  # LayerNorm and the gates would make all large values look alike
        tokens = np.array(self.token_of_feature or range(vector.shape[-1]))
        _refuse_too_many(tokens[-1] + 1)
        embedding = self.param("features", nn.initializers.normal(0.5), (len(tokens), self.width))
        if tokens[-1] + 1 == len(tokens):
            return vector[..., None] * embedding
        belongs = tokens[:, None] == np.arange(tokens[-1] + 1)
        return jnp.tensordot(vector, belongs[..., None] * embedding[:, None], 1)

    def _embed_patches(self, image: Array, style: Style, index: int) -> Array:
        time, batch, height, width, channels = image.shape
        side = self.patch_size or max(8, -(-max(height, width) // 4))
        rows, columns = -(-height // side), -(-width // side)
        _refuse_too_many(rows * columns)
        image = jnp.pad(
            image, [(0, 0), (0, 0), (0, rows * side - height), (0, columns * side - width), (0, 0)]
        )
        patches = image.reshape(time, batch, rows, side, columns, side * channels).swapaxes(3, 4)
        return style.dense(patches.reshape(time, batch, rows * columns, -1), self.width, f"patches_{index}")


def _refuse_too_many(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise UsageError(f"MTQN takes at most {MAX_TOKENS} features or patches, and this input has {tokens}")


class LSTM(nn.Module):
    """A dense layer (after convolutions, for images) and a standard LSTM: the yardstick for MTQN."""

    width: int = 32

    @nn.compact
    def __call__(self, memory: Array | None, inputs: Any, first: Array) -> tuple[Array, Array]:
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), inputs)
        x = ConvNet(hidden_sizes=(self.width,), name="embed")(flat).reshape(*first.shape, -1)
        drive = nn.Dense(4 * self.width, name="input")(x)
        shape = (self.width, 4 * self.width)
        recurrent = self.param("recurrent", nn.initializers.normal(0.5 * self.width**-0.5), shape)

        def step(state: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            gates, starts = now
            c, h = jnp.split(jnp.where(starts[:, None], 0, state), 2, axis=-1)
            i, f, o, z = activate_gates(gates + h @ recurrent, sigmoids=3)
            c = f * c + i * z
            h = o * jnp.tanh(c)
            return jnp.concatenate([c, h], -1), h

        start = jnp.zeros((first.shape[1], 2 * self.width)) if memory is None else memory
        memory, hidden = jax.lax.scan(step, start, (drive, first))
        return memory, nn.LayerNorm(name="norm_out")(hidden)
