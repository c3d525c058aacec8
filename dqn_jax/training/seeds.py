"""Running the seeds of one call side by side, each in its locked folder, until done or signalled."""

import concurrent.futures
import contextlib
import errno
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax

from dqn_jax.algorithm import Algorithm
from dqn_jax.envs.workers import STOP_SIGNALS
from dqn_jax.errors import Interrupted, TrainingError, UsageError, in_one_line
from dqn_jax.runs.folder import FAILURE, Run, is_run
from dqn_jax.settings import recipes
from dqn_jax.settings.agents import label
from dqn_jax.settings.fields import OWN
from dqn_jax.speed import process
from dqn_jax.training import machine
from dqn_jax.training.assembly import shared_algorithm
from dqn_jax.training.console import Console
from dqn_jax.training.evaluation import describe_score
from dqn_jax.training.loop import Job, run_job
from dqn_jax.training.planning import LOCK, Planned
from dqn_jax.training.together import Together

JOINS_SEEDS_ON = ["gpu", "tpu"]  # on a CPU, threads are faster
_COPIES_WHEN_TOGETHER = 3  # of each seed's state: as given, stacked, and handed back


def run_all(planned: list[Planned], own: Mapping[str, Any], callback: Any, quiet: bool) -> list[Run]:
    process.configure_xla()
    process.reuse_freed_memory()
    first, devices = planned[0], jax.local_devices()
    s, out = first.settings, first.folder if len(planned) == 1 else first.folder.parent
    algorithms = [shared_algorithm(run.settings, run.task.spaces, own, run.fingerprints) for run in planned]
    workers, together = _share_out(planned, algorithms[0], devices)
    console, device_name = (
        Console(sum(run.settings.steps for run in planned), quiet),
        machine.describe(devices[0]),
    )
    console.say(
        f"{s.env.removeprefix(OWN)} | recipe {s.recipe} | agent {label(s)} | device {device_name} | run folder {out}"
    )

    def work(index: int) -> None:
        # Each seed stays on one device, which makes its result the same however many there are.
        place = index % len(devices)
        drive = together[place] if together else None
        with jax.default_device(devices[place]), drive.member() if drive else contextlib.nullcontext():
            if stop.is_set():
                raise Interrupted(out)
            _train(Job(planned[index], algorithms[index], callback, console, stop, device_name, drive))

    with _stop_on_signals() as stop, contextlib.closing(console), contextlib.ExitStack() as locks:
        for run in planned:
            locks.enter_context(_locked(run.folder))
            if not is_run(run.folder):  # so that a seed that never gets its turn still shows as unfinished
                run.write_config(device_name)
            elif not run.continued:
                raise UsageError(f"another process has just made a run in {run.folder}")
        if len(planned) == 1:
            work(0)
        else:
            _on_threads(work, planned, workers)
    runs = [Run(run.folder) for run in planned]
    if len(runs) > 1 and s.eval_episodes:
        mean = sum(run.summary["eval_return"] for run in runs) / len(runs)
        console.say(f"Mean score of {len(runs)} seeds: {mean:.6g}. The runs are in {out}")
    return runs


def _share_out(
    planned: list[Planned], algorithm: Algorithm, devices: list[Any]
) -> tuple[int, list[Together]]:
    """How many seeds run at once, and for each device what joins its seeds in one program, if anything does."""
    s, task, count = planned[0].settings, planned[0].task, len(planned)
    fitting = machine.runs_that_fit(s, task.spaces, algorithm, _COPIES_WHEN_TOGETHER * count)
    joinable = s.driver == "compiled" and count > len(devices) and devices[0].platform in JOINS_SEEDS_ON
    if joinable and fitting == _COPIES_WHEN_TOGETHER * count:
        return count, [Together(len(planned[index :: len(devices)])) for index in range(len(devices))]
    if task.found and (task.found.uses_global_random or task.most_scored_at_once(s) == 1):
        return 1, []  # side by side they would share the generator, or need a second simulator
    threads = machine.cores() + (s.driver == "compiled")  # short runs spend a while waiting for the disk
    return min(fitting, count, max(threads, len(devices))), []


def _train(job: Job) -> None:
    folder, steps = job.plan.folder, job.plan.settings.steps
    if (stored := Run(folder)).status == "finished" and stored.settings.steps == steps:
        job.console.skip(steps)
        job.console.say(f"{folder} is already finished; nothing was changed.")
    else:
        try:
            (folder / FAILURE).unlink(missing_ok=True)
            run_job(job)
        except (Exception, SystemExit) as error:
            with contextlib.suppress(OSError):  # a full disk may be the very cause
                (folder / FAILURE).write_text(
                    f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}", "utf-8"
                )
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise TrainingError(in_one_line(error)) from error
            raise
    job.console.say(_closing_lines(Run(folder)))


def _closing_lines(run: Run) -> str:
    s, summary = run.settings, run.summary
    score = "not evaluated"
    if summary["eval_return"] is not None:
        score = "score " + describe_score(
            summary["eval_returns"], summary["eval_capped"], recipes.protocol(s)
        )
    return (
        f"Seed {s.seed}: {score} after {summary['steps']:,} steps in {summary['seconds']:.0f} s\n"
        f"  Weights, logs{', curve.png' * s.figures} ({run.megabytes:.1f} MB): {run.path}"
    )


def _on_threads(work: Callable[[int], None], planned: list[Planned], workers: int) -> None:
    """Threads share compiled code, and XLA and the emulators run outside the GIL. A failure stops one seed."""
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        futures = [pool.submit(work, index) for index in range(len(planned))]
    errors = {
        run.settings.seed: error for run, f in zip(planned, futures, strict=True) if (error := f.exception())
    }
    failures = {seed: error for seed, error in errors.items() if not isinstance(error, Interrupted)}
    for error in failures.values():
        if not isinstance(error, TrainingError):
            raise error
    if failures:
        raise TrainingError(
            "; ".join(f"seed {seed}: {in_one_line(error)}" for seed, error in failures.items())
        )
    if errors:
        raise Interrupted(planned[0].folder.parent)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / LOCK, blocking=False)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"{folder} is in use by another process") from None
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _stop_on_signals() -> Iterator[threading.Event]:
    """Ctrl-C, SIGTERM and SIGHUP ask the runs to save and stop. A second Ctrl-C stops them at once."""
    stop = threading.Event()
    # Only the main thread may set handlers.
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    numbers = [
        n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN
    ]  # as under nohup

    def on_signal(number: int, _: Any) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    previous = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
