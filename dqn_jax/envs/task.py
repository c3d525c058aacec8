"""A task: all that training needs to know about an environment, whatever kind it is."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from dqn_jax.envs import atari, names
from dqn_jax.envs.base import TRAIN, Envs, Trace
from dqn_jax.envs.gym import Episode, GymEnvs, Player, Rules
from dqn_jax.envs.probe import Findings, probe
from dqn_jax.envs.spaces import Spaces
from dqn_jax.errors import UsageError
from dqn_jax.settings.fields import OWN, Settings
from dqn_jax.settings.own import name_of
from dqn_jax.settings.recipes import traits_of_jax_name

_CARTPOLE = "CartPole-v1"
_MOST_SCORED_AT_ONCE, _MOST_JAX_SCORED_AT_ONCE = 10, 100


@dataclasses.dataclass(frozen=True)
class Task:
    """Its traits, which recipes and fields read, are:

    `images`; `stacked` (they hold several frames already); `symbols` (all that is observed is discrete); `atari`;
    `emulator` (an Atari game under our own protocol); `jax` (nothing but pure functions); `minatar` (such a one,
    wrapped or not, with that in its name).
    """

    spaces: Spaces
    traits: frozenset[str]
    source: Any  # a Gymnasium spec, a function that makes a gymnasium.Env, a JaxEnv, or None for the emulator
    wrappers: list[Any]
    found: Findings | None = None  # None for a JAX environment without wrappers
    dynamics: Any = None  # what the compiled driver runs, if it can
    trace: Trace | None = None
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # more readable than the settings' own
    scored_in: Task | None = None  # the eval_env

    @property
    def fingerprints(self) -> dict[str, Any]:
        """What a user's environments do from a seed, or trace to."""
        mine = self.found.behaviour if self.found else [self.dynamics.fingerprint]
        other = self.scored_in.fingerprints.get("env") if self.scored_in else None
        return {
            name: value
            for name, value in (
                ("env", mine),
                ("eval_env", other),
                ("env_numbers", self.found and self.found.numbers),
            )
            if value
        }

    def scoring(self, s: Settings) -> tuple[Task, Settings]:
        """The task that scores are taken in, with its settings."""
        return (self.scored_in, as_eval_env(s)) if self.scored_in else (self, s)

    def most_scored_at_once(self, s: Settings) -> int:
        """A user who trains in one environment may have a simulator that allows no more."""
        if self.found is None:
            return _MOST_JAX_SCORED_AT_ONCE
        return 1 if s.num_envs == 1 and _is_users(self.source) else _MOST_SCORED_AT_ONCE

    def make_one(self, s: Settings, render_mode: str | None = None) -> gymnasium.Env:
        """One environment as the agent sees it, with its own time limit."""
        limit = s.eval_max_steps if "emulator" in self.traits else 0
        return _make(self.source, self.wrappers, s, limit, render_mode=render_mode)

    def make_many(self, s: Settings, num_envs: int, stream: tuple[int, ...]) -> Envs:
        """A batch for the random `stream` = (run seed, use, ...). Only TRAIN gets training's protocol."""
        training = stream[1] == TRAIN
        limit = s.max_episode_steps if training else s.eval_max_steps
        if self.found is None or (training and s.driver == "compiled"):
            from dqn_jax.envs.jax_env import JaxEnvs

            own_limit = self.dynamics.max_steps
            limit = limit or own_limit if training else min(limit, own_limit or limit)
            return JaxEnvs.new(
                dataclasses.replace(self.dynamics, max_steps=limit, spaces=self.spaces), num_envs, stream
            )
        if "emulator" in self.traits and atari.runs_on_threads(s):
            return atari.AtariEnvs(s, num_envs, stream, training=training)
        make = functools.partial(_make, self.source, self.wrappers, s, limit, replaces_limit=training)
        reseed_after = atari.reseed_after(num_envs) if "emulator" in self.traits else 0
        rules = Rules(self.trace, training and s.life_loss_terminal, reseed_after)
        return GymEnvs(make, self.spaces, rules, num_envs, stream, s.subprocesses and num_envs > 1)

    def with_spaces(self, spaces: Spaces, of: object, *, own_masks: bool = False) -> Task:
        """Read as a stored run read it, which may predate how such spaces are read today."""
        if not spaces.fits(self.spaces):
            raise UsageError(f"the environment's spaces are not those that {of} was trained on")
        scored_in = self.scored_in and self.scored_in.with_spaces(spaces, of, own_masks=True)
        if own_masks:
            spaces = dataclasses.replace(
                spaces, masked=self.spaces.masked, mask_source=self.spaces.mask_source
            )
        return dataclasses.replace(self, spaces=spaces, scored_in=scored_in)

    def refuse_unfit(self, s: Settings) -> None:
        """Settings that this task cannot honour."""
        if s.driver == "compiled" and (self.dynamics is None or s.subprocesses):
            raise UsageError(
                "driver=compiled is for JAX environments and plain CartPole-v1, "
                "without wrappers, subprocesses or obs=rendered"
            )
        if s.subprocesses and (
            self.found is None or ("emulator" in self.traits and atari.runs_on_threads(s))
        ):
            raise UsageError("subprocesses is for Gymnasium environments; this one steps in parallel already")
        beside = s.num_envs > 1 or s.seeds > 1 or (s.eval_period and not self.scored_in)
        if self.found and self.found.single_object and beside:
            raise UsageError(
                "the env function must make a new environment on each call: "
                "one object serves only num_envs=1 and one seed, without eval_period"
            )
        if s.eval_period and not self.scored_in and self.most_scored_at_once(s) == 1:
            with contextlib.closing(self.make_one(s)):
                try:
                    self.make_one(s).close()
                except Exception as error:
                    raise UsageError(
                        f"eval_period needs a second environment beside training's: {error!r}"
                    ) from error

    def pays_as_before(self, s: Settings, episode: Episode) -> bool:
        """A trained agent's episode reaches rewards that a random trial does not."""
        if self.found is None or self.found.unsaved:
            return True
        env = _make(self.source, self.wrappers, s, s.max_episode_steps, replaces_limit=True)
        with contextlib.closing(Player(env, self.spaces, Rules())) as player:
            player.replay(episode.seed, episode.actions)
        return player.score == episode.score


