"""Bootstrap intervals over seeds (SciPy's), and the aggregates of Agarwal et al. 2021 for many tasks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats


class Estimate(NamedTuple):
    """A statistic and its 95% interval, which is NaN where a sample has a single value."""

    value: Any
    low: Any
    high: Any

    def __str__(self) -> str:
        value, low, high = map(show_number, self)
        return value if np.isnan(self.low) else f"{value} [{low}, {high}]"


def show_number(value: float) -> str:
    if np.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{4 if abs(value) >= 1 else 3}g}"


def bootstrap(statistic: Callable[..., Any], *samples: Any, resamples: int = 10_000) -> Estimate:
    """Resamples each sample apart along its last axis, so one sample per task is a stratified bootstrap."""
    arrays = [np.asarray(sample, float) for sample in samples]
    if min(array.shape[-1] for array in arrays) == 0:
        return Estimate(np.nan, np.nan, np.nan)
    value = statistic(*arrays)
    if min(array.shape[-1] for array in arrays) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    result = scipy.stats.bootstrap(
        arrays,
        lambda *resampled, axis: statistic(*resampled),
        n_resamples=resamples,
        batch=500,
        vectorized=True,
        axis=-1,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value, *result.confidence_interval)


def mean(values: Any, resamples: int = 10_000) -> Estimate:
    return bootstrap(lambda x: x.mean(-1), values, resamples=resamples)


def difference(a: Any, b: Any) -> Estimate:
    """mean(a) - mean(b), for independent samples."""
    return bootstrap(lambda x, y: x.mean(-1) - y.mean(-1), a, b)


def interquartile_mean(scores_by_task: Sequence[Any]) -> Estimate:
    """The mean of the middle half of all runs' normalised scores."""
    return bootstrap(
        lambda *tasks: scipy.stats.trim_mean(np.concatenate(tasks, -1), 0.25, axis=-1), *scores_by_task
    )


def probability_of_improvement(a_by_task: Sequence[Any], b_by_task: Sequence[Any]) -> Estimate:
    """The chance that a run of a beats a run of b on a task picked at random. A tie counts half."""

    def statistic(*samples: Any) -> Any:  # as arrays, these take mypy 20 seconds
        pairs = zip(samples[: len(a_by_task)], samples[len(a_by_task) :], strict=True)
        return np.mean(
            [(1 + np.sign(a[..., :, None] - b[..., None, :])).mean((-1, -2)) / 2 for a, b in pairs], 0
        )

    return bootstrap(statistic, *a_by_task, *b_by_task)
