"""Turning what a driver played into the run's logs."""

import collections
import contextlib
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from dqn_jax.config import Settings
from dqn_jax.runs.logs import COLUMNS, Log
from dqn_jax.training.driver import Played

_STEPS_PER_POLE_ROW = 8


class Records:
    """Episode totals, the mean loss, and the files that they go to. `notes` come from a checkpoint."""

    def __init__(self, folder: Path, settings: Settings, step: int, notes: dict[str, Any]) -> None:
        self.num_envs = settings.num_envs
        self.returns = np.array(notes.get("returns", [0.0] * self.num_envs))
        self.lengths = np.array(notes.get("lengths", [0] * self.num_envs))
        self.recent = collections.deque(notes.get("recent", ()), maxlen=20)
        self.loss_sum, self.loss_count = notes.get("loss", (0.0, 0))
        with contextlib.ExitStack() as self.files:
            self.logs = {
                name: self.files.enter_context(contextlib.closing(Log(folder, name, notes.get(name))))
                for name in COLUMNS
                if name != "pole_training" or settings.is_cartpole
            }
            # An absolute path, since the writer takes some prefixes for cloud addresses. It is the plain writer:
            # SummaryWriter would add a thread, and an exit hook that fails loudly on a full disk.
            (board := folder.resolve() / "tensorboard").mkdir(exist_ok=True)
            self.board = self.files.enter_context(contextlib.closing(EventsWriter(str(board / "events"))))
            self.board.write_event(
                Event(step=step + 1, session_log={"status": "START"})
            )  # hides rows made again
            self.files = self.files.pop_all()

    @property
    def recent_return(self) -> float | None:
        return sum(self.recent) / len(self.recent) if self.recent else None

    def add(self, played: Played, steps_before: int) -> None:
        steps = steps_before + self.num_envs * (1 + np.arange(len(played.last)))
        turn, env = np.nonzero(played.last)
        ended = np.vstack([np.zeros(self.num_envs, int), played.last]).cumsum(0)
        episode = ended * self.num_envs + np.arange(self.num_envs)  # its last row: those that go on

        def totals(so_far: np.ndarray, amounts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            # bincount sums strictly in order, so a total does not depend on where a run was cut.
            owners, amounts = np.vstack([episode[:1], episode[:-1]]), np.vstack([so_far, amounts])
            sums = np.bincount(owners.ravel(), amounts.ravel(), episode.max() + 1).astype(so_far.dtype)
            return sums[episode[turn, env]], sums[episode[-1]]

        returns, self.returns = totals(self.returns, played.reward)
        lengths, self.lengths = totals(self.lengths, ~played.first)
        self.recent.extend(returns.tolist())
        self.logs["episodes"].add(np.column_stack([steps[turn], returns, lengths]))
        if played.pole is not None:
            kept = steps % _STEPS_PER_POLE_ROW < self.num_envs
            self.logs["pole_training"].add(np.column_stack([steps, played.pole.astype(float).round(6)])[kept])
        self.loss_sum += math.fsum(played.losses.tolist())
        self.loss_count += len(played.losses)

    def forget(self, envs: np.ndarray) -> None:
        """Drops the unfinished episodes of these environments: only whole ones are logged."""
        self.returns[envs], self.lengths[envs] = 0, 0

    def report(self, **metrics: Any) -> dict[str, Any]:
        """Writes a row of metrics with the mean loss since the last row, and returns it."""
        metrics["loss"] = self.loss_sum / self.loss_count if self.loss_count else None
        self.loss_sum, self.loss_count = 0.0, 0
        self.logs["metrics"].add([[metrics[name] for name in COLUMNS["metrics"]]])
        metrics["recent_return"] = self.recent_return
        values = [
            {"tag": tag, "simple_value": v} for tag, v in metrics.items() if tag != "step" and v is not None
        ]
        self.board.write_event(Event(wall_time=time.time(), step=metrics["step"], summary={"value": values}))
        self.board.flush()
        return metrics

    def notes(self) -> dict[str, Any]:
        return {name: log.mark() for name, log in self.logs.items()} | {
            "returns": self.returns.tolist(),
            "lengths": self.lengths.tolist(),
            "recent": list(self.recent),
            "loss": (self.loss_sum, self.loss_count),
        }

    def close(self) -> None:
        self.files.close()
