"""CartPole-v1 as pure JAX functions, the views of it that an agent may get, and its pole's trace."""

import functools
import threading
from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from jax import Array

from dqn_jax.envs.base import Trace
from dqn_jax.envs.jax_env import Dynamics, JaxEnv
from dqn_jax.errors import UsageError
from dqn_jax.speed import hashing

GRAVITY, CART_MASS, POLE_MASS, HALF_POLE, FORCE, SECONDS_PER_STEP = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
MAX_POSITION, MAX_ANGLE, MAX_STEPS = 2.4, np.radians(12), 500
HEIGHT, WIDTH = 16, 24
_SCREEN_STEPS = np.array(
    [0.008, 0.004]
)  # move the cart by one pixel of Gymnasium's, and the pole's tip by half
_SCREEN_ROWS, _SHRINK = slice(160, 320), 10  # the other rows are always blank
_PAINTER, _PAINTING = CartPoleEnv(render_mode="rgb_array"), threading.Lock()
POLE = Trace(
    "pole", ("position", "angle"), lambda env: env.unwrapped.state[::2], lambda physics: physics[::2]
)


@functools.cache
def dynamics(obs: str) -> Dynamics:
    """The state is position, velocity, angle and angular velocity."""

    def reset(key: Array) -> tuple[Array, Array]:
        physics = 0.1 * hashing.uniform(key, 4) - 0.05
        return physics, view(physics, obs)

    def step(physics: Array, action: Array, key: Array) -> Any:
        physics = move(physics, action)
        fallen = (jnp.abs(physics[0]) > MAX_POSITION) | (jnp.abs(physics[2]) > MAX_ANGLE)
        return physics, view(physics, obs), 1.0, fallen, False

    return Dynamics.of(JaxEnv(reset, step, 2, MAX_STEPS, name="CartPole-v1"), POLE.of_state)


def move(physics: Array, action: Array) -> Array:
    """One Euler step of the equations of Barto, Sutton and Anderson (1983), without friction."""
    _, velocity, angle, spin = jnp.unstack(physics, axis=-1)
    sin, cos, mass = jnp.sin(angle), jnp.cos(angle), CART_MASS + POLE_MASS
    push = (jnp.where(action == 1, FORCE, -FORCE) + POLE_MASS * HALF_POLE * spin**2 * sin) / mass
    angular = (GRAVITY * sin - cos * push) / (HALF_POLE * (4 / 3 - POLE_MASS * cos**2 / mass))
    linear = push - POLE_MASS * HALF_POLE * angular * cos / mass
    return physics + SECONDS_PER_STEP * jnp.stack([velocity, linear, spin, angular], axis=-1)


def view(physics: Any, obs: str) -> Any:
    """What the agent sees of physics [..., 4], in NumPy or JAX."""
    if obs == "rendered":
        return _screenshot(*np.rint(physics[::2] / _SCREEN_STEPS).astype(int).tolist())
    return render(physics) if obs == "pixels" else physics[..., ::2] if obs == "positions" else physics


def render(physics: Any) -> Any:
    """An anti-aliased uint8 picture [..., 16, 24] from a camera that follows the cart.

    The pole stands on the cart. Below them a bar grows from the track's centre to the cart's place on it.
    A pixel's brightness is the share of it that a shape covers, so movements far below a pixel show.
    """
    xp = physics.__array_namespace__()
    position, angle = physics[..., 0, None, None], physics[..., 2, None, None]
    right = np.arange(WIDTH, dtype=np.float32) + 0.5 - WIDTH / 2
    up = (HEIGHT - 3.5 - np.arange(HEIGHT, dtype=np.float32))[:, None]  # from the top of the cart

    def covered(at: Any, low: Any, high: Any) -> Any:
        return xp.maximum(xp.minimum(at + 0.5, high) - xp.maximum(at - 0.5, low), 0)

    sin, cos = xp.sin(angle), xp.cos(angle)
    pole = covered(right * cos - up * sin, -1, 1) * covered(right * sin + up * cos, 0, HEIGHT - 3)
    cart = covered(right, -4, 4) * covered(up, -1, 0)
    reach = position * (WIDTH / 2 / MAX_POSITION)
    bar = covered(right, xp.minimum(reach, 0), xp.maximum(reach, 0)) * covered(up, -3, -1)
    return xp.round(255 * xp.maximum(pole, 0.5 * cart + bar)).astype(np.uint8)


@functools.cache  # drawing takes fifty times as long as a step, and there are some 70,000 pictures
def _screenshot(position: int, angle: int) -> np.ndarray:
    """Gymnasium's own picture, in grey and shrunk to [16, 60]."""
    with _PAINTING:
        _PAINTER.state = np.array([position, 0, angle, 0]) * _SCREEN_STEPS.repeat(2)
        try:
            screen: Any = _PAINTER.render()
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError("obs=rendered needs the `studies` extra: pip install pygame-ce") from error
    grey = screen[_SCREEN_ROWS] @ np.float32([0.299, 0.587, 0.114])
    return grey.reshape(len(grey) // _SHRINK, _SHRINK, -1, _SHRINK).mean((1, 3)).round().astype(np.uint8)


class View(gymnasium.ObservationWrapper):
    """Gymnasium's own CartPole, seen as `positions`, `pixels` or `rendered`."""

    def __init__(self, env: gymnasium.Env, obs: str) -> None:
        super().__init__(env)
        self.kind = obs
        whole: Any = env.observation_space
        self.observation_space = gymnasium.spaces.Box(whole.low[::2], whole.high[::2])
        if obs != "positions":
            self.observation_space = gymnasium.spaces.Box(0, 255, view(np.zeros(4), obs).shape, np.uint8)

    def observation(self, observation: Any) -> Any:
        return view(observation, self.kind).copy()
