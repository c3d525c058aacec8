"""The seeds of a JAX environment in one program, since a single small network leaves an accelerator idle.

Each seed keeps its own thread, folder and outer loop. Only their calls of the compiled driver are joined.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from dqn_jax.algorithm import Algorithm, Dice, TrainState
from dqn_jax.envs.jax_env import Dynamics
from dqn_jax.training import drivers


@dataclasses.dataclass
class _Request:
    program: tuple[Algorithm, Dynamics]
    playing: Any
    dice: Dice
    turns: range
    outcome: Any = None  # (the next `playing`, the logs, the turns taken), or an exception


class Together:
    """Stands in for `drivers.compiled`. A call waits until each of the `seeds` has called or left."""

    def __init__(self, seeds: int) -> None:
        self.seeds, self.present, self.changed = seeds, seeds, threading.Condition()
        self.waiting: list[_Request] = []

    def __call__(
        self, algorithm: Algorithm, state: TrainState, envs: Any, dice: Dice, turns: range
    ) -> tuple[TrainState, drivers.Played]:
        request = _Request((algorithm, envs.dynamics), (state, envs.worlds, envs.actions), dice, turns)
        with self.changed:
            self.waiting.append(request)
            self._serve()
            self.changed.wait_for(lambda: request.outcome is not None)
        if isinstance(request.outcome, Exception):
            raise request.outcome
        (state, envs.worlds, envs.actions), logs, taken = request.outcome
        return state, drivers.played_from(logs, dice, taken)

    @contextlib.contextmanager
    def member(self) -> Iterator[None]:
        try:
            yield
        finally:
            with self.changed:
                self.present -= 1
                self._serve()

    def _serve(self) -> None:
        """Advances those that are furthest behind, as far as all of them asked, and no further than the others."""
        if not self.waiting or len(self.waiting) < self.present:
            return
        first = min(self.waiting, key=lambda request: request.turns.start)
        group = [r for r in self.waiting if (r.turns.start, r.program) == (first.turns.start, first.program)]
        later = [r.turns.start for r in self.waiting if r.turns.start > first.turns.start]
        turns = range(first.turns.start, min([r.turns.stop for r in group] + later))
        # Always as many as there are seeds: another size would be compiled anew, and might round otherwise.
        lanes = group + [first] * (self.seeds - len(group))
        try:
            randomness = [(r.dice.uniform, r.dice.bits) for r in lanes]
            shared = first.dice._replace(uniform=None, bits=None)
            results = _loop(
                *first.program, [r.playing for r in lanes], randomness, shared, turns.start, turns.stop
            )
            outcomes: list[Any] = [(*result, turns) for result in results]
        except Exception as error:
            outcomes = [error] * len(group)
        for request, outcome in zip(group, outcomes, strict=False):
            request.outcome = outcome
        self.waiting = [request for request in self.waiting if request.outcome is None]
        self.changed.notify_all()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _loop(
    algorithm: Algorithm,
    dynamics: Dynamics,
    playing: list[Any],
    randomness: list[Any],
    dice: Dice,
    start: Any,
    stop: Any,
) -> list[Any]:
    def one(playing: Any, randomness: Any) -> Any:
        own_dice = dice._replace(uniform=randomness[0], bits=randomness[1])
        return drivers.take_turns(algorithm, dynamics, playing, own_dice, start, stop)

    stacked = jax.tree.map(lambda *lanes: jnp.stack(lanes), *zip(playing, randomness, strict=True))
    results = jax.vmap(one)(*stacked)
    return [jax.tree.map(lambda x, lane=lane: x[lane], results) for lane in range(len(playing))]
