"""A run is a folder: training writes it, and everything else reads it. Imports no JAX."""

import csv
import dataclasses
import functools
import importlib.metadata
import os
import platform
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import dqn_jax
from dqn_jax.envs.spaces import Spaces
from dqn_jax.errors import UsageError
from dqn_jax.runs.files import damaged, read_json, write_json
from dqn_jax.settings import parsing, recipes
from dqn_jax.settings.fields import FIELDS, Settings, without_effect
from dqn_jax.settings.own import OF_TASK

FORMAT_VERSION = 2
CHECKPOINT = "checkpoint/state.safetensors"
CONFIG, SUMMARY, POLICY, FAILURE = "config.json", "summary.json", "policy.safetensors", "failure.txt"
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "ale-py")
_TRACED_WITH = ("dqn-jax", "jax", "flax", "optax")


def is_run(path: Path) -> bool:
    return (path / CONFIG).exists()


class Run(os.PathLike):
    """A run folder, for reading. It may be used wherever a path is."""

    def __init__(self, path: str | os.PathLike, config: dict[str, Any] | None = None) -> None:
        self.path = Path(path).expanduser()
        if config is None and not is_run(self.path):
            inside = sorted(found.parent for found in self.path.glob(f"*/{CONFIG}"))
            hint = f"; choose one of the runs inside, such as {inside[0]}" if inside else ""
            raise UsageError(f"{self.path} is not a run folder: it has no {CONFIG}{hint}")
        self.config = stored = config or read_json(self.path / CONFIG)
        version = stored.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UsageError(f"{self.path} has format version {version}: upgrade dqn-jax to open it")
        try:
            # A setting that came after the run has its default, which is how things were before it.
            self.settings = Settings(**parsing.parse({name: stored.get(name) for name in FIELDS}))
            self.traits = frozenset(stored.get("traits") or recipes.traits_of_name(stored["env"]))
            self.given: list[str] = [name for name in stored.get("given", ()) if name in FIELDS]
            self.fingerprints: dict[str, Any] = dict(stored.get("fingerprints", {}))
            self.spaces = Spaces.from_json(stored["spaces"])
            self.device: str = stored["device"]
        except (KeyError, TypeError, UsageError) as error:
            raise damaged(self.path / CONFIG, repr(error)) from error

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json; empty while the run has not ended."""
        if not (self.path / SUMMARY).exists():
            return {}
        summary = read_json(self.path / SUMMARY)
        if not isinstance(summary.get("steps"), int) or not isinstance(
            summary.get("eval_return", ""), int | float | None
        ):
            raise damaged(self.path / SUMMARY, "it has no steps, or no eval_return")
        return summary

    def is_same(self, name: str, value: str, fingerprint: Any) -> bool:
        """Whether a user's object, by its name and fingerprint, is the one that this run had as `name`."""
        was, theirs = getattr(self.settings, name), self.fingerprints.get(name)
        if "fingerprints" not in self.config:  # format 1 has longer names, and none of use for a lambda
            return "#" in was or _stem(was) == _stem(value)
        if name in OF_TASK:  # a trial is short, so two that agree in it must also agree in name
            return was == value and same_trial(theirs, fingerprint)
        if all(self.config["versions"].get(package) == _versions()[package] for package in _TRACED_WITH):
            return theirs == fingerprint
        return was == value  # other releases trace one function to other operations

    @property
    def status(self) -> str:
        """`finished`, `failed`, or `unfinished`, which includes runs that a callback stopped."""
        if self.summary.get("steps", 0) >= self.settings.steps:
            return "finished"
        return "failed" if (self.path / FAILURE).exists() else "unfinished"

    @property
    def megabytes(self) -> float:
        return sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file()) / 1e6

    def table(self, name: str) -> dict[str, np.ndarray]:
        """The columns of `episodes`, `metrics` or another CSV file of the run. Empty cells are NaN."""
        path = self.path / f"{name}.csv"
        try:
            lines = path.read_text("utf-8-sig").split("\n")[:-1]  # a killed run may end in half a row
            header, *rows = csv.reader(lines)
            cells = np.array([[cell or "nan" for cell in row] for row in rows], float).reshape(
                -1, len(header)
            )
        except (OSError, ValueError, csv.Error) as error:
            raise damaged(path, error) from error
        return dict(zip(header, cells.T, strict=True))


def same_trial(a: list[str] | None, b: list[str] | None) -> bool:
    """Whether two environments did the same from a seed, as far as both were tried."""
    return all(x == y for x, y in zip(a or (), b or (), strict=False))


def write_config(
    path: Path,
    settings: Settings,
    spaces: Spaces,
    device: str,
    traits: Collection[str] = (),
    given: Collection[str] = (),
    fingerprints: Mapping[str, Any] | None = None,
) -> None:
    values = {name: parsing.as_json(value) for name, value in vars(settings).items()}
    values |= {name: None for name, when in without_effect(settings, traits).items() if when.strict}
    about = {
        "out": "",  # the folder may be moved or shared
        "given": sorted(given),
        "spaces": dataclasses.asdict(spaces),
        "traits": sorted(traits),
        "fingerprints": dict(fingerprints or {}),
        "device": device,
        "versions": _versions(),
    }
    write_json(path / CONFIG, {"format_version": FORMAT_VERSION, **values, **about})


@functools.cache  # each look searches the disk
def _versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"dqn-jax": dqn_jax.__version__, "python": platform.python_version(), **packages}


def _stem(name: str) -> str:
    return re.split("[.:]", name.partition("(")[0])[-1]
