"""Tables in Markdown and CSV, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dqn_jax.analysis.statistics import Estimate, show_number
from dqn_jax.runs.files import write_output

Rows = Sequence[Mapping[str, Any]]


def escape(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]$&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown(rows: Rows) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, str):
            return escape(value)
        if isinstance(value, Estimate):
            return str(value)
        return ", ".join(map(cell, value)) if isinstance(value, list) else show_number(value)

    lines = [map(escape, rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write_csv(path: Path, rows: Rows) -> None:
    """An Estimate takes three columns, and a list one cell."""
    flat = []
    for row in rows:
        cells: dict[str, Any] = {}
        for name, value in row.items():
            if isinstance(value, Estimate):
                cells |= dict(zip((name, f"{name}_low", f"{name}_high"), map(_cell, value), strict=True))
            else:
                cells[name] = " ".join(map(_cell, value)) if isinstance(value, list) else _cell(value)
        flat.append(cells)
    writer = csv.DictWriter(text := io.StringIO(), flat[0] if flat else (), lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat)
    write_text(path, text.getvalue())


def write_text(path: Path, text: str) -> None:
    write_output(path, text.encode())


def read_csv(path: Path) -> list[dict[str, Any]]:
    """The rows of one of our CSV files, with numbers as floats."""

    def value(text: str) -> Any:
        return float(text or "nan") if re.fullmatch(r"(-?[\d.]+(e[+-]?\d+)?)?", text) else text

    with path.open(newline="", encoding="utf-8-sig") as file:
        return [{name: value(text) for name, text in row.items()} for row in csv.DictReader(file)]


def _cell(value: Any) -> str:
    if isinstance(value, str):  # a spreadsheet would run a cell that starts like a formula
        return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if value is None or value != value else f"{value:.10g}"
