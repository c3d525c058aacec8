"""Timings without a peer: other sizes, other agents, and the costs around training."""

import functools
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import psutil

import dqn_jax
from dqn_jax.errors import UsageError
from dqn_jax.replay import priorities
from dqn_jax.runs.checkpoint import Checkpoints
from dqn_jax.training import machine
from dqn_jax.training.session import Session
from experiments.benchmark.peers import timed_run
from experiments.reproduce.runner import take_steps, usual_speed, warm_session

Row = dict[str, Any]


def _shrunk(env: gymnasium.Env) -> gymnasium.Env:
    space = gymnasium.spaces.Box(0, 255, (40, 40), np.uint8)
    return gymnasium.wrappers.TransformObservation(env, lambda frame: frame[2:82:2, 2:82:2], space)


def _whole_screen() -> gymnasium.Env:
    return gymnasium.make("ale_py:ALE/Pong-v5", obs_type="grayscale")


_PONG_CHANGES: dict[str, dict[str, Any]] = {
    "a long run's numbers": {"steps": 2_500_000},
    "bfloat16": {"precision": "bfloat16"},
    "1 environment": {"num_envs": 1},
    "pqn": {"agent": "pqn"},
    "QR-DQN": {"distribution": "qr"},
    "rainbow": {"agent": "rainbow"},
    "mtqn": {"agent": "mtqn"},
    "an own loss": {"loss": lambda error: jnp.log(jnp.cosh(error))},
    "in a wrapper": {"wrappers": [gymnasium.Wrapper]},
    "shrunk to 40x40": {"wrappers": [_shrunk]},
    "the whole 210x160 screen": {"env": _whole_screen},
}
_MINATAR_CHANGES = {"1 environment": {"num_envs": 1}, "1,024 environments": {"num_envs": 1024}}


def _beside_the_default(
    title: str, env: str, changes: dict[str, dict[str, Any]], steps: int, rounds: int = 5
) -> Iterator[Row]:
    """Each change takes turns of `steps` with the default, so that both meet the same load on the machine."""
    with warm_session(env) as default:
        yield _row(title, usual_speed(default), "steps/s")
        for name, given in changes.items():
            with warm_session(**{"env": env} | given) as changed:
                ratios = [take_steps(changed, steps) / take_steps(default, steps) for _ in range(rounds)]
            yield _row(f"{title}, {name}", np.median(ratios), "times the default's speed")


def measure_variations() -> Iterator[Row]:
    yield _row("the help text", timed_run([sys.executable, "-m", "experiments.atari", "--help"])[0], "s")
    yield _row(
        "importing all that training needs",
        timed_run([sys.executable, "-c", "import dqn_jax.training.seeds"])[0],
        "s",
    )
    yield from _beside_the_default("Pong", "Pong", _PONG_CHANGES, 256)
    yield from _beside_the_default("MinAtar Breakout, 10x10", "pgx/minatar-breakout", _MINATAR_CHANGES, 8_192)
    for env, agent in (("CartPole-v1", "dqn"), ("CartPole-v1", "mtqn"), ("Pong", "dqn"), ("Pong", "mtqn")):
        with tempfile.TemporaryDirectory() as out:
            dqn_jax.train(env, agent=agent, steps=8, eval_episodes=0, figures=False, out=out, quiet=True)
            policy, obs = dqn_jax.load(out), dqn_jax.make_env(out).reset(seed=0)[0]
            policy.act(obs)
            yield _row(
                f"policy.act, {agent} on {env}",
                1e3 * timeit.timeit(functools.partial(policy.act, obs), number=1000),
                "µs",
            )


def measure_large_replay(rounds: int = 10) -> Iterator[Row]:
    """The replays are filled with copies of real rows."""
    if machine.free_memory() < 16e9:
        raise UsageError("the case large_replay needs 16 GB of free memory, and 8 GB of disk")
    with (
        warm_session("Pong", replay_capacity=10_000) as small,
        warm_session("Pong", replay_capacity=1_000_000) as large,
        warm_session("Pong", replay_capacity=1_000_000, prioritized=True) as prioritized,
        tempfile.TemporaryDirectory() as folder,
    ):
        sessions = [_filled(session) for session in (small, large, prioritized)]
        seconds = np.array([[1 / take_steps(d, 512) for d in sessions] for _ in range(rounds)])
        yield _row("time of a step, 1M replay over 10,000", np.median(seconds[:, 1] / seconds[:, 0]), "ratio")
        yield _row(
            "time of a step, prioritized over uniform, 1M replay",
            np.median(seconds[:, 2] / seconds[:, 1]),
            "ratio",
        )

        checkpoints, period = (
            Checkpoints(Path(folder), large.algorithm.replay),
            large.settings.checkpoint_period,
        )
        before = psutil.Process().memory_info().rss
        yield _row("saving all of a 1M replay", _seconds(lambda: large.save(checkpoints, {})), "s")
        yield _row(
            "memory that this leaves in use", (psutil.Process().memory_info().rss - before) / 1e6, "MB"
        )
        yield _row("loading it", _seconds(lambda: checkpoints.load(large.state.ring)), "s")
        written = large.state.ring.written + period // large.settings.num_envs
        large.state = large.state._replace(ring=large.state.ring._replace(written=written))
        share = _seconds(lambda: large.save(checkpoints, {})) / (period * np.median(seconds[:, 1]))
        yield _row("a checkpoint's share of training time, 1M replay", 100 * share, "%")


def measure_long_runs() -> Iterator[Row]:
    """Memory at the end of a run, over memory at the end of its first tenth, by when the replay is full."""
    runs: dict[str, dict[str, Any]] = {
        "CartPole, host driver": {"env": "CartPole-v1", "steps": 1_500_000},
        "CartPole, compiled driver": {"env": "CartPole-v1", "steps": 1_500_000, "driver": "compiled"},
        "Pong": {"env": "Pong", "steps": 100_000, "replay_capacity": 8_000},
    }
    for title, given in runs.items():
        used: list[int] = []
        with tempfile.TemporaryDirectory() as out:
            dqn_jax.train(
                **given,
                log_period=given["steps"] // 10,
                callback=lambda _, used=used: used.append(psutil.Process().memory_info().rss),
                eval_episodes=0,
                figures=False,
                out=out,
                quiet=True,
            )
        yield _row(f"memory after ten times the steps, {title}", used[-1] / used[0], "ratio")


def _filled(session: Session) -> Session:
    ring, real = session.state.ring, int(session.state.ring.written)
    for field in jax.tree.leaves((ring.step, ring.action)):
        for start in range(real, ring.rows, real):
            field[start : min(start + real, ring.rows)] = field[: min(real, ring.rows - start)]
    if ring.priorities:
        ring.priorities.levels[-1][: session.settings.replay_capacity] = 1
        for depth in reversed(range(priorities.DEPTH - 1)):
            level, below = ring.priorities.levels[depth : depth + 2]
            level[:] = below.reshape(len(level), -1).sum(1)
    session.state = session.state._replace(ring=ring._replace(written=np.int32(ring.rows)))
    return session


def _seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _row(title: str, value: float, unit: str) -> Row:
    return {"what": title, "value": float(f"{value:.3g}"), "unit": unit}
