"""Fitting the units that a network works in to what the replay has seen, so that the user's do not matter."""

from typing import Any

import jax
import numpy as np

from dqn_jax.acting import RewardScale
from dqn_jax.envs.spaces import Part, Spaces, Step
from dqn_jax.learner import LARGEST_REWARD
from dqn_jax.replay import Ring
from dqn_jax.settings.fields import Settings

_LEAST_STEPS = 100  # fewer say too little about a feature's spread
_GROWTH = 1.25  # of the run's length so far, from one fit to the next
# Shares of decay_steps. From the first on, the rate is too low to follow any but a needed change; then, any.
_SETTLING, _SETTLED = 0.75, 0.9
_MOST_VALUES = 4_000_000  # of a part, in one fit
_LEAST_IMAGE_SPREAD = 0.1  # of its range: what moves in a still scene must not blow up
_ATOM_MARGIN = 1.5  # C51's atoms reach this far beyond the largest return so far


def fitting_turns(s: Settings) -> list[int]:
    """When the scaling is fitted: at the warm-up's end, and then at ever longer intervals."""
    if not s.normalize and not s.normalize_rewards:
        return []
    turns = [max(s.learning_starts, _LEAST_STEPS, 2 * s.num_envs) // s.num_envs]
    while (s.refit_inputs or s.normalize_rewards) and turns[-1] * s.num_envs < s.steps:
        turns.append(int(turns[-1] * _GROWTH) + 1)
    return turns


def refit(scaling: Any, s: Settings, spaces: Spaces, ring: Ring, turn: int, earlier_steps: int) -> Any:
    """The `scaling` variables with the rows since the previous fit taken in.

    `earlier_steps` is what they had been fitted to before this run.
    """
    turns = [0, *fitting_turns(s)]
    previous = turns[turns.index(turn) - 1]
    written = int(ring.written)
    rows = np.arange(written - min(turn - previous, written, ring.rows), written) % ring.rows
    if len(rows) == 0:
        return scaling
    old, step = jax.device_get(scaling), ring.step
    share = (turn - previous) / (turn + earlier_steps / s.num_envs)
    new = jax.tree.map(np.copy, old)
    for index, part in enumerate(spaces.parts):
        if s.normalize and part.kind != "discrete" and (s.refit_inputs or previous + earlier_steps == 0):
            sample = _rows_of(
                step.obs[index], rows[:: len(rows) * s.num_envs * part.size // _MOST_VALUES + 1]
            )
            fitted, mean, spread = new["encoder"], f"mean_{index}", f"spread_{index}"
            fitted[mean], fitted[spread] = _merged(part, fitted[mean], fitted[spread], sample, share)
    if s.normalize_rewards:
        recent = jax.tree.map(lambda field: _rows_of(field, rows), step._replace(obs=None, mask=None))
        new["rewards"] = _reward_scale(old["rewards"], s, recent)
    done = turn * s.num_envs / s.decay_steps if previous else 0
    if done > _SETTLING and not _outgrown(
        old, new, 2 if done < _SETTLED or s.final_rate_fraction else np.inf
    ):
        return scaling
    return jax.device_put(jax.tree.map(lambda x: np.asarray(x, np.float32), new))


def _rows_of(field: Any, rows: np.ndarray) -> np.ndarray:
    on_host = isinstance(field, np.ndarray) or field.device.platform == "cpu"  # there NumPy reads it in place
    return np.asarray(field)[rows] if on_host else np.asarray(field[rows])


def _merged(part: Part, mean: Any, spread: Any, sample: np.ndarray, share: float) -> tuple[Any, Any]:
    """The mean and spread of earlier observations and a sample, which has `share` of the weight.

    Each value has its own mean, so an image loses its background. Values that `spread` has no axis for share one.
    """
    sample = sample.reshape(-1, *part.shape)
    sample = sample if part.kind == "image" else _without_glitches(sample)
    pooled = tuple(axis for axis in range(len(part.shape)) if spread.ndim == 0 or spread.shape[axis] == 1)
    shift = sample.mean(0, np.float64) - mean
    variance = share * (sample.var(0, np.float64) + (1 - share) * shift**2)
    variance = (1 - share) * np.float64(spread) ** 2 + variance.mean(pooled).reshape(spread.shape)
    least = 0.0
    if part.kind == "image":
        extent = np.float64(sample.max(0).max(pooled)) - sample.min(0).min(pooled)
        least = _LEAST_IMAGE_SPREAD * extent.reshape(spread.shape)
    return mean + share * shift, np.maximum(np.sqrt(variance), least)


def _without_glitches(sample: np.ndarray) -> np.ndarray:
    """One wild value must not flatten a feature. A feature that is nearly always the same is left as it is."""
    ordered = np.sort(sample[:: len(sample) // 500 + 1], axis=0).astype(np.float64)
    low, high = ordered[len(ordered) // 50], ordered[-1 - len(ordered) // 50]
    reach = np.where(high > low, 3 * (high - low), np.inf)
    return np.clip(sample, low - reach, high + reach)


def _reward_scale(old: RewardScale, s: Settings, recent: Step) -> RewardScale:
    """The unit is the mean size of a reward other than 0. For C51 it is what lets the atoms hold all returns."""
    rewards = np.float64(np.sign(recent.reward) if s.clip_rewards else recent.reward)
    sizes = np.abs(rewards[rewards != 0])
    if len(sizes) == 0:
        return old
    count, largest = old.count + len(sizes), max(old.largest, sizes.max())
    mean = (np.float64(old.mean) * old.count + sizes.sum()) / count
    unit = max(mean, largest / LARGEST_REWARD)
    if s.distribution == "c51":
        reach = _ATOM_MARGIN * _largest_return(rewards, recent, s.gamma) / max(-s.value_min, s.value_max)
        unit = max(reach, old.unit if old.count else 0)
    return RewardScale(unit, count, mean, largest)


def _largest_return(rewards: np.ndarray, recent: Step, gamma: float) -> float:
    """In size. Beyond a time limit, rewards are taken to go on at their mean rate."""
    beyond = rewards[~recent.first].sum() / max((~recent.first).sum(), 1) / max(1 - gamma, 1e-3)
    going_on = gamma * ~(recent.terminated | recent.last)
    returns = rewards + gamma * beyond * (recent.last & ~recent.terminated)
    span = 1
    while span < len(returns):  # sums over twice as many steps each time
        returns[:-span] += going_on[:-span] * returns[span:]
        going_on[:-span] = going_on[:-span] * going_on[span:]
        span *= 2
    return max(np.abs(returns).max(), np.abs(rewards).max())


def _outgrown(old: Any, new: Any, factor: float) -> bool:
    """Whether any spread, or the rewards' unit, has grown by more than a factor, or is known for the first time."""

    def sizes(scaling: Any) -> list[Any]:
        spreads = [value for name, value in scaling.get("encoder", {}).items() if name.startswith("spread")]
        return spreads + [scale.unit * (scale.count > 0) for scale in [scaling.get("rewards")] if scale]

    return any(
        np.any((now / factor > before) | ((now > 0) & (before == 0)))
        for before, now in zip(sizes(old), sizes(new), strict=True)
    )
