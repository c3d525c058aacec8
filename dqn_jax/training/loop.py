"""The outer loop of one run: advance it, and between advances evaluate, checkpoint and log."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dqn_jax.algorithm import Algorithm
from dqn_jax.errors import Interrupted, TrainingError
from dqn_jax.policy import Policy
from dqn_jax.runs import weights
from dqn_jax.runs.checkpoint import Checkpoints, stored_bytes
from dqn_jax.runs.files import damaged, write_atomically, write_json
from dqn_jax.runs.folder import BEST_EPISODE, SUMMARY, Run
from dqn_jax.runs.logs import METRICS, format_rows, mark_at_end
from dqn_jax.settings.agents import label
from dqn_jax.speed.process import import_in_background
from dqn_jax.training.console import Console
from dqn_jax.training.evaluation import Evaluator
from dqn_jax.training.pacing import Pacer, passed
from dqn_jax.training.planning import Planned
from dqn_jax.training.progress import Progress, read_answer
from dqn_jax.training.records import Records, log_columns
from dqn_jax.training.session import Session

_SMALL_REPLAY_BYTES = 50e6  # a finished run keeps a replay up to this size
_TRACED_EPISODES = 10  # played after the final evaluation, with every step kept
_DRAWING = threading.Lock()  # Matplotlib is not thread-safe
_epsilon = jax.jit(Algorithm.epsilon, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class Job:
    """One run to make or continue."""

    plan: Planned
    algorithm: Algorithm
    callback: Callable[[Progress], Any] | None
    console: Console
    stop: threading.Event
    device: str
    drive: Any = None  # in place of the settings' driver

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Interrupted(self.plan.folder)


def run_job(job: Job) -> None:
    """Trains from the start or from what the folder holds, and writes the results. Any stop saves what it can."""
    with contextlib.ExitStack() as resources:
        loop = _Loop(job, resources)
        try:
            loop.train()
            loop.finish()
        except Interrupted:
            loop.save()
            raise
        except (Exception, SystemExit) as error:
            if loop.session.whole:
                with contextlib.suppress(OSError, TrainingError):  # the note below says what there is
                    loop.save()
            saved = f"is saved up to step {loop.pacer.saved[0]:,}, from where the same call continues it"
            error.add_note(
                f"The run in {job.plan.folder} {saved if loop.checkpoints.exists() else 'has no checkpoint'}"
            )
            raise


class _Loop:
    def __init__(self, job: Job, resources: contextlib.ExitStack) -> None:
        self.job, self.settings, self.folder, began = (
            job,
            job.plan.settings,
            job.plan.folder,
            time.monotonic(),
        )
        s, task = self.settings, job.plan.task
        self.session = session = Session(s, task, job.algorithm)
        session.drive = job.drive or session.drive
        resources.callback(session.close)
        self.evaluator = Evaluator(s, task, job.algorithm.learner.actor, job.check_stop, job.console.say)
        # Before training's environments are opened: a simulator may allow only one.
        self.mean_max_q = self.evaluator.mean_max_q_meter(session.variables)
        self.checkpoints = Checkpoints(self.folder, job.algorithm.replay)

        notes, lost = self._take_up()
        self.records = resources.enter_context(
            contextlib.closing(Records(self.folder, s.num_envs, task.trace, session.steps, notes))
        )
        self.records.forget(lost)
        self.pacer, self.evaluated_at = Pacer(s, session.steps, began, notes), notes.get("evaluated_at", 0)
        if session.steps and not self.checkpoints.exists():
            self._write_checkpoint()
        # Only now that it can go further does a run that had ended stop counting as one.
        (self.folder / SUMMARY).unlink(missing_ok=True)
        job.plan.write_config(job.device)
        self.run = Run(self.folder)
        (
            self.mean_max_q(session.variables),
            _epsilon(job.algorithm, 0),
        )  # compiled now, to keep it out of the timing

    def train(self) -> None:
        s, session, records, pacer = self.settings, self.session, self.records, self.pacer
        while session.steps < s.steps:
            self.job.check_stop()
            before, score = session.steps, None
            if pacer.checkpoint_due(before):  # first, so that a callback finds the weights that it is told of
                self.save()
            if evaluation_due := passed(self.evaluated_at, before, s.eval_period):
                with pacer.untimed():
                    score = self.evaluator.score_briefly(session.variables, before).mean
            if (evaluation_due or passed(records.reported_at, before, s.log_period)) and not self._report(
                score
            ):
                return

            played, tally, updates = session.advance(pacer.turns_ahead(before))
            records.add(played, before)
            records.add_updates(tally.sums, updates)
            if played.error:
                raise played.error
            pacer.note_advance(session.steps, updates)
            if s.figures and pacer.compiled:
                import_in_background("dqn_jax.analysis.run_figures")
            self.job.console.advance(session.steps - before, s.seed, records.recent_return)

    def finish(self) -> None:
        s, session, variables = self.settings, self.session, self.session.variables
        session.close()
        ring = session.state.ring
        small = stored_bytes(ring) * min(int(ring.written) / ring.rows, 1) < _SMALL_REPLAY_BYTES
        keep = s.keep_checkpoint or session.steps < s.steps or small
        if keep:
            self.save()
        else:
            self._save_weights()
        training_seconds = self.pacer.seconds
        scores = self._final_scores() if s.eval_episodes else None
        if self.records.reported_at < session.steps:
            self._report(scores.mean if scores else None, training_seconds)
        summary = {
            "agent": label(s),
            "steps": session.steps,
            "updates": int(session.state.learner.updates),
            "seconds": self.pacer.seconds,
            "training_seconds": training_seconds,
            "steps_per_second": self.pacer.steps_per_second,
            "eval_return": scores.mean if scores else None,
            "eval_returns": scores.returns.tolist() if scores else [],
            "eval_capped": scores.capped if scores else 0,
            "device_index": session.state.learner.updates.devices().pop().id,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(variables["params"])),
            "params_sha256": weights.sha256(variables),
        }
        if s.figures:
            from dqn_jax.analysis import run_figures  # Matplotlib takes a while to import

            with _DRAWING:
                run_figures.draw_all(self.run)
        write_json(self.folder / SUMMARY, summary)
        if not keep:
            self.checkpoints.delete()

    def save(self) -> None:
        if self.pacer.saved[0] < self.session.steps:
            self._refuse_non_finite_weights()
            self._write_checkpoint()
            self._save_weights()

    def _write_checkpoint(self) -> None:
        notes = {"evaluated_at": self.evaluated_at} | self.pacer.notes() | self.records.notes()
        self.session.save(self.checkpoints, notes)
        self.pacer.saved = self.session.steps, self.pacer.seconds

    def _save_weights(self) -> None:
        self._refuse_non_finite_weights()
        weights.save_weights(self.folder, self.session.variables, self.session.steps)
        found, best = self.job.plan.task.found, getattr(self.session.envs, "best", None)
        if found and found.behaviour and best:
            write_json(self.folder / BEST_EPISODE, best._asdict(), indent=None)

    def _take_up(self) -> tuple[dict[str, Any], np.ndarray]:
        """Starts the session from what the folder holds. Returns notes, and which episodes were cut off."""
        s, session, console, stored = self.settings, self.session, self.job.console, Run(self.folder)
        notes: dict[str, Any] = {}
        lost, ended_at = np.zeros(s.num_envs, bool), stored.summary.get("steps")
        if self.checkpoints.exists():
            notes, lost = session.resume(self.checkpoints)
            self._save_weights()  # a kill may have come between the two files
        elif stored.status == "finished":
            session.refill(self.folder, stored.summary["steps"], stored.summary["updates"])
            notes = {name: mark_at_end(self.folder, name) for name in log_columns(self.job.plan.task.trace)}
            notes |= {"reported_at": ended_at, "evaluated_at": ended_at, "seconds": stored.summary["seconds"]}
            console.say(f"Its replay was not kept, so the next {s.learning_starts:,} steps refill it.")
        elif weights.saved_step(self.folder) not in (None, s.steps):  # only final weights need no checkpoint
            raise damaged(
                self.checkpoints.state_file, "starting again would overwrite the run's weights and logs"
            )
        else:
            session.begin()
            return notes, lost
        console.say(f"Continuing {self.folder} from step {session.steps:,}.")
        console.skip(session.steps)
        found = self.job.plan.task.found
        if lost.any() and "origin" in notes and session.steps < s.steps:
            console.warn(
                f"{lost.sum()} of {s.num_envs} environments did not repeat from their seed, so they start "
                "new episodes. The replay is kept, but the run will differ from an uninterrupted one."
            )
        elif found and found.unsaved and session.steps < s.steps:
            console.warn(f"the environment may not go on as it would have without the stop: {found.unsaved}.")
        return notes, lost

    def _final_scores(self) -> Any:
        variables, trace = self.session.variables, self.job.plan.task.scoring(self.settings)[0].trace
        scores = self.evaluator.score(variables)
        if trace:
            header = ",".join(["episode", "step", *trace.columns])
            rows = format_rows(self.evaluator.traced(variables, _TRACED_EPISODES).round(6))
            write_atomically(self.folder / f"{trace.name}_evaluation.csv", f"{header}\n{rows}".encode())
        return scores

    def _report(self, eval_return: float | None, seconds: float | None = None) -> bool:
        """Logs a row of metrics, and returns whether to go on."""
        job, session, seconds = self.job, self.session, seconds or self.pacer.seconds
        metrics: dict[str, Any] = {
            "step": session.steps,
            **self.records.means(),
            "epsilon": float(_epsilon(job.algorithm, session.steps)),
            "mean_max_q": self.mean_max_q(session.variables),
            "eval_return": eval_return,
            "steps_per_second": self.pacer.speed_since_report(session.steps, seconds),
            "seconds": seconds,
        }
        answer = None
        if job.callback:
            plain = {name: metrics[name] for name in METRICS}
            progress = Progress(self.settings.seed, recent_return=self.records.recent_return, **plain)
            copy = jax.tree.map(np.array, session.variables)  # training reuses these arrays
            progress.policy = Policy(job.algorithm.learner.actor, copy, self.run, session.steps)
            progress.metrics = dict(metrics)
            answer = job.callback(progress)
        go_on, columns = read_answer(answer, metrics)
        self.records.report(metrics | columns)
        self.evaluated_at = self.evaluated_at if eval_return is None else session.steps
        return go_on

    def _refuse_non_finite_weights(self) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self.session.variables)):
            raise TrainingError(f"the weights are NaN or infinite at step {self.session.steps:,}")
