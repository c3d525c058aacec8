"""The claims of Han et al. 2024 about pole angles, each as inequalities between per-seed statistics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.stats

from dqn_jax.analysis import statistics
from dqn_jax.runs.folder import Run

SOLVED = 475
SETTLED_RMS, SETTLING_WINDOW = 0.06, 500  # rad, over so many logged steps; random play has about 0.1
SYMMETRIC_SKEW, PAPER_SETTLING_STEPS = 0.5, 15_000
_LEAST_SEEDS = 3

# (statistic, smaller, larger): each side is an agent or a number.
Inequality = tuple[str, Any, Any]
CLAIMS: dict[str, list[Inequality]] = {
    "DQN and DDQN settle only after 15,000 steps": [
        ("steps_to_settle", PAPER_SETTLING_STEPS, agent) for agent in ("dqn", "ddqn")
    ],
    "Dueling DDQN and MTQN settle sooner than DQN and DDQN": [
        ("steps_to_settle", quick, slow) for quick in ("dueling", "mtqn") for slow in ("dqn", "ddqn")
    ],
    "MTQN settles soonest": [("steps_to_settle", "mtqn", other) for other in ("dqn", "ddqn", "dueling")],
    "MTQN settles closest to zero": [("late_rms", "mtqn", other) for other in ("dqn", "ddqn", "dueling")],
    "MTQN is the most concentrated at zero": [
        ("rms_angle", "mtqn", other) for other in ("dqn", "ddqn", "dueling")
    ],
    "MTQN is symmetric": [("abs_skew", "mtqn", SYMMETRIC_SKEW)],
    "DDQN is symmetric": [("abs_skew", "ddqn", SYMMETRIC_SKEW)],
    "DQN leans to one side": [("abs_mean_angle", other, "dqn") for other in ("ddqn", "mtqn")],
    "Dueling DDQN is off-centre": [("abs_mean_angle", other, "dueling") for other in ("ddqn", "mtqn")],
    "Dueling DDQN is the widest": [("std_angle", other, "dueling") for other in ("dqn", "ddqn", "mtqn")],
}
_DURING_TRAINING = ("steps_to_settle", "late_rms")  # judged on all seeds; the others on solved ones


def measure(run: Run) -> dict[str, float]:
    """One seed's statistics. Seeds are never pooled: the task is symmetric, so their leans would cancel."""
    training, final = run.table("pole_training"), run.table("pole_evaluation")
    angle = final["angle"]
    return {
        "seed": run.settings.seed,
        "score": run.summary["eval_return"],
        "steps_to_settle": steps_to_settle(training["step"], training["angle"]),
        "late_rms": _rms(training["angle"][training["step"] > 0.9 * run.settings.steps]),
        "abs_mean_angle": abs(angle.mean()),
        "rms_angle": _rms(angle),
        "std_angle": angle.std(),
        "abs_skew": abs(scipy.stats.skew(angle)),
        "rms_position": _rms(final["position"]),
        "parameters": run.summary["parameters"],
        "seconds": run.summary["seconds"],
    }


def steps_to_settle(steps: np.ndarray, angles: np.ndarray, window: int = SETTLING_WINDOW) -> float:
    """The end of the last window whose RMS angle is above SETTLED_RMS: the run's end if it never settles."""
    window = min(window, len(angles))
    unsettled = np.flatnonzero(np.convolve(angles**2, np.ones(window) / window, "valid") > SETTLED_RMS**2)
    return float(steps[unsettled[-1] + window - 1]) if len(unsettled) else 0.0


def verdict(claim: Sequence[Inequality], seeds: Sequence[Mapping[str, Any]]) -> str:
    """Reproduced if every inequality's 95% interval is on its side; not if any is wholly on the other."""
    margins = []
    for statistic, *sides in claim:
        usable = [seed for seed in seeds if statistic in _DURING_TRAINING or seed["score"] >= SOLVED]
        smaller, larger = (
            [seed[statistic] for seed in usable if seed["agent"] == side]
            if isinstance(side, str)
            else [side] * _LEAST_SEEDS
            for side in sides
        )
        enough = min(len(smaller), len(larger)) >= _LEAST_SEEDS
        margins.append(statistics.difference(larger, smaller) if enough else statistics.mean([]))
    if any(margin.high < 0 for margin in margins):
        return "not reproduced"
    return "reproduced" if all(margin.low > 0 for margin in margins) else "undecided"


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
