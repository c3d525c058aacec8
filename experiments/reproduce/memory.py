"""What MTQN's memory is worth: beside an LSTM and a frame stack, on tasks that hide a part of their state."""

import bisect
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from dqn_jax.analysis import statistics, tables
from dqn_jax.envs.jax_env import JaxEnv
from dqn_jax.envs.jax_libraries import from_name
from dqn_jax.errors import say
from dqn_jax.training import planning
from dqn_jax.training.assembly import build_actor
from experiments.reproduce import minatar, scores
from experiments.reproduce.runner import Tuning


class Condition(NamedTuple):
    settings: dict[str, Any]
    zero: float  # the scores that count as 0 and 1 in the aggregate
    one: float
    tuned: bool = True


def flickering(game: str) -> JaxEnv:
    """A MinAtar game in which each frame after the first is blank with a chance of one half."""
    env = from_name(f"pgx/minatar-{game}", {})

    def step(state: Any, action: Any, key: Any) -> Any:
        step_key, blank_key = jax.random.split(key)
        state, obs, *outcome = env.step(state, action, step_key)
        return state, obs & jax.random.bernoulli(blank_key), *outcome

    return dataclasses.replace(env, step=step, name=f"flickering {env.name}")


def popgym_task(name: str) -> gymnasium.Env:
    """With the previous action in its observation, where the task says that it needs that."""
    from popgym.wrappers import PreviousAction  # of the `studies` extra

    env: Any = gymnasium.make(f"popgym-{name}-v0").unwrapped
    return PreviousAction(env) if env.obs_requires_prev_action else env


def _minatar(game: str) -> Condition:
    settings = {"env": flickering, "env_kwargs": {"game": game}, "steps": 1_000_000}
    return Condition(settings, 0, minatar.PAPER_DQN[game])


def _popgym(name: str, random_score: float, tuned: bool = True) -> Condition:
    return Condition({"env": popgym_task, "env_kwargs": {"name": name}}, random_score, 1, tuned)


CONDITIONS = {
    "flickering_breakout": _minatar("breakout"),
    "flickering_space_invaders": _minatar("space_invaders"),
    "RepeatFirst": _popgym("RepeatFirstEasy", -0.5),
    "CountRecall": _popgym("CountRecallEasy", -0.92),
    "MultiarmedBandit": _popgym("MultiarmedBanditEasy", 0),
    "NoisyCartPole": _popgym("NoisyPositionOnlyCartPoleMedium", 0.115, tuned=False),
    "MineSweeper": _popgym("MineSweeperEasy", -0.21, tuned=False),
    "Battleship": _popgym("BattleshipEasy", -0.44, tuned=False),
}
TITLES = {"mtqn": "MTQN", "lstm": "LSTM", "stack": "DQN, 4 frames"}
ABLATIONS = {
    "zeroed": "memory zeroed at each step",
    "unread": "gates do not read the memory",
    "residual": "residual connections",
}
_ABLATED, _SEEDS, _RATE_FACTORS = "RepeatFirst", 5, (0.5, 1, 2)


def run(out: Path, conditions: list[str], seeds: int | None, quick: bool, **overrides: Any) -> None:
    for name in conditions:
        settings = CONDITIONS[name].settings | (scores.BRIEF if quick else {}) | overrides
        mtqn, grid = settings | {"agent": "mtqn"}, []
        variants = {
            "mtqn": mtqn,
            "lstm": _of_equal_size(settings | {"agent": "dqn", "network": "lstm"}, mtqn),
            "stack": settings | {"agent": "dqn", "frame_stack": 4},
        }
        for variant, given in variants.items() if CONDITIONS[name].tuned and not quick else ():
            usual = _plan(given).settings.learning_rate
            tuning = Tuning(tuple(usual * factor for factor in _RATE_FACTORS), seeds=1)
            given["learning_rate"], tried = tuning.best_rate(out / "tuning" / name / variant, **given)
            grid += [{"variant": variant, **row} for row in tried]
        if grid:
            tables.write_csv(out / f"{name}_rates.csv", grid)
        if name == _ABLATED:
            variants |= {gate: mtqn | {"gate": gate} for gate in ABLATIONS}
        scores.train_variants(out, name, variants, seeds or (1 if quick else _SEEDS))
    tables.write_text(out / "memory.md", text := report(out))
    say(text)


def report(results: Path) -> str:
    found = scores.read(results, CONDITIONS)

    def aggregate(variant: str) -> statistics.Estimate:
        ends = [(np.array(values), CONDITIONS[name]) for name, values in found[variant].items()]
        return statistics.interquartile_mean([(x - c.zero) / (c.one - c.zero) for x, c in ends])

    whole = {"task": "aggregate"} | {title: aggregate(variant) for variant, title in TITLES.items()}
    parts = [[*scores.by_task(found, TITLES), whole]]
    if _ABLATED in found["mtqn"]:
        parts.append(
            [
                {"MTQN with": title, _ABLATED: statistics.mean(found[gate][_ABLATED])}
                for gate, title in ABLATIONS.items()
            ]
        )
    return "\n".join(map(tables.markdown, parts))


def _plan(given: dict[str, Any]) -> Any:
    return planning.plan_new(*planning.read_given(given))


def _of_equal_size(given: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """With the least width that gives it as many parameters as the other has."""
    mine, theirs = _plan(given), _plan(other)
    spaces = mine.task.spaces

    def parameters(settings: Any) -> int:
        init = build_actor(settings, spaces, {}).init
        shapes = jax.eval_shape(init, np.zeros(2, np.uint32), spaces.blank_step(1))["params"]
        return sum(x.size for x in jax.tree.leaves(shapes))

    def with_width(width: int) -> int:
        return parameters(dataclasses.replace(mine.settings, width=width))

    return given | {"width": bisect.bisect_left(range(512), parameters(theirs.settings), 1, key=with_width)}
