"""Choosing actions: the one policy step behind training, evaluation, loaded policies and export."""

import dataclasses
import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dqn_jax.envs.spaces import Step
from dqn_jax.heads import Head, Scalar
from dqn_jax.networks import QNetwork
from dqn_jax.targets import allowed_only


class Carry(NamedTuple):
    """What a policy holds from one step to the next. All zeros stand for an episode's start."""

    frames: Any  # the previous frame_stack - 1 observations [envs, frame_stack - 1, ...], or None
    memory: Any  # the network's memory [envs, ...], or None
    filled: Any = None  # [envs]: how many of those frames are of this episode


class RewardScale(NamedTuple):
    """The unit in which a network values states, and the measurements that it comes from."""

    unit: Any = 1.0
    count: Any = 0.0  # of rewards other than 0
    mean: Any = 0.0  # of their sizes
    largest: Any = 0.0


@dataclasses.dataclass(frozen=True, eq=False)  # compiled code is looked up by identity, which is instant
class Actor:
    """A network, the meaning of its output, and how many observations it sees at once."""

    network: QNetwork
    head: Head = Scalar()  # noqa: RUF009 (it is frozen)
    frame_stack: int = 1
    normalize_rewards: bool = False

    @functools.partial(jax.jit, static_argnums=0)
    def init(self, key: Array, step: Step) -> Any:
        """New Flax variables for observations shaped like this step's."""
        variables: Any = self.network.init(key, None, self._blank_stack(step.obs), step.first[None])
        if self.normalize_rewards:
            scale = RewardScale(*map(jnp.float32, RewardScale()))
            variables = variables | {"scaling": variables.get("scaling", {}) | {"rewards": scale}}
        return variables

    def unit(self, variables: Any) -> ArrayLike:
        """What one unit of the network's values is worth in rewards."""
        return variables["scaling"]["rewards"].unit if self.normalize_rewards else 1.0

    def blank_carry(self, variables: Any, step: Step) -> Carry:
        """The carry before any observation, for as many environments as `step` has."""
        carry = Carry(None, None)
        if self.frame_stack > 1:
            frames = jax.tree.map(lambda stack: stack[0, :, 1:].copy(), self._blank_stack(step.obs))
            carry = Carry(frames, None, np.zeros(len(step.first), np.int32))
        if self.network.has_memory:
            shapes = jax.eval_shape(self.step, variables, carry, step.obs, step.first)[0].memory
            carry = carry._replace(memory=jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
        return carry

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, variables: Any, carry: Carry, obs: Any, first: Array, key: Array | None = None) -> Any:
        """Sees one observation per environment. Returns the next carry and Q-values [envs, actions]."""

        def push(frames: Array, frame: Array) -> Array:
            earlier = jnp.where(first.reshape(-1, *[1] * frame.ndim), 0, frames)
            return jnp.concatenate([earlier, frame[:, None]], axis=1)

        stack, frames, filled, padding = jax.tree.map(lambda x: x[:, None], obs), None, None, None
        if self.frame_stack > 1:
            stack, filled = jax.tree.map(push, carry.frames, obs), jnp.where(first, 0, carry.filled)
            padding = np.arange(self.frame_stack)[::-1] > filled[:, None]
            frames, filled = (
                jax.tree.map(lambda x: x[:, 1:], stack),
                jnp.minimum(filled + 1, self.frame_stack),
            )
        stack, first, padding = jax.tree.map(lambda x: x[None], (stack, first, padding))
        memory, output = self.unroll(variables, carry.memory, stack, first, key, padding)
        return Carry(frames, memory, filled), self.head.q(output[0]) * self.unit(variables)

    def unroll(
        self, variables: Any, memory: Any, obs: Any, first: Array, key: Any, padding: Any = None
    ) -> Any:
        """The network on [T, B] stacked observations. Noisy layers draw their noise from `key`, if any."""
        rngs = None if key is None else {"noise": key}
        return self.network.apply(variables, memory, obs, first, padding=padding, rngs=rngs)

    def _blank_stack(self, obs: Any) -> Any:
        return jax.tree.map(lambda x: np.zeros((1, len(x), self.frame_stack, *x.shape[1:]), x.dtype), obs)


@jax.jit
def epsilon_greedy(q: Array, epsilon: ArrayLike, uniform: Array, mask: Array | None = None) -> Array:
    """With chance epsilon any allowed action, else the best. `uniform` [envs, 2] is random in [0, 1)."""
    chex.assert_shape(uniform, (len(q), 2))
    if mask is None:
        random = jnp.minimum((uniform[:, 1] * q.shape[-1]).astype(jnp.int32), q.shape[-1] - 1)
    else:
        random = draw(mask.astype(jnp.float32), uniform[:, 1])
    return jnp.where(uniform[:, 0] < epsilon, random, allowed_only(q, mask).argmax(-1))


@jax.jit
def draw(weights: Array, uniform: Array) -> Array:
    """Actions in proportion to `weights` [envs, actions], from `uniform` [envs] in [0, 1)."""
    running = weights.cumsum(-1)
    passed = running > uniform[:, None] * running[:, -1:]
    return jnp.where(weights > 0, 1 + passed, 0).argmax(-1)  # never one of weight 0, whatever the rounding


@functools.partial(jax.jit, static_argnums=0)
def act(
    actor: Actor,
    variables: Any,
    carry: Carry,
    step: Step,
    epsilon: ArrayLike,
    uniform: Array,
    key: Array | None = None,
) -> tuple[Carry, Array, Array]:
    """One epsilon-greedy step in every environment: the next carry, the actions and the Q-values."""
    carry, q = actor.step(variables, carry, step.obs, step.first, key)
    return carry, epsilon_greedy(q, epsilon, uniform, step.mask), q
