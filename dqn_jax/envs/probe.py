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

from dqn_jax.envs import numbers
from dqn_jax.envs.gym import Player, Rules, checked, stack
from dqn_jax.envs.spaces import Spaces
from dqn_jax.errors import UsageError

_MOST_STEPS, _MOST_SECONDS = 512, 1.0
_ADDED_BY_MAKE = ("OrderEnforcing", "PassiveEnvChecker", "TimeLimit")


class Findings(NamedTuple):
    spaces: Spaces
    layers: list[str]  # the names of the wrappers, outermost first, and then the environment's
    is_atari: bool
    behaviour: list[str] | None = None  # hashes of the first 1, 2, 4 ... steps; None if they do not repeat
    numbers: str = ""  # a hash of those in its attributes and code
    unsaved: str = ""  # what a seed and actions do not bring back, if anything
    uses_global_random: bool = False
    single_object: bool = False  # each call gives the same one


def probe(env: gymnasium.Env, make_another: Callable[[], gymnasium.Env] | None) -> Findings:
    """Closes `env`. With `make_another`, it also plays at random, twice. Only one is ever open."""
    with global_random_kept(), contextlib.closing(env):
        made_of = numbers.written(env) | numbers.held(env) if make_another else {}
        spaces, kinds = _spaces(env), [type(layer).__name__ for layer in numbers.layers_of(env)]
        names = [name for name in kinds if name not in _ADDED_BY_MAKE]
        names[-1] = env.spec.id if env.spec else names[-1]
        found = Findings(spaces, names, hasattr(env.unwrapped, "ale") and spaces.has_images)
        if make_another is None:
            return found
        behaviour, carried, uses_global = _play(env, spaces)
    with global_random_kept(), contextlib.closing(make_another()) as another:
        again, single = numbers.written(another) | numbers.held(another), another.unwrapped is env.unwrapped
        try:
            _spaces(another)
        except Exception as error:
            if single:
                raise UsageError("the env function must make a new environment on each call") from error
            raise
        repeats = all(a == b for a, b in zip(behaviour, _play(another, spaces)[0], strict=False))
    reasons = {
        "it does not repeat from a seed": not repeats,
        "it draws from the global random generator": uses_global,
        f"it carries `{carried}` from one episode to the next": bool(carried),
    }
    steady = sorted(str(value) for name, value in made_of.items() if again.get(name) == value and not single)
    return found._replace(
        behaviour=behaviour if repeats else None,
        numbers=hashlib.sha256(str(steady).encode()).hexdigest()[:16],
        unsaved=next((reason for reason, holds in reasons.items() if holds), ""),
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
    limits = [vars(layer).get("_max_episode_steps", np.inf) for layer in numbers.layers_of(env)]
    digest.update(str(min(limits)).encode())  # it may lie beyond this trial
    hashes: list[str] = []
    step = stack(spaces, [player.play(0, seed=0)])[0]
    at_start = numbers.held(env)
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
    changed = [name for name, value in numbers.held(env).items() if at_start.get(name, value) != value]
    return hashes, "".join(changed[:1]), _global_random() != untouched


def _global_random() -> Any:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), words.tobytes(), position  # type: ignore[attr-defined]
