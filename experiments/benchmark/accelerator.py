"""Whether JAX's default device can be trusted, and then how fast it is. On a CPU it checks the CPU against itself."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import dqn_jax
from dqn_jax.errors import TrainingError
from dqn_jax.learner import update
from dqn_jax.speed.process import configure_xla
from dqn_jax.training import machine
from experiments.reproduce.runner import usual_speed, warm_session

_MINATAR = "pgx/minatar-breakout"
_LARGEST_GAP = (
    1e-3  # between the devices' losses and TD errors, relative to their size. TF32 would exceed it.
)
_SHORT: dict[str, Any] = dict(learning_starts=512, log_period=512, eval_episodes=0, figures=False, quiet=True)
_CHECKED: dict[str, dict[str, Any]] = {
    "Pong": {"env": "Pong", "steps": 1_024, "precision": "float32"},
    "CartPole, Rainbow with MTQN's network, 2 seeds": dict(
        env="CartPole-v1",
        driver="compiled",
        agent="rainbow",
        network="memory_transformer",
        steps=2_048,
        seeds=2,
    ),
}
_TIMED: dict[str, dict[str, Any]] = {
    "Pong": {"env": "Pong"},
    "Pong, replay on the device": {"env": "Pong", "replay_on_device": True},
    "MinAtar Breakout": {"env": _MINATAR},
}
_SEEDS = 16


def check_and_time() -> Iterator[dict[str, Any]]:
    configure_xla()
    device = machine.describe(jax.local_devices()[0])
    for what, value, unit in (*_checks(), *_timings()):
        yield {"device": device, "what": what, "value": float(f"{value:.3g}"), "unit": unit}


def _checks() -> Iterator[tuple[str, float, str]]:
    for title, given in _CHECKED.items():
        if (gap := _gap_to_the_cpu(given)) > _LARGEST_GAP:
            raise TrainingError(f"{title}: an update differs from the CPU's by {gap:.2g} of its size")
        yield f"{title}: an update's gap to the CPU's", gap, "relative"
        with tempfile.TemporaryDirectory() as out:
            first, again = (_hashes(Path(out, name), given) for name in ("first", "again"))
            _hashes(Path(out, "cut"), given, callback=lambda progress: progress.step < given["steps"] // 2)  # noqa: B023
            for what, hashes in (("a repeated", again), ("a resumed", _hashes(Path(out, "cut"), given))):
                if hashes != first:
                    raise TrainingError(f"{title}: {what} run ends with other weights")
                yield f"{title}: {what} run with the same weights", len(hashes), "seeds"


def _timings() -> Iterator[tuple[str, float, str]]:
    for title, given in _TIMED.items():
        with warm_session(**given) as session:
            yield title, usual_speed(session), "steps/s"
    with tempfile.TemporaryDirectory() as out:
        many: dict[str, Any] = dict(
            driver="compiled", seeds=_SEEDS, eval_episodes=0, figures=False, quiet=True
        )
        for name in ("compiling", "timed"):
            began = time.perf_counter()
            runs: Any = dqn_jax.train("CartPole-v1", out=Path(out, name), **many)
        yield (
            f"CartPole, {_SEEDS} seeds",
            _SEEDS * runs[0].settings.steps / (time.perf_counter() - began),
            "steps/s",
        )


def _gap_to_the_cpu(given: dict[str, Any]) -> float:
    with warm_session(**given | {"seeds": 1, "steps": None}) as session:
        algorithm, (state, ring, _, _) = session.algorithm, jax.device_get(session.state)
    bits = algorithm.replay.random_bits(np.random.default_rng(0), algorithm.batch_size)
    batch, results = algorithm.replay.sample(ring, bits)[0], []
    for device in (jax.local_devices()[0], jax.devices("cpu")[0]):
        _, loss, errors = update(
            algorithm.learner, *jax.device_put(jax.tree.map(np.array, (state, batch)), device)
        )
        results.append(np.hstack([errors, loss]))
    return float(np.abs(results[0] - results[1]).max() / np.abs(results[1]).max())


def _hashes(out: Path, given: dict[str, Any], **options: Any) -> list[str]:
    runs = dqn_jax.train(out=out, **_SHORT | given, **options)
    return [run.summary["params_sha256"] for run in (runs if isinstance(runs, list) else [runs])]
