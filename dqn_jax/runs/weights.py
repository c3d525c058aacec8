"""The policy's weights on disk, under their plain Flax names."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.errors import UsageError
from dqn_jax.runs.checkpoint import flatten, unflatten
from dqn_jax.runs.files import read_arrays, write_arrays
from dqn_jax.runs.folder import POLICY, SUMMARY


def save_weights(run: Path, variables: Any, step: int) -> None:
    write_arrays(run / POLICY, flatten(variables), {"step": step})


def read_weights(run: Path) -> tuple[dict[str, np.ndarray], int]:
    """The arrays by name, and the step at which they were saved."""
    if not (run / POLICY).exists() and not (run / SUMMARY).exists():
        raise UsageError(f"{run} has no weights yet: it has not reached a checkpoint")
    arrays, notes = read_arrays(run / POLICY)
    return arrays, notes["step"]


def load_weights(run: Path, like: Any) -> Any:
    arrays = read_weights(run)[0]
    if reason := misfit(arrays, flatten(like)):
        raise UsageError(
            f"the weights in {run} do not fit its settings, or were made with other objects: {reason}"
        )
    return unflatten(like, arrays, run / POLICY)


def misfit(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """The first difference in names or shapes, if any."""
    for name in sorted({*stored, *wanted}):
        there, here = (arrays[name].shape if name in arrays else "absent" for arrays in (stored, wanted))
        if there != here:
            return f"{name} is {there} in the file, and {here} in the network"
    return ""


def saved_step(run: Path) -> int | None:
    """The step of the run's saved weights, if it has any."""
    return read_weights(run)[1] if (run / POLICY).exists() else None


def sha256(variables: Any) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(flatten(variables).items()):
        digest.update(name.encode() + np.asarray(array).tobytes())
    return digest.hexdigest()
