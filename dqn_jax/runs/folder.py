"""A run is a folder: training writes it, and everything else reads it. Imports no JAX."""

import csv
import dataclasses
import functools
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import numpy as np

import dqn_jax
from dqn_jax import config
from dqn_jax.config import Settings
from dqn_jax.errors import UsageError
from dqn_jax.runs.files import damaged, read_json, write_json
from dqn_jax.spaces import Spaces

FORMAT_VERSION = 1
CONFIG, SUMMARY, POLICY, FAILURE = "config.json", "summary.json", "policy.safetensors", "failure.txt"
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "ale-py")


def is_run(path: Path) -> bool:
    return (path / CONFIG).exists()


class Run(os.PathLike):
    """A run folder, for reading. It may be used wherever a path is."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        if not is_run(self.path):
            inside = sorted(found.parent for found in self.path.glob(f"*/{CONFIG}"))
            hint = f"; choose one of the runs inside, such as {inside[0]}" if inside else ""
            raise UsageError(f"{self.path} is not a run folder: it has no {CONFIG}{hint}")
        stored = read_json(self.path / CONFIG)
        version = stored.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UsageError(f"{self.path} has format version {version}: upgrade dqn-jax to open it")
        try:
            self.settings = Settings(**config.parse({name: stored[name] for name in config.FIELDS}))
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
        return read_json(self.path / SUMMARY) if (self.path / SUMMARY).exists() else {}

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
            lines = path.read_text().split("\n")[:-1]  # a killed run may end in half a row
            header, *rows = csv.reader(lines)
            cells = np.array([[cell or "nan" for cell in row] for row in rows], float).reshape(
                -1, len(header)
            )
        except (OSError, ValueError) as error:
            raise damaged(path, error) from error
        return dict(zip(header, cells.T, strict=True))


_version_of = functools.cache(importlib.metadata.version)  # each look searches the disk


def write_config(path: Path, settings: Settings, spaces: Spaces, device: str) -> None:
    versions = {name: _version_of(name) for name in _PACKAGES}
    about = {
        "spaces": dataclasses.asdict(spaces),
        "device": device,
        "versions": {"dqn-jax": dqn_jax.__version__, "python": platform.python_version(), **versions},
    }
    portable = dataclasses.replace(settings, out="")  # the folder may be moved or shared
    write_json(path / CONFIG, {"format_version": FORMAT_VERSION, **dataclasses.asdict(portable), **about})
