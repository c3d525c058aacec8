"""Training's random numbers. They depend on the seed and the turn alone, so no stop can change them."""

import numpy as np

from dqn_jax.algorithm import Algorithm, Dice
from dqn_jax.envs.base import EXPLORE, SAMPLE
from dqn_jax.settings.fields import Settings

_STEPS_PER_ROLL, _LEAST_TURNS = 16_384, 64
_MOST_BITS = 2**22  # of sampling randomness in one roll


def turns_per_roll(s: Settings) -> int:
    steps = min(max(_STEPS_PER_ROLL, _LEAST_TURNS * s.num_envs), _MOST_BITS * s.update_period // s.batch_size)
    return max(steps // s.num_envs, 1)


def roll(s: Settings, algorithm: Algorithm, turn: int) -> Dice:
    """The dice of the stretch that holds `turn`. All stretches have the same shapes."""
    turns = turns_per_roll(s)
    first_turn = turn // turns * turns
    explore, sample = (np.random.default_rng([s.seed, use, first_turn]) for use in (EXPLORE, SAMPLE))
    rounds = (turns * s.num_envs // s.update_period + 2 * s.update_burst) // algorithm.updates_per_round
    bits = algorithm.replay.random_bits(sample, s.batch_size, (rounds, algorithm.updates_per_round))
    uniform = _held(s, first_turn, explore.random((turns, s.num_envs, 3), np.float32))
    return Dice(first_turn, uniform, algorithm.rounds_before(first_turn), bits)


def _held(s: Settings, first_turn: int, uniform: np.ndarray) -> np.ndarray:
    """While epsilon falls, its two numbers are held for explore_duration steps on average, as the third decides.

    Random actions are then as frequent as before, but come in runs, which reach further (after Dabney 2021).
    """
    if s.explore_duration == 1 or first_turn * s.num_envs >= s.epsilon_steps:
        return uniform[..., :2].copy()
    turn = np.arange(len(uniform))[:, None]
    fresh = (uniform[..., 2] * s.explore_duration < 1) | ((first_turn + turn) * s.num_envs >= s.epsilon_steps)
    source = np.maximum.accumulate(np.where(fresh, turn, 0))
    return np.take_along_axis(uniform[..., :2], source[..., None], axis=0)
