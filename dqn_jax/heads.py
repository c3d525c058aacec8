"""What a network's output means: one Q-value per action, or a distribution of returns.

Outputs are [..., actions, size]. Each head turns them into Q-values, and into a loss and a priority for the
output of the action taken, given its Target.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dqn_jax import losses, targets
from dqn_jax.speed.layout import weighted_sum


class Target(NamedTuple):
    """reward + discount * (the next state's output, under next-action probabilities)."""

    reward: Array
    discount: Array
    probabilities_t: Array  # [..., actions]
    output_t: Array  # [..., actions, size]


@dataclasses.dataclass(frozen=True)
class Scalar:
    """Plain Q-learning."""

    td_loss: Callable[[Array], Array] = losses.squared
    size: int = 1

    def q(self, output: Array) -> Array:
        return output[..., 0]

    def loss(self, taken_tm1: Array, target: Target, fractions: Array | None = None) -> tuple[Array, Array]:
        reward, discount, probabilities_t, output_t = target
        td_error = targets.td_target(reward, discount, probabilities_t, self.q(output_t)) - self.q(taken_tm1)
        return self.td_loss(td_error), jnp.abs(td_error)


@dataclasses.dataclass(frozen=True)
class Categorical:
    """C51: logits of `size` fixed atoms from `low` to `high`."""

    size: int
    low: float
    high: float

    @property
    def atoms(self) -> Array:
        return jnp.linspace(self.low, self.high, self.size)

    def q(self, output: Array) -> Array:
        return weighted_sum(jax.nn.softmax(output), self.atoms)

    def loss(self, taken_tm1: Array, target: Target, fractions: Array | None = None) -> tuple[Array, Array]:
        reward, discount, probabilities_t, output_t = target
        mass_t = (probabilities_t[..., None] * jax.nn.softmax(output_t)).sum(-2)
        returns = reward[..., None] + discount[..., None] * self.atoms
        divergence = losses.categorical_kl(taken_tm1, targets.project_onto_atoms(returns, mass_t, self.atoms))
        return divergence, jnp.maximum(divergence, 0)


@dataclasses.dataclass(frozen=True)
class Quantiles:
    """QR-DQN: `size` evenly spaced quantiles. IQN is `implicit`: it learns them at random fractions."""

    size: int
    implicit: bool = False

    def draw_fractions(self, key: Array, shape: tuple[int, ...]) -> Array:
        """One from each of `size` equal parts of [0, 1], for each entry of `shape`."""
        return (jnp.arange(self.size) + jax.random.uniform(key, (*shape, self.size))) / self.size

    def q(self, output: Array) -> Array:
        return output.mean(-1)

    def loss(self, taken_tm1: Array, target: Target, fractions: Array | None = None) -> tuple[Array, Array]:
        reward, discount, probabilities_t, output_t = target
        quantiles_t = (probabilities_t[..., None] * output_t).sum(-2)
        loss = losses.quantile_huber(
            taken_tm1, reward[..., None] + discount[..., None] * quantiles_t, fractions
        )
        return loss, loss


Head = Scalar | Categorical | Quantiles
