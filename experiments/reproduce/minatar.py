"""Three agents with their default settings on the five games of MinAtar (Young and Tian 2019)."""

from pathlib import Path
from typing import Any

from dqn_jax.analysis import tables
from dqn_jax.errors import say
from experiments.reproduce import scores

PAPER_DQN = {
    "asterix": 17,
    "breakout": 10,
    "freeway": 50,
    "seaquest": 20,
    "space_invaders": 44,
}  # at 5M steps
CONDITIONS = tuple(PAPER_DQN)
AGENTS, _SEEDS = ("pqn", "dqn", "rainbow"), 5


def run(out: Path, conditions: list[str], seeds: int | None, quick: bool, **overrides: Any) -> None:
    for game in conditions:
        settings = {"env": f"pgx/minatar-{game}"} | (scores.BRIEF if quick else {}) | overrides
        variants = {agent: settings | {"agent": agent} for agent in AGENTS}
        scores.train_variants(out, game, variants, seeds or (1 if quick else _SEEDS))
    tables.write_text(out / "minatar.md", text := report(out))
    say(text)


def report(results: Path) -> str:
    rows = scores.by_task(scores.read(results, CONDITIONS), {agent: agent for agent in AGENTS})
    return tables.markdown([row | {"the paper's DQN": PAPER_DQN[row["task"]]} for row in rows])
