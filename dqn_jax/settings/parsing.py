"""Reading what users type for a setting: as a flag, as a keyword or in a file."""

import ast
import json
import math
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from dqn_jax.errors import UsageError, choose, unknown
from dqn_jax.settings.fields import FIELDS, MAX_COUNT, OWN


def parse(given: Mapping[str, Any]) -> dict[str, Any]:
    """Typed, checked values for settings given as text or as Python values. None means not given."""
    for name in given:
        if name not in FIELDS:
            raise unknown("setting", name, FIELDS)
    return {name: _parse_one(name, value) for name, value in given.items() if value is not None}


def parse_number(name: str, value: Any, *, whole: bool, low: float = 0, high: float = MAX_COUNT) -> Any:
    """A number as people type it: `50000`, `50_000`, `5e4`, `50k`, `1.5M`, `1,000,000`."""
    number = math.nan
    if isinstance(value, str):
        text = value.strip().lower()
        if whole and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
            text = text.replace(",", "")
        if whole and re.fullmatch(r"[1-9]\d{0,2}\.000", text):
            raise UsageError(f"{name}={value} is ambiguous: write it without the point")
        if whole:
            text = re.sub(r"k$", "e3", re.sub(r"m$", "e6", text))
        try:
            number = float(text)
        except ValueError:
            number = math.nan
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
    if not math.isfinite(number) or (whole and not number.is_integer()):
        raise UsageError(f"{name} must be a {'whole ' * whole}number, not {value!r}")
    if not low <= number <= high:
        bound = f"at least {low:,}" if number < low else f"at most {high:,}"
        raise UsageError(f"{name} must be {bound}, not {value}")
    return int(number) if whole else number


def _parse_one(name: str, value: Any) -> Any:
    kind, rules = FIELDS[name].type, FIELDS[name].metadata
    bounds = {"low": rules["low"], "high": rules["high"]}
    if kind is bool:
        return choose(f"value of {name}", str(value), _TRUE + _FALSE) in _TRUE
    if kind in (int, float):
        number = parse_number(name, value, whole=kind is int, **bounds)
        if rules["positive"] and number == 0:
            raise UsageError(f"{name} must be above 0")
        return number
    if kind == tuple[int, ...]:
        parts = value if isinstance(value, list | tuple) else re.findall(r"[^\s,x()\[\]]+", str(value))
        if any(str(part).startswith("0") for part in parts[1:]):
            raise UsageError(f"{name}={value} is ambiguous: commas part the layers, so write 1024, not 1,024")
        return tuple(parse_number(name, part, whole=True, **bounds) for part in parts)
    if kind == dict[str, Any]:
        return _parse_keywords(name, value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise UsageError(f"{name} must be text, not {value!r}")
    if rules["choices"] and not value.startswith(OWN):
        return choose(name, value, rules["choices"])
    return value if name in ("out", "init_from") else value.strip()


_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def _parse_keywords(name: str, value: Any) -> dict[str, Any]:
    """JSON, or a Python literal, which keeps tuples and number keys. Neither can run code."""
    text = value if isinstance(value, str) else repr(_plain(value))
    parsed = None
    for read in (json.loads, ast.literal_eval):
        try:
            parsed = read(text.strip())
            break
        except ValueError, SyntaxError, TypeError:
            continue
    if not isinstance(parsed, dict) or not all(isinstance(key, str) for key in parsed):
        raise UsageError(
            f"""{name} must hold plain values by name, as in {{"is_slippery": false}}, not {value!r}. """
            "For other objects, give a function that makes the environment"
        )
    return parsed


class _Infinite(float):
    def __repr__(self) -> str:  # `inf` is a name, and no literal
        return "1e999" if self > 0 else "-1e999"


def _plain(value: Any) -> Any:
    """With NumPy's numbers, and subclasses of the containers, as Python's own."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    value = value.item() if getattr(value, "shape", None) == () else value
    return _Infinite(value) if isinstance(value, float) and math.isinf(value) else value


def as_json(value: Any) -> Any:
    """A setting's value in a form that JSON holds and `parse` reads back unchanged."""
    if not isinstance(value, dict):
        return value
    try:
        kept = json.loads(json.dumps(value, allow_nan=False)) == value
    except TypeError, ValueError:
        kept = False
    return value if kept else repr(_plain(value))
