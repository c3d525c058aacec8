"""Deep Q-learning with experience replay: Algorithm 1 of Mnih et al. 2013. Both drivers call `step`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dqn_jax import schedules
from dqn_jax.acting import Carry, draw, epsilon_greedy
from dqn_jax.envs.base import Envs
from dqn_jax.envs.spaces import Step
from dqn_jax.learner import Learner, LearnerState, gradient_step
from dqn_jax.replay import Batch, Replay, Ring
from dqn_jax.speed.dispatch import beside_the_replay, for_each
from dqn_jax.targets import allowed_only


class Tally(NamedTuple):
    """Of the updates since a driver last read it."""

    sums: dict[str, Any]  # of each metric
    finite: Any  # how many came before the first NaN or infinite loss


class TrainState(NamedTuple):
    learner: LearnerState
    ring: Ring
    carry: Carry
    tally: Tally


class Dice(NamedTuple):
    """The random numbers for a stretch of turns. They are drawn beforehand, so both drivers get the same."""

    first_turn: Any
    uniform: Any  # [turns, envs, 2], for exploring
    first_round: Any
    bits: Any  # [rounds, updates of a round, ...], for sampling


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    """Everything that does not change during a run. Seeds share it, so they compile once.

    A turn is one step in every environment. A round is the updates whose batches are drawn together.
    """

    learner: Learner
    replay: Replay
    batch_size: int
    epsilon_schedule: tuple[float, float, int]
    learning_starts: int
    updates_start: int  # the same, unless a run goes on without its replay and must first refill it
    update_burst: int = 1
    updates_per_round: int = 1
    explore: Callable[[Array, Array, Array, Array], Array] | None = None  # None is epsilon-greedy

    def epsilon(self, steps: Any) -> Array:
        """1 in the warm-up, and then a falling line."""
        return jnp.where(
            steps < self.learning_starts, 1.0, schedules.linear_schedule(steps, *self.epsilon_schedule)
        )

    def rounds_before(self, turn: Any) -> Any:
        steps, period = turn * self.replay.num_envs, self.learner.update_period
        return (
            schedules.updates_due(steps, self.updates_start, period, self.update_burst)
            // self.updates_per_round
        )


def step(
    algorithm: Algorithm, state: TrainState, envs: Envs, dice: Dice, turn: Any
) -> tuple[TrainState, Step]:
    """One turn of the algorithm's inner loop. Returns the next state, and what the environments showed."""
    seen = envs.receive()
    state, actions = act_and_store(algorithm, state, seen, turn, dice.uniform[turn - dice.first_turn])
    envs.send(actions)

    def learn_a_round(index: Any, state: TrainState) -> TrainState:
        return learn(algorithm, state, dice.bits[index - dice.first_round])

    done, due = algorithm.rounds_before(turn), algorithm.rounds_before(turn + 1)
    return for_each(done, due, learn_a_round, state), seen


@beside_the_replay
def act_and_store(
    algorithm: Algorithm, state: TrainState, seen: Step, turn: Any, uniform: Any
) -> tuple[TrainState, Array]:
    variables, key, shown = state.learner.variables, state.learner.key, (seen.obs, seen.first, seen.mask)
    carry, actions, value = choose(algorithm, variables, key, state.carry, shown, turn, uniform)
    ring = algorithm.replay.add(state.ring, seen, actions, state.carry.memory, value)
    return TrainState(state.learner, ring, carry, state.tally), actions


@beside_the_replay
def learn(algorithm: Algorithm, state: TrainState, bits: Any) -> TrainState:
    replay = algorithm.replay
    batches, slots = replay.sample(state.ring, bits)
    (learner, tally), (errors, values) = descend(algorithm, (state.learner, state.tally), batches)
    ring = replay.revalue(replay.reprioritize(state.ring, slots, batches, errors), slots, batches, values)
    return TrainState(learner, ring, state.carry, tally)


@functools.partial(jax.jit, static_argnums=0)
def choose(
    algorithm: Algorithm, variables: Any, key: Array, carry: Carry, shown: Any, turn: Any, uniform: Array
) -> tuple[Carry, Array, Array | None]:
    """The next carry, the actions, and each state's max Q if the replay keeps that."""
    actor, steps = algorithm.learner.actor, turn * algorithm.replay.num_envs
    obs, first, mask = shown
    noise_key, explore_key = jax.random.split(jax.random.fold_in(key, ~turn))  # updates use counts >= 0
    carry, q = actor.step(variables, carry, obs, first, noise_key)
    q, epsilon = allowed_only(q, mask), algorithm.epsilon(steps)
    actions = epsilon_greedy(q, epsilon, uniform, mask)
    if algorithm.explore is not None:
        weights = jnp.where(q > -1e30, algorithm.explore(q, epsilon, steps, explore_key), 0)
        obeyed = (steps >= algorithm.learning_starts) & (weights > 0).any(-1)
        actions = jnp.where(obeyed, draw(weights, uniform[:, 1]), actions)
    return carry, actions, q.max(-1) / actor.unit(variables) if algorithm.replay.with_values else None


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def descend(algorithm: Algorithm, learning: tuple[LearnerState, Tally], batches: Batch) -> Any:
    """A gradient step on each batch in turn. Also returns what the replay keeps of them."""
    replay = algorithm.replay

    def once(learning: tuple[LearnerState, Tally], batch: Batch) -> Any:
        state, report = gradient_step(algorithm.learner, learning[0], batch)
        sums = jax.tree.map(jnp.add, learning[1].sums, report.metrics)
        errors = None if replay.priority_exponent is None else report.errors
        tally = Tally(sums, learning[1].finite + jnp.isfinite(sums["loss"]))
        return (state, tally), (errors, report.values if replay.with_values else None)

    return jax.lax.scan(once, learning, batches)
