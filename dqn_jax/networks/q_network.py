"""A whole Q-network behind the one signature that acting and learning use."""

import inspect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from dqn_jax.errors import UsageError
from dqn_jax.settings.own import TRAINING_FLAGS, is_recurrent


class QNetwork(nn.Module):
    """(memory, obs [T, B, ...], first [T, B]) to (memory, output [T, B, actions, K]).

    Acting is T = 1. `first` clears the memory; a torso without memory passes it through untouched.
    """

    torso: nn.Module
    head: nn.Module
    encoder: nn.Module | None = None  # None hands `obs` to the torso as it is
    output_scale: float = 1.0

    @property
    def has_memory(self) -> bool:
        return is_recurrent(self.torso)

    def __call__(self, memory: Any, obs: Any, first: Array, **options: Any) -> tuple[Any, Array]:
        return self.with_features(memory, obs, first, **options)[:2]

    def with_features(
        self,
        memory: Any,
        obs: Any,
        first: Array,
        padding: Array | None = None,
        fractions: Array | None = None,
        train: bool = False,
    ) -> tuple[Any, Array, Array]:
        """Also returns the torso's features [T, B, size]. `fractions` [T, B, K] is for an ImplicitHead."""

        def in_time(x: Array) -> Array:
            return x.reshape(*first.shape, *x.shape[1:])

        inputs, padding, fractions = jax.tree.map(
            lambda x: x.reshape(-1, *x.shape[2:]), (obs, padding, fractions)
        )
        accepted = inspect.signature(self.torso.__call__).parameters
        flags = {name: train == training for name, training in TRAINING_FLAGS.items() if name in accepted}
        # JAX's default would round float32 to bfloat16 on a TPU, and to TF32 on a GPU.
        with jax.default_matmul_precision("highest"):
            if self.encoder is not None:
                inputs = self.encoder(inputs, padding)
            if self.has_memory:
                unroll = _unroll_cell if isinstance(self.torso, nn.RNNCellBase) else type(self.torso).__call__
                memory, features = unroll(self.torso, memory, jax.tree.map(in_time, inputs), first, **flags)
                _check_features(features, first.shape)
                features = features.reshape(first.size, -1)
            else:
                _check_features(features := self.torso(inputs, **flags), (first.size,))
            output = self.head(features) if fractions is None else self.head(features, fractions)
        return memory, in_time(output * self.output_scale), in_time(features)


def _unroll_cell(cell: Any, memory: Any, inputs: Any, first: Array, **flags: bool) -> Any:
    """Steps a Flax RNN cell through time, from zeros at each episode's start."""

    def step(cell: Any, memory: Any, now: Any) -> Any:
        x, starts = now
        memory = jax.tree.map(lambda m: jnp.where(starts.reshape(-1, *[1] * (m.ndim - 1)), 0, m), memory)
        return cell(memory, x, **flags)

    if memory is None:
        shape = jax.tree.leaves(inputs)[0].shape[1:]
        memory = jax.tree.map(jnp.zeros_like, cell.initialize_carry(jax.random.key(0), shape))
    over_time = nn.scan(step, variable_broadcast="params", split_rngs={"params": False, "dropout": True})
    return over_time(cell, memory, (inputs, first))


def _check_features(features: Any, leading: tuple[int, ...]) -> None:
    shape = getattr(features, "shape", None)
    if shape is None or shape[:-1] != leading:
        found = type(features).__name__ if shape is None else list(shape)
        raise UsageError(
            f"the torso must return features [{', '.join(map(str, leading))}, size], not {found}"
        )
