"""gymnax's and pgx's environments, and those written in their styles, as a JaxEnv. Neither is a dependency."""

import dataclasses
import importlib
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from dqn_jax.envs.jax_env import JaxEnv
from dqn_jax.errors import UsageError, choose
from dqn_jax.speed.process import configure_xla


def from_name(name: str, keywords: dict[str, Any]) -> JaxEnv:
    """The environment `gymnax/ID` or `pgx/ID`."""
    library, _, name = name.partition("/")
    try:
        return as_jax_env(_library(library).make(name, **keywords))
    except TypeError as error:
        raise UsageError(f"{library}/{name} refused env_kwargs {keywords}: {error}") from error


def canonical_name(library: str, typed: str) -> str:
    module = _library(library)
    names = module.available_envs() if library == "pgx" else module.registered_envs
    return f"{library}/{choose(f'{library} environment', typed, names)}"


def as_jax_env(thing: Any) -> JaxEnv:
    """From a JaxEnv, a pgx environment, a gymnax one, or the (environment, params) that gymnax makes."""
    env, params = thing if isinstance(thing, tuple) and len(thing) == 2 else (thing, None)
    if isinstance(env, JaxEnv):
        return env
    if hasattr(env, "init") and hasattr(env, "num_players"):
        return _from_pgx(env)
    if callable(getattr(env, "action_space", None)) or hasattr(env, "default_params"):
        return _from_gymnax(env, getattr(env, "default_params", None) if params is None else params)
    raise UsageError(
        "an environment must be an id, a gymnasium.Env, a dqn_jax.JaxEnv, one in gymnax's or pgx's style, "
        f"or a function that makes one; not {type(thing).__name__}"
    )


def _library(name: str) -> Any:
    configure_xla()  # importing one may start JAX
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"{name}/ environments need that package (pip install {name}): {error}") from error


def _from_pgx(env: Any) -> JaxEnv:
    if env.num_players != 1:
        raise UsageError(f"{env.id} has {env.num_players} players, and Q-learning here is for one")

    def reset(key: Any) -> Any:
        state = env.init(key)
        return state, state.observation

    def step(state: Any, action: Any, key: Any) -> Any:
        state = env.step(state, action, key)
        return state, state.observation, state.rewards[0], state.terminated, state.truncated

    mask = (
        None if env.id.startswith("minatar") else lambda state: state.legal_action_mask
    )  # there all are legal
    return JaxEnv(reset, step, env.num_actions, action_mask=mask, name=f"pgx/{env.id}")


def _from_gymnax(env: Any, params: Any) -> JaxEnv:
    name = getattr(env, "name", None) or type(env).__name__
    actions = env.action_space(params) if hasattr(env, "action_space") else None
    if not hasattr(actions, "n") and (actions is not None or not hasattr(env, "num_actions")):
        raise UsageError(
            f"Q-learning needs Discrete actions, and those of {name} are {type(actions).__name__}"
        )

    def reset(key: Any) -> Any:
        return env.reset(key, params)[::-1]

    # gymnax's own `step` hides an episode's final observation behind a reset. Its `step_env` does not.
    bare = hasattr(type(env), "step_env") and type(env).step.__module__.startswith("gymnax.environments")
    step = (_bare_step if bare else _whole_step)(env, params)
    found = JaxEnv(reset, step, int(env.num_actions if actions is None else actions.n), name=name)
    declared = env.observation_space(params) if hasattr(env, "observation_space") else None
    return dataclasses.replace(found, observation_space=_declared_space(declared, reset))


def _bare_step(env: Any, params: Any) -> Any:
    def step(state: Any, action: Any, key: Any) -> Any:
        obs, state, reward, done, _ = env.step_env(key, state, action, params)
        if hasattr(env, "is_truncated"):  # gymnax 1: `done` leaves out the time limit
            return state, obs, reward, done, env.is_truncated(state, params)
        if not (hasattr(state, "time") and hasattr(params, "max_steps_in_episode")):
            return state, obs, reward, done, False
        out_of_time = state.time >= params.max_steps_in_episode
        unlimited = params.replace(max_steps_in_episode=2**30)
        try:
            ended_anyway = env.is_terminal(state, unlimited)
        except NotImplementedError:
            ended_anyway = False
        return state, obs, reward, done & jnp.where(out_of_time, ended_anyway, True), done

    return step


def _whole_step(env: Any, params: Any) -> Any:
    def step(state: Any, action: Any, key: Any) -> Any:
        obs, state, reward, *ends, info = env.step(key, state, action, params)
        if len(ends) == 1:  # it shows neither why an episode ended nor where, so nothing follows
            return state, obs, reward, ends[0], False
        final = jax.tree.map(jnp.reshape, info.get("final_observation", obs), jax.tree.map(jnp.shape, obs))
        ended = jnp.logical_or(*ends)
        return state, jax.tree.map(lambda a, b: jnp.where(ended, a, b), final, obs), reward, *ends

    return step


def _declared_space(space: Any, reset: Any) -> Any:
    """gymnax's space as Gymnasium's, where it tells an image or a discrete value from a vector."""
    shape = tuple(getattr(space, "shape", ()))
    if not hasattr(space, "n") and not (len(shape) > 1 and hasattr(space, "low")):
        return None
    obs = jax.eval_shape(reset, jax.random.key(0))[1]
    if getattr(obs, "shape", None) != shape or obs.dtype in (np.bool_, np.uint8):
        return None
    if hasattr(space, "n"):
        return gymnasium.spaces.Discrete(int(space.n))
    return gymnasium.spaces.Box(np.full(shape, space.low, np.float32), np.full(shape, space.high, np.float32))
