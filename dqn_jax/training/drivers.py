"""The two ways to take turns of the algorithm: from Python with any environment, or in one XLA loop."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dqn_jax.algorithm import Algorithm, Dice, TrainState, step
from dqn_jax.envs.base import Envs
from dqn_jax.envs.jax_env import Dynamics, JaxEnvs
from dqn_jax.envs.spaces import Spaces, Step
from dqn_jax.errors import TrainingError

MAX_REWARD = 1e15  # in size; the square of a much larger return overflows float32
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has them


class Played(NamedTuple):
    """What the turns of one call saw, each [turns, envs]."""

    reward: np.ndarray
    first: np.ndarray
    last: np.ndarray
    trace: np.ndarray | None = None  # [turns, columns], of the first environment
    error: Exception | None = None  # with which the environments cut the call short. The state is whole.


class _Failed(Exception):
    """Carries an error that came before a turn had changed anything."""


class Watched:
    """Environments whose failures, and whose unusable numbers, can be told from the learner's."""

    def __init__(self, envs: Envs, spaces: Spaces, turn: int) -> None:
        self.envs, self.spaces, self.turn, self.send = envs, spaces, turn, envs.send

    def receive(self) -> Step:
        try:
            seen = self.envs.receive()
        except Exception as error:
            raise _Failed(error) from None
        if what := unusable(seen, self.spaces):
            raise _Failed(
                TrainingError(f"the environment gave a {what} at step {self.turn * len(seen.last):,}")
            )
        self.turn += 1
        return seen


def on_host(
    algorithm: Algorithm, state: TrainState, envs: Envs, dice: Dice, turns: range, spaces: Spaces
) -> tuple[TrainState, Played]:
    watched: Any = Watched(envs, spaces, turns.start)
    rows, traces, error = [], [], None
    try:
        for turn in turns:
            state, seen = step(algorithm, state, watched, dice, turn)
            rows.append((seen.reward, seen.first, seen.last))
            traces.append(None if envs.traces is None else envs.traces[0])
    except _Failed as failed:
        error = failed.args[0]
    reward, first, last = np.array(rows, np.float32).reshape(-1, 3, algorithm.replay.num_envs).swapaxes(0, 1)
    return state, Played(
        reward, first > 0, last > 0, np.array(traces) if rows and traces[0] is not None else None, error
    )


def compiled(
    algorithm: Algorithm, state: TrainState, envs: Any, dice: Dice, turns: range, spaces: Spaces
) -> tuple[TrainState, Played]:
    playing = state, envs.worlds, envs.actions
    (state, envs.worlds, envs.actions), logs = _loop(
        algorithm, envs.dynamics, playing, dice, turns.start, turns.stop
    )
    return state, played_from(logs, dice, turns)


def played_from(logs: Any, dice: Dice, turns: range) -> Played:
    seen, trace = jax.tree.map(lambda x: np.asarray(x)[turns.start - dice.first_turn :][: len(turns)], logs)
    reward, first, last = seen.swapaxes(0, 1)
    return Played(reward, first > 0, last > 0, trace)


def take_turns(
    algorithm: Algorithm, dynamics: Dynamics, playing: Any, dice: Dice, start: Any, stop: Any
) -> Any:
    def turn(index: Any, carried: Any) -> Any:
        (state, worlds, actions), logs = carried
        envs = JaxEnvs(dynamics, worlds, actions)
        state, seen = step(algorithm, state, envs, dice, index)
        row = jnp.stack([_flagged(seen), seen.first, seen.last]), jax.tree.map(lambda x: x[0], envs.traces)
        logs = jax.tree.map(
            lambda log, x: jax.lax.dynamic_update_index_in_dim(log, x, index - dice.first_turn, 0), logs, row
        )
        return (state, envs.worlds, envs.actions), logs

    length, traces = len(dice.uniform), jax.eval_shape(dynamics.advance, *playing[1:])[2]
    logs = (
        jnp.zeros((length, 3, algorithm.replay.num_envs)),
        jax.tree.map(lambda x: jnp.zeros((length, x.shape[1])), traces),
    )
    return jax.lax.fori_loop(start, stop, turn, (playing, logs))


def _flagged(seen: Step) -> Any:
    """The rewards, with NaN where an observation is not finite: the host looks only at them."""
    floats = [part.reshape(len(part), -1) for part in seen.obs if part.dtype == np.float32]
    return sum(((0 * part).sum(-1) for part in floats), seen.reward)


_loop = functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2, compiler_options=_WIDE_VECTORS)(
    take_turns
)


def unusable(seen: Step, spaces: Spaces) -> str:
    """What in a step cannot be learned from, if anything."""
    sizes = np.abs(seen.reward)
    if (
        not (largest := sizes[sizes.argmax()]) <= MAX_REWARD
    ):  # argmax is quicker than max, and finds a NaN too
        too_large = f"reward of size {largest:g}, above the limit of {MAX_REWARD:g},"
        return too_large if largest < np.inf else "NaN or infinite reward"
    for part, array in zip(spaces.parts, seen.obs, strict=True):
        if part.dtype == "float32" and not np.isfinite(array).all():
            return f"NaN or infinite {part.title}"
    return ""
