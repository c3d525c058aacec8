"""What the studies share: seeds of one condition, with a learning rate chosen on other seeds."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax import recipes
from dqn_jax.analysis.curves import training_curve
from dqn_jax.errors import UsageError
from dqn_jax.runs.folder import Run, is_run
from dqn_jax.studies.grid import GAMES_2013
from dqn_jax.training import launch, machine
from dqn_jax.training.host import HostDriver

RESULT_SEED, TUNING_SEED = 0, 1000  # the first of each


def train_seeds(folder: Path, seeds: int, first_seed: int = RESULT_SEED, **settings: Any) -> list[Run]:
    """Makes or continues the runs `folder`/seed_N, so that a study can go on with more seeds later."""
    out = folder if seeds > 1 else folder / f"seed_{first_seed}"
    _refuse_other_runs(folder, settings)
    # Atari runs take hours, so they show their progress.
    quiet = settings["env"] not in GAMES_2013
    runs = launch.train(out=out, seed=first_seed, seeds=seeds, quiet=quiet, figures=not quiet, **settings)
    runs = runs if isinstance(runs, list) else [runs]
    scores = [f"{run.summary['eval_return']:.4g}" for run in runs if run.summary["eval_return"] is not None]
    print(f"Finished {folder}", *scores, flush=True)
    return runs


def _refuse_other_runs(folder: Path, settings: dict[str, Any]) -> None:
    """`train` takes what is not given from a stored run, so a short trial would pass for the whole study."""
    wanted = recipes.resolve(launch.read_given(settings)[0])
    for run in map(Run, filter(is_run, folder.glob("seed_*"))):
        for name in ("steps", "eval_episodes"):
            if (was := getattr(run.settings, name)) != (value := getattr(wanted, name)):
                raise UsageError(f"{run.path} has {name}={was}, not {value}: choose another `out`")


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
def warm_driver(env: str, **settings: Any) -> Iterator[HostDriver]:
    """A driver that has compiled and is learning, for timing."""
    machine.configure_xla()
    resolved, spaces = launch.resolve(*launch.read_given({"env": env, **settings, "learning_starts": 128}))
    with contextlib.closing(HostDriver(resolved, spaces, {})) as driver:
        driver.start()
        driver.advance(384)
        yield driver
