"""What a callback is given, and what its answer means."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dqn_jax.errors import UsageError

if TYPE_CHECKING:
    from dqn_jax.policy import Policy


class _Beside:
    """Kept out of `vars` and `dataclasses.asdict`, which stay plain numbers for any tracker."""

    __slots__ = ("metrics", "policy")
    policy: Policy  # with a copy of the present weights
    metrics: dict[str, float | None]  # the whole row of metrics.csv, with a batch_loss's own


@dataclasses.dataclass
class Progress(_Beside):
    """What a callback is given, every log_period steps. None marks what was not measured."""

    seed: int
    step: int
    loss: float | None
    epsilon: float
    mean_max_q: float
    eval_return: float | None
    recent_return: float | None  # mean of the last 20 training episodes
    steps_per_second: float
    seconds: float


def read_answer(answer: Any, taken: Mapping[str, Any]) -> tuple[bool, dict[str, float | None]]:
    """(Whether to go on, the columns to log)."""
    if not isinstance(answer, Mapping):
        return answer is None or bool(answer), {}
    columns = {}
    for name, value in answer.items():
        if (name := " ".join(str(name).split())) in taken or not name:
            raise UsageError(
                f"the callback logs {name!r}, which metrics.csv has already: choose another name"
            )
        try:
            columns[name] = None if value is None else float(value)
        except TypeError, ValueError:
            raise UsageError(f"the callback must log numbers, and {name!r} is {value!r}") from None
    return True, columns
