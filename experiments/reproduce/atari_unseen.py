"""The default agent where it was never tuned: on three more games, and with sticky actions."""

from pathlib import Path
from typing import Any

from dqn_jax.analysis import published, tables
from dqn_jax.errors import say
from experiments.reproduce import scores

CONDITIONS: dict[str, dict[str, Any]] = {
    "BattleZone": {"env": "ALE/BattleZone"},
    "NameThisGame": {"env": "ALE/NameThisGame"},
    "Phoenix": {"env": "ALE/Phoenix"},
    "Qbert_sticky": {"env": "ALE/Qbert", "sticky_actions": 0.25},
}
_STEPS = 1_000_000


def run(out: Path, conditions: list[str], seeds: int | None, quick: bool, **overrides: Any) -> None:
    for name in conditions:
        settings = CONDITIONS[name] | {"steps": _STEPS} | (scores.BRIEF if quick else {}) | overrides
        scores.train_variants(out, name, {"default": settings}, seeds or 1)
    tables.write_text(out / "atari_unseen.md", text := report(out))
    say(text)


def report(results: Path) -> str:
    rows = scores.read(results, CONDITIONS)["default"].items()
    return tables.markdown(
        [
            {"game": name.replace("_", ", "), "each seed": values}
            | published.baselines(CONDITIONS[name]["env"])
            for name, values in rows
        ]
    )
