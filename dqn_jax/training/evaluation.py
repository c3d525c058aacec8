"""Scoring a policy in environments of its own, so that training is never touched."""

import contextlib
import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from dqn_jax.acting import Actor, act
from dqn_jax.envs.base import EVALUATE, HELD_OUT, SHARED_STARTS, Envs
from dqn_jax.envs.probe import global_random_kept
from dqn_jax.envs.spaces import Step
from dqn_jax.envs.task import Task
from dqn_jax.errors import TrainingError, say
from dqn_jax.policy import load, task_of
from dqn_jax.runs.folder import Run
from dqn_jax.settings import parsing, recipes
from dqn_jax.settings.fields import Settings
from dqn_jax.targets import allowed_only

_VALUES_AT_ONCE = 1e6  # of held-out observations
_SECONDS_PER_LINE = 30


class Move(NamedTuple):
    """One step of a batch of environments."""

    before: Step
    q: Any  # [envs, actions]
    action: np.ndarray
    after: Step


@dataclasses.dataclass(frozen=True)
class Scores:
    """The raw scores of whole episodes."""

    returns: np.ndarray
    lengths: np.ndarray
    capped: int  # episodes that eval_max_steps ended
    protocol: str

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    def __str__(self) -> str:
        return describe_score(self.returns, self.capped, self.protocol)


