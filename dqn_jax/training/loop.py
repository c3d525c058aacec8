"""The outer loop of one run: advance the driver, and between advances log, evaluate and checkpoint."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dqn_jax.agents import label
from dqn_jax.config import Settings
from dqn_jax.errors import Interrupted, TrainingError
from dqn_jax.recipes import can_extend
from dqn_jax.runs import weights
from dqn_jax.runs.checkpoint import Checkpoints, stored_bytes
from dqn_jax.runs.files import damaged, write_json
from dqn_jax.runs.folder import SUMMARY, write_config
from dqn_jax.spaces import Spaces
from dqn_jax.training.compiled import CompiledDriver
from dqn_jax.training.console import Console
from dqn_jax.training.evaluation import Evaluator
from dqn_jax.training.final import draw_figures, final_scores
from dqn_jax.training.host import HostDriver
from dqn_jax.training.records import Records

_SECONDS_PER_ADVANCE = 0.25  # how long a signal may have to wait
_SMALL_REPLAY_BYTES = 50e6  # a finished run that could be extended keeps a replay up to this size


@dataclasses.dataclass(frozen=True)
class Progress:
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


@dataclasses.dataclass(frozen=True)
class Job:
    """One run to make or continue."""

    folder: Path
    settings: Settings
    spaces: Spaces
    own: Mapping[str, Any]
    callback: Callable[[Progress], Any] | None
    console: Console
    stop: threading.Event
    device: str

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Interrupted(self.folder)


def run_job(job: Job) -> None:
    """Trains from the start or from the folder's checkpoint, and writes the results."""
    with contextlib.ExitStack() as resources:
        loop = _Loop(job, resources)
        try:
            loop.train()
            loop.finish()
        except Interrupted:
            loop.save()
            raise


