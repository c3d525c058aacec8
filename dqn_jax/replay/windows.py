"""Reading: frame stacks, n-step transitions and sequences are all windows on the ring."""

from typing import Any, NamedTuple

import jax

from dqn_jax.replay.ring import Ring


class Batch(NamedTuple):
    """B windows of L transitions. L is 1, and T is 2 (a transition's two ends), unless they are sequences."""

    obs: Any  # [T, B, frame_stack, ...]
    first: Any  # [T, B]
    mask: Any  # [T, B, actions], or None
    memory: Any  # [B, ...], held before the first observation
    action: Any  # [L, B]
    rewards: Any  # [L, B, n_step], of which the first `steps` count
    steps: Any  # [L, B], to the observation to bootstrap from; 0 where no transition starts
    terminated: Any  # [L, B], whether those steps ended the task
    weight: Any = None  # [B], importance weights
    values: Any = None  # [L, B, n_step]: the stored max Q of the state that each reward led to
    padding: Any = None  # [T, B, frame_stack]: True for the zeros before an episode's start


WINDOW_AXIS = Batch._make(0 if name in ("memory", "weight") else 1 for name in Batch._fields)


def read_windows(
    ring: Ring, start: Any, env: Any, n_step: int, frame_stack: int, length: int | None, with_next: bool
) -> Batch:
    """The windows that begin at rows `start` of environments `env`, both [..., B].

    `length` is the number of transitions in a sequence, or None for single transitions. Without `with_next`,
    only the observations at which transitions start are read, and T is L.
    """
    xp = ring.xp
    envs = ring.action.shape[1]

    def places(rows: Any, blank: Any = None) -> Any:
        """One flat index, which gathers several times faster than a pair."""
        index = rows % ring.rows if blank is None else xp.where(blank, ring.rows, rows % ring.rows)
        return index * envs + (env[..., None, :] if rows.ndim == start.ndim + 1 else env[..., None, :, None])

    def read(field: Any, where: Any) -> Any:
        return None if field is None else field.reshape(-1, *field.shape[2:]).take(where, axis=0, mode="clip")

    origins = start[..., None, :] + xp.arange(length or 1)[:, None]
    delay = xp.arange(n_step + 1)
    along = places(origins[..., None] + delay)
    stops = read(ring.step.last, along) | (origins[..., None] + delay >= ring.written - 1)
    stops |= read(ring.step.terminated, along) & (delay > 0)  # a lost life may still start a transition
    steps = xp.where(stops, delay, n_step).min(-1)
    steps = xp.where(start[..., None, :] >= oldest_start(ring, frame_stack), steps, 0)

    if not with_next:
        seen = origins
    elif length is None:
        seen = xp.concatenate([origins, origins + steps], axis=-2)
    else:
        seen = start[..., None, :] + xp.arange(length + n_step)[:, None]
    age = xp.arange(frame_stack - 1, -1, -1)
    frames = seen[..., None] - age
    padding = None
    if frame_stack > 1:
        padding = age > xp.where(read(ring.step.first, places(frames)), age, frame_stack).min(
            -1, keepdims=True
        )

    stacks, at_seen = places(frames, padding), places(seen)
    return Batch(
        obs=jax.tree.map(lambda field: read(field, stacks), ring.step.obs),
        first=read(ring.step.first, at_seen),
        mask=read(ring.step.mask, at_seen),
        memory=jax.tree.map(lambda field: field[start % ring.rows // length, env], ring.memory),
        action=read(ring.action, along[..., 0]),
        rewards=read(ring.step.reward, along[..., 1:]),
        steps=steps,
        terminated=read(ring.step.terminated, places(origins + steps)),
        values=read(ring.value, along[..., 1:]),
        padding=padding,
    )


def oldest_start(ring: Ring, frame_stack: int) -> Any:
    """The oldest row whose whole frame stack is still stored."""
    return (ring.written > ring.rows) * (ring.written - ring.rows + frame_stack - 1)