def open_task(s: Settings, own: Mapping[str, Any]) -> Task:
    """Makes the environment once, and tries it. Of `s`, only what describes the environment is read."""
    task = _open(s, own.get("env"), own.get("wrappers", []))
    if not s.eval_env:
        return task
    scored_in = _open(as_eval_env(s), own.get("eval_env"), task.wrappers)
    if not task.spaces.fits(scored_in.spaces) or task.spaces.masked != scored_in.spaces.masked:
        raise UsageError("eval_env must have the spaces of the training environment, and masks if that has")
    better = {"eval_env": scored_in.names["env"]} if "env" in scored_in.names else {}
    return dataclasses.replace(task, scored_in=scored_in, names={**task.names, **better})


def as_eval_env(s: Settings) -> Settings:
    return dataclasses.replace(s, **names.identify(s.eval_env), eval_env="", env_kwargs={})


def _open(s: Settings, thing: Any, wrappers: list[Any]) -> Task:
    if s.obs != "state" and s.env != _CARTPOLE:
        raise UsageError(f"obs={s.obs} exists only for {_CARTPOLE}")
    source, first = _source(s, thing)
    better, named = {}, frozenset[str]()
    if hasattr(source, "num_actions") and not callable(source):
        from dqn_jax.envs.jax_env import Dynamics

        dynamics, named = Dynamics.of(source), traits_of_jax_name(source.name)
        better = {"env": OWN + source.name} if thing is not None and not _is_named(thing) else {}
        if not wrappers:
            traits = named | _traits_of_spaces(dynamics.spaces)
            return Task(dynamics.spaces, traits, source, [], dynamics=dynamics, names=better)

    make = functools.partial(_make, source, wrappers, s, 0)
    found = probe(
        _wrapped(first, wrappers, s) if first else make(), make if wrappers or _is_users(source) else None
    )
    if thing is not None and not _is_named(thing) and not better:
        inner = found.layers[len(wrappers) :] or found.layers[-1:]
        better["env"] = OWN + "(".join(inner) + ")" * (len(inner) - 1)
    if wrappers:
        classes = (found.layers[: len(wrappers)] * len(wrappers))[: len(wrappers)][::-1]
        shown = [name_of(w) if _is_named(w) else name for w, name in zip(wrappers, classes, strict=True)]
        better["wrappers"] = OWN + ", ".join(shown)

    images = [part for part in found.spaces.parts if part.kind == "image"]
    frames = [
        part.size // (part.shape[part.height_axis] * part.shape[part.height_axis + 1]) for part in images
    ]
    holds = {
        "atari": found.is_atari or source is None,
        "emulator": source is None,
        "minatar": "minatar" in named,
        "stacked": found.is_atari and frames[0] not in (1, 3),
    }
    traits = _traits_of_spaces(found.spaces) | {trait for trait in holds if holds[trait]}
    task = Task(found.spaces, traits, source, wrappers, found, names=better)
    if s.env != _CARTPOLE:
        return task
    from dqn_jax.envs import cartpole

    twin = None if wrappers or s.env_kwargs or s.obs == "rendered" else cartpole.dynamics(s.obs)
    return dataclasses.replace(task, dynamics=twin, trace=cartpole.POLE)


