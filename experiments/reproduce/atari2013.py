"""The results of Mnih et al. 2013 on its seven games: the score table, two curves, and value along play."""

from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.analysis import curves, published, tables
from dqn_jax.errors import say
from dqn_jax.runs.folder import Run
from dqn_jax.settings.agents import label
from dqn_jax.training import machine
from dqn_jax.training.evaluation import open_evaluator
from experiments.reproduce import values
from experiments.reproduce.runner import take_steps, train_seeds, warm_session
from experiments.sweep.grid import GAMES_2013

CONDITIONS = GAMES_2013
PAPER_PROTOCOL = {"eval_epsilon": 0.05, "noop_max": 0, "fire_reset": False, "eval_max_steps": 27_000}
UPDATES_PER_EPOCH = 50_000
_POINTS, _STEPS_SHOWN = 20, 500


def run(out: Path, conditions: list[str], seeds: int | None, quick: bool, **overrides: Any) -> None:
    settings: dict[str, Any] = {"recipe": "fast", "steps": 2_500_000, "eval_episodes": 0}
    protocol: dict[str, Any] = PAPER_PROTOCOL | {"eval_episodes": 30}
    if quick:
        settings |= {"steps": 600, "learning_starts": 400, "log_period": 200, "max_episode_steps": 30}
        settings |= {"num_envs": 4, "batch_size": 8}
        protocol |= {"eval_episodes": 2, "eval_max_steps": 500}
    settings |= overrides
    say(estimate(conditions, seeds or 1, settings))
    for game in conditions:
        runs = train_seeds(
            out / "runs" / settings["recipe"] / game, seeds or 1, env=f"ALE/{game}", **settings
        )
        save_results(runs, out, protocol)
        text = report(out, out)
        tables.write_text(out / "atari2013.md", text)
    say(text)


def estimate(games: list[str], seeds: int, settings: dict[str, Any]) -> str:
    """Time and memory, from a few seconds of real training."""
    with warm_session(games[0], **settings | {"learning_starts": 256}) as session:
        resolved, sized = session.settings, (session.settings, session.task.spaces, session.algorithm)
        at_once = min(machine.runs_that_fit(*sized, seeds), machine.cores())
        gigabytes = (at_once * sum(machine.bytes_needed(*sized).values()) + machine.BYTES_OF_A_PROCESS) / 1e9
        speed = take_steps(session, min(resolved.steps, 2048))
    hours = len(games) * seeds * resolved.steps / speed / 3600
    return (
        f"{len(games) * seeds} runs of {resolved.steps:,} steps at {speed:,.0f} steps/s: "
        f"up to {hours:.1f} hours and {gigabytes:.1f} GB of memory. The same command continues after a stop."
    )


def save_results(runs: list[Run], out: Path, protocol: dict[str, Any]) -> None:
    """Three small CSV files for one game and recipe."""
    s, scores, points = runs[0].settings, [], []
    for one in runs:
        evaluator, variables = open_evaluator(one, quiet=False, **protocol)
        played, metrics = evaluator.score(variables), one.table("metrics")
        scores.append(
            {
                "agent": label(s),
                "seed": one.settings.seed,
                "steps": s.steps,
                "score": played.mean,
                "capped": played.capped,
                "device": one.device,
                "minutes": round(one.summary["seconds"] / 60, 1),
            }
        )
        steps, training = curves.training_curve(one, _POINTS)
        evaluated = np.isfinite(metrics["eval_return"])
        if evaluated.sum() >= _POINTS / 2:  # the paper's own curve, where the recipe measures it
            training = np.interp(steps, metrics["step"][evaluated], metrics["eval_return"][evaluated])
        epochs = np.maximum(steps - s.learning_starts, 0) / s.update_period / UPDATES_PER_EPOCH
        columns = steps, epochs, training, np.interp(steps, metrics["step"], metrics["mean_max_q"])
        for row in np.transpose(columns).round(4):
            points.append(
                {"seed": one.settings.seed}
                | dict(zip(("step", "epoch", "score", "mean_max_q"), row, strict=True))
            )
    stem = f"{s.recipe}_{s.env.removeprefix('ALE/')}"
    tables.write_csv(out / f"{stem}_scores.csv", scores)
    tables.write_csv(out / f"{stem}_curve.csv", points)
    tables.write_csv(out / f"{stem}_values.csv", values.along_an_episode(runs[0], **protocol)[:_STEPS_SHOWN])


def report(results: Path, figures: Path) -> str:
    """The score table of all results in this folder. Also draws each recipe's figure."""
    table = []
    for recipe in sorted({path.name.split("_")[0] for path in results.glob("*_scores.csv")}):
        games = [game for game in GAMES_2013 if (results / f"{recipe}_{game}_scores.csv").exists()]
        figure, panels = curves.panels(3 * len(games), size=(3.8, 2.4), columns=3)
        for index, game in enumerate(games):
            scores, curve, played = (
                tables.read_csv(results / f"{recipe}_{game}_{part}.csv")
                for part in ("scores", "curve", "values")
            )
            paper = published.paper_scores(game)
            table.append(
                {"game": game, "recipe": recipe, "steps": scores[0]["steps"]}
                | {"each seed": [row["score"] for row in scores], "DQN 2013": paper["dqn_2013"]}
                | {"random": paper["random_2013"], "human": paper["human_2013"]}
            )
            score_axes, q_axes, value_axes = panels[3 * index : 3 * index + 3]
            for axes, column, title in ((score_axes, "score", "score"), (q_axes, "mean_max_q", "mean max Q")):
                by_seed = np.reshape([row[column] for row in curve], (len(scores), -1))
                curves.draw_band(axes, [row["epoch"] for row in curve[: by_seed.shape[1]]], by_seed, "C0")
                axes.set(title=f"{game}, {recipe}: {title}", xlabel="epochs of 50,000 updates")
            values.draw_values(value_axes, played, f"{game}, {recipe}: value along play")
        curves.save(figure, figures / f"atari2013_{recipe}.png")
    return tables.markdown(table)
