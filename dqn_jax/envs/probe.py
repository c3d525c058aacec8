"""Trying a Gymnasium environment before a run: its spaces, what it does from a seed, and what it hides."""

import contextlib
import dataclasses
import hashlib
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from dqn_jax.envs.gym import Player, Rules, checked, stack
from dqn_jax.envs.spaces import Spaces
from dqn_jax.errors import UsageError

_MOST_STEPS, _MOST_SECONDS = 512, 1.0
_ADDED_BY_MAKE = ("OrderEnforcing", "PassiveEnvChecker", "TimeLimit")
_RUNNING_STATISTICS = ("obs_rms", "return_rms")  # of Gymnasium's normalising wrappers


class Findings(NamedTuple):
    spaces: Spaces
    layers: list[str]  # the names of the wrappers, outermost first, and then the environment's
    is_atari: bool
    behaviour: list[str] | None = None  # hashes of the first 1, 2, 4 ... steps; None if they do not repeat
    unsaved: str = ""  # what a seed and actions do not bring back, if anything
    uses_global_random: bool = False
    single_object: bool = False  # each call gives the same one


def probe(env: gymnasium.Env, make_another: Callable[[], gymnasium.Env] | None) -> Findings:
    """Closes `env`. With `make_another`, it also plays at random, twice. Only one is ever open."""
    with global_random_kept(), contextlib.closing(env):
        spaces, layers = _spaces(env), list(_layers(env))
        names = [type(layer).__name__ for layer in layers if type(layer).__name__ not in _ADDED_BY_MAKE]
        names[-1] = env.spec.id if env.spec else names[-1]
        found = Findings(spaces, names, hasattr(env.unwrapped, "ale") and spaces.has_images)
        if make_another is None:
            return found
        behaviour, carried, uses_global = _play(env, spaces)
    with global_random_kept(), contextlib.closing(make_another()) as another:
        _spaces(another)
        repeats = all(a == b for a, b in zip(behaviour, _play(another, spaces)[0], strict=False))
    reasons = {
        "it does not repeat from a seed": not repeats,
        "it draws from the global random generator": uses_global,
        f"it carries `{carried}` from one episode to the next": bool(carried),
    }
    unsaved = next((reason for reason, holds in reasons.items() if holds), "")
    single = another.unwrapped is env.unwrapped
    return found._replace(
        behaviour=behaviour if repeats else None,
        unsaved=unsaved,
        uses_global_random=uses_global,
        single_object=single,
    )


@contextlib.contextmanager
def global_random_kept() -> Iterator[None]:
    """For an environment that draws from Python's or NumPy's global generator, so that another is not disturbed."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _spaces(env: gymnasium.Env) -> Spaces:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise UsageError(f"the environment needs an `{name}` from gymnasium.spaces")
    spaces = Spaces.from_gymnasium(env.observation_space, env.action_space)
    try:
        info = checked(env.reset(seed=0), "reset")[1]
    except TypeError as error:
        if "seed" not in str(error) and "options" not in str(error):
            raise
        raise UsageError(
            "the environment's `reset` must be reset(self, *, seed=None, options=None)"
        ) from error
    if spaces.masked:
        return spaces
    if "action_mask" not in info and env.has_wrapper_attr("action_masks"):
        return dataclasses.replace(spaces, masked=True, mask_source="method")
    masked = "action_mask" in info or "action_mask" in checked(env.step(spaces.action(0)), "step")[4]
    return dataclasses.replace(spaces, masked=masked)


def _play(env: gymnasium.Env, spaces: Spaces) -> tuple[list[str], str, bool]:
    """(The behaviour; an attribute that outlasts a seeded reset, if any; whether a global generator was used)."""
    random.seed(0)
    np.random.seed(0)
    untouched, deadline = _global_random(), time.monotonic() + _MOST_SECONDS
    player, rng, digest = Player(env, spaces, Rules()), np.random.default_rng(0), hashlib.sha256()
    hashes: list[str] = []
    step = stack(spaces, [player.play(0, seed=0)])[0]
    at_start = _plain_attributes(env)
    for count in range(1, _MOST_STEPS + 1):
        action = int(
            ((1 + rng.random(spaces.num_actions)) * (1 if step.mask is None else step.mask[0])).argmax()
        )
        try:
            row = player.play(action, seed=count if player.ended else None)
        except Exception as error:  # training meets it too, and then saves what it has
            if count == 1 or isinstance(error, UsageError):
                raise
            return hashes, "", _global_random() != untouched
        step = stack(spaces, [row])[0]
        for array in (*step.obs, *step[1:]):
            digest.update(np.asarray(False if array is None else array).tobytes())
        if count & (count - 1) == 0:
            hashes.append(digest.hexdigest()[:8])
        if time.monotonic() > deadline:
            break
    player.play(0, seed=0)
    changed = [name for name, value in _plain_attributes(env).items() if at_start.get(name, value) != value]
    return hashes, "".join(changed[:1]), _global_random() != untouched


def _global_random() -> Any:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), words.tobytes(), position  # type: ignore[attr-defined]


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)


def _plain_attributes(env: gymnasium.Env) -> dict[str, Any]:
    """The numbers that the user's layers hold, apart from clock readings, and the lengths of their lists."""
    values: dict[str, Any] = {}
    for layer in _layers(env):
        if not type(layer).__module__.startswith("gymnasium."):
            values |= vars(layer)
        values |= {name: value.count for name, value in vars(layer).items() if name in _RUNNING_STATISTICS}
    sized = {name: len(value) for name, value in values.items() if isinstance(value, list | dict | set)}
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float | np.number)}
    return sized | {name: value for name, value in numbers.items() if value == value and "time" not in name}