def describe_score(returns: Any, capped: int, protocol: str) -> str:
    """A mean score, never without the conditions that it was obtained under."""
    at_cap = f", {capped} stopped at the cap" if capped else ""
    return f"{np.mean(returns):.6g} ({len(returns)} episode{'s' * (len(returns) > 1)}{at_cap}; {protocol})"


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Plays a run's environment under its evaluation protocol.

    `check` is called at each step. `say` gets a line now and then while a long scoring goes on.
    """

    settings: Settings
    task: Task
    actor: Actor
    check: Callable[[], None] = lambda: None
    say: Callable[[str], None] | None = None

    @contextlib.contextmanager
    def playing(
        self, variables: Any, num_envs: int, seed: tuple[int, ...], epsilon: float
    ) -> Iterator[tuple[Envs, Iterator[Move]]]:
        """Environments, and their endless epsilon-greedy moves. Without variables, the moves are random."""

        def moves(envs: Envs) -> Iterator[Move]:
            rng, step = np.random.default_rng(seed), envs.receive()
            carry = self.actor.blank_carry(variables, step) if variables else None
            while True:
                self.check()
                if variables:
                    uniform = rng.random((num_envs, 2), np.float32)
                    shown = Step(
                        step.obs, None, step.first, None, None, step.mask
                    )  # each argument costs time
                    carry, actions, q = act(self.actor, variables, carry, shown, epsilon, uniform)
                else:
                    preference = 1 + rng.random((num_envs, self.task.spaces.num_actions))
                    actions, q = (preference * (1 if step.mask is None else step.mask)).argmax(-1), None
                envs.send(actions := np.asarray(actions))
                move = Move(step, q, actions, step := envs.receive())
                yield move

        task, s = self.task.scoring(self.settings)
        apart = global_random_kept if task.found and task.found.uses_global_random else contextlib.nullcontext
        with apart(), contextlib.closing(task.make_many(s, num_envs, seed)) as envs:
            yield envs, moves(envs)

    def score(self, variables: Any) -> Scores:
        """Plays eval_episodes. Each environment plays a fixed number, or short ones would count more."""
        s = self.settings
        num_envs = min(s.eval_episodes, self.task.scoring(s)[0].most_scored_at_once(s))
        quota = np.array([len(range(index, s.eval_episodes, num_envs)) for index in range(num_envs)])
        with self.playing(variables, num_envs, (s.seed, EVALUATE), s.eval_epsilon) as (_, moves):
            return self._tally(moves, quota)

    def score_briefly(self, variables: Any, step: int) -> Scores:
        """The 2013 paper's curve: the episodes that end in eval_steps steps, or else the first one."""
        s = self.settings
        with self.playing(variables, 1, (s.seed, EVALUATE, 1 + step), s.eval_epsilon) as (_, moves):
            return self._tally(moves, np.array([s.eval_steps]), most_steps=s.eval_steps)

    def traced(self, variables: Any, episodes: int) -> np.ndarray:
        """Rows of episode, step and the task's trace, in greedy play from starts that all runs and seeds share."""
        rows, playing = [], np.ones(episodes, bool)
        with self.playing(variables, episodes, (0, SHARED_STARTS), 0.0) as (envs, moves):
            for step, move in enumerate(moves, 1):
                rows += [(index, step, *envs.traces[index]) for index in np.flatnonzero(playing)]
                playing &= ~move.after.last
                if not playing.any():
                    break
        return np.array(sorted(rows))

    def mean_max_q_meter(self, variables: Any) -> Callable[[Any], float]:
        """The 2013 paper's other curve: measures mean max Q on states that a random policy visits now."""
        count, spaces = self.settings.held_out_states, self.task.spaces
        with self.playing(None, 1, (self.settings.seed, HELD_OUT), 1.0) as (_, moves):
            steps = [move.before for move in itertools.islice(moves, count)]
        states = jax.device_put(jax.tree.map(lambda *rows: np.stack(rows), *steps))
        at_once = max(
            int(_VALUES_AT_ONCE / self.actor.frame_stack / sum(part.size for part in spaces.parts)), 1
        )
        times = np.resize(np.arange(count), (-(-count // at_once), min(at_once, count)))
        memory = self.actor.blank_carry(variables, spaces.blank_step(1)).memory
        return lambda variables: float(
            np.ravel(_max_q(self.actor, variables, memory, states, times))[:count].mean()
        )

    def _tally(self, moves: Iterator[Move], quota: np.ndarray, most_steps: float = np.inf) -> Scores:
        total, length = np.zeros(len(quota)), np.zeros(len(quota), int)
        returns, lengths, capped, said_at = [], [], 0, time.monotonic()
        emulator = "emulator" in self.task.scoring(self.settings)[0].traits  # its limit counts no-ops too
        for count, move in enumerate(moves, 1):
            step = move.after
            total += step.reward
            length += ~step.first
            for index in np.flatnonzero(step.last & (quota > 0)):
                if not np.isfinite(total[index]):
                    raise TrainingError("the environment gave a NaN or infinite reward in evaluation")
                returns.append(total[index])
                lengths.append(length[index])
                at_cap = emulator or length[index] >= self.settings.eval_max_steps
                capped += bool(at_cap and not step.terminated[index])
                total[index], length[index], quota[index] = 0, 0, quota[index] - 1
            if not quota.any() or (count >= most_steps and returns):
                break
            if self.say and time.monotonic() - said_at >= _SECONDS_PER_LINE:
                said_at, longest = time.monotonic(), length[quota > 0].max()
                self.say(f"scoring, episodes ended: {len(returns)}, longest under way: {longest:,} steps")
        return Scores(np.array(returns), np.array(lengths), capped, recipes.protocol(self.settings))


@functools.partial(jax.jit, static_argnums=0)
def _max_q(actor: Actor, variables: Any, memory: Any, states: Step, times: Any) -> Any:
    """Of one environment's steps, taken a row of `times` at once."""
    starts = jax.lax.cummax(states.first[:, 0] * np.arange(len(states.first)))

    def over(memory: Any, time: Any) -> Any:
        frames = time[:, None] - np.arange(actor.frame_stack)[::-1]
        padding = frames < starts[time, None]

        def stacked(part: Any) -> Any:
            return jax.numpy.where(
                padding.reshape(*padding.shape, *[1] * (part.ndim - 2)), 0, part[frames, 0]
            )[:, None]

        obs, first = jax.tree.map(stacked, states.obs), states.first[time]
        memory, output = actor.unroll(variables, memory, obs, first, None, padding[:, None])
        return memory, allowed_only(
            actor.head.q(output), None if states.mask is None else states.mask[time]
        ).max(-1)

    return jax.lax.scan(over, memory, times)[1] * actor.unit(variables)


def open_evaluator(
    run: str | os.PathLike, *, torso: Any = None, agent: Any = None, quiet: bool = True, **changes: Any
) -> tuple[Evaluator, Any]:
    """An evaluator for a stored run with its environment given again or some settings replaced, and its variables."""
    policy = load(run, torso=torso, agent=agent)
    task, settings = task_of(Run(run), changes, scoring=True)
    return Evaluator(settings, task, policy.actor, say=None if quiet else say), policy.variables


def evaluate(
    run: str | os.PathLike,
    episodes: int | None = None,
    *,
    epsilon: float | None = None,
    seed: int | None = None,
    max_steps: int | None = None,
    env: Any = None,
    eval_env: Any = None,
    wrappers: Any = None,
    torso: Any = None,
    agent: Any = None,
    quiet: bool = True,
) -> Scores:
    """Scores a run's policy. With the defaults this repeats the run's own final evaluation."""
    if episodes is None:
        episodes = Run(run).settings.eval_episodes or Settings.eval_episodes
    protocol = {"eval_epsilon": epsilon, "seed": seed, "eval_max_steps": max_steps}
    protocol["eval_episodes"] = parsing.parse_number("episodes", episodes, whole=True, low=1)
    evaluator, variables = open_evaluator(
        run, env=env, eval_env=eval_env, wrappers=wrappers, torso=torso, agent=agent, quiet=quiet, **protocol
    )
    return evaluator.score(variables)
