"""The replay's interface: its shape, and how steps are added and windows drawn."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from dqn_jax.envs.spaces import Step
from dqn_jax.replay import priorities
from dqn_jax.replay.ring import Ring, put
from dqn_jax.replay.windows import Batch, oldest_start, read_windows

_LEAST_ERROR = 1e-6  # keeps a transition that is predicted exactly in the draw


@dataclasses.dataclass(frozen=True)
class Replay:
    """Describes a replay. The data lives in the Ring that `empty` makes and the other methods take."""

    capacity: int  # steps, summed over environments
    num_envs: int = 1
    n_step: int = 1
    frame_stack: int = 1
    sequence_length: int | None = None  # for networks with memory
    priority_exponent: float | None = None  # None keeps no priorities
    recency: int = 1  # above 1, a draw without priorities favours new steps
    with_values: bool = False  # keep each row's max Q
    with_next: bool = True  # read the observations that transitions lead to
    time_limit_terminal: bool = False  # store every episode's end as the task's

    @property
    def stride(self) -> int:
        """Rows between the places where a window may start."""
        return self.sequence_length or 1

    @property
    def slots(self) -> int:
        """Such places in each environment's column."""
        return -(-(self.capacity // self.num_envs) // self.stride)

    def empty(self, step: Step, memory: Any = (), zeros: Any = np.zeros) -> Ring:
        """A ring for steps and memories shaped like these. With `zeros=jnp.zeros` it is on the device."""

        def rows_of(example: Any, rows: int = self.slots * self.stride + 1) -> Any:
            return zeros((rows, *example.shape), example.dtype)

        uniform = self.priority_exponent is None
        return Ring(
            written=zeros((), np.int32),
            step=jax.tree.map(rows_of, step),
            action=rows_of(np.zeros(self.num_envs, np.int32)),
            memory=jax.tree.map(lambda example: rows_of(example, self.slots), memory),
            priorities=None if uniform else priorities.empty_tree(self.slots * self.num_envs, zeros),
            value=rows_of(np.zeros(self.num_envs, np.float32)) if self.with_values else None,
        )

    def add(self, ring: Ring, step: Step, action: Any, memory: Any = (), value: Any = None) -> Ring:
        """Stores a step, the action then taken, the memory held before seeing the step, and its max Q."""
        xp, row = ring.xp, ring.written % ring.rows
        action = xp.asarray(action)
        if self.time_limit_terminal:
            step = step._replace(terminated=step.terminated | step.last)

        def keep_at_starts(field: Any, value: Any) -> Any:
            slot = row // self.stride
            return put(field, slot, xp.where(row % self.stride == 0, value, field[slot]))

        tree = ring.priorities
        if tree is not None:  # the previous row's transition is now complete
            leaves = (ring.written - 1) % ring.rows // self.stride * self.num_envs + xp.arange(self.num_envs)
            tree = priorities.set_priorities(
                tree, leaves, xp.full(self.num_envs, tree.highest * (ring.written > 0))
            )
        return Ring(
            written=ring.written + 1,
            step=jax.tree.map(lambda field, value: put(field, row, value), ring.step, step),
            action=put(ring.action, row, action),
            memory=jax.tree.map(keep_at_starts, ring.memory, memory) if self.sequence_length else ring.memory,
            priorities=tree,
            value=put(ring.value, row, value) if self.with_values else None,
        )

    def random_bits(self, rng: np.random.Generator, batch_size: int, batches: tuple[int, ...] = ()) -> Any:
        """The randomness that `sample` needs for `batch_size` transitions, with leading axes `batches`."""
        depth = 1 if self.priority_exponent is None else priorities.DEPTH
        return rng.integers(2**32, size=(*batches, batch_size // self.stride, depth), dtype=np.uint32)

    def sample(self, ring: Ring, bits: Any) -> tuple[Batch, Any]:
        """A batch, and the slots to write back to. With priorities, `batch.weight` is for beta = 1."""
        xp = ring.xp
        if ring.priorities is None:
            oldest = -(-oldest_start(ring, self.frame_stack) // self.stride)
            place, env = self._draw(
                bits[..., 0], xp.maximum((ring.written - 2) // self.stride - oldest + 1, 1)
            )
            place += oldest
            slots = place % self.slots * self.num_envs + env if self.with_values else None
            return self.windows(ring, place * self.stride, env), slots
        slots, priority = priorities.draw_leaves(ring.priorities, bits)
        newest = ring.written - 1
        start = newest - (newest - slots // self.num_envs * self.stride) % ring.rows
        batch = self.windows(ring, start, slots % self.num_envs)
        return batch._replace(weight=1 / xp.maximum(priority, 1e-30)), slots

    def _draw(self, bits: Any, places: Any) -> tuple[Any, Any]:
        """One of so many places, counted from the oldest, and an environment."""
        if self.recency == 1:
            pick = (bits % (places * self.num_envs).astype(np.uint32)).astype(np.int32)
            return pick // self.num_envs, pick % self.num_envs
        # A product rounds alike in NumPy and XLA, where a power would not.
        age = math.prod([priorities.uniform_from(bits)] * self.recency) * places.astype(np.float32)
        return (places - 1 - age.astype(np.int32)).clip(0), (bits % self.num_envs).astype(np.int32)

    def windows(self, ring: Ring, start: Any, env: Any) -> Batch:
        """The windows that begin at rows `start` of environments `env`."""
        return read_windows(
            ring, start, env, self.n_step, self.frame_stack, self.sequence_length, self.with_next
        )

    def reprioritize(self, ring: Ring, slots: Any, batch: Batch, errors: Any) -> Ring:
        """Sets priorities from the errors that `update` returned. Slots with no transition leave the draw."""
        if self.priority_exponent is None:
            return ring
        xp = ring.xp
        priority = (xp.asarray(errors) + _LEAST_ERROR) ** self.priority_exponent * (batch.steps > 0).any(-2)
        return ring._replace(
            priorities=priorities.set_priorities(ring.priorities, slots.ravel(), priority.ravel())
        )

    def revalue(self, ring: Ring, slots: Any, batch: Batch, values: Any) -> Ring:
        """Replaces the stored max Q of a batch's states by `values` [..., L, B], which an update has just found."""
        if not self.with_values:
            return ring
        xp = ring.xp
        rows = (slots // self.num_envs * self.stride)[..., None, :] + xp.arange(self.stride)[:, None]
        env = (slots % self.num_envs)[..., None, :]
        # A window may reach past the newest row. What lies there is written to the spare one.
        rows = xp.where((batch.steps > 0) | ring.step.last[rows, env], rows, ring.rows)
        return ring._replace(value=put(ring.value, (rows, env), xp.asarray(values)))
