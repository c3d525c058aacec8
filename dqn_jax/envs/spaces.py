"""What an agent sees and may do, in a form that is stored with a run and needs no environment."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dqn_jax.errors import UsageError

MAX_COMBINATIONS = 4096  # of a MultiDiscrete or MultiBinary action: the network has an output for each
_LARGEST_TABLE = 4096  # values; any larger array with a height and a width is taken for an image


class Step(NamedTuple):
    """What a batch of environments shows. An episode's final observation is a step of its own."""

    obs: Any  # arrays [envs, ...], one for each part of the observation
    reward: Any  # raw, for the action that led here
    first: Any  # an episode starts here
    last: Any  # an episode ends here; the action taken next is ignored
    terminated: Any  # no value follows: the end of a task, or a lost life
    mask: Any = None  # [envs, actions], True where allowed


@dataclasses.dataclass(frozen=True)
class Part:
    """One array of an observation."""

    kind: str  # "vector", "image" or "discrete"
    shape: tuple[int, ...]
    dtype: str = "float32"
    path: tuple[Any, ...] = ()  # keys and indices that lead to it in a Dict or Tuple
    low: tuple[float, ...] = ()  # image: its darkest value; discrete: each element's first value
    span: tuple[float, ...] = ()  # image: its range; discrete: each element's number of values
    height_axis: int = 0  # of an image; the width follows, and all other axes are channels

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def title(self) -> str:
        return _title(self.path)

    @property
    def spread_shape(self) -> tuple[int, ...]:
        """A picture in bytes has one unit for each channel. Anything else might be a table: one for each value."""
        if self.kind != "image" or self.dtype != "uint8":
            return self.shape
        return tuple(1 if axis - self.height_axis in (0, 1) else n for axis, n in enumerate(self.shape))

    def within(self, obs: Any) -> Any:
        """This part of a whole observation."""
        try:
            for key in self.path:
                obs = obs[key]
        except (LookupError, TypeError) as error:
            raise UsageError(f"{self.title} is missing: {error!r}") from error
        return obs

    def as_stored(self, values: Any) -> np.ndarray:
        """Several values of this part as one array of its type. What that would alter is refused."""
        try:
            array = given = np.asarray(values)
            if given.dtype != self.dtype:
                with np.errstate(invalid="ignore", over="ignore"):
                    array = given.astype(self.dtype)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{self.title} is not {self.dtype} data of shape {self.shape}: {error}"
            ) from error
        if array.shape[1:] != self.shape:
            raise UsageError(f"{self.title} must have shape {self.shape}, not {array.shape[1:]}")
        if self.kind == "discrete":
            offset = array.reshape(len(array), -1) - self.low
            wrong = ((offset < 0) | (offset >= self.span)).reshape(array.shape) | (array != given)
            if wrong.any():
                raise UsageError(f"{self.title} has the value {given[wrong][0]}, which is outside its space")
        elif self.dtype == "uint8" and array is not given and (wrong := array != given).any():
            raise UsageError(
                f"{self.title} has the value {given[wrong][0]}, but its space holds whole numbers from 0 to 255: "
                "declare it as Box(..., dtype=np.float32)"
            )
        return array