class _Loop:
    def __init__(self, job: Job, resources: contextlib.ExitStack) -> None:
        self.job, s, self.began = job, job.settings, time.monotonic()
        self.driver = (CompiledDriver if s.driver == "compiled" else HostDriver)(s, job.spaces, job.own)
        resources.callback(self.driver.close)
        self.checkpoints = Checkpoints(job.folder, self.driver.plan.replay)
        notes: dict[str, Any] = {}
        lost = np.zeros(s.num_envs, bool)
        if self.checkpoints.exists():
            notes, lost = self.driver.resume(self.checkpoints)
            job.console.say(f"Continuing {job.folder} from step {self.driver.steps:,}.")
            job.console.skip(self.driver.steps)
        elif weights.saved_step(job.folder) not in (None, s.steps):  # only final weights need no checkpoint
            raise damaged(
                self.checkpoints.state_file, "starting again would overwrite the run's weights and logs"
            )
        else:
            self.driver.start()
        if lost.any():
            job.console.warn(
                f"{lost.sum()} of {s.num_envs} environments did not repeat from their seed, so they start "
                "new episodes. The replay is kept, but the run will differ from an uninterrupted one."
            )
        self.records = Records(job.folder, s, self.driver.steps, notes)
        resources.callback(self.records.close)
        self.records.forget(lost)
        # Only now that it can go further does a run that had ended stop counting as one.
        (job.folder / SUMMARY).unlink(missing_ok=True)
        write_config(job.folder, s, job.spaces, job.device)

        evaluator = Evaluator(s, job.spaces, job.own, self.driver.plan.learner.actor)
        self.mean_max_q = evaluator.mean_max_q_meter(self.driver.state.variables)
        self.evaluator = dataclasses.replace(evaluator, check=job.check_stop)
        self.saved_at = self.driver.steps
        self.reported_at, self.evaluated_at = notes.get("reported_at", 0), notes.get("evaluated_at", 0)
        self.earlier_seconds = notes.get("seconds", 0.0)
        self.timed_steps, self.timed_seconds = notes.get("timed", (0, 0.0))
        self.last_report = (self.driver.steps, self.seconds)

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.began

    def train(self) -> None:
        s, driver = self.job.settings, self.driver
        warm_up_end = s.learning_starts // s.num_envs * s.num_envs
        stride, compiled = s.num_envs, False
        jax.block_until_ready(driver.plan.epsilon(np.int32(0)))  # compiled now, to keep it out of the timing
        while driver.steps < s.steps:
            self.job.check_stop()
            evaluation_due = _passed(self.evaluated_at, driver.steps, s.eval_period)
            score = self._score_briefly() if evaluation_due else None
            began, before = time.monotonic(), driver.steps
            if (evaluation_due or _passed(self.reported_at, before, s.log_period)) and not self._report(
                score
            ):
                return
            if _passed(self.saved_at, before, s.checkpoint_period):
                self.save()
            if before == warm_up_end:
                driver.fit_scaling()
                stride = s.num_envs

            periods = [period for period in (s.log_period, s.eval_period, s.checkpoint_period) if period]
            stops = [s.steps, before + stride, *((before // period + 1) * period for period in periods)]
            stop = min(stops + [warm_up_end] * (before < warm_up_end))
            advance_began = time.monotonic()
            played = driver.advance(-(-(stop - before) // s.num_envs) * s.num_envs)
            speed = (driver.steps - before) / (time.monotonic() - advance_began)
            stride = max(min(int(speed * _SECONDS_PER_ADVANCE), 4 * stride), s.num_envs)

            self._refuse_non_finite(played.losses, before)
            self.records.add(played, before)
            self.job.console.advance(driver.steps - before, s.seed, self.records.recent_return)
            if compiled:
                self.timed_steps += driver.steps - before
                self.timed_seconds += time.monotonic() - began
            compiled |= len(played.losses) > 0

    def finish(self) -> None:
        s, driver, folder = self.job.settings, self.driver, self.job.folder
        replay_bytes = stored_bytes(driver.ring) * min(driver.steps / s.replay_capacity, 1)
        keep = (
            s.keep_checkpoint
            or driver.steps < s.steps
            or (can_extend(s) and replay_bytes < _SMALL_REPLAY_BYTES)
        )
        if keep:
            self.save()
        self._refuse_non_finite_weights()
        training_seconds, variables = self.seconds, driver.state.variables
        weights.save_weights(folder, variables, driver.steps)
        scores = final_scores(self.evaluator, variables, folder) if s.eval_episodes else None
        if self.reported_at < driver.steps:
            self._report(scores.mean if scores else None, training_seconds)
        summary = {
            "agent": label(s),
            "steps": driver.steps,
            "updates": int(driver.state.updates),
            "seconds": self.seconds,
            "training_seconds": training_seconds,
            "steps_per_second": self.timed_steps / self.timed_seconds if self.timed_steps else None,
            "eval_return": scores.mean if scores else None,
            "eval_returns": scores.returns.tolist() if scores else [],
            "eval_capped": scores.capped if scores else 0,
            "device_index": driver.state.updates.devices().pop().id,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(variables["params"])),
            "params_sha256": weights.sha256(variables),
        }
        if s.figures:
            draw_figures(folder)
        write_json(folder / SUMMARY, summary)
        if not keep:
            self.checkpoints.delete()

    def save(self) -> None:
        if self.saved_at == self.driver.steps:
            return
        self._refuse_non_finite_weights()
        notes = {
            "reported_at": self.reported_at,
            "evaluated_at": self.evaluated_at,
            "seconds": self.seconds,
            "timed": (self.timed_steps, self.timed_seconds),
        }
        self.driver.save(self.checkpoints, notes | self.records.notes())
        weights.save_weights(self.job.folder, self.driver.state.variables, self.driver.steps)
        self.saved_at = self.driver.steps

    def _refuse_non_finite_weights(self) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self.driver.state.variables)):
            raise TrainingError(f"the weights are NaN or infinite at step {self.driver.steps:,}")

    def _score_briefly(self) -> float:
        score = self.evaluator.score_briefly(self.driver.state.variables, self.driver.steps).mean
        self.evaluated_at = self.driver.steps
        return score

    def _report(self, eval_return: float | None, seconds: float | None = None) -> bool:
        """Logs a row of metrics, and returns whether to go on."""
        driver = self.driver
        (steps_then, then), now = self.last_report, seconds or self.seconds
        metrics = self.records.report(
            step=driver.steps,
            epsilon=float(driver.plan.epsilon(np.int32(driver.steps))),
            mean_max_q=self.mean_max_q(driver.state.variables),
            eval_return=eval_return,
            steps_per_second=(driver.steps - steps_then) / (now - then),
            seconds=now,
        )
        self.reported_at, self.last_report = driver.steps, (driver.steps, now)
        try:
            answer = (
                self.job.callback(Progress(self.job.settings.seed, **metrics)) if self.job.callback else None
            )
        except Exception:  # a slip in a callback must not cost the training since the last checkpoint
            self.save()
            raise
        return answer is None or bool(answer)

    def _refuse_non_finite(self, losses: np.ndarray, steps_before: int) -> None:
        if not np.isfinite(losses).all():
            s = self.job.settings
            number = self.driver.plan.updates_due(steps_before) + 1 + int(np.isfinite(losses).argmin())
            step = s.learning_starts + number * s.update_period
            raise TrainingError(f"the loss is NaN or infinite at step {step:,}: try a lower learning_rate")


def _passed(then: int, now: int, period: int) -> bool:
    """Whether a multiple of `period` lies after `then` and up to `now`. A period of 0 has none."""
    return period > 0 and now // period > then // period
