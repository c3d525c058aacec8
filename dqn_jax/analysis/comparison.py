"""`compare`: tables, intervals and learning curves for runs, on one task or many."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.analysis import curves, published, statistics, tables
from dqn_jax.analysis.groups import Group, find_runs, group_runs
from dqn_jax.errors import UsageError
from dqn_jax.runs.files import claim, write_output
from dqn_jax.runs.folder import FAILURE
from dqn_jax.settings import recipes

_ENOUGH_SEEDS = 5


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Each table is a list of rows. `print` shows them all as Markdown."""

    scores: list[dict[str, Any]]  # a row for each group
    differences: list[dict[str, Any]]  # a row for each pair of groups on one task
    aggregates: list[dict[str, Any]]  # a row for each method, over the Atari games that all have played
    improvements: list[dict[str, Any]]  # a row for each pair of methods, over the tasks that both have
    notes: list[str]

    def __str__(self) -> str:
        sections = {
            "Final scores: mean over seeds [95% bootstrap interval]": self.scores,
            "Differences of means, a minus b": self.differences,
            "Human-normalised interquartile mean [95% stratified bootstrap interval]": self.aggregates,
            "Probability that a run of a beats a run of b, over tasks": self.improvements,
        }
        parts = [f"## {title}\n\n{tables.markdown(rows)}" for title, rows in sections.items() if rows]
        if self.notes:
            parts.append("## Notes\n\n" + "".join(f"- {tables.escape(note)}\n" for note in self.notes))
        return "\n".join(parts)


def compare(*runs: Any, out: str | os.PathLike | None = None) -> Comparison:
    """Compares the runs in these folders (or lists of them), and writes tables and curves into `out`."""
    paths = [path for item in runs for path in ([item] if isinstance(item, str | os.PathLike) else item)]
    if not paths:
        raise UsageError("name at least one run, or a folder of runs")
    notes: list[str] = []
    groups = [_without_repeats(group, notes) for group in group_runs(find_runs(paths, notes))]
    scored = [group for group in groups if group.scores]
    by_method: dict[str, dict[str, list[float]]] = {}
    for group in scored:
        by_method.setdefault(group.label, {})[group.task] = group.scores
    comparison = Comparison(
        scores=[_score_row(group) for group in groups],
        differences=[
            {
                "task": a.task,
                "a": a.label,
                "b": b.label,
                "difference": statistics.difference(a.scores, b.scores),
            }
            for b, a in itertools.combinations(scored, 2)
            if a.task == b.task
        ],
        aggregates=list(_aggregates(by_method, notes)),
        improvements=list(_improvements(by_method)),
        notes=[*_warnings(groups), *notes],
    )
    if out is not None:
        _write(comparison, groups, Path(out).expanduser())
    return comparison


def _score_row(group: Group) -> dict[str, Any]:
    return {
        "task": group.task,
        "group": group.label,
        "mean": statistics.mean(group.scores),
        "median": np.median(group.scores) if group.scores else np.nan,
        "seeds": [str(run.settings.seed) for run in group.scored],
        "scores": group.scores,
    }


def _without_repeats(group: Group, notes: list[str]) -> Group:
    """Two runs with one seed are one sample."""
    kept: dict[int, Any] = {}
    for run in sorted(group.runs, key=lambda run: (run.settings.seed, run.status != "finished")):
        if kept.setdefault(run.settings.seed, run) is not run:
            notes.append(f"{run.path} repeats the seed of {kept[run.settings.seed].path} and is left out.")
    return dataclasses.replace(group, runs=list(kept.values()))


def _aggregates(by_method: dict[str, dict[str, list[float]]], notes: list[str]) -> Iterator[dict[str, Any]]:
    played = {task for tasks in by_method.values() for task in tasks if task.startswith("ALE/")}
    shared = [task for task in sorted(played) if all(task in tasks for tasks in by_method.values())]
    games = [task for task in shared if published.human_normalized(task, 0) is not None]
    if len(played) > 1 and (left_out := played - set(games)):
        notes.append(
            f"Not in the aggregate, for want of runs or a human score: {', '.join(sorted(left_out))}."
        )
    for method, tasks in by_method.items() if len(games) > 1 else ():
        normalized = [published.human_normalized(game, np.array(tasks[game])) for game in games]
        if len({len(scores) for scores in normalized}) > 1:
            notes.append(f"{method} has more seeds on some games, which weigh more in its aggregate.")
        yield {"group": method, "games": len(games), "iqm": statistics.interquartile_mean(normalized)}


def _improvements(by_method: dict[str, dict[str, list[float]]]) -> Iterator[dict[str, Any]]:
    for b, a in itertools.combinations(by_method, 2):
        tasks = [task for task in by_method[a] if task in by_method[b]]
        if len(tasks) > 1:
            samples = ([by_method[method][task] for task in tasks] for method in (a, b))
            yield {
                "a": a,
                "b": b,
                "tasks": len(tasks),
                "probability": statistics.probability_of_improvement(*samples),
            }


def _warnings(groups: list[Group]) -> Iterable[str]:
    for group in groups:
        for run in (run for run in group.runs if run not in group.scored):
            state = "was not evaluated" if run.status == "finished" else "is unfinished"
            if run.status == "failed":
                reason = (run.path / FAILURE).read_text("utf-8", "replace").partition("\n")[0]
                state = f"failed ({reason})"
            yield f"Seed {run.settings.seed} of {group.label} {state} and is left out: {run.path}"
    few = sum(0 < len(group.scores) < _ENOUGH_SEEDS for group in groups)
    if few:
        yield f"Too few seeds: {few} of {len(groups)} groups have under {_ENOUGH_SEEDS} for a sound interval."
    for task in dict.fromkeys(group.task for group in groups):
        protocols = {recipes.protocol(run.settings) for g in groups if g.task == task for run in g.scored}
        if len(protocols) > 1:
            yield f"Protocols differ on {task}, so its scores may not compare: " + " versus ".join(
                sorted(protocols)
            )


def _write(comparison: Comparison, groups: list[Group], out: Path) -> None:
    optional = {
        f"{name}.csv": getattr(comparison, name) for name in ("differences", "aggregates", "improvements")
    }
    always = ("table.md", "table.csv", "curves_by_steps.png", "curves_by_minutes.png")
    claim(out, [*always, *(name for name, rows in optional.items() if rows)])
    tables.write_text(out / "table.md", str(comparison))
    tables.write_csv(out / "table.csv", comparison.scores)
    for name, rows in optional.items():
        if rows:
            tables.write_csv(out / name, rows)
        else:  # an earlier comparison's would mislead
            write_output(out / name, None)
    curves.draw_learning_curves(groups, out / "curves_by_steps.png", by_minutes=False)
    curves.draw_learning_curves(groups, out / "curves_by_minutes.png", by_minutes=True)
