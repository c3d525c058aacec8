"""A fingerprint of what a JAX function computes: its operations and constants, without any name."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core


def fingerprint(function: Callable[..., Any], *arguments: Any) -> str:
    # A new lambda, since JAX remembers a function's trace even after a value that it reads has changed.
    traced = jax.make_jaxpr(lambda *values: function(*values))(*arguments)
    digest = hashlib.sha256()
    for piece in _pieces(traced):
        digest.update(piece if isinstance(piece, bytes) else str(piece).encode())
    return digest.hexdigest()[:16]


def _pieces(thing: Any) -> Iterator[Any]:
    if isinstance(thing, core.ClosedJaxpr):
        yield from _pieces(thing.consts)
        yield from _operations(thing.jaxpr)
    elif isinstance(thing, core.Jaxpr):
        yield from _operations(thing)
    elif isinstance(thing, tuple | list):
        for item in thing:
            yield from _pieces(item)
            yield ","
    elif isinstance(thing, jax.Array) and jax.dtypes.issubdtype(thing.dtype, jax.dtypes.prng_key):
        yield from _pieces(jax.random.key_data(thing))
    elif hasattr(thing, "__array__") and not isinstance(thing, type):
        yield np.asarray(thing).tobytes()
    elif " at 0x" not in (text := repr(thing)):  # a function, which was traced where it matters
        yield text


def _operations(jaxpr: Any) -> Iterator[Any]:
    numbers: dict[Any, int] = {}

    def variables(atoms: Any) -> Iterator[Any]:
        for atom in atoms:
            yield atom.aval.str_short()
            literal = isinstance(atom, core.Literal)
            yield from _pieces(atom.val if literal else f"v{numbers.setdefault(atom, len(numbers))}")

    yield from variables([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from variables([*equation.invars, *equation.outvars])
        for name, value in sorted(equation.params.items()):
            if name not in ("name", "debug_info") and not callable(value):
                yield from _pieces(value)
    yield from variables(jaxpr.outvars)
