"""Learning curves of groups of runs, with intervals over seeds."""

import collections
import io
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dqn_jax.analysis import statistics
from dqn_jax.analysis.groups import Group
from dqn_jax.runs.files import write_output
from dqn_jax.runs.folder import Run

_POINTS = 40


def training_curve(run: Run, points: int = _POINTS) -> tuple[np.ndarray, np.ndarray]:
    """The ends of `points` equal spans of steps, and the mean score of the episodes that ended in each."""
    episodes, ends = run.table("episodes"), np.linspace(0, run.settings.steps, points + 1)[1:]
    span = np.minimum(np.searchsorted(ends, episodes["step"]), points - 1)
    counts, sums = (np.bincount(span, weights, points) for weights in (None, episodes["return"]))
    if not counts.any():
        return ends, np.full(points, np.nan)
    return ends, np.interp(ends, ends[counts > 0], sums[counts > 0] / counts[counts > 0])


def panels(count: int, size: tuple[float, float] = (5.6, 3.8), columns: int = 4) -> tuple[Figure, list[Any]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), dpi=90, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def draw_band(axes: Any, x: Any, curves: Any, color: str, label: str | None = None) -> Any:
    """The mean of curves [seeds, points], and its 95% interval."""
    mean = statistics.mean(np.transpose(curves), resamples=1000)
    axes.fill_between(x, mean.low, mean.high, color=color, alpha=0.18, linewidth=0)
    return axes.plot(x, mean.value, color=color, label=label)[0]


def save(figure: Figure, path: Path) -> None:
    figure.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
    write_output(path, picture.getvalue())


def evaluation_curve(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """The steps and scores of the evaluations during training, and of the final one."""
    metrics = run.table("metrics")
    scored = np.isfinite(metrics.get("eval_return", np.nan * metrics["step"]))
    return metrics["step"][scored], metrics.get("eval_return", metrics["step"])[scored]


def draw_learning_curves(groups: list[Group], path: Path, *, by_minutes: bool) -> None:
    """A panel of training scores for each task, and one of evaluation scores if its runs have those."""
    labels = list(dict.fromkeys(group.label for group in groups))
    plots: dict[tuple[str, str], list[tuple[Group, list[Any]]]] = {}
    for group in groups:
        plots.setdefault((group.task, "training"), [])
        for kind, curve_of in (("training", training_curve), ("evaluation", evaluation_curve)):
            found = [(run, *curve_of(run)) for run in group.scored]
            if curves := [(_minutes(run, x) if by_minutes else x, y) for run, x, y in found if len(x) > 1]:
                plots.setdefault((group.task, kind), []).append((group, curves))

    figure, all_axes = panels(len(plots), size=(7, 4.5) if len(plots) <= 2 else (5, 3.5))
    lines, seeds = {}, collections.defaultdict(set)
    for ((task, kind), drawn), axes in zip(
        sorted(plots.items(), key=lambda plot: plot[0][0]), all_axes, strict=True
    ):
        for group, curves in drawn:
            start, stop = np.mean([x[[0, -1]] for x, _ in curves], axis=0)
            grid = np.linspace(start, stop, max(len(x) for x, _ in curves))
            color = f"C{labels.index(group.label) % 10}"
            lines[group.label] = draw_band(axes, grid, [np.interp(grid, x, y) for x, y in curves], color)
            seeds[group.label].add(len(curves))
        axes.set(xlabel="minutes" if by_minutes else "steps", ylabel=f"{kind} score")
        axes.set_title(task, parse_math=False)
    if lines:
        names = [
            f"{label} (n={'/'.join(map(str, sorted(seeds[label])))})".replace("$", r"\$") for label in lines
        ]
        figure.legend(lines.values(), names, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, 0))
    save(figure, path)


def _minutes(run: Run, steps: np.ndarray) -> np.ndarray:
    metrics = run.table("metrics")
    return np.interp(steps, [0, *metrics["step"]], [0, *metrics["seconds"]]) / 60
