"""Turning what a driver played into the run's logs."""

import collections
import contextlib
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from dqn_jax.envs.base import Trace
from dqn_jax.runs.logs import Log, MetricsLog
from dqn_jax.training.drivers import Played

_STEPS_PER_TRACE_ROW = 8
_SECONDS_PER_FLUSH = 5  # TensorBoard's writer waits for the disk at each one


def log_columns(trace: Trace | None) -> dict[str, tuple[str, ...]]:
    """The logs that only ever grow, by name."""
    traced = {f"{trace.name}_training": ("step", *trace.columns)} if trace else {}
    return {"episodes": ("step", "return", "length"), **traced}


class Records:
    """Episode totals, the updates' mean metrics, and their files. `notes` come from a checkpoint."""

    def __init__(
        self, folder: Path, num_envs: int, trace: Trace | None, step: int, notes: dict[str, Any]
    ) -> None:
        self.num_envs, self.trace = num_envs, trace
        self.returns = np.array(notes.get("returns", [0.0] * self.num_envs))
        self.lengths = np.array(notes.get("lengths", [0] * self.num_envs))
        self.recent = collections.deque(notes.get("recent", ()), maxlen=20)
        self.sums, self.updates = collections.Counter(notes.get("sums", {})), notes.get("updates", 0)
        self.reported_at, self.flush_at = notes.get("reported_at", 0), time.monotonic() + _SECONDS_PER_FLUSH
        with contextlib.ExitStack() as self.files:
            self.logs = {
                name: self.files.enter_context(
                    contextlib.closing(Log(folder, name, columns, notes.get(name)))
                )
                for name, columns in log_columns(trace).items()
            }
            self.metrics = self.files.enter_context(contextlib.closing(MetricsLog(folder, self.reported_at)))
            # An absolute path, since the writer takes some prefixes for cloud addresses. It is the plain writer:
            # SummaryWriter would add a thread, and an exit hook that fails loudly on a full disk.
            (board := folder.resolve() / "tensorboard").mkdir(exist_ok=True)
            self.board = self.files.enter_context(contextlib.closing(EventsWriter(str(board / "events"))))
            # This hides the rows that are about to be made again.
            self.board.write_event(
                Event(step=min(step, self.reported_at + 1), session_log={"status": "START"})
            )
            self.files = self.files.pop_all()

    @property
    def recent_return(self) -> float | None:
        return sum(self.recent) / len(self.recent) if self.recent else None

    def add(self, played: Played, steps_before: int) -> None:
        steps = steps_before + self.num_envs * np.arange(len(played.last))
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
        if self.trace and played.trace is not None:
            rows = np.column_stack([steps, played.trace.astype(float).round(6)])
            self.logs[f"{self.trace.name}_training"].add(rows[steps % _STEPS_PER_TRACE_ROW < self.num_envs])

    def add_updates(self, sums: dict[str, Any], updates: int) -> None:
        self.sums.update({name: float(total) for name, total in sums.items()})
        self.updates += updates

    def means(self) -> dict[str, float | None]:
        """Of the updates since the last row."""
        return {"loss": None} | {
            name: total / self.updates if self.updates else None for name, total in self.sums.items()
        }

    def forget(self, envs: np.ndarray) -> None:
        """Drops the unfinished episodes of these environments: only whole ones are logged."""
        self.returns[envs], self.lengths[envs] = 0, 0

    def report(self, metrics: dict[str, Any]) -> None:
        self.metrics.add(metrics)
        self.sums, self.updates, self.reported_at = collections.Counter(), 0, metrics["step"]
        shown = metrics | {"step": None, "recent_return": self.recent_return}
        values = [{"tag": tag, "simple_value": value} for tag, value in shown.items() if value is not None]
        self.board.write_event(Event(wall_time=time.time(), step=metrics["step"], summary={"value": values}))
        if time.monotonic() > self.flush_at:
            self.board.flush()
            self.flush_at = time.monotonic() + _SECONDS_PER_FLUSH

    def notes(self) -> dict[str, Any]:
        self.metrics.sync()
        return {name: log.mark() for name, log in self.logs.items()} | {
            "returns": self.returns.tolist(),
            "lengths": self.lengths.tolist(),
            "recent": list(self.recent),
            "sums": dict(self.sums),
            "updates": self.updates,
            "reported_at": self.reported_at,
        }

    def close(self) -> None:
        self.files.close()
