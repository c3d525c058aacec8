"""Predicted Q beside the discounted return that play then really brings: is Q an overestimate?"""

from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.analysis import curves, statistics, tables
from dqn_jax.envs.base import SHARED_STARTS
from dqn_jax.errors import say
from dqn_jax.runs.folder import Run
from dqn_jax.training.evaluation import open_evaluator
from experiments.reproduce.runner import train_seeds

_UNKNOWN_SHARE = 0.02  # steps are dropped if more of their return than this lies beyond a time limit
_AGENTS, _SEEDS, _STEPS_SHOWN = ("dqn", "ddqn"), 10, 100
CONDITIONS: dict[str, dict[str, Any]] = {
    "cartpole": {"env": "CartPole-v1", "driver": "compiled", "recipe": "textbook"}
}


def discounted_returns(rewards: np.ndarray, terminated: np.ndarray, gamma: float) -> np.ndarray:
    """Each step's return in one episode. NaN where a time limit hides too much of it."""
    returns, following, unknown = np.zeros(len(rewards)), 0.0, 1.0
    for time in reversed(range(len(rewards))):
        discount = 0.0 if terminated[time] else gamma
        following, unknown = rewards[time] + discount * following, discount * unknown
        returns[time] = following if unknown <= _UNKNOWN_SHARE else np.nan
    return returns


def along_an_episode(run: Run, **protocol: Any) -> list[dict[str, Any]]:
    """Q of each action taken, and the return that followed, with rewards and terminals as in training."""
    evaluator, variables = open_evaluator(run, **protocol)
    s, steps, lives = evaluator.settings, [], 0
    with evaluator.playing(variables, 1, (s.seed, SHARED_STARTS), s.eval_epsilon) as (envs, moves):
        for move in moves:
            lives_before, lives = lives, getattr(envs, "lives", [0])[0]
            terminated = move.after.terminated[0] or (s.life_loss_terminal and lives < lives_before)
            terminated |= s.time_limit_terminal and move.after.last[0]
            steps.append((np.asarray(move.q)[0, move.action[0]], move.after.reward[0], terminated))
            if move.after.last[0]:
                break
    q, rewards, ends = np.array(steps, float).T
    returns = discounted_returns(np.sign(rewards) if s.clip_rewards else rewards, ends, s.gamma)
    rows = zip(q.round(3), returns.round(3), strict=True)
    return [
        {"step": step, "q": value, "return": real} for step, (value, real) in enumerate(rows) if real == real
    ]


def draw_values(axes: Any, rows: list[dict[str, Any]], title: str) -> None:
    """The mean over seeds, at each step of the episode."""
    steps = sorted({row["step"] for row in rows})
    for column, label in (("q", "predicted Q"), ("return", "discounted return obtained")):
        axes.plot(
            steps, [np.mean([r[column] for r in rows if r["step"] == step]) for step in steps], label=label
        )
    axes.set(title=title, xlabel="step of the episode")
    axes.legend(fontsize="small")


def run(out: Path, conditions: list[str], seeds: int | None, quick: bool, **overrides: Any) -> None:
    settings: dict[str, Any] = (
        CONDITIONS["cartpole"] | ({"steps": 3_000, "eval_episodes": 5} if quick else {}) | overrides
    )
    rows = []
    for agent in _AGENTS:
        for one in train_seeds(
            out / "runs" / agent, seeds or (2 if quick else _SEEDS), agent=agent, **settings
        ):
            played = along_an_episode(one)[:_STEPS_SHOWN]
            rows += [{"agent": agent, "seed": one.settings.seed, **row} for row in played]
    tables.write_csv(out / "overestimation.csv", rows)
    say(report(out, out))


def report(results: Path, figures: Path) -> str:
    rows, gaps = tables.read_csv(results / "overestimation.csv"), {}
    figure, panels = curves.panels(len(_AGENTS), size=(4.6, 3))
    panels[1].sharey(panels[0])
    for agent, axes in zip(_AGENTS, panels, strict=True):
        mine = [row for row in rows if row["agent"] == agent]
        seeds = sorted({row["seed"] for row in mine})
        gaps[agent] = [np.mean([r["q"] - r["return"] for r in mine if r["seed"] == seed]) for seed in seeds]
        draw_values(axes, mine, f"{agent} on CartPole, mean of {len(seeds)} seeds")
    curves.save(figure, figures / "overestimation.png")
    estimates = {agent: statistics.mean(gap) for agent, gap in gaps.items()}
    estimates["dqn minus ddqn"] = statistics.difference(gaps["dqn"], gaps["ddqn"])
    return tables.markdown(
        [{"agent": name, "predicted minus obtained": gap} for name, gap in estimates.items()]
    )
