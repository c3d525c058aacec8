"""Atomic checkpoints.

The replay is saved as immutable segments of the rows added since the last save. Everything else is one small
state file, which lists the segments and is replaced last: until then the old checkpoint is whole.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dqn_jax.replay import Replay, Ring
from dqn_jax.runs.files import PARTIAL, damaged, read_arrays, write_arrays
from dqn_jax.runs.folder import CHECKPOINT

_SEGMENT_BYTES = 32e6  # bounds the memory that saving and loading take


def flatten(tree: Any) -> dict[str, Any]:
    """A pytree's arrays by path, as in `params/torso/dense_0/kernel`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def unflatten(like: Any, arrays: dict[str, np.ndarray], path: Path) -> Any:
    """The arrays of a file in the structure of `like`, whose shapes they must have."""
    wanted = flatten(like)
    for name, leaf in wanted.items():
        if name not in arrays or arrays[name].shape != leaf.shape:
            raise damaged(path, f"or it was made with other objects: it has no {name} of shape {leaf.shape}")
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])


class Checkpoints:
    """The `checkpoint` folder of a run."""

    def __init__(self, run: Path, replay: Replay) -> None:
        self.state_file, self.replay = run / CHECKPOINT, replay
        self.folder = self.state_file.parent
        self.segments: list[tuple[int, int]] = []  # row ranges

    def exists(self) -> bool:
        return self.state_file.exists()

    def save(self, ring: Ring, arrays: dict[str, Any], notes: dict[str, Any]) -> None:
        self.folder.mkdir(exist_ok=True)
        written = int(ring.written)
        oldest = max(written - ring.rows, 0)
        segments = [(start, stop) for start, stop in self.segments if stop > oldest]
        rows_each = max(int(_SEGMENT_BYTES * ring.rows / stored_bytes(ring)), 1)
        if rows_each >= ring.rows:  # copying a small ring is quicker than compiling a gather for each field
            ring = jax.device_get(ring)
        try:
            # The newest row is saved again: a resume may since have ended its episode.
            for start in range(max(segments[-1][1] - 1, oldest) if segments else oldest, written, rows_each):
                segments.append((start, min(start + rows_each, written)))
                rows = {name: field[index] for name, field, index in self._places(ring, *segments[-1])}
                write_arrays(self._path(segments[-1]), rows)
            write_arrays(self.state_file, arrays, notes | {"segments": segments, "written": written})
        except OSError:  # a full disk gets its space back
            self._prune()
            raise
        self.segments = segments
        self._prune()

    def load(self, ring: Ring) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Fills the rows of an empty NumPy ring, and returns the state's arrays and notes."""
        arrays, notes = read_arrays(self.state_file)
        self.segments = [tuple(segment) for segment in notes["segments"]]
        for segment in self.segments:
            rows = read_arrays(self._path(segment))[0]
            for name, field, index in self._places(ring, *segment):
                field[index] = rows[name]
        return arrays, notes

    def delete(self) -> None:
        self.state_file.unlink(missing_ok=True)  # first, so that no half checkpoint can be left
        self.segments = []
        with contextlib.suppress(OSError):  # there is no folder, or the user has files in it
            self._prune()
            self.folder.rmdir()

    def _prune(self) -> None:
        for path in set(self.folder.iterdir()) - set(map(self._path, self.segments)):
            if re.fullmatch(r"replay_\d+_\d+\.safetensors", path.name) or path.name.endswith(PARTIAL):
                path.unlink()

    def _path(self, segment: tuple[int, int]) -> Path:
        return self.folder / f"replay_{segment[0]}_{segment[1]}.safetensors"

    def _places(self, ring: Ring, start: int, stop: int) -> list[tuple[str, Any, np.ndarray]]:
        """Each stored field, and where in it the rows from `start` to `stop` lie."""
        rows = np.arange(start, stop) % ring.rows
        slots = rows[rows % self.replay.stride == 0] // self.replay.stride
        fields = flatten({"step": ring.step, "action": ring.action, "memory": ring.memory})
        return [(name, field, slots if name.startswith("memory") else rows) for name, field in fields.items()]


def stored_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
