"""What each part of the default agent for games is worth: MinAtar, with one part taken out at a time."""

from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.analysis import statistics, tables
from dqn_jax.errors import say
from experiments.reproduce import minatar, scores

CONDITIONS = minatar.CONDITIONS
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "whole": ("nothing", {}),
    "adam": ("Muon, for Adam", {"optimizer": "adam", "learning_rate": 1e-3, "weight_decay": 0.05}),
    "one_step": ("Q(lambda), for 1-step targets", {"n_step": 1}),
    "unnormalized": ("LayerNorm", {"layer_norm": False, "conv_norm": False}),
    "recent": ("the replay, but for its last 8,192 steps", {"replay_capacity": 8_192}),
    "constant_rate": ("the fall of the learning rate", {"final_rate_fraction": 1}),
    "no_decay": ("weight decay", {"weight_decay": 0}),
}
_STEPS, _SEEDS = 1_000_000, 5


def run(out: Path, conditions: list[str], seeds: int | None, quick: bool, **overrides: Any) -> None:
    for game in conditions:
        settings = (
            {"env": f"pgx/minatar-{game}", "steps": _STEPS} | (scores.BRIEF if quick else {}) | overrides
        )
        variants = {name: settings | changes for name, (_, changes) in VARIANTS.items()}
        scores.train_variants(out, game, variants, seeds or (1 if quick else _SEEDS))
    tables.write_text(out / "options.md", text := report(out))
    say(text)


def report(results: Path) -> str:
    """The worst loss first. The whole agent's seeds are resampled too, so its noise is in each interval."""
    found, rows = scores.read(results, CONDITIONS), []
    whole = list(found["whole"].values())

    def share(*samples: np.ndarray) -> Any:
        pairs = zip(samples[: len(whole)], samples[len(whole) :], strict=True)
        return 100 * np.mean([mine.mean(-1) / np.maximum(full.mean(-1), 1e-9) for mine, full in pairs], 0)

    for name, (title, _) in VARIANTS.items():
        kept = statistics.bootstrap(share, *found[name].values(), *whole) if name != "whole" else 100
        means = {game: round(np.mean(values), 1) for game, values in found[name].items()}
        rows.append({"taken out": title, "% of the score kept": kept} | means)
    return tables.markdown(sorted(rows, key=lambda row: np.ravel(row["% of the score kept"])[0]))
