"""What a loss is computed from: a batch, and the networks' passes over it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dqn_jax import heads, targets
from dqn_jax.acting import Actor
from dqn_jax.replay import Batch


class Pass(NamedTuple):
    """A network's view of states [L, B]. Values are in the unit that it learns in."""

    q: Array  # [L, B, actions]; forbidden actions have -1e30
    features: Array  # [L, B, size], the torso's
    output: Array  # [L, B, actions, K], the head's
    fractions: Array | None  # [L, B, K]: which quantiles IQN's outputs are


class Passes:
    """A batch of transitions from time tm1 to time t. A pass that no loss reads is never made."""

    def __init__(
        self, actor: Actor, variables: Any, target_variables: Any, batch: Batch, key: Array, updates: Array
    ) -> None:
        self.batch, self.updates, self.params = batch, updates, variables["params"]
        self.key, *self._keys = jax.random.split(key, 5)
        self.collected: dict[str, Any] = {}  # what the online pass changed, such as BatchNorm's statistics
        self._actor, self._variables = actor, variables
        self._target_variables = jax.lax.stop_gradient(target_variables)

    @functools.cached_property
    def online_tm1(self) -> Pass:
        """The one pass that has a gradient, and runs in training mode."""
        result, self.collected = self._run(self._variables, self._keys[0], train=True)
        return result

    @functools.cached_property
    def online_t(self) -> Pass:
        return self._run(jax.lax.stop_gradient(self._variables), self._keys[1], at_t=True)[0]

    @functools.cached_property
    def target_tm1(self) -> Pass:
        return self._run(self._target_variables, self._keys[2])[0]

    @functools.cached_property
    def target_t(self) -> Pass:
        return self._run(self._target_variables, self._keys[2], at_t=True)[0]

    def online(self, batch: Batch | None = None, *, at_t: bool = False) -> Pass:
        """A further pass with a gradient: on a changed batch, or at the transitions' other end."""
        return self._run(self._variables, self._keys[3], batch, at_t=at_t, train=True)[0]

    def target(self, batch: Batch, *, at_t: bool = False) -> Pass:
        """The target network on a changed batch."""
        return self._run(self._target_variables, self._keys[2], batch, at_t=at_t)[0]

    def taken(self, values: Array) -> Array:
        """Of values [L, B, actions, ...], those of the actions that were taken."""
        chosen = jax.nn.one_hot(self.batch.action, values.shape[2], dtype=bool)
        return jnp.where(chosen.reshape(*chosen.shape, *[1] * (values.ndim - 3)), values, 0).sum(2)

    def mean(self, values: Array) -> Array:
        """The mean of values [L, B] over the transitions that exist, with any importance weights."""
        valid, weight = self.batch.steps > 0, 1 if self.batch.weight is None else self.batch.weight
        return jnp.where(valid, values * weight, 0).sum() / jnp.maximum(valid.sum(), 1)

    def _run(
        self,
        variables: Any,
        key: Array,
        batch: Batch | None = None,
        *,
        at_t: bool = False,
        train: bool = False,
    ) -> tuple[Pass, Any]:
        batch = self.batch if batch is None else batch
        (length, windows), network, head = batch.steps.shape, self._actor.network, self._actor.head
        # A sequence is unrolled whole and read where each transition ends; otherwise that end is all there is.
        times = slice(length) if not at_t else slice(None) if network.has_memory else slice(1, 2)
        obs, first, padding, mask = jax.tree.map(
            lambda x: x[times], (batch.obs, batch.first, batch.padding, batch.mask)
        )
        implicit = isinstance(head, heads.Quantiles) and head.implicit
        fractions = head.draw_fractions(key, first.shape) if implicit else None  # type: ignore[union-attr]
        (_, output, features), collected = network.apply(
            variables,
            *(batch.memory, obs, first, padding, fractions, train),
            rngs={"noise": key} | ({"dropout": key, "params": key} if train else {}),
            mutable=list(changing(variables)) if train else [],
            method="with_features",
        )
        result = Pass(targets.allowed_only(head.q(output), mask), features, output, fractions)
        if at_t and network.has_memory:
            ends = jnp.arange(length)[:, None] + batch.steps, jnp.arange(windows)
            result = jax.tree.map(lambda x: x[ends], result)
        return result, collected


def changing(variables: Any) -> dict[str, Any]:
    """The collections that a torso updates by itself in training."""
    return {name: values for name, values in variables.items() if name not in ("params", "scaling")}
