"""A run is a folder: training writes it, and everything else reads it. Imports no JAX."""

import csv
import dataclasses
import functools
import importlib.metadata
import os
import platform
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import dqn_jax
from dqn_jax.envs.spaces import Spaces
from dqn_jax.errors import UsageError
from dqn_jax.runs.files import damaged, read_json, write_json
from dqn_jax.settings import parsing, recipes
from dqn_jax.settings.fields import FIELDS, OWN, Settings, without_effect
from dqn_jax.settings.own import OF_TASK

FORMAT_VERSION = 2
CHECKPOINT, BEST_EPISODE = "checkpoint/state.safetensors", "best_episode.json"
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
        except (KeyError, TypeError, AttributeError, ValueError) as error:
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

    def is_same(self, name: str, value: str, fingerprints: Mapping[str, Any]) -> bool:
        """Whether a user's object, by its name and these fingerprints, is the one that this run had as `name`."""
        was, theirs, mine = getattr(self.settings, name), self.fingerprints.get(name), fingerprints.get(name)
        # Format 1 has qualified names, and a hash for a lambda's.
        same_name = was == value or "#" in was or was.endswith("." + value.removeprefix(OWN))
        is_traced = name not in OF_TASK or "jax" in self.traits
        if is_traced and not self.traced_as(_versions()):
            return same_name
        if name not in OF_TASK:
            return theirs == mine if theirs else same_name
        if name == "env" and not (theirs and mine):  # it does not repeat, so there is no behaviour to go by
            theirs, mine = (
                [found["env_numbers"]] if "env_numbers" in found else None
                for found in (self.fingerprints, fingerprints)
            )
        return same_name and same_trial(theirs, mine)  # a trial is short, so the names must agree too

    def traced_as(self, versions: Mapping[str, str]) -> bool:
        """Other releases trace one function to other operations."""
        return all(self.config.get("versions", {}).get(name) == versions.get(name) for name in _TRACED_WITH)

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
