"""What lets one function run both from Python, on a NumPy replay, and inside a compiled loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def for_each(start: Any, stop: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """`for index in range(start, stop): state = body(index, state)`, with Python or JAX integers."""
    if isinstance(stop, jax.Array):
        return jax.lax.fori_loop(start, stop, body, state)
    for index in range(start, stop):
        state = body(index, state)
    return state


def beside_the_replay(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs function(algorithm, state, ...) as it is for a NumPy replay, and compiled for one on the device."""
    compiled = jax.jit(function, static_argnums=0, donate_argnums=1)

    @functools.wraps(function)
    def either(algorithm: Any, state: Any, *arguments: Any) -> Any:
        return (function if isinstance(state.ring.action, np.ndarray) else compiled)(
            algorithm, state, *arguments
        )

    return either
