"""For the studies that come to a table: each variant's final score on each task, seed by seed."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from dqn_jax.analysis import statistics, tables
from dqn_jax.runs.folder import Run
from experiments.reproduce.runner import train_seeds

Scores = dict[str, dict[str, list[float]]]  # by variant, and then by task
BRIEF = {"steps": 2_048, "learning_starts": 1_024, "eval_episodes": 3, "eval_max_steps": 200}  # for --quick


def train_variants(
    out: Path,
    task: str,
    variants: Mapping[str, Mapping[str, Any]],
    seeds: int,
    more_columns: Callable[[Run], dict[str, Any]] = lambda run: {},
) -> None:
    """Writes `task`.csv, with a row for each run."""
    rows = [
        {"variant": name, "seed": run.settings.seed, "steps": run.settings.steps}
        | {"score": run.summary["eval_return"], "parameters": run.summary["parameters"]}
        | {"device": run.device, "seconds": round(run.summary["seconds"])}
        | more_columns(run)
        for name, settings in variants.items()
        for run in train_seeds(out / "runs" / task / name, seeds, **settings)
    ]
    tables.write_csv(out / f"{task}.csv", rows)


def read(results: Path, tasks: Iterable[str], column: str = "score") -> Scores:
    """Of those tasks that have results in this folder."""
    found: Scores = {}
    for task in tasks:
        for row in tables.read_csv(path) if (path := results / f"{task}.csv").exists() else ():
            found.setdefault(row["variant"], {}).setdefault(task, []).append(row[column])
    return found


def by_task(scores: Scores, titles: Mapping[str, str]) -> list[dict[str, Any]]:
    """A row for each task, with the mean and interval of each titled variant that has results there."""

    def cell(name: str, task: str) -> Any:
        return statistics.mean(values) if (values := scores.get(name, {}).get(task)) else "not run"

    tasks = dict.fromkeys(task for of_variant in scores.values() for task in of_variant)
    return [{"task": task} | {title: cell(name, task) for name, title in titles.items()} for task in tasks]
