"""Storage: one row per step of all environments, each observation once.

The functions of this package work on NumPy arrays in place, and on JAX arrays functionally.
"""

from typing import Any, NamedTuple

import numpy as np

from dqn_jax.envs.spaces import Step
from dqn_jax.speed.scatter import scatter


class Ring(NamedTuple):
    """Row r lives at index r % rows. One more row's step stays zero, to pad frame stacks from."""

    written: Any  # rows written so far
    step: Step  # [rows + 1, envs, ...]
    action: Any  # [rows + 1, envs], taken after seeing the row
    memory: Any  # [rows / sequence_length, envs, ...], held before the first row of each sequence
    priorities: Any  # a PriorityTree, or None
    value: Any = None  # [rows + 1, envs]: max Q, as of the latest time that the network saw the row

    @property
    def xp(self) -> Any:
        """The array library that holds the ring."""
        return self.action.__array_namespace__()

    @property
    def rows(self) -> int:
        return self.action.shape[0] - 1


def put(array: Any, index: Any, value: Any) -> Any:
    """array[index] = value, returning the array. `index` is one row, or arrays with a place for each value."""
    if isinstance(array, np.ndarray):
        array[index] = value
        return array
    if isinstance(index, tuple) or np.ndim(index):
        return scatter(array, index, value)
    return array.at[index].set(value, mode="promise_in_bounds")


def put_largest(array: Any, index: Any, value: Any) -> Any:
    """Like `put` for values of 0 or more. Where an index repeats, its largest value is kept on every device."""
    array = put(array, index, np.zeros(value.shape, array.dtype))
    if isinstance(array, np.ndarray):
        np.maximum.at(array, index, value)
        return array
    return array.at[index].max(value)
