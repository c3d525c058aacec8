"""What a person sees while runs train: a bar on a terminal, plain lines elsewhere."""

import sys
import threading
import time

from tqdm import tqdm

from dqn_jax import errors

_SECONDS_PER_LINE = 10


class Console:
    """The progress of all seeds of one call, summed."""

    def __init__(self, total_steps: int, quiet: bool) -> None:
        self.total_steps, self.quiet = total_steps, quiet
        self.bar: tqdm | None = None
        self.lock = threading.Lock()
        self.steps = self.steps_untimed = 0
        self.scores: dict[int, float] = {}
        self.began: float | None = None
        self.last_line = 0.0

    def say(self, line: str) -> None:
        if not self.quiet:
            with self.lock, tqdm.external_write_mode():
                errors.say(line)

    def warn(self, line: str) -> None:
        """Shown even when quiet."""
        with self.lock, tqdm.external_write_mode():
            errors.warn(line)

    def skip(self, steps: int) -> None:
        """Counts steps that an earlier call took."""
        with self.lock:
            self.steps += steps
            self.steps_untimed += steps
            if self.bar is not None:
                self.bar.update(steps)

    def advance(self, steps: int, seed: int, recent_return: float | None) -> None:
        if self.quiet:
            return
        with self.lock:
            self.steps += steps
            if recent_return is not None:
                self.scores[seed] = recent_return
            score = f"recent score {sum(self.scores.values()) / len(self.scores):.6g}" if self.scores else ""
            if sys.stdout.isatty():
                if self.bar is None:
                    self.bar = tqdm(
                        total=self.total_steps,
                        initial=self.steps - steps,
                        unit="step",
                        unit_scale=True,
                        file=sys.stdout,
                        leave=False,
                    )
                self.bar.set_postfix_str(score, refresh=False)
                self.bar.update(steps)
            elif self.began is None:  # setting up and compiling say nothing of the time left
                self.began = self.last_line = time.monotonic()
                self.steps_untimed += steps
            elif time.monotonic() - self.last_line >= _SECONDS_PER_LINE or self.steps == self.total_steps:
                now = time.monotonic()
                self.last_line, speed = now, (self.steps - self.steps_untimed) / (now - self.began)
                left = tqdm.format_interval((self.total_steps - self.steps) / speed)
                line = (
                    f"step {self.steps:,} of {self.total_steps:,}, {speed:,.0f} steps/s, {left} left, {score}"
                )
                errors.say(line.rstrip(", "))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
