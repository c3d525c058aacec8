"""The host driver: any environment, stepped from Python, against the NumPy replay."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from dqn_jax.acting import Carry
from dqn_jax.config import Settings
from dqn_jax.envs.base import TRAIN
from dqn_jax.envs.factory import make_many
from dqn_jax.errors import TrainingError
from dqn_jax.learner import LearnerState, update
from dqn_jax.replay import Batch, Ring
from dqn_jax.spaces import Spaces, Step
from dqn_jax.training.driver import Driver, Plan, Played

_BYTES_PER_DISPATCH = 64e6  # of sampled observations; bounds the memory that a burst of updates takes


class HostDriver(Driver):
    def __init__(self, s: Settings, spaces: Spaces, own: Mapping[str, Any]) -> None:
        super().__init__(s, spaces, own)
        self.envs = make_many(s, spaces, own, s.num_envs, (s.seed, TRAIN))
        batch_bytes = 2 * s.batch_size * s.frame_stack * sum(part[0].nbytes for part in self.step.obs)
        self.most_updates = max(int(_BYTES_PER_DISPATCH / batch_bytes), 1)

    def advance(self, steps: int) -> Played:
        plan, num_envs = self.plan, self.settings.num_envs
        play, learn = _operations(plan, self.ring_on_device)
        seen, losses, pole = [], [np.zeros(0, np.float32)], []
        for uniform in self.draw_uniform(steps // num_envs):
            self.ring, self.carry, actions = play(
                self.state.variables, self.state.noise_key, self.ring, self.carry, self.step, uniform
            )
            self.envs.send(np.asarray(actions))  # the environments step while the updates below run

            due = plan.updates_due(self.steps + num_envs) - plan.updates_due(self.steps)
            for done in range(0, due, self.most_updates):
                batches = (min(due - done, self.most_updates),)
                bits = plan.replay.random_bits(self.sample_rng, self.settings.batch_size, batches)
                self.state, self.ring, loss = learn(self.state, self.ring, bits)
                losses.append(loss)

            self.step, self.steps = self.envs.receive(), self.steps + num_envs
            self._refuse_non_finite(self.step)
            seen.append((self.step.reward, self.step.first, self.step.last))
            if self.settings.is_cartpole:
                pole.append(self.envs.pole(0))  # type: ignore[attr-defined]
        reward, first, last = map(np.array, zip(*seen, strict=True))
        return Played(
            reward, first, last, np.concatenate(jax.device_get(losses)), np.array(pole) if pole else None
        )

    def start_envs(self) -> None:
        self.step = self.envs.reset()
        self._refuse_non_finite(self.step)

    def env_arrays(self) -> dict[str, Any]:
        return self.envs.history()

    def restore_envs(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        return self.envs.restore(arrays, self.step)

    def close(self) -> None:
        self.envs.close()

    def _refuse_non_finite(self, step: Step) -> None:
        for index, array in enumerate((step.reward, *step.obs)):
            if array.dtype == np.float32 and not np.isfinite(array).all():
                what = self.spaces.parts[index - 1].title if index else "reward"
                raise TrainingError(f"the environment gave a NaN or infinite {what} at step {self.steps:,}")


@functools.cache
def _operations(plan: Plan, ring_on_device: bool) -> tuple[Any, Any]:
    """(play, learn). They close over the plan, since hashing it costs a quarter of a small step."""
    explore = jax.jit(plan.explore)

    def play(variables: Any, noise_key: Any, ring: Ring, carry: Carry, step: Step, uniform: Any) -> Any:
        steps = ring.written * plan.replay.num_envs
        next_carry, actions = explore(variables, noise_key, carry, step, steps, uniform)
        return plan.replay.add(ring, step, actions, carry.memory), next_carry, actions

    def once(state: LearnerState, batch: Batch) -> tuple[LearnerState, Any]:
        state, *results = update(plan.learner, state, batch)
        return state, results

    # Several updates in one dispatch, which costs as much as a small update does.
    update_on_each = jax.jit(lambda state, batches: jax.lax.scan(once, state, batches), donate_argnums=0)

    def learn(state: LearnerState, ring: Ring, bits: Any) -> tuple[LearnerState, Ring, Any]:
        batches, slots = plan.replay.sample(ring, bits)
        state, (losses, errors) = update_on_each(state, batches)
        return state, plan.replay.reprioritize(ring, slots, batches, errors), losses

    if ring_on_device:
        return jax.jit(play, donate_argnums=2), jax.jit(learn, donate_argnums=(0, 1))
    return play, learn
