"""The numbers that a user's environment is made of, for where its behaviour cannot be seen."""

import os
import time
import types
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

_DEEPEST, _LARGEST = 3, 256  # of containers: how far in, and how many entries


def layers_of(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then the environment."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers_of(env.env)


def held(env: gymnasium.Env) -> dict[str, Any]:
    """The numbers in the attributes of the user's layers, and in the functions given to Gymnasium's wrappers."""
    found: dict[str, Any] = {}
    for layer in layers_of(env):
        is_users = not type(layer).__module__.startswith("gymnasium.")
        for name, value in vars(layer).items():
            if is_users or isinstance(value, types.FunctionType):
                found |= _within(name, value, 0)
            elif name in ("obs_rms", "return_rms"):  # the running statistics of the normalising wrappers
                found[name] = value.count
    return found


def written(env: gymnasium.Env) -> dict[str, Any]:
    """The numbers in the code of the user's layers."""
    kinds = [kind for layer in layers_of(env) for kind in type(layer).__mro__[:-1]]
    users = [kind for kind in kinds if not kind.__module__.startswith(("gymnasium.", "typing"))]
    members = [
        (name, member) for kind in users for name, member in vars(kind).items() if not name.startswith("__")
    ]
    return {key: value for name, member in members for key, value in _within(name, member, 0).items()}


def _within(name: str, value: Any, depth: int) -> dict[str, Any]:
    if isinstance(value, int | float | np.number):
        is_clock = any(
            abs(value - now) < 600 < now
            for now in (time.time(), time.perf_counter())
            if isinstance(value, float)
        )
        return {} if value != value or is_clock or value == os.getpid() else {name: float(value)}
    if isinstance(value, types.FunctionType):
        code = value.__code__
        read = [value.__globals__.get(used) for used in code.co_names]
        value = [
            *code.co_consts,
            *(value.__defaults__ or ()),
            *read,
            *(c.cell_contents for c in value.__closure__ or ()),
        ]
        numbers = {n for item in value if not callable(item) for n in _within("", item, depth + 1).values()}
        return {name: sorted(numbers)}
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist() if value.size <= _LARGEST else None
    if not isinstance(value, list | tuple | dict | set):
        return {}
    entries = value.items() if isinstance(value, dict) else enumerate(() if isinstance(value, set) else value)
    found = {name: float(len(value))}
    for key, item in entries if depth < _DEEPEST and len(value) <= _LARGEST else ():
        found |= {} if callable(item) else _within(f"{name}[{key!r}]", item, depth + 1)
    return found
