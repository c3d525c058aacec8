"""Any Gymnasium environment with discrete actions, in this process or in subprocesses."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from dqn_jax.envs.base import Logbook, Trace, derive_seed, differs, refuse_unusable
from dqn_jax.envs.spaces import Part, Spaces, Step
from dqn_jax.envs.workers import Local, Worker
from dqn_jax.errors import UsageError


class Rules(NamedTuple):
    """How a batch plays its environments."""

    trace: Trace | None = None
    life_loss_terminal: bool = False
    reseed_after: int = 0  # steps; 0 gives each episode its own seed, and more suits a slow seeding


class Episode(NamedTuple):
    """Enough to play one again, and to see whether the environment still pays the same for it."""

    seed: int
    actions: list[int]
    score: float


def mask_of(env: gymnasium.Env, spaces: Spaces, obs: Any, info: Any) -> Any:
    """The environment's action mask as it gives it, or None."""
    if spaces.mask_source == "method":
        return env.get_wrapper_attr("action_masks")()
    return obs["action_mask"] if spaces.mask_source == "observation" else info.get("action_mask")


class MaskInInfo(gymnasium.Wrapper):
    """Shows the mask as `info["action_mask"]`, wherever the environment keeps it."""

    def __init__(self, env: gymnasium.Env, spaces: Spaces) -> None:
        super().__init__(env)
        self.spaces = spaces

    def reset(self, **options: Any) -> Any:
        return self._with_mask(*self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._with_mask(*self.env.step(action))

    def _with_mask(self, obs: Any, *rest: Any) -> Any:
        mask = mask_of(self.env, self.spaces, obs, rest[-1])
        return obs, *rest[:-1], rest[-1] | {"action_mask": mask}


def checked(result: Any, method: str) -> Any:
    """What `reset` or `step` returned, if that is what Gymnasium asks for."""
    wanted = (
        ("observation", "info")
        if method == "reset"
        else ("observation", "reward", "terminated", "truncated", "info")
    )
    if not isinstance(result, tuple | list) or len(result) != len(wanted) or not isinstance(result[-1], dict):
        raise UsageError(
            f"the environment's `{method}` must return ({', '.join(wanted)}), where info is a dict"
        )
    return result


class Player:
    """One environment of a batch. Each move gives one row of a Step, and the trace."""

    def __init__(self, env: gymnasium.Env, spaces: Spaces, rules: Rules) -> None:
        self.env, self.spaces, self.rules = env, spaces, rules
        self.ended, self.lives, self.score = True, 0, 0.0

    def play(self, action: int, seed: int | None = None) -> tuple[Any, ...]:
        """Takes the action; or starts an episode, if the last one has ended or a seed is given."""
        spaces, first = self.spaces, self.ended or seed is not None
        if first:
            obs, info = checked(self.env.reset(seed=seed), "reset")
            reward, terminated, truncated = 0.0, False, False
        else:
            obs, reward, terminated, truncated, info = checked(self.env.step(spaces.action(action)), "step")
        self.ended = bool(terminated or truncated)
        if self.rules.life_loss_terminal:
            before, self.lives = self.lives, info.get("lives", 0)
            terminated = terminated or (self.lives < before and not first)
        mask = spaces.allowed(mask_of(self.env, spaces, obs, info)) if spaces.masked else None
        if not spaces.masked and "action_mask" in info:
            raise UsageError("the environment gave an action_mask only late: give one from `reset` on")
        parts = [np.array(part.within(obs)) for part in spaces.parts]  # copies: environments may reuse arrays
        trace = self.rules.trace and self.rules.trace.of_env(self.env)
        return parts, as_reward(reward), first, self.ended, bool(terminated), mask, trace

    def replay(self, seed: int, actions: list[int]) -> tuple[Any, ...]:
        """The last row. If the environment goes another way, its reward is NaN, which no real step's is."""
        row, self.score = self.play(0, seed), 0.0
        for action in actions:
            ended, forbidden = (
                self.ended and not self.rules.reseed_after,
                row[5] is not None and not row[5][action],
            )
            if ended or (forbidden and not self.ended):
                self.score = math.nan
                return row[0], math.nan, *row[2:]
            row = self.play(action)
            self.score += float(np.float32(row[1]))
        return row

    def close(self) -> None:
        self.env.close()


def as_reward(paid: Any) -> float:
    try:
        return paid if type(paid) is float else float(np.asarray(paid).item())
    except TypeError, ValueError:
        raise UsageError(f"the environment's reward must be one number, not {paid!r}") from None


def stack(spaces: Spaces, rows: Any) -> tuple[Step, Any]:
    """Players' rows as a Step, and their traces."""
    obs, reward, *flags, mask, traces = zip(*rows, strict=True)
    arrays = tuple(map(Part.as_stored, spaces.parts, zip(*obs, strict=True), strict=True))
    first, last, terminated = map(np.array, flags)
    return Step(
        arrays,
        np.array(reward, np.float32),
        first,
        last,
        terminated,
        np.array(mask) if spaces.masked else None,
    ), traces


def _new_player(make: Callable[[], gymnasium.Env], spaces: Spaces, rules: Rules) -> Player:
    return Player(make(), spaces, rules)


class GymEnvs:
    """A batch of Players. All that brings them back is kept here, so it outlives a worker."""

    def __init__(
        self,
        make: Callable[[], gymnasium.Env],
        spaces: Spaces,
        rules: Rules,
        num_envs: int,
        stream: tuple[int, ...],
        subprocesses: bool = False,
    ) -> None:
        self.spaces, self.stream, self.reseed_after = spaces, stream, rules.reseed_after
        self.logbook, self.traces = Logbook(num_envs), None
        self.logbook.seedings = [-1] * num_envs
        self.due = [True] * num_envs  # for a new seed
        build = functools.partial(_new_player, make, spaces, rules)
        with contextlib.ExitStack() as self.open:
            self.players = [
                self.open.enter_context(contextlib.closing((Worker if subprocesses else Local)(build)))
                for _ in range(num_envs)
            ]
            self.open = self.open.pop_all()
        self.actions: list[int] | None = None
        self.returns = np.zeros(num_envs)
        self.best: Episode | None = None  # kept where each episode has its own seed

    def send(self, actions: Any) -> None:
        self.actions = np.asarray(actions).tolist()
        for index, player in enumerate(self.players):
            seed = self._seed(index, later=1) if self.due[index] else None
            player.ask("play", self.actions[index], seed)

    def receive(self) -> Step:
        if self.actions is None:
            self.send([0] * len(self.players))
        step, self.traces = stack(self.spaces, [player.answer() for player in self.players])
        refuse_unusable(step, self.spaces)
        for index, (action, log) in enumerate(zip(self.actions or (), self.logbook.actions, strict=True)):
            self.logbook.turn_page(index) if self.due[index] else log.append(action)
        self._note_ends(step.last)
        self.returns += step.reward
        for index in np.flatnonzero(self.due).tolist() if not self.reseed_after and any(self.due) else ():
            if self.returns[index] > (self.best.score if self.best else -np.inf):
                self.best = Episode(
                    self._seed(index), self.logbook.actions[index], float(self.returns[index])
                )
            self.returns[index] = 0
        return step

    def history(self) -> dict[str, np.ndarray]:
        return self.logbook.packed()

    def restore(self, history: dict[str, np.ndarray], expected: Step) -> np.ndarray:
        self.logbook.unpack(history)
        for index, player in enumerate(self.players):
            player.ask("replay", self._seed(index), self.logbook.actions[index])
        lost = differs(stack(self.spaces, [player.answer() for player in self.players])[0], expected)
        self._note_ends(expected.last)
        self.returns[:] = np.where(expected.last, 0, -np.inf)  # these episodes' beginnings were not counted
        self.due = (self.due | lost).tolist()
        return lost

    def close(self) -> None:
        self.open.close()

    def _note_ends(self, last: np.ndarray) -> None:
        self.due = [
            ended and len(log) >= self.reseed_after
            for ended, log in zip(last.tolist(), self.logbook.actions, strict=True)
        ]

    def _seed(self, index: int, later: int = 0) -> int:
        return derive_seed(*self.stream, index, self.logbook.seedings[index] + later)