def _traits_of_spaces(spaces: Spaces) -> frozenset[str]:
    holds = {"images": spaces.has_images, "symbols": all(part.kind == "discrete" for part in spaces.parts)}
    return frozenset(trait for trait in holds if holds[trait])


def _source(s: Settings, thing: Any) -> tuple[Any, gymnasium.Env | None]:
    """What environments are made from, and one that had to be made to find that out."""
    if thing is None:
        name = names.identify(s.env)["env"]
        if not name.startswith(("gymnax/", "pgx/")):
            # The spec, not the id: a worker process has not run the script that registered it.
            return None if name.startswith("ALE/") else gymnasium.spec(name.rpartition(":")[2]), None
    elif isinstance(thing, gymnasium.Env):
        return functools.partial(_copy_of, thing), None
    elif callable(thing):
        made = _called(thing, s)
        if isinstance(made, gymnasium.Env):
            return thing, made
        thing = made
    elif s.env_kwargs:
        raise UsageError("env_kwargs is for an id or a function, and this environment is already made")
    from dqn_jax.envs import jax_libraries

    return jax_libraries.from_name(name, s.env_kwargs) if thing is None else jax_libraries.as_jax_env(
        thing
    ), None


def _make(
    source: Any,
    wrappers: list[Any],
    s: Settings,
    max_steps: int,
    *,
    replaces_limit: bool = False,
    render_mode: str | None = None,
) -> gymnasium.Env:
    """Episodes last at most `max_steps`, if that is set: in place of a registered limit, or else within it."""
    extra: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    if source is None:
        return _wrapped(atari.AtariEnv(s, max_steps, render_mode), wrappers, s)
    if isinstance(source, gymnasium.envs.registration.EnvSpec):
        extra |= {"max_episode_steps": max_steps} if replaces_limit and max_steps else {}
        env = _called(functools.partial(gymnasium.make, source, disable_env_checker=True, **extra), s)
    elif callable(source):
        takes_mode = extra and "render_mode" in inspect.signature(source).parameters
        env = _called(functools.partial(source, **extra) if takes_mode else source, s)
        if render_mode:
            env.unwrapped.render_mode = render_mode
    else:
        from dqn_jax.envs.jax_env import AsGymnasium

        env = AsGymnasium(source)
    env = _wrapped(env, wrappers, s)
    return gymnasium.wrappers.TimeLimit(env, max_steps) if max_steps else env


def _called(make: Callable[..., Any], s: Settings) -> Any:
    try:
        return make(**copy.deepcopy(s.env_kwargs))
    except (gymnasium.error.Error, ImportError) as error:
        raise UsageError(f"cannot make {s.env}: {error}") from error
    except (TypeError, LookupError, ValueError, AssertionError) as error:
        if not s.env_kwargs:
            raise
        raise UsageError(f"{s.env} refused env_kwargs {s.env_kwargs}: {error}") from error


def _wrapped(env: gymnasium.Env, wrappers: list[Any], s: Settings) -> gymnasium.Env:
    if s.obs != "state":
        from dqn_jax.envs.cartpole import View  # only here, to keep JAX out of other environments' workers

        env = View(env, s.obs)
    for wrapper in wrappers:
        if not isinstance(env := wrapper(env), gymnasium.Env):
            raise UsageError(
                f"the wrapper {name_of(wrapper)} must return a gymnasium.Env, not {type(env).__name__}"
            )
    return env


def _copy_of(env: gymnasium.Env) -> gymnasium.Env:
    try:
        return copy.deepcopy(env)
    except (TypeError, RuntimeError) as error:
        raise UsageError(
            f"this environment cannot be copied ({error}): give a function that makes one"
        ) from error


def _is_users(source: Any) -> bool:
    return callable(source) or not str(getattr(source, "entry_point", "gymnasium.")).startswith("gymnasium.")


def _is_named(thing: Any) -> bool:
    return callable(thing) and name_of(thing) != "lambda"
