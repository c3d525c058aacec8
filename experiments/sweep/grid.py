"""A grid of settings, spelled out as runs with folders and commands. Imports no JAX."""

import dataclasses
import hashlib
import itertools
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dqn_jax
from dqn_jax.envs.names import identify_game
from dqn_jax.errors import UsageError, squash
from dqn_jax.settings import parsing, resolution
from dqn_jax.settings.fields import FIELDS, is_free
from dqn_jax.settings.own import OWNABLE
from dqn_jax.training.planning import read_given

GAMES_2013 = ("BeamRider", "Breakout", "Enduro", "Pong", "Qbert", "Seaquest", "SpaceInvaders")
MAX_RUNS = 100_000


@dataclasses.dataclass(frozen=True)
class GridRun:
    """The keywords of one `train` call, all of them plain values, and its folder."""

    settings: dict[str, Any]
    folder: Path

    @property
    def command(self) -> str:
        def text(value: Any) -> str:
            if isinstance(value, tuple):
                return ",".join(map(str, value))
            return value if isinstance(value := parsing.as_json(value), str) else json.dumps(value)

        flags = [
            f"--{name}={text(value)}" for name, value in {**self.settings, "out": str(self.folder)}.items()
        ]
        return shlex.join(["python", "-m", "experiments.train", *flags])


def split_values(name: str, typed: list[str]) -> list[str]:
    """The values of a repeated flag. Commas part values too, except where one value may hold commas."""
    if name in ("hidden_sizes", "env_kwargs", "wrappers"):
        return typed
    for text in typed:
        if re.search(r"(^|,)\d{1,3},0\d\d(,|$)", text):
            raise UsageError(f"{name}={text} is ambiguous: commas part values here, so write 1e6 or 1000000")
    return [value.strip() for text in typed for value in text.split(",") if value.strip()]


def expand(axes: Mapping[str, list[Any]], out: Path) -> list[GridRun]:
    """One checked run for each combination and seed. `game` is an axis beside `env`."""
    axes = dict(axes)
    for name, values in axes.items():
        if not values or (name == "seeds" and len(values) > 1):
            raise UsageError(f"{name} needs {'one count' if name == 'seeds' else 'a value'}")
    count = parsing.parse({"seeds": axes.pop("seeds", [1])[0]})["seeds"]
    firsts = [parsing.parse({"seed": seed})["seed"] for seed in axes.pop("seed", [0])]
    seeds = sorted({first + offset for first in firsts for offset in range(count)})
    tasks = [{"env": env} for env in axes.pop("env", [])]
    tasks += [identify_game(game) for typed in axes.pop("game", []) for game in _games(typed)]
    if not tasks:
        raise UsageError("name games or environments, as in --game=Pong,Breakout or --env=Acrobot-v1")
    size = len(tasks) * len(seeds)
    for values in axes.values():
        size *= len(values)
    if size > MAX_RUNS:
        raise UsageError(f"this grid has {size:,} runs, and the most is {MAX_RUNS:,}")

    runs: dict[Path, dict[str, Any]] = {}
    for task, *values in itertools.product(tasks, *axes.values()):
        given = task | dict(zip(axes, values, strict=True))
        parsed = read_given(given)[0]
        resolution.resolve(parsed)
        settings = {
            name: parsed[name]
            for name in FIELDS
            if name in given or (name == "sticky_actions" and name in parsed)
        }
        # The workers import these too.
        settings |= {name: given[name] for name in ("agent", *OWNABLE) if ":" in str(given.get(name))}
        named = {k: v for k, v in settings.items() if not is_free(k) or len(axes.get(k, ())) > 1}
        folder = out / _folder_name(named.pop("env").removeprefix("ALE/")) / _method_name(named)
        runs |= {folder / f"seed_{seed}": settings | {"seed": seed} for seed in seeds}
    return [GridRun(settings, folder) for folder, settings in runs.items()]


def _games(typed: str) -> list[str]:
    if squash(typed) == "atari57":
        table = Path(dqn_jax.__file__).parent / "analysis/data/atari57_baselines.csv"
        return [line.split(",")[0] for line in table.read_text().splitlines()[1:]]
    return list(GAMES_2013) if squash(typed) == "atari2013" else [typed]


def _method_name(settings: Mapping[str, Any]) -> str:
    """Depends on this run's settings alone, so that a grid may grow without repeating a run."""
    values = {name: "x".join(map(str, v)) if isinstance(v, tuple) else v for name, v in settings.items()}
    return _folder_name(",".join(f"{name}={value}" for name, value in values.items()) or "default")


def _folder_name(text: str) -> str:
    safe = re.sub(r"[^\w.,=+-]+", "_", text, flags=re.ASCII)[:120]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