@dataclasses.dataclass(frozen=True)
class Spaces:
    """An environment's observation parts and its discrete actions, which the agent numbers from 0."""

    parts: tuple[Part, ...]
    num_actions: int
    first_action: int = 0
    masked: bool = False
    mask_source: str = "info"  # or "method", or "observation"
    choices: Part | None = None  # the elements of a MultiDiscrete or MultiBinary action

    @property
    def has_images(self) -> bool:
        return any(part.kind == "image" for part in self.parts)

    @property
    def mask_index(self) -> int | None:
        """Which part is the action mask, if one is."""
        paths = [part.path for part in self.parts]
        return paths.index(("action_mask",)) if self.mask_source == "observation" else None

    @functools.cached_property
    def actions(self) -> Any:
        """The element of the action space that each number stands for."""
        if self.choices is None:
            return range(self.first_action, self.first_action + self.num_actions)
        grid = (
            np.indices([int(n) for n in self.choices.span]).reshape(self.choices.size, -1).T
            + self.choices.low
        )
        return grid.reshape(-1, *self.choices.shape).astype(self.choices.dtype)

    def action(self, number: int) -> Any:
        return self.actions[number] if self.choices is None else self.actions[number].copy()

    def allowed(self, action_mask: Any) -> np.ndarray:
        """A boolean mask of actions. None allows all; so does an empty one, as final states often have."""
        if action_mask is None:
            return np.ones(self.num_actions, bool)
        mask = np.concatenate(action_mask) if self.choices and isinstance(action_mask, tuple) else action_mask
        mask = np.array(mask, bool)
        if self.choices and mask.shape == (sum(self.choices.span),):  # a mask for each element, end to end
            pieces = np.split(mask, np.cumsum(self.choices.span, dtype=int)[:-1])
            mask = functools.reduce(np.logical_and.outer, pieces).ravel()
        if mask.shape != (self.num_actions,):
            raise UsageError(f"action_mask must have shape ({self.num_actions},), not {mask.shape}")
        return mask if mask.any() else ~mask

    def blank_step(self, num_envs: int) -> Step:
        """An all-zero start of episodes, which shows the shapes and types."""
        return Step(
            obs=tuple(np.zeros((num_envs, *part.shape), part.dtype) for part in self.parts),
            reward=np.zeros(num_envs, np.float32),
            first=np.ones(num_envs, bool),
            last=np.zeros(num_envs, bool),
            terminated=np.zeros(num_envs, bool),
            mask=np.ones((num_envs, self.num_actions), bool) if self.masked else None,
        )

    def fits(self, other: Spaces) -> bool:
        """Whether a network made for these spaces can play an environment with the other's."""

        def data(spaces: Spaces) -> Any:
            parts = [
                (p.path, p.shape, p.dtype, p.kind == "discrete" and (p.low, p.span)) for p in spaces.parts
            ]
            return parts, spaces.num_actions, spaces.first_action, spaces.choices

        return data(self) == data(other)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Spaces:
        def part(fields: dict[str, Any]) -> Part:
            return Part(**{name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()})  # type: ignore[arg-type]

        choices = stored.get("choices") and part(stored["choices"])
        fields: dict[str, Any] = stored | {"parts": tuple(map(part, stored["parts"])), "choices": choices}
        return cls(**fields)

    @classmethod
    def from_gymnasium(cls, observation_space: Any, action_space: Any) -> Spaces:
        from gymnasium import spaces

        parts = tuple(_parts(observation_space, ()))
        if isinstance(action_space, spaces.Discrete):
            found = cls(parts, int(action_space.n), int(action_space.start))
        elif isinstance(action_space, spaces.MultiDiscrete | spaces.MultiBinary):
            choices = _choices(action_space)
            found = cls(parts, math.prod(map(int, choices.span)), choices=choices)
            if found.num_actions > MAX_COMBINATIONS:
                raise UsageError(
                    f"{action_space} has {found.num_actions:,} combinations, and the most is {MAX_COMBINATIONS:,}"
                )
        else:
            kind = "continuous" if isinstance(action_space, spaces.Box) else type(action_space).__name__
            raise UsageError(
                f"Q-learning needs Discrete, MultiDiscrete or MultiBinary actions, and these are {kind}: {action_space}"
            )
        if any(part.path == ("action_mask",) for part in parts):
            return dataclasses.replace(found, masked=True, mask_source="observation")
        return found


def _title(path: tuple[Any, ...]) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def _choices(space: Any) -> Part:
    counts, start = (
        getattr(space, "nvec", np.full(space.shape, 2)),
        getattr(space, "start", np.zeros(space.shape, int)),
    )
    low, span = (tuple(np.ravel(values).tolist()) for values in (start, counts))
    return Part("discrete", tuple(map(int, space.shape)), str(space.dtype), (), low, span)


def _parts(space: Any, path: tuple[Any, ...]) -> Iterator[Part]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _parts(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _parts(child, (*path, index))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low, span = (tuple(np.ravel(values).tolist()) for values in (space.start, counts))
        yield Part("discrete", np.shape(counts), "int32", path, low, span)
    elif isinstance(space, spaces.MultiBinary):
        yield Part("vector", tuple(map(int, space.shape)), "uint8", path)
    elif isinstance(space, spaces.Box):
        yield _box_part(space, path)
    else:
        is_text = isinstance(space, spaces.Text) or np.dtype(getattr(space, "dtype", None)).kind == "U"
        raise UsageError(
            f"{_title(path)} is {'text' if is_text else 'a ' + type(space).__name__}, which no network here reads. "
            "Drop it with a wrapper: gymnasium.wrappers.FilterObservation, "
            "or for MiniGrid wrappers=minigrid.wrappers:ImgObsWrapper"
        )


def _box_part(box: Any, path: tuple[Any, ...]) -> Part:
    shape = box.shape
    dtype = "uint8" if box.dtype in (np.uint8, np.bool_) else "float32"
    if len(shape) == 3:
        square_at = [axis for axis in (0, 1) if shape[axis] == shape[axis + 1]]
        axis = square_at[0] if square_at and min(shape[square_at[0]], 5) == 5 else int(shape[0] < shape[2])
    else:
        axis = max(len(shape) - 3, 0)  # a stack of colour frames, or one gray frame
    low, high = float(box.low.min()), float(box.high.max())
    one_range = 0 < high - low < 1e6 and (box.low == low).all() and (box.high == high).all()
    is_table = dtype != "uint8" and not one_range and math.prod(shape) <= _LARGEST_TABLE
    if len(shape) < 2 or min(shape[axis : axis + 2]) < 5 or is_table:
        return Part("vector", shape, dtype, path)
    if not 0 < high - low < 1e6:  # unbounded
        low, high = 0.0, 1.0
    return Part("image", shape, dtype, path, (low,), (high - low,), axis)
