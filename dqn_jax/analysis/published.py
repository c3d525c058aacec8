"""Published Atari scores. docs/atari.md gives their sources."""

import csv
import functools
from pathlib import Path
from typing import Any

import numpy as np

PAPER_AGENTS = {
    "dqn_2013": "DQN 2013",
    "dqn_2015": "DQN 2015",
    "ddqn": "Double DQN",
    "dueling": "Dueling DDQN",
}


@functools.cache
def _rows(name: str, game: str) -> list[dict[str, str]]:
    with (Path(__file__).parent / "data" / f"{name}.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["game"] == game.removeprefix("ALE/")]


def human_normalized(game: str, score: Any) -> Any:
    """0 is random play and 1 a human's score. None for a game outside the usual 57."""
    known = baselines(game)
    return (score - known["random"]) / (known["human"] - known["random"]) if known else None


def baselines(game: str) -> dict[str, float]:
    """The scores of `random` play and of a `human`, for the usual 57 games."""
    return {who: float(row[who]) for row in _rows("atari57_baselines", game) for who in ("random", "human")}


def paper_scores(game: str) -> dict[str, float]:
    """Scores by source, for the seven games of the 2013 paper."""
    return {row["source"]: float(row["score"]) for row in _rows("paper_scores", game)}


def sb3_curve(game: str) -> tuple[np.ndarray, np.ndarray]:
    """Steps and evaluation scores of Stable-Baselines3's published run, over its first 1.1M steps."""
    rows = _rows("sb3_curves", game)
    return np.array([float(row["steps"]) for row in rows]), np.array([float(row["score"]) for row in rows])
