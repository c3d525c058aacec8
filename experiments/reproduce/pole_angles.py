"""The study of Han et al. 2024: four agents on a cart-pole, compared by the pole's angle."""

from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.analysis import curves, run_figures, statistics, tables
from dqn_jax.errors import say
from dqn_jax.runs.folder import Run
from dqn_jax.settings import resolution
from experiments.reproduce import pole_claims
from experiments.reproduce.runner import Tuning, train_seeds

AGENTS = {"dqn": "DQN", "ddqn": "DDQN", "dueling": "Dueling DDQN", "mtqn": "MTQN"}
RATES = (5e-4, 1e-3, 2e-3)
# Settings, result seeds and tuning seeds. Within a condition the agents differ only in what their names mean.
CONDITIONS: dict[str, tuple[dict[str, Any], int, int]] = {
    "state_control": ({"obs": "state", "recipe": "control"}, 10, 2),
    "state_textbook": ({"obs": "state", "recipe": "textbook"}, 10, 2),
    "pixels": ({"obs": "pixels", "recipe": "control"}, 5, 1),
    "rendered": ({"obs": "rendered", "recipe": "control", "driver": "host"}, 5, 1),
}
_COLUMNS = ("score", "steps_to_settle", "rms_angle")


def shared_settings(condition: str) -> dict[str, Any]:
    """Where the recipe has other numbers for a memory, every agent gets those."""
    given = {"env": "CartPole-v1", "driver": "compiled", **CONDITIONS[condition][0]}
    plain, mtqn = (vars(resolution.resolve(given | {"agent": agent})) for agent in ("dqn", "mtqn"))
    apart = {"agent", "network", "frame_stack", "blank_memory", "bounded_memory", "learning_rate"}
    apart |= {"decay_steps", "epsilon_steps"}  # these follow the run's length
    return given | {name: value for name, value in mtqn.items() if value != plain[name] and name not in apart}


def run(out: Path, conditions: list[str], seeds: int | None, quick: bool, **overrides: Any) -> None:
    for condition in conditions:
        _, usual_seeds, tuning_seeds = CONDITIONS[condition]
        brief = {"steps": 3_000, "eval_episodes": 5} if quick else {}
        settings = shared_settings(condition) | brief | overrides
        tuning = Tuning(RATES[1:2], 1) if quick else Tuning(RATES, tuning_seeds)
        rows: list[dict[str, Any]] = []
        grid: list[dict[str, Any]] = []
        medians = {}
        for agent in AGENTS:
            folder = out / "runs" / condition / agent
            rate, tried = tuning.best_rate(out / "tuning" / condition / agent, agent=agent, **settings)
            runs = train_seeds(
                folder, seeds or (1 if quick else usual_seeds), agent=agent, learning_rate=rate, **settings
            )
            measured: list[Any] = [{"agent": agent, "rate": rate, **pole_claims.measure(run)} for run in runs]
            by_merit = sorted(
                range(len(runs)), key=lambda i: (measured[i]["score"], -measured[i]["rms_angle"])
            )
            medians[agent] = runs[by_merit[(len(runs) - 1) // 2]]
            rows, grid = rows + measured, grid + [{"agent": agent, **row} for row in tried]
        tables.write_csv(out / f"{condition}_seeds.csv", rows)
        tables.write_csv(out / f"{condition}_rates.csv", grid)
        draw_figures(medians, out, condition)
    tables.write_text(out / "pole_angles.md", text := report(out))
    say(text)


def report(results: Path) -> str:
    """The verdicts and tables of every condition whose results are in this folder."""
    seeds = {
        name: tables.read_csv(path) for name in CONDITIONS if (path := results / f"{name}_seeds.csv").exists()
    }
    verdicts = [
        {"claim": text} | {name: pole_claims.verdict(claim, rows) for name, rows in seeds.items()}
        for text, claim in pole_claims.CLAIMS.items()
    ]
    table: list[dict[str, Any]] = []
    for name, rows in seeds.items():
        for agent, title in AGENTS.items():
            mine = [row for row in rows if row["agent"] == agent]
            solved = sum(row["score"] >= pole_claims.SOLVED for row in mine)
            table.append(
                {"condition": name, "agent": title, "solved": f"{solved} of {len(mine)}"}
                | {column: statistics.mean([row[column] for row in mine]) for column in _COLUMNS}
            )
    return "\n".join(map(tables.markdown, (verdicts, table)))


def draw_figures(medians: dict[str, Run], out: Path, condition: str) -> None:
    """The paper's Fig. 11 (all agents in training), and its Figs. 12 to 15 (one agent each, afterwards)."""
    finals = {agent: run.table("pole_evaluation") for agent, run in medians.items()}
    limit = 1.05 * max(np.abs(table["angle"]).max() for table in finals.values())
    training, panels = curves.panels(len(medians), size=(4.8, 2.6), columns=2)
    for index, ((agent, run), axes) in enumerate(zip(medians.items(), panels, strict=True)):
        title = f"{AGENTS[agent]}, seed {run.settings.seed}, score {run.summary['eval_return']:.0f}"
        run_figures.draw_training_angle(axes, run.table("pole_training"), f"C{index}")
        axes.set_title(title)
        final, (trace, histogram) = curves.panels(2, size=(4.4, 2.4))
        run_figures.draw_final_angle(trace, histogram, finals[agent], f"C{index}", limit)
        final.suptitle(title)
        curves.save(final, out / f"{condition}_{agent}.png")
    curves.save(training, out / f"{condition}_training.png")
