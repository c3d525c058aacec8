"""A circular replay that stores steps and hands out windows, in NumPy or on the device."""

from dqn_jax.envs.spaces import Step
from dqn_jax.replay.buffer import Replay
from dqn_jax.replay.ring import Ring
from dqn_jax.replay.windows import Batch

__all__ = ["Batch", "Replay", "Ring", "Step"]
