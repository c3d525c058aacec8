"""The two ways to take turns of the algorithm: from Python with any environment, or in one XLA loop."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dqn_jax.algorithm import Algorithm, Dice, TrainState, step
from dqn_jax.envs.base import Envs
from dqn_jax.envs.jax_env import Dynamics, JaxEnvs
from dqn_jax.envs.spaces import Step

_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has them


class Played(NamedTuple):
    """What the turns of one call saw, each [turns, envs]."""

    reward: np.ndarray
    first: np.ndarray
    last: np.ndarray
    trace: np.ndarray | None = None  # [turns, columns], of the first environment
    error: BaseException | None = None  # with which the environments cut the call short. The state is whole.


class _Failed(Exception):
    """Carries an error that came before a turn had changed anything."""


class Watched:
    """Environments whose failures can be told from the learner's."""

    def __init__(self, envs: Envs) -> None:
        self.envs, self.send = envs, envs.send

    def receive(self) -> Step:
        try:
            return self.envs.receive()
        except (Exception, SystemExit) as error:  # pygame's handler of a closed window exits
            raise _Failed(error) from None


def on_host(
    algorithm: Algorithm, state: TrainState, envs: Envs, dice: Dice, turns: range
) -> tuple[TrainState, Played]:
    watched: Any = Watched(envs)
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
    algorithm: Algorithm, state: TrainState, envs: Any, dice: Dice, turns: range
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
