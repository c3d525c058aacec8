"""Environments that are pure JAX functions: one, a batch of them, and one behind Gymnasium's interface."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dqn_jax.envs.base import refuse_unusable
from dqn_jax.envs.spaces import Spaces, Step
from dqn_jax.envs.tracing import fingerprint
from dqn_jax.errors import UsageError
from dqn_jax.speed.per_device import changed_if
from dqn_jax.speed.process import configure_xla


@dataclasses.dataclass(frozen=True)
class JaxEnv:
    """One environment, as `reset(key) -> (state, obs)` and `step(state, action, key)`.

    `step` returns (state, obs, reward, terminated, truncated), and does not reset by itself.
    """

    reset: Callable[[Array], tuple[Any, Any]]
    step: Callable[[Any, Array, Array], tuple[Any, Any, Any, Any, Any]]
    num_actions: int
    max_steps: int = 0  # a time limit, if `step` has none
    observation_space: Any = None  # Gymnasium's; by default unbounded boxes of what `reset` returns
    action_mask: Callable[[Any], Array] | None = None  # of a state
    name: str = "JaxEnv"


class Worlds(NamedTuple):
    """The state of a batch."""

    states: Any
    time: Any  # [envs], steps since the episode's start
    last: Any  # [envs]
    keys: Any  # [envs, 2]: the words of a key. The second counts the steps, so no key need be split.


@dataclasses.dataclass(frozen=True)
class Dynamics:
    """A JaxEnv as compiled code sees it: equal to any other that computes the same."""

    env: JaxEnv = dataclasses.field(compare=False)
    fingerprint: str
    spaces: Spaces
    max_steps: int
    trace: Callable[[Any], Any] | None = None

    @classmethod
    def of(cls, env: JaxEnv, trace: Any = None) -> Dynamics:
        def once(key: Array) -> Any:
            state, obs = _returned(env.reset(key), "reset", "state, obs")
            stepped = env.step(state, jnp.int32(0) + jax.random.key_data(key)[0].astype(jnp.int32), key)
            after, *shown = _returned(stepped, "step", "state, obs, reward, terminated, truncated")
            return (state, obs), (after, shown[0]), shown[1:], env.action_mask and env.action_mask(after)

        configure_xla()
        try:
            key = jax.eval_shape(_as_key, np.zeros(2, np.uint32))
            start, after, numbers, mask = jax.eval_shape(once, key)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise UsageError(
                f"{env.name} cannot be traced by JAX: {str(error).splitlines()[0]} "
                "Use jax.numpy and jnp.where in place of NumPy and `if`, or write it as a gymnasium.Env"
            ) from error
        if jax.tree.map(np.shape, start) != jax.tree.map(np.shape, after) or any(
            x.size != 1 for x in numbers
        ):
            raise UsageError(
                f"{env.name}: `step` must keep the shapes of the state and observation that `reset` gave, "
                "and give one number each for reward, terminated and truncated"
            )
        spaces = Spaces.from_gymnasium(*_gymnasium_spaces(env, start[1]))
        if env.action_mask:
            spaces = dataclasses.replace(spaces, masked=True, mask_source="method")
        _refuse_misdeclared(env, spaces, start[1], mask)
        if (traced := fingerprint(once, key)) != fingerprint(once, key):
            raise UsageError(
                f"{env.name} is not pure: it traces differently each time. Draw random numbers from `key`"
            )
        return cls(env, f"{traced}{env.max_steps}", spaces, env.max_steps, trace)

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, keys: Array) -> Worlds:
        """Worlds whose episodes have just ended, so that the first `advance` begins new ones."""
        states = jax.vmap(self.env.reset)(_as_key(keys))[0]
        worlds = Worlds(states, jnp.zeros(len(keys), jnp.int32), jnp.ones(len(keys), bool), keys)
        kinds = jax.eval_shape(self.advance, worlds, worlds.time)[0]  # `step` may widen a type
        return jax.tree.map(_as_kind, worlds, kinds)

    @functools.partial(jax.jit, static_argnums=0)
    def advance(self, worlds: Worlds, actions: Array) -> tuple[Worlds, Step, Any]:
        """Steps each world, or begins an episode where one has ended. Also returns the traces."""

        keys, first = _as_key(worlds.keys), worlds.last
        states, obs, *outcome = jax.vmap(self.env.step)(worlds.states, actions, keys)

        def begin(stepped: Any) -> Any:
            return jax.vmap(
                lambda now, key, old: jax.tree.map(
                    functools.partial(jnp.where, now), self.env.reset(key), old
                )
            )(first, keys, stepped)

        stepped = jax.tree.map(_as_kind, (states, obs), jax.eval_shape(begin, (states, obs)))
        states, obs = changed_if(first.any(), begin, stepped)  # most steps need no reset
        reward, terminated, truncated = (jnp.where(first, 0, x.reshape(-1)) for x in outcome)
        time, terminated = jnp.where(first, 0, worlds.time + 1), terminated != 0
        last = terminated | (truncated != 0) | (time >= (self.max_steps or 2**31 - 1))
        parts = tuple(jnp.asarray(part.within(obs), part.dtype) for part in self.spaces.parts)
        step = Step(
            parts, reward.astype(jnp.float32), first, last, terminated, jax.vmap(self._mask)(states, obs)
        )
        traces = self.trace and jax.vmap(self.trace)(states)
        return Worlds(states, time, last, worlds.keys + np.uint32([0, 1])), step, traces

    def _mask(self, state: Any, obs: Any) -> Array | None:
        if not self.spaces.masked:
            return None
        mask = jnp.asarray(self.env.action_mask(state) if self.env.action_mask else obs["action_mask"], bool)
        return mask | ~mask.any()


class JaxEnvs:
    """A batch that steps when it is received from, in a compiled loop or from Python."""

    def __init__(self, dynamics: Dynamics, worlds: Worlds, actions: Any) -> None:
        self.dynamics, self.worlds, self.actions, self.traces = dynamics, worlds, actions, None

    @classmethod
    def new(cls, dynamics: Dynamics, num_envs: int, stream: tuple[int, ...]) -> JaxEnvs:
        keys = np.random.default_rng(stream).integers(2**32, size=(num_envs, 2), dtype=np.uint32)
        return cls(dynamics, dynamics.start(keys), np.zeros(num_envs, np.int32))

    def send(self, actions: Any) -> None:
        self.actions = actions

    def receive(self) -> Step:
        worlds, step, self.traces = self.dynamics.advance(self.worlds, self.actions)
        if not isinstance(step.last, jax.core.Tracer):
            refuse_unusable(step := jax.tree.map(np.asarray, step), self.dynamics.spaces)
        self.worlds = worlds
        return step

    def history(self) -> dict[str, np.ndarray]:
        leaves = [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(self.worlds)]
        return {str(index): np.asarray(leaf) for index, leaf in enumerate(leaves)}

    def restore(self, history: dict[str, np.ndarray], expected: Step) -> np.ndarray:
        like, structure = jax.tree.flatten(self.worlds)
        leaves = [
            jax.random.wrap_key_data(jnp.asarray(history[str(index)]), impl=jax.random.key_impl(leaf))
            if _is_key(leaf)
            else jnp.asarray(history[str(index)])
            for index, leaf in enumerate(like)
        ]
        self.worlds = jax.tree.unflatten(structure, leaves)
        return np.zeros_like(expected.last)

    def close(self) -> None:
        """There is nothing to release."""


class AsGymnasium(gymnasium.Env):
    """A JaxEnv for `make_env` and for wrappers."""

    def __init__(self, env: JaxEnv) -> None:
        self.env, self.start, self.move = env, jax.jit(env.reset), jax.jit(env.step)
        obs = jax.eval_shape(self.start, jax.random.key(0))[1]
        self.observation_space, self.action_space = _gymnasium_spaces(env, obs)
        if env.action_mask:
            self.action_masks = lambda: np.asarray(env.action_mask(self.state))  # type: ignore[misc]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        (self.state, obs), self.time = self.start(self._key()), 0
        return jax.device_get(obs), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.state, *shown = self.move(self.state, np.int32(action), self._key())
        (obs, reward, terminated, truncated), self.time = jax.device_get(shown), self.time + 1
        return (
            obs,
            float(reward.item()),
            bool(terminated),
            bool(truncated) or self.time == self.env.max_steps,
            {},
        )

    def _key(self) -> Array:
        return _as_key(self.np_random.integers(2**32, size=2, dtype=np.uint32))


def _returned(result: Any, method: str, wanted: str) -> Any:
    if not isinstance(result, tuple) or len(result) != wanted.count(",") + 1:
        raise UsageError(f"a JaxEnv's `{method}` must return ({wanted})")
    return result


def _refuse_misdeclared(env: JaxEnv, spaces: Spaces, obs: Any, mask: Any) -> None:
    for part in spaces.parts:
        given = part.within(obs)
        if given.shape != part.shape or (
            part.dtype != "float32" and jnp.issubdtype(given.dtype, jnp.floating)
        ):
            raise UsageError(
                f"{env.name}: {part.title} is {given.dtype} of shape {given.shape}, "
                f"and its space is {part.dtype} of shape {part.shape}"
            )
    if spaces.masked and (obs["action_mask"] if mask is None else mask).shape != (env.num_actions,):
        raise UsageError(f"{env.name}: the action mask must have shape ({env.num_actions},)")


def _gymnasium_spaces(env: JaxEnv, obs: Any) -> tuple[Any, Any]:
    def space_of(example: Any) -> Any:
        if isinstance(example, dict):
            return gymnasium.spaces.Dict({key: space_of(value) for key, value in example.items()})
        if isinstance(example, tuple | list):
            return gymnasium.spaces.Tuple([space_of(value) for value in example])
        if example.dtype in (np.bool_, np.uint8):
            return gymnasium.spaces.Box(0, 1 if example.dtype == np.bool_ else 255, example.shape, np.uint8)
        return gymnasium.spaces.Box(-np.inf, np.inf, example.shape)

    declared = env.observation_space
    return space_of(obs) if declared is None else declared, gymnasium.spaces.Discrete(env.num_actions)


def _as_key(words: Any) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _as_kind(array: Array, kind: Any) -> Array:
    return array if _is_key(array) else array.astype(kind.dtype)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
