"""The benchmark's results as a table and a chart, from the CSV files that it wrote."""

from pathlib import Path
from typing import Any

from dqn_jax.analysis import curves, tables
from experiments.benchmark.cases import RACES


def read(results: Path, names: tuple[str, ...]) -> list[dict[str, Any]]:
    paths = [results / f"{name}.csv" for name in names]
    return [row for path in paths if path.exists() for row in tables.read_csv(path)]


def draw_chart(results: Path, path: Path) -> None:
    """Each case against its fastest peer."""
    hardest: dict[str, Any] = {}
    for row in read(results, RACES):
        if row["ratio"] < hardest.get(row["case"], {"ratio": float("inf")})["ratio"]:
            hardest[row["case"]] = row
    figure, (axes,) = curves.panels(1, size=(9, 0.9 + 0.42 * len(hardest)))
    names = [f"{row['case'].split(' (')[0]}\nagainst {row['peer']}" for row in hardest.values()]
    axes.bar_label(axes.barh(names, [row["ratio"] for row in hardest.values()]), fmt=" %.1fx")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(x=0.14)
    axes.set_xlabel("times as fast as the fastest peer")
    curves.save(figure, path)
