"""Evidence that both sides of the benchmark compute the same thing."""

import concurrent.futures
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dqn_jax.analysis import curves, statistics
from dqn_jax.learner import update
from dqn_jax.replay import Batch
from dqn_jax.training import machine, planning
from dqn_jax.training.assembly import build_learner
from experiments.benchmark.cases import ZOO_CARTPOLE
from experiments.benchmark.peers import TITLES, Peers


def compare_updates(peers: Peers, updates: int = 10) -> list[dict[str, Any]]:
    """From the same weights and batches, how far our weights and SB3's are apart after some updates."""
    plan = planning.plan_new(*planning.read_given(ZOO_CARTPOLE))
    settings, spaces = plan.settings, plan.task.spaces
    learner, rng, size = build_learner(settings, spaces, {}), np.random.default_rng(0), settings.batch_size
    state = learner.init(learner.actor.init(jax.random.key(0), spaces.blank_step(1)))

    def in_torch_order() -> list[np.ndarray]:
        params = state.variables["params"]
        layers = [*params["torso"].values(), params["head"]["dense"]]
        return [np.array(layer[name]).T for layer in layers for name in ("kernel", "bias")]

    before, batches = in_torch_order(), []
    for _ in range(updates):
        obs, action = rng.normal(size=(2, size, 1, 4)).astype(np.float32), rng.integers(2, size=(1, size))
        reward, ended = rng.normal(size=(1, size, 1)).astype(np.float32), rng.random((1, size)) < 0.1
        batch = Batch(
            (obs,), np.zeros((2, size), bool), None, None, action, reward, np.ones((1, size), int), ended
        )
        state = update(learner, state, batch)[0]
        batches.append([x.tolist() for x in (obs[0, :, 0], action.T, obs[1, :, 0], 1.0 * ended.T, reward[0])])
    work = ZOO_CARTPOLE | {"weights": [w.tolist() for w in before], "batches": batches}
    theirs = peers.measure("sb3", work, job="sb3_updates")["weights"]
    moved, apart = (
        np.concatenate(
            [np.abs(a - np.array(b)).ravel() for a, b in zip(in_torch_order(), other, strict=True)]
        )
        for other in (before, theirs)
    )
    return [
        {
            "updates": updates,
            "mean change": moved.mean(),
            "mean gap": apart.mean(),
            "largest gap": apart.max(),
        }
    ]


def compare_curves(peers: Peers, out: Path, seeds: int = 10) -> list[dict[str, Any]]:
    """CartPole under the Zoo's settings, on both sides. Nothing is timed, so the seeds share the cores."""
    grid, rows = np.linspace(0, ZOO_CARTPOLE["steps"], 51), []
    figure, (axes,) = curves.panels(1, size=(6.4, 3.6))
    for index, side in enumerate(("dqn_jax", "sb3")):
        peers.python(side)

        def curve(seed: int, side: str = side) -> np.ndarray:
            episodes = peers.measure(side, ZOO_CARTPOLE | {"seed": seed}, OMP_NUM_THREADS="1")["episodes"]
            return np.interp(grid, *episodes)

        with concurrent.futures.ThreadPoolExecutor(machine.cores()) as pool:
            scores = np.array(list(pool.map(curve, range(seeds))))
        curves.draw_band(axes, grid, scores, f"C{index}", TITLES[side])
        rows.append(
            {"library": TITLES[side], "seeds": seeds, "mean training score": statistics.mean(scores.mean(1))}
        )
    axes.set(title=f"CartPole, the Zoo's settings, {seeds} seeds", xlabel="steps", ylabel="training score")
    axes.legend()
    curves.save(figure, out / "same_curve.png")
    return rows
