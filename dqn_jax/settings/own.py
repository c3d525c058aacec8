"""Users' own objects among the settings: finding them, checking their kind, and naming them."""

import dataclasses
import functools
import importlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

from dqn_jax.errors import UsageError
from dqn_jax.settings.fields import OWN, Settings

OF_TASK = ("env", "wrappers", "eval_env")
OF_ALGORITHM = ("torso", "target", "loss", "optimizer", "batch_loss", "augment", "after_update", "explore")
OWNABLE = OF_TASK + OF_ALGORITHM
_IMPORT_PATH = r"[^\W\d][\w.]*:[^\W\d][\w.]*"  # unlike module:Id-v0
# What a torso may call its switch between training and acting, and the value that means training.
TRAINING_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def imported(path: str) -> Any:
    """The object at `module:name`."""
    module, _, name = path.strip().partition(":")
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(f"cannot import {path!r}: {error}") from error


def split_own(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """(The settings with users' objects replaced by their names, those objects)."""
    own = {name: _as_object(name, given[name]) for name in OWNABLE if name in given}
    own = {name: thing for name, thing in own.items() if not isinstance(thing, str)}
    values = {**given, **{name: OWN + name_of(thing) for name, thing in own.items()}}
    if own.get("wrappers") == []:
        values["wrappers"] = ""
        del own["wrappers"]
    if (
        "torso" in own
        and is_recurrent(own["torso"])
        and values.get("network", "feedforward") == "feedforward"
    ):
        values["network"] = "recurrent"
    return values, own


def require_own(settings: Settings, own: Mapping[str, Any], names: tuple[str, ...] = OWNABLE) -> None:
    """A run folder only names a user's objects; they are never imported on its say-so."""
    for name in names:
        value = getattr(settings, name)
        if value.startswith(OWN) and name not in own:
            raise not_imported(name, value)


def not_imported(name: str, value: str) -> UsageError:
    shown = value.removeprefix(OWN)
    return UsageError(
        f"the run uses your own {name} ({shown}), which is never imported unasked: give it again as `{name}`"
    )


def is_recurrent(torso: Any) -> bool:
    """Whether it is a Flax RNN cell, or takes (memory, inputs, first)."""
    needed = [p for p in inspect.signature(torso.__call__).parameters.values() if p.default is p.empty]
    return hasattr(torso, "initialize_carry") or sum(p.name not in TRAINING_FLAGS for p in needed) == 3


def name_of(thing: Any) -> str:
    """As in `log_cosh`, `Torso(size=16)` or `huber_loss(delta=2)`. For reading: fingerprints tell things apart."""
    if isinstance(thing, list):
        return ", ".join(map(name_of, thing))
    if isinstance(thing, functools.partial):
        return _with_numbers(name_of(thing.func), thing.keywords)
    if hasattr(thing, "__name__"):
        return thing.__name__.strip("<>")
    if isinstance(thing, tuple):
        return "optimizer" if hasattr(thing, "update") else name_of(thing[0])
    if dataclasses.is_dataclass(thing):
        return _with_numbers(
            type(thing).__name__, {f.name: getattr(thing, f.name) for f in dataclasses.fields(thing)}
        )
    return type(thing).__name__


def _with_numbers(name: str, values: Mapping[str, Any]) -> str:
    def plain(value: Any) -> bool:
        return (
            all(map(plain, value))
            if isinstance(value, tuple | list)
            else isinstance(value, int | float | str)
        )

    shown = ", ".join(f"{key}={value!r}" for key, value in values.items() if plain(value))
    return f"{name}({shown})" if 0 < len(shown) <= 60 else name


def _as_object(name: str, value: Any) -> Any:
    if isinstance(value, str) and value.startswith(OWN):
        return value
    if name == "wrappers":
        listed = value if isinstance(value, list | tuple) else [value]
        if isinstance(value, str):
            listed = [path for path in value.split(",") if path.strip()]
        return [
            _checked(name, imported(one) if isinstance(one, str) and ":" in one else one) for one in listed
        ]
    if isinstance(value, str) and re.fullmatch(_IMPORT_PATH, value.strip()):
        value = imported(value) if name not in OF_TASK or _is_attribute(value) else value
    return value if isinstance(value, str) or name in OF_TASK else _checked(name, value)


def _is_attribute(path: str) -> bool:
    """`module:Name` may also be a registered id without its version."""
    module, _, name = path.strip().partition(":")
    return name.split(".")[0] in imported(f"{module}:__dict__")


def _checked(name: str, thing: Any) -> Any:
    wanted = {
        "optimizer": ("update", "a name or an Optax optimiser"),
        "torso": ("apply", "a Flax module"),
        "wrappers": ("__call__", "Gymnasium wrappers, or module:Name of each"),
    }
    attribute, kind = wanted.get(name, ("__call__", "a name or a function"))
    if not hasattr(thing, attribute) or (isinstance(thing, type) and name == "torso"):
        raise UsageError(f"{name} must be {kind}, not {thing!r}")
    return thing
