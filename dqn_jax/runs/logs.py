"""The CSV logs of a run, which a resume cuts back to its checkpoint."""

import codecs
import csv
import io
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.runs.files import damaged, write_atomically

METRICS = ("step", "loss", "epsilon", "mean_max_q", "eval_return", "steps_per_second", "seconds")


def format_rows(rows: Any) -> str:
    """A table of numbers as CSV lines. None is an empty cell."""
    table = np.array(rows, float, ndmin=2)
    # One format call is several times faster than one a cell.
    line = ",".join(["%.10g"] * table.shape[1]) + "\n"
    return (line * len(table) % tuple(table.ravel().tolist())).replace("nan", "") if table.size else ""


def mark_at_end(folder: Path, name: str) -> tuple[int, int] | None:
    """The mark that keeps a whole log, if there is one."""
    if not (path := folder / f"{name}.csv").exists():
        return None
    content = path.read_bytes()
    return len(content), zlib.crc32(content)


class Log:
    """Appends rows to one file, from its start or from a mark that a checkpoint kept."""

    def __init__(
        self, folder: Path, name: str, columns: Sequence[str], mark: Sequence[int] | None = None
    ) -> None:
        self.path = folder / f"{name}.csv"
        self.size, self.crc = mark or (0, 0)
        if mark and self.path.exists() and (saved := self.path.read_bytes()).startswith(codecs.BOM_UTF8):
            write_atomically(
                self.path, saved.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
            )  # by an editor
        if mark and (not self.path.exists() or zlib.crc32(self.path.read_bytes()[: self.size]) != self.crc):
            raise damaged(self.path, "it does not match the checkpoint")
        self.file = self.path.open("ab")
        self.file.truncate(self.size)
        if not mark:
            self._append(",".join(columns) + "\n")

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


class MetricsLog:
    """metrics.csv, which gains a column whenever a row brings a new name. It is cut back by step."""

    def __init__(self, folder: Path, up_to_step: int) -> None:
        self.path = folder / "metrics.csv"
        self.columns = list(METRICS)
        self._rewrite(up_to_step)

    def add(self, metrics: Mapping[str, Any]) -> None:
        # A spreadsheet would run a cell that starts like a formula.
        row = {"'" * name.startswith(("=", "+", "-", "@")) + name: value for name, value in metrics.items()}
        if new := [name for name in row if name not in self.columns]:
            self.close()
            self._rewrite(row["step"], new)
        self.file.write(format_rows([[row.get(name) for name in self.columns]]))
        self.file.flush()

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def _rewrite(self, up_to_step: int, new: Sequence[str] = ()) -> None:
        rows: list[list[str]] = []
        if up_to_step:
            try:
                self.columns, *rows = csv.reader(self.path.read_text("utf-8-sig").split("\n")[:-1])
                rows = [row + [""] * len(new) for row in rows if float(row[0]) <= up_to_step]
            except (OSError, ValueError, IndexError) as error:
                raise damaged(self.path, error) from error
        self.columns += new
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([self.columns, *rows])
        write_atomically(self.path, text.getvalue().encode())
        self.file = self.path.open("a")
