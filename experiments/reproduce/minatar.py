"""Three agents with their default settings on the five games of MinAtar (Young and Tian 2019)."""

from pathlib import Path
from typing import Any

from dqn_jax.analysis import tables
from dqn_jax.errors import say
from dqn_jax.runs.folder import Run
from dqn_jax.training.evaluation import evaluate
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
_PAPER_EPSILON = 0.1  # the paper's scores are those of training


def run(out: Path, conditions: list[str], seeds: int | None, quick: bool, **overrides: Any) -> None:
    for game in conditions:
        settings = {"env": f"pgx/minatar-{game}"} | (scores.BRIEF if quick else {}) | overrides
        variants = {agent: settings | {"agent": agent} for agent in AGENTS}
        scores.train_variants(out, game, variants, seeds or (1 if quick else _SEEDS), _scored_as_in_the_paper)
    tables.write_text(out / "minatar.md", text := report(out))
    say(text)


def _scored_as_in_the_paper(run: Run) -> dict[str, float]:
    return {"exploring_score": evaluate(run.path, epsilon=_PAPER_EPSILON).mean}


def report(results: Path) -> str:
    def rows(column: str, epsilon: float) -> list[dict[str, Any]]:
        found = scores.by_task(scores.read(results, CONDITIONS, column), {agent: agent for agent in AGENTS})
        return [{"task": row["task"], "epsilon": epsilon} | row for row in found]

    greedy = [row | {"the paper's DQN": "-"} for row in rows("score", 0)]
    exploring = [
        row | {"the paper's DQN": PAPER_DQN[row["task"]]} for row in rows("exploring_score", _PAPER_EPSILON)
    ]
    return tables.markdown(greedy + exploring)
