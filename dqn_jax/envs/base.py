"""What drivers and evaluation need from a batch of environments."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from dqn_jax.envs.spaces import Spaces, Step
from dqn_jax.errors import TrainingError

MAX_REWARD = 1e15  # in size; the square of a much larger return overflows float32
# Independent random streams of one seed.
TRAIN, EVALUATE, HELD_OUT, EXPLORE, SAMPLE, NETWORK, SHARED_STARTS = range(7)


def derive_seed(*numbers: int) -> int:
    """A seed for (run seed, stream, environment, episode). Plain sums would make seeds share streams."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)


class Trace(NamedTuple):
    """Numbers that are recorded at each step, whatever the agent sees."""

    name: str
    columns: tuple[str, ...]
    of_env: Callable[[Any], Any]  # of a Gymnasium environment
    of_state: Callable[[Any], Any]  # of its JAX twin's state


class Envs(Protocol):
    """Environments in lockstep. After a `last` step, the next action only starts a new episode."""

    traces: Any  # [envs, columns] as of the latest step, if the task has a Trace

    def receive(self) -> Step:
        """What the actions that were sent led to. At first: the starts of episodes."""

    def send(self, actions: Any) -> None:
        """Starts a step, which may run in the background. Actions count from 0."""

    def history(self) -> dict[str, np.ndarray]:
        """Enough to bring the environments back to the latest step received. Works after a failure too."""

    def restore(self, history: dict[str, np.ndarray], expected: Step) -> np.ndarray:
        """Brings new environments back. Marks those that came out differently, and ends their episodes."""

    def close(self) -> None: ...


class Logbook:
    """How often each environment was seeded, and its actions since: that brings back one that cannot be saved."""

    def __init__(self, num_envs: int) -> None:
        self.seedings = [0] * num_envs
        self.actions: list[list[int]] = [[] for _ in range(num_envs)]

    def packed(self) -> dict[str, np.ndarray]:
        return {
            "seedings": np.array(self.seedings, np.int64),
            "lengths": np.array([len(log) for log in self.actions], np.int64),
            "actions": np.concatenate([np.array(log, np.int32) for log in self.actions]),
        }

    def unpack(self, history: dict[str, np.ndarray]) -> None:
        self.seedings = history["seedings"].tolist()
        self.actions = [
            log.tolist() for log in np.split(history["actions"], history["lengths"].cumsum()[:-1])
        ]

    def turn_page(self, index: int) -> None:
        self.seedings[index] += 1
        self.actions[index] = []


def differs(step: Step, expected: Step) -> np.ndarray:
    """Which environments show something other than what was expected."""
    pairs = zip(
        (*step.obs, step.reward, step.last), (*expected.obs, expected.reward, expected.last), strict=True
    )
    return np.any([(a != b).reshape(len(a), -1).any(1) for a, b in pairs], axis=0)


class UnusableStep(TrainingError):
    """An environment gave a number that cannot be learned from."""


def refuse_unusable(seen: Step, spaces: Spaces) -> None:
    sizes = np.abs(seen.reward)
    if (
        not (largest := sizes[sizes.argmax()]) <= MAX_REWARD
    ):  # argmax is quicker than max, and finds a NaN too
        too_large = f"reward of size {largest:g}, above the limit of {MAX_REWARD:g},"
        raise UnusableStep(
            f"the environment gave a {too_large if largest < np.inf else 'NaN or infinite reward'}"
        )
    for part, array in zip(spaces.parts, seen.obs, strict=True):
        if part.dtype == "float32" and np.count_nonzero(np.isfinite(array)) < array.size:
            raise UnusableStep(f"the environment gave a NaN or infinite {part.title}")
