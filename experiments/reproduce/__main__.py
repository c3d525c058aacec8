"""Reproduce a study: train its runs, and write its tables and figures.

  python -m experiments.reproduce --study=NAME [--out=DIR]

The same command again trains only what is missing. docs/studies.md lists the studies.
"""

import importlib
from pathlib import Path
from typing import Any

from dqn_jax import UsageError
from dqn_jax.errors import Interrupted, choose, say
from dqn_jax.settings import cli, parsing, recipes

STUDIES = {
    "pole_angles": "pole_angles",
    "memory": "memory",
    "atari2013": "atari2013",
    "atari_unseen": "atari_unseen",
    "minatar": "minatar",
    "options": "options",
    "overestimation": "values",
}
FLAGS = {
    "study": cli.Flag(", ".join(STUDIES)),
    "out": cli.Flag("folder for the runs and results; runs/STUDY by default"),
    "only": cli.Flag("some of the study's conditions or games, parted by commas"),
    "seeds": cli.Flag("seeds of each agent, in place of the study's own number"),
    "steps": cli.Flag("steps of each run, in place of the study's own number"),
    "recipe": cli.Flag("for atari2013: the recipe; fast by default"),
    "quick": cli.Flag("tiny runs, which only show that the whole pipeline works", switch=True),
}


def main(study: str = "", out: str = "", only: str = "", quick: bool = False, **typed: Any) -> None:
    study, settings = choose("study", study, STUDIES), parsing.parse(typed)
    if "recipe" in settings:
        if study != "atari2013":
            raise UsageError(f"{study} has its own recipes; --recipe is for atari2013")
        settings["recipe"] = choose("recipe", settings["recipe"], recipes.RECIPES)
    module = importlib.import_module(f"experiments.reproduce.{STUDIES[study]}")
    conditions = [choose("condition", name, module.CONDITIONS) for name in only.split(",") if name]
    folder = Path(out or f"runs/{study}{'_quick' * quick}").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    seeds = settings.pop("seeds", None)
    try:
        module.run(folder, conditions or list(module.CONDITIONS), seeds, quick, **settings)
    except Interrupted:
        raise Interrupted(folder) from None  # the study's folder continues it, not one run's
    say(f"Tables and figures: {folder}")


if __name__ == "__main__":
    cli.run_command(__doc__, FLAGS, main)
