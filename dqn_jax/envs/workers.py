"""An object whose methods are asked for now and answered later: in this process, or in one of its own."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable
from typing import Any

import cloudpickle

from dqn_jax.errors import TrainingError, UsageError, in_one_line

_SECONDS_TO_CLOSE = 3
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Local:
    def __init__(self, build: Callable[[], Any]) -> None:
        self.served = build()

    def ask(self, method: str, *arguments: Any) -> None:
        self.method, self.arguments = method, arguments

    def answer(self) -> Any:
        return getattr(self.served, self.method)(*self.arguments)

    def close(self) -> None:
        self.served.close()


class Worker:
    """Gymnasium's AsyncVectorEnv would hang on closing once a worker has died."""

    def __init__(self, build: Callable[[], Any]) -> None:
        # Forking can deadlock once JAX has started its threads.
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, cloudpickle.dumps(build)), daemon=True)
        self.process.start()
        far_end.close()

    def ask(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # `answer` reports a death
            self.pipe.send((method, arguments))

    def answer(self) -> Any:
        try:
            failure, result = self.pipe.recv()
        except EOFError, OSError:
            self.process.join(_SECONDS_TO_CLOSE)
            raise TrainingError(
                f"an environment's worker process died with exit code {self.process.exitcode}"
            ) from None
        if failure:
            raise failure(result)
        return result

    def close(self) -> None:
        self.pipe.close()
        self.process.join(_SECONDS_TO_CLOSE)
        self.process.kill()


def _serve(pipe: Any, build: bytes) -> None:
    for number in STOP_SIGNALS:  # the owning process saves the run, and then closes the pipe
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to a simulator's own children
    served = None
    with contextlib.suppress(EOFError, OSError):
        while True:
            method, arguments = pipe.recv()
            try:
                served = served or cloudpickle.loads(build)()
                reply: Any = None, getattr(served, method)(*arguments)
            except UsageError as error:
                reply = UsageError, str(error)
            except Exception as error:
                reply = TrainingError, f"an environment's worker raised {in_one_line(error)}"
            pipe.send(reply)
    if served:
        served.close()
