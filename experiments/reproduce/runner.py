"""What the studies share: seeds of one condition, with a learning rate chosen on other seeds."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.analysis.curves import training_curve
from dqn_jax.errors import say
from dqn_jax.runs.folder import Run
from dqn_jax.speed import process
from dqn_jax.training import launch, planning
from dqn_jax.training.assembly import build_algorithm
from dqn_jax.training.session import Session

RESULT_SEED, TUNING_SEED = 0, 1000  # the first of each


def train_seeds(folder: Path, seeds: int, first_seed: int = RESULT_SEED, **settings: Any) -> list[Run]:
    """Makes or continues the runs `folder`/seed_N, so that a study can go on with more seeds later."""
    out = folder if seeds > 1 else folder / f"seed_{first_seed}"
    # Atari runs take hours, so they show their progress.
    quiet = not str(settings["env"]).startswith("ALE/")
    runs = launch.train(out=out, seed=first_seed, seeds=seeds, quiet=quiet, figures=not quiet, **settings)
    runs = runs if isinstance(runs, list) else [runs]
    scores = [f"{run.summary['eval_return']:.6g}" for run in runs if run.summary["eval_return"] is not None]
    say(" ".join([f"Finished {folder}", *scores]))
    return runs


@dataclasses.dataclass(frozen=True)
class Tuning:
    """One grid of learning rates for every agent."""

    rates: tuple[float, ...]
    seeds: int

    def best_rate(self, folder: Path, **settings: Any) -> tuple[float, list[dict[str, Any]]]:
        """The rate with the best mean final score (then the best training score), and the grid's results."""
        rows = []
        for rate in self.rates if len(self.rates) > 1 else ():
            runs = train_seeds(
                folder / f"rate_{rate:g}", self.seeds, TUNING_SEED, learning_rate=rate, **settings
            )
            final = np.mean([run.summary["eval_return"] for run in runs])
            rows.append(
                {"rate": rate, "score": final, "training": np.mean([training_curve(run)[1] for run in runs])}
            )
        return max(rows, key=lambda row: (row["score"], row["training"]))["rate"] if rows else self.rates[
            0
        ], rows


@contextlib.contextmanager
def warm_session(env: Any, **given: Any) -> Iterator[Session]:
    """A run without a folder that has compiled and is learning, for timing."""
    process.configure_xla()
    process.reuse_freed_memory()
    values, own = planning.read_given({"env": env, "learning_starts": 1024, **given})
    plan = planning.plan_new(values, own)
    s, task = plan.settings, plan.task
    with contextlib.closing(Session(s, task, build_algorithm(s, task.spaces, own))) as session:
        session.begin()
        take_steps(session, s.learning_starts + 2 * max(s.update_period, 128))
        yield session


def usual_speed(session: Session, seconds: float = 4) -> float:
    """Steps per second, over about that long."""
    return take_steps(session, int(seconds * take_steps(session, 2048)))


def take_steps(session: Session, steps: int) -> float:
    """Advances by at least so many, and returns the steps per second."""
    began, before = time.perf_counter(), session.steps
    while session.steps < before + steps:
        if error := session.advance(-(-(before + steps - session.steps) // session.settings.num_envs))[
            0
        ].error:
            raise error
    return (session.steps - before) / (time.perf_counter() - began)
