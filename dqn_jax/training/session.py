"""The state of one run between calls of its driver: made new, advanced, saved and brought back."""

import dataclasses
import functools
import operator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from dqn_jax.algorithm import Algorithm, Tally, TrainState
from dqn_jax.envs.base import MAX_REWARD, NETWORK, TRAIN, UnusableStep, derive_seed, refuse_unusable
from dqn_jax.envs.task import Task
from dqn_jax.errors import TrainingError
from dqn_jax.replay.ring import put
from dqn_jax.runs import weights
from dqn_jax.runs.checkpoint import Checkpoints, flatten, unflatten
from dqn_jax.settings.fields import Settings
from dqn_jax.training import dice, drivers, scaling
from dqn_jax.training.drivers import Played
from dqn_jax.training.identity import metric_names


@dataclasses.dataclass
class Origin:
    """Where a run's state does not simply follow from its settings. Checkpoints keep this."""

    envs_began: int = 0  # the turn at which the environments were last made anew
    updates_start: int | None = None  # if the replay has had to be refilled
    earlier_steps: int = 0  # that the weights of init_from were trained for


class Session:
    """Call one of `begin`, `resume` and `refill` before `advance`."""

    def __init__(self, s: Settings, task: Task, algorithm: Algorithm) -> None:
        self.settings, self.task, self.algorithm = s, task, algorithm
        actor, step = algorithm.learner.actor, task.spaces.blank_step(s.num_envs)
        weights_key, key = (np.array([derive_seed(s.seed, NETWORK, i), i], np.uint32) for i in range(2))
        variables = actor.init(weights_key, task.spaces.blank_step(1))
        carry = actor.blank_carry(variables, step)
        self.no_updates = Tally(
            dict.fromkeys(metric_names(algorithm, task.spaces), np.float32(0)), np.int32(0)
        )
        ring = algorithm.replay.empty(step, carry.memory)
        self.state = TrainState(algorithm.learner.init(variables, key), ring, carry, self.no_updates)
        self.turn, self.origin, self.whole = 0, Origin(), True
        self.fitting_turns = scaling.fitting_turns(s) if "scaling" in variables else []
        self.drive = drivers.compiled if s.driver == "compiled" else drivers.on_host
        self.envs: Any = None
        self.dice: Any = None

    @property
    def steps(self) -> int:
        return self.turn * self.settings.num_envs

    @property
    def variables(self) -> Any:
        return self.state.learner.variables

    def begin(self) -> None:
        if self.settings.init_from:
            source = Path(self.settings.init_from).expanduser()
            self.origin.earlier_steps = weights.read_weights(source)[1]
            self._take_weights(weights.load_weights(source, self.variables))
        self._open()
        self._place_ring()

    def resume(self, checkpoints: Checkpoints) -> tuple[dict[str, Any], np.ndarray]:
        """Returns the notes that were saved, and which environments start new episodes."""
        arrays, notes = checkpoints.load(self.state.ring)
        self.turn = notes["steps"] // self.settings.num_envs
        # Format 1 stopped at another point of a turn, so its episodes are ended as a time limit would end them.
        self.origin = Origin(**notes.get("origin", {"envs_began": self.turn}))
        if "origin" not in notes:
            arrays |= flatten({"carry": self.state.carry})
        small = unflatten(self._small_state(), arrays, checkpoints.state_file)
        written = np.int32(notes["written"] if "origin" in notes else self.turn)
        ring = self.state.ring._replace(written=written, priorities=small["priorities"], value=small["value"])
        learner = jax.device_put(small["learner"])._replace(key=self.state.learner.key)
        self.state = TrainState(learner, ring, small["carry"], self.no_updates)

        newest, lost = (written - 1) % ring.rows, np.ones(self.settings.num_envs, bool)
        self._open()
        if self.origin.envs_began < self.turn:
            history = {
                name.removeprefix("envs/"): x for name, x in arrays.items() if name.startswith("envs/")
            }
            lost = self.envs.restore(history, jax.tree.map(lambda field: field[newest], ring.step))
            self.envs.send(ring.action[newest].copy())
        put(ring.step.last, newest, ring.step.last[newest] | lost)
        self._place_ring()
        if "origin" not in notes:
            self._fit_if_due()
        return notes, lost & (self.origin.envs_began < self.turn or "origin" not in notes)

    def refill(self, folder: Path, steps: int, updates: int) -> None:
        """Goes on from a finished run's weights alone. Updates wait until the replay has had a warm-up's steps."""
        s = self.settings
        self._take_weights(weights.load_weights(folder, self.variables))

        def at_present(part: Any) -> Any:
            return optax.ScaleByScheduleState(np.int32(updates)) if _is_schedule(part) else part

        optimizer_state = jax.tree.map(at_present, self.state.learner.optimizer_state, is_leaf=_is_schedule)
        learner = self.state.learner._replace(updates=np.int32(updates), optimizer_state=optimizer_state)
        self.state = self.state._replace(learner=jax.device_put(learner))
        self.turn = steps // s.num_envs
        self.origin = Origin(self.turn, steps + s.learning_starts)
        self._open()
        self._place_ring()

    def advance(self, most_turns: int) -> tuple[Played, Tally, int]:
        """Takes at least one turn. Also returns the tally of the updates made, and their number."""
        s, start, length = self.settings, self.turn, dice.turns_per_roll(self.settings)
        if self.dice is None or start >= self.dice.first_turn + length:
            self.dice = dice.roll(s, self.algorithm, start)
        stop = min(
            start + most_turns, self.dice.first_turn + length, *(t for t in self.fitting_turns if t > start)
        )

        self.whole = False  # the driver uses up the state's arrays
        state, played = self.drive(self.algorithm, self.state, self.envs, self.dice, range(start, stop))
        self.state, self.turn = state._replace(tally=self.no_updates), start + len(played.last)
        rounds = self.algorithm.rounds_before(self.turn) - self.algorithm.rounds_before(start)
        tally, updates = jax.device_get(state.tally), rounds * self.algorithm.updates_per_round
        if tally.finite < updates or not np.abs(played.reward).max(initial=0) <= MAX_REWARD:
            raise self._blame(start, played, int(tally.finite))
        if self.turn > start:
            self._fit_if_due()
        self.whole = True
        if isinstance(played.error, UnusableStep):
            played = played._replace(error=TrainingError(f"{played.error} at step {self.steps:,}"))
        return played, tally, updates

    def save(self, checkpoints: Checkpoints, notes: dict[str, Any]) -> None:
        arrays = flatten(self._small_state() | {"envs": self.envs.history()})
        checkpoints.save(self.state.ring, arrays, notes | {"steps": self.steps, "origin": vars(self.origin)})

    def close(self) -> None:
        """Releases the environments. The session can still be saved."""
        if self.envs is not None:
            self.envs.close()

    def _open(self) -> None:
        s, origin = self.settings, self.origin
        if origin.updates_start is not None:
            self.algorithm = _starting_at(self.algorithm, origin.updates_start)
        self.envs = self.task.make_many(s, s.num_envs, (s.seed, TRAIN, origin.envs_began))

    def _place_ring(self) -> None:
        if self.settings.replay_on_device or self.settings.driver == "compiled":
            self.state = self.state._replace(ring=jax.device_put(self.state.ring))

    def _take_weights(self, variables: Any) -> None:
        learner = self.algorithm.learner.init(variables, self.state.learner.key)
        self.state = self.state._replace(learner=learner)

    def _fit_if_due(self) -> None:
        if self.turn in self.fitting_turns:
            now = self.settings, self.task.spaces, self.state.ring, self.turn, self.origin.earlier_steps
            variables = self.variables | {"scaling": scaling.refit(self.variables["scaling"], *now)}
            self.state = self.state._replace(learner=self.state.learner._replace(variables=variables))

    def _small_state(self) -> dict[str, Any]:
        learner, ring, carry, _ = self.state
        return {
            "learner": learner._replace(key=None),
            "carry": carry,
            "priorities": ring.priorities,
            "value": ring.value,
        }

    def _blame(self, start: int, played: Played, finite_updates: int) -> TrainingError:
        """Why the latest turns went wrong: the compiled loop does not stop to look."""
        s, ring = self.settings, self.state.ring
        for turn in start + np.flatnonzero(~(np.abs(played.reward) <= MAX_REWARD).all(-1))[:1]:
            row, what = (
                (ring.written - self.turn + turn) % ring.rows,
                "the environment gave an unusable number",
            )
            try:  # names it, unless the replay has moved on
                refuse_unusable(
                    jax.device_get(jax.tree.map(operator.itemgetter(row), ring.step)), self.task.spaces
                )
            except UnusableStep as error:
                what = str(error)
            return TrainingError(f"{what} at step {turn * s.num_envs:,}")
        number = self.algorithm.rounds_before(start) * self.algorithm.updates_per_round + finite_updates + 1
        causes = "inputs and rewards of large size without normalize and normalize_rewards, " * (
            not s.normalize_rewards
        )
        return TrainingError(
            f"the loss is NaN or infinite at step {self.algorithm.updates_start + number * s.update_period:,}. "
            f"Likely causes: {causes}a learning_rate that is too high, or a fault in your own loss or torso"
        )


def _is_schedule(part: Any) -> bool:
    return isinstance(part, optax.ScaleByScheduleState)


@functools.cache
def _starting_at(algorithm: Algorithm, updates_start: int) -> Algorithm:
    return dataclasses.replace(algorithm, updates_start=updates_start)
