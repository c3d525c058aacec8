"""The CSV logs of a run, which a resume cuts back to its checkpoint."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.runs.files import damaged

COLUMNS = {
    "episodes": ("step", "return", "length"),
    "metrics": ("step", "loss", "epsilon", "mean_max_q", "eval_return", "steps_per_second", "seconds"),
    "pole_training": ("step", "position", "angle"),
}


def format_rows(rows: Any) -> str:
    """A table of numbers as CSV lines. None is an empty cell."""
    table = np.array(rows, float, ndmin=2)
    # One format call is several times faster than one a cell.
    line = ",".join(["%.10g"] * table.shape[1]) + "\n"
    return (line * len(table) % tuple(table.ravel().tolist())).replace("nan", "") if table.size else ""


class Log:
    """Appends rows to one file, from its start or from a mark that a checkpoint kept."""

    def __init__(self, folder: Path, name: str, mark: Sequence[int] | None = None) -> None:
        self.path = folder / f"{name}.csv"
        self.size, self.crc = mark or (0, 0)
        if mark and (not self.path.exists() or zlib.crc32(self.path.read_bytes()[: self.size]) != self.crc):
            raise damaged(self.path, "it does not match the checkpoint")
        self.file = self.path.open("ab")
        self.file.truncate(self.size)
        if not mark:
            self._append(",".join(COLUMNS[name]) + "\n")

    def add(self, rows: Any) -> None:
        self._append(format_rows(rows))

    def mark(self) -> tuple[int, int]:
        """Makes all rows so far durable, and returns the mark to continue from."""
        os.fsync(self.file.fileno())
        return self.size, self.crc

    def close(self) -> None:
        self.file.close()

    def _append(self, text: str) -> None:
        content = text.encode()
        self.file.write(content)
        self.file.flush()
        self.size, self.crc = self.size + len(content), zlib.crc32(content, self.crc)
