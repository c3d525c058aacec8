"""The figures in every run folder."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dqn_jax.runs.folder import Run
from dqn_jax.settings.agents import label
from dqn_jax.settings.fields import OWN

_MOST_DOTS = 2_000


def draw_all(run: Run) -> None:
    title = f"{label(run.settings)} on {run.settings.env.removeprefix(OWN)}, seed {run.settings.seed}"
    drawings: dict[str, Any] = {"curve.png": _draw_curves}
    if (run.path / "pole_training.csv").exists():
        drawings["pole_angles.png"] = _draw_pole
    for name, draw in drawings.items():
        # Fixed margins: a layout engine would double the time that this takes.
        figure = Figure(figsize=(12, 3.6), dpi=90)
        figure.subplots_adjust(left=0.06, right=0.98, bottom=0.15, top=0.82, wspace=0.26)
        figure.suptitle(title, parse_math=False)
        draw(run, *figure.subplots(1, 3))
        figure.savefig(run.path / name)


def _draw_curves(run: Run, score: Any, value: Any, loss: Any) -> None:
    episodes, metrics = run.table("episodes"), run.table("metrics")
    steps, returns = episodes["step"], episodes["return"]
    every, window = len(steps) // _MOST_DOTS + 1, max(len(steps) // 50, 1)
    score.plot(steps[::every], returns[::every], ".", markersize=2, alpha=0.3, color="C0")
    sums = np.concatenate([[0], returns.cumsum()])
    smooth = (sums[window:] - sums[:-window]) / window
    score.plot(steps[window - 1 :: every], smooth[::every], color="C0", label="training")
    scored = np.isfinite(metrics["eval_return"])
    score.plot(metrics["step"][scored], metrics["eval_return"][scored], "o-", color="C1", label="evaluation")
    score.legend(loc="lower right")
    value.plot(metrics["step"], metrics["mean_max_q"])
    loss.plot(metrics["step"], metrics["loss"])
    for axes, name in ((score, "Score"), (value, "Mean max Q on held-out states"), (loss, "Loss")):
        axes.set(title=name, xlabel="steps")
        axes.locator_params(nbins=5)


def _draw_pole(run: Run, training: Any, trace: Any, histogram: Any) -> None:
    draw_training_angle(training, run.table("pole_training"))
    training.set_title("During training")
    if (run.path / "pole_evaluation.csv").exists():
        draw_final_angle(trace, histogram, run.table("pole_evaluation"))
    trace.set_title("After training: one episode")
    histogram.set_title("After training: ten episodes")


def draw_training_angle(axes: Any, table: dict[str, np.ndarray], color: str = "C0") -> None:
    axes.plot(table["step"], table["angle"], linewidth=0.4, color=color)
    axes.set(xlabel="steps", ylabel="pole angle (rad)", ylim=(-0.25, 0.25))
    axes.locator_params(nbins=5)


def draw_final_angle(
    trace: Any, histogram: Any, table: dict[str, np.ndarray], color: str = "C0", limit: float | None = None
) -> None:
    """The first episode's angle over time, and the distribution over all episodes, within +-limit."""
    limit = limit or 1.05 * np.abs(table["angle"]).max()
    first = table["episode"] == 0
    trace.plot(table["step"][first], table["angle"][first], linewidth=0.8, color=color)
    trace.axhline(0, color="gray", linewidth=0.5)
    trace.set(xlabel="step of the episode", ylabel="pole angle (rad)", ylim=(-limit, limit))
    counts, edges = np.histogram(table["angle"], bins=61, range=(-limit, limit))
    histogram.stairs(counts / len(table["angle"]), edges, fill=True, color=color)
    histogram.axvline(0, color="gray", linewidth=0.5)
    histogram.set(xlabel="pole angle (rad)", ylabel="share of steps")
    histogram.locator_params(nbins=5)
