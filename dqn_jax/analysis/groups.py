"""Finding runs, and sorting them into groups that differ only by seed."""

import collections
import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dqn_jax.errors import UsageError
from dqn_jax.runs.files import damaged
from dqn_jax.runs.folder import CONFIG, Run, same_trial
from dqn_jax.settings import recipes, resolution
from dqn_jax.settings.agents import AGENTS, label
from dqn_jax.settings.fields import FIELDS, OWN, is_free
from dqn_jax.settings.own import OF_ALGORITHM

_TASK = ("env", "obs", "env_kwargs", "wrappers", "eval_env")
_IN_AGENT_LABEL = ("agent", "n_step", *AGENTS["dqn"].settings())
_METHOD = [
    *(name for name in FIELDS if not is_free(name) and name not in (*_TASK, "seed")),
    "eval_epsilon",
    "eval_max_steps",
]


@dataclasses.dataclass(frozen=True)
class Group:
    """The seeds of one method on one task."""

    task: str
    label: str
    runs: list[Run]

    @property
    def scored(self) -> list[Run]:
        return [
            run for run in self.runs if run.status == "finished" and run.summary["eval_return"] is not None
        ]

    @property
    def scores(self) -> list[float]:
        return [run.summary["eval_return"] for run in self.scored]


def find_runs(paths: Iterable[str | os.PathLike], notes: list[str]) -> list[Run]:
    """The runs at or anywhere below these paths, each once. Damaged ones get a note."""
    found: dict[Path, Run] = {}
    for path in (Path(path).expanduser() for path in paths):
        configs = sorted(path.rglob(CONFIG))
        if not configs:
            raise UsageError(f"{path} holds no run" if path.exists() else f"{path} does not exist")
        for config in configs:
            try:
                found.setdefault(config.resolve(), _whole(Run(config.parent)))
            except UsageError as error:
                notes.append(f"Left out: {error}.")
    if not found:
        raise UsageError(notes[0])
    return list(found.values())


def group_runs(runs: list[Run]) -> list[Group]:
    """Labels name the agent, and each other setting that differs between runs of one task."""
    by_task = _by_task(runs)
    differing = {
        name
        for members in by_task.values()
        for name in _METHOD
        if len({_value(run, name) for run in members}) > 1
    }
    # What merely follows from the agent, the recipe or the length would only clutter the labels.
    chosen = {"recipe", "steps"}.union(*map(_departures, runs))
    shown = [name for name in _METHOD if name in differing & chosen]
    groups = []
    for task, members in by_task.items():
        by_method = collections.defaultdict(list)
        for run in sorted(members, key=lambda run: run.settings.seed):
            by_method[tuple(_value(run, name) for name in _METHOD)].append(run)
        labelled = [Group(task, _label(runs[0], shown), runs) for runs in by_method.values()]
        groups += [
            _told_apart(group, [other for other in labelled if other.label == group.label])
            for group in labelled
        ]
    return groups


def _whole(run: Run) -> Run:
    """Reads now all that a comparison will, so that one damaged file costs only its own run."""
    if run.status == "finished":
        for name, columns in (("episodes", {"step", "return"}), ("metrics", {"step", "seconds"})):
            if not columns <= set(run.table(name)):
                raise damaged(run.path / f"{name}.csv", f"it needs the columns {', '.join(sorted(columns))}")
    return run


def _by_task(runs: list[Run]) -> dict[str, list[Run]]:
    """Environments of one name that behaved differently are different tasks."""
    by_title: dict[str, list[list[Run]]] = collections.defaultdict(list)
    for run in runs:
        s = run.settings
        details = [s.obs] * (s.obs != "state") + [str(dict(sorted(s.env_kwargs.items())))] * bool(
            s.env_kwargs
        )
        details += [f"with {s.wrappers}"] * bool(s.wrappers) + [f"scored in {s.eval_env}"] * bool(s.eval_env)
        kinds = by_title[" ".join([s.env, *details]).replace(OWN, "")]
        alike = (kind for kind in kinds if all(_same_task(run, other) for other in kind))
        if (kind := next(alike, None)) is None:
            kinds.append(kind := [])
        kind.append(run)
    return {
        title + f" (version {number})" * (len(kinds) > 1): kind
        for title, kinds in by_title.items()
        for number, kind in enumerate(kinds, 1)
    }


def _same_task(a: Run, b: Run) -> bool:
    if "jax" in a.traits and not a.traced_as(b.config.get("versions", {})):
        return True  # only the name is left to go by
    numbers = {run.fingerprints.get("env_numbers") for run in (a, b)} - {None}
    return len(numbers) < 2 and all(
        same_trial(a.fingerprints.get(n), b.fingerprints.get(n)) for n in ("env", "eval_env")
    )


def _value(run: Run, name: str) -> Any:
    """A user's object counts by what it computes, and not by its name."""
    return run.fingerprints.get(name) or getattr(run.settings, name)


def _label(run: Run, shown: list[str]) -> str:
    s = run.settings
    named = [name for name in _IN_AGENT_LABEL if not str(getattr(s, name)).startswith(OWN)]
    named = named if s.agent in AGENTS else ["agent", "n_step", *OF_ALGORITHM]
    return ", ".join(
        [label(s), *(f"{name}={_show(getattr(s, name), '.3g')}" for name in shown if name not in named)]
    )


def _told_apart(group: Group, namesakes: list[Group]) -> Group:
    """Adds to a label that is not unique whatever else differs, unrounded."""
    details, run = [], group.runs[0]
    for name in _METHOD:
        if len({_value(other.runs[0], name) for other in namesakes}) > 1:
            mark = f" #{run.fingerprints[name][-6:]}" if name in run.fingerprints else ""
            details.append(f"{name}={_show(getattr(run.settings, name), '')}{mark}")
    known = [detail.partition("=")[0] + "=" for detail in details]
    kept = [piece for piece in group.label.split(", ") if not piece.startswith(tuple(known))]
    return dataclasses.replace(group, label=", ".join([*kept, *details]))


def _departures(run: Run) -> set[str]:
    """The settings that are not what the run's recipe gives for its agent and length."""
    s = run.settings
    if s.recipe not in recipes.RECIPES:
        return set(_METHOD)
    basis = {name: getattr(s, name) for name in (*_TASK, "agent", "recipe", "steps")}
    basis |= {name: getattr(s, name) for name in _IN_AGENT_LABEL if s.agent in AGENTS and name != "n_step"}
    usual = resolution.fill_in(basis, run.traits)
    return {name for name in _METHOD if getattr(s, name) != getattr(usual, name) or name in run.fingerprints}


def _show(value: Any, number_format: str) -> str:
    if isinstance(value, float):
        return format(value, number_format)
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value).removeprefix(OWN)
