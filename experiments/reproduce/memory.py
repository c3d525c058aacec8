"""What MTQN's memory is worth: retrained ablations and two yardsticks, on tasks that need a memory."""

from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.analysis import statistics, tables
from dqn_jax.errors import say
from experiments.reproduce.runner import train_seeds

VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "mtqn": ("MTQN", {"agent": "mtqn"}),
    "zeroed": ("memory zeroed at each step", {"agent": "mtqn", "gate": "zeroed"}),
    "unread": ("gates do not read the memory", {"agent": "mtqn", "gate": "unread"}),
    "residual": ("residual connections", {"agent": "mtqn", "gate": "residual"}),
    "lstm": ("LSTM", {"agent": "dqn", "network": "lstm", "width": 29}),
    "stack": ("DQN, 4 stacked frames", {"agent": "dqn", "frame_stack": 4}),
}
CONDITIONS: dict[str, dict[str, Any]] = {
    "positions": {"env": "CartPole-v1", "driver": "compiled", "obs": "positions"},
    # Name the first card's suit at each of 51 steps: 1 is perfect, and guessing gives -0.5.
    # Rewards are small, and no action affects a later one, hence the short horizon.
    "cue": {
        "env": "popgym:popgym-RepeatFirstEasy-v0",
        "steps": 60_000,
        "gamma": 0.5,
        "n_step": 1,
        "normalize_rewards": False,
        "output_scale": 0.1,
        "learning_rate": 2e-3,
    },
}
_SEEDS = 5


def run(out: Path, conditions: list[str], seeds: int | None, quick: bool, **overrides: Any) -> None:
    brief = {"steps": 2_000, "eval_episodes": 5} if quick else {}
    for condition in conditions:
        rows = []
        for name, (_, variant) in VARIANTS.items():
            length = {} if name == "stack" else {"sequence_length": 8}
            settings = CONDITIONS[condition] | length | brief | overrides | variant
            for run in train_seeds(
                out / "runs" / condition / name, seeds or (1 if quick else _SEEDS), **settings
            ):
                measured = {key: run.summary[key] for key in ("eval_return", "parameters", "seconds")}
                rows.append({"variant": name, "seed": run.settings.seed, **measured})
        tables.write_csv(out / f"memory_{condition}.csv", rows)
    tables.write_text(out / "memory.md", text := report(out))
    say(text)


def report(results: Path) -> str:
    table = []
    for condition in CONDITIONS:
        path = results / f"memory_{condition}.csv"
        rows = tables.read_csv(path) if path.exists() else []
        for name, (title, _) in VARIANTS.items():
            if mine := [row for row in rows if row["variant"] == name]:
                scores = [row["eval_return"] for row in mine]
                table.append(
                    {"task": condition, "network": title, "parameters": mine[0]["parameters"]}
                    | {"median": np.median(scores), "mean": statistics.mean(scores), "each seed": scores}
                )
    return tables.markdown(table)
