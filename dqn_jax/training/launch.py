"""`train`. JAX is imported only once the request has been checked."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dqn_jax.errors import UsageError, warn
from dqn_jax.runs.folder import Run
from dqn_jax.settings import resolution
from dqn_jax.training.planning import plan_runs, read_given


def train(
    env: Any = None, *, callback: Callable[[Any], Any] | None = None, quiet: bool = False, **given: Any
) -> Run | list[Run]:
    """Trains on an id, an Atari game, a Gymnasium or JAX environment, or a function that makes one.

    Keywords are the fields of `Settings`, and `config`, a file of them. docs/extending.md lists those that take
    your own objects. `callback(progress)` is called every `log_period` steps; it may return a dict to log, or
    False to stop. An unfinished run in `out` is continued. Returns the run, or a list if `seeds` is above 1.
    """
    if callback is not None and not callable(callback):
        raise UsageError(f"callback must be a function, not {callback!r}")
    values, own = read_given({"env": env, **given})
    out = values.pop("out", "")
    planned = plan_runs(values, own, Path(out).expanduser() if out else None)
    if not planned[0].continued:
        typed = [
            name for name in values if name in given or "config" in given
        ]  # not what an Agent stands for
        for caution in resolution.cautions(planned[0].settings, typed, planned[0].task.traits):
            warn(caution)

    from dqn_jax.training.seeds import run_all

    runs = run_all(planned, own, callback, quiet)
    return runs if len(runs) > 1 else runs[0]
