"""The clocks of a run: how far to advance before looking up, when a checkpoint is due, and how fast it went."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from dqn_jax.settings.fields import Settings

_SECONDS_PER_ADVANCE = 0.25  # how long a signal may have to wait


def passed(then: int, now: int, period: int) -> bool:
    """Whether a multiple of `period` lies after `then` and up to `now`. A period of 0 has none."""
    return period > 0 and now // period > then // period


class Pacer:
    """`notes` come from a checkpoint."""

    def __init__(self, s: Settings, steps: int, began: float, notes: dict[str, Any]) -> None:
        self.settings, self.began = s, began - notes.get("seconds", 0.0)
        self.timed_steps, self.timed_seconds = notes.get("timed", (0, 0.0))
        self.turns = 1  # that fit in an advance
        self.compiled = False
        self.saved = self.reported = self.advanced = (steps, self.seconds)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def steps_per_second(self) -> float | None:
        """After the warm-up and compilation, without evaluations."""
        return self.timed_steps / self.timed_seconds if self.timed_steps else None

    def turns_ahead(self, steps: int) -> int:
        """As many as reach the next thing that is due, or as keep the run responsive."""
        s = self.settings
        periods = [period for period in (s.log_period, s.eval_period, s.checkpoint_period) if period]
        stop = min(s.steps, *((steps // period + 1) * period for period in periods))
        if steps < s.learning_starts:  # turns are much slower from there on
            stop = min(stop, s.learning_starts)
        return min(-(-(stop - steps) // s.num_envs), self.turns)

    def note_advance(self, steps: int, updates: int) -> None:
        (before, then), now, s = self.advanced, self.seconds, self.settings
        fitting = int((steps - before) / s.num_envs / (now - then) * _SECONDS_PER_ADVANCE)
        self.turns = 1 if before < s.learning_starts <= steps else max(min(fitting, 8 * self.turns), 1)
        if self.compiled:
            self.timed_steps, self.timed_seconds = (
                self.timed_steps + steps - before,
                self.timed_seconds + now - then,
            )
        self.advanced, self.compiled = (steps, now), self.compiled or updates > 0

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        began = self.seconds
        yield
        self.advanced = self.advanced[0], self.advanced[1] + self.seconds - began

    def checkpoint_due(self, steps: int) -> bool:
        s, (before, then) = self.settings, self.saved
        overdue = s.checkpoint_period > 0 and self.seconds - then >= s.checkpoint_seconds
        return overdue or passed(before, steps, s.checkpoint_period)

    def speed_since_report(self, steps: int, seconds: float) -> float:
        (before, then), self.reported = self.reported, (steps, seconds)
        return (steps - before) / max(seconds - then, 1e-9)

    def notes(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "timed": (self.timed_steps, self.timed_seconds)}
