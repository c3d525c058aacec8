"""The compiled driver: acting, the JAX CartPole, the replay and learning in one XLA loop."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dqn_jax.acting import Carry
from dqn_jax.config import Settings
from dqn_jax.envs import cartpole
from dqn_jax.learner import LearnerState, update
from dqn_jax.replay import Ring
from dqn_jax.spaces import Spaces, Step
from dqn_jax.training.driver import Driver, Plan, Played

_STEPS_PER_CALL = 4096
_MOST_BITS = 2**22  # of sampling randomness in one call
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has them


class World(NamedTuple):
    state: LearnerState
    ring: Ring
    carry: Carry
    step: Step
    poles: cartpole.CartPoles


class CompiledDriver(Driver):
    def __init__(self, s: Settings, spaces: Spaces, own: Mapping[str, Any]) -> None:
        super().__init__(s, spaces, own)
        self.poles = cartpole.CartPoles(np.zeros((s.num_envs, 4), np.float32), np.zeros(s.num_envs, np.int32))
        steps = min(_STEPS_PER_CALL, _MOST_BITS * s.update_period // s.batch_size)
        self.most_turns = max(steps // s.num_envs, 1)
        self.most_updates = self.most_turns * s.num_envs // s.update_period + 2 * s.update_burst

    def advance(self, steps: int) -> Played:
        s, plan = self.settings, self.plan
        turns = min(steps // s.num_envs, self.most_turns)
        updates = plan.updates_due(self.steps + turns * s.num_envs) - plan.updates_due(self.steps)
        # Random numbers are drawn here in bulk, and padded so that every call has the same shapes.
        uniform = _padded(self.draw_uniform(turns, extra=4), self.most_turns)
        bits = _padded(plan.replay.random_bits(self.sample_rng, s.batch_size, (updates,)), self.most_updates)
        world = World(self.state, self.ring, self.carry, self.step, self.poles)
        world, (seen, pole, losses) = _run(plan, s.obs, world, np.int32(turns), uniform, bits)
        self.state, self.ring, self.carry, self.step, self.poles = world
        self.steps += turns * s.num_envs
        reward, first, last = np.asarray(seen)[:turns].swapaxes(0, 1)
        return Played(reward, first > 0, last > 0, np.asarray(losses)[:updates], np.asarray(pole)[:turns])

    def start_envs(self) -> None:
        uniform = self.explore_rng.random((self.settings.num_envs, 4), np.float32)
        self.poles, self.step = _begin(
            self.poles, self.step.first, self.poles.time, uniform, self.settings.obs
        )

    def env_arrays(self) -> dict[str, Any]:
        return self.poles._asdict()

    def restore_envs(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        self.poles = cartpole.CartPoles(**arrays)
        return np.zeros(self.settings.num_envs, bool)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2, compiler_options=_WIDE_VECTORS)
def _run(plan: Plan, obs: str, world: World, turns: Any, uniform: Any, bits: Any) -> tuple[World, Any]:
    replay, num_envs, updates_before = plan.replay, plan.replay.num_envs, world.state.updates

    def learn(_: Any, learning: Any) -> Any:
        state, ring, losses = learning
        index = state.updates - updates_before
        batch, slots = replay.sample(ring, bits[index])
        state, loss, errors = update(plan.learner, state, batch)
        return state, replay.reprioritize(ring, slots, batch, errors), losses.at[index].set(loss)

    def turn(time: Any, playing: Any) -> Any:
        (state, ring, carry, step, poles), (seen, pole, losses) = playing
        steps, random = ring.written * num_envs, uniform[time]
        next_carry, actions = plan.explore(
            state.variables, state.noise_key, carry, step, steps, random[:, :2]
        )
        ring = replay.add(ring, step, actions, carry.memory)
        due = plan.updates_due(steps + num_envs)
        state, ring, losses = jax.lax.fori_loop(state.updates, due, learn, (state, ring, losses))
        poles, step = cartpole.advance(poles, step.last, actions, random[:, 2:], obs)
        seen = seen.at[time].set(jnp.stack([step.reward, step.first, step.last]))
        return World(state, ring, next_carry, step, poles), (
            seen,
            pole.at[time].set(poles.physics[0, ::2]),
            losses,
        )

    logs = jnp.zeros((len(uniform), 3, num_envs)), jnp.zeros((len(uniform), 2)), jnp.zeros(len(bits))
    return jax.lax.fori_loop(0, turns, turn, (world, logs))


_begin = jax.jit(cartpole.advance, static_argnums=4)


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    padded = np.zeros((length, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
