"""From what the user gives to the runs to make or continue. All that can be refused is, before any write."""

import dataclasses
import json
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dqn_jax.envs import names
from dqn_jax.envs.gym import Episode
from dqn_jax.envs.task import Task, open_task
from dqn_jax.errors import UsageError
from dqn_jax.runs.config_file import with_config
from dqn_jax.runs.files import PARTIAL, read_json
from dqn_jax.runs.folder import BEST_EPISODE, CONFIG, Run, is_run, write_config
from dqn_jax.settings import parsing, recipes, resolution
from dqn_jax.settings.agents import spell_out
from dqn_jax.settings.fields import MAX_COUNT, OWN, Settings
from dqn_jax.settings.own import OF_ALGORITHM, OWNABLE, not_imported, require_own, split_own

LOCK = ".lock"
Own = Mapping[str, Any]

_COME_WITH_WEIGHTS = (
    *("refit_inputs", "normalize_rewards"),
    *("convolutions", "conv_norm", "bounded_memory", "readout_size"),
)


@dataclasses.dataclass(frozen=True)
class Planned:
    """A run that is about to be made or continued."""

    folder: Path
    settings: Settings
    task: Task
    given: frozenset[str]  # the settings that the user chose
    fingerprints: Mapping[str, Any]
    continued: bool = False

    def write_config(self, device: str) -> None:
        task = self.task
        write_config(
            self.folder, self.settings, task.spaces, device, task.traits, self.given, self.fingerprints
        )


def read_given(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """(The settings that a user gave, parsed and with names made canonical; the user's own objects.)"""
    values, own = split_own(spell_out(with_config(given)))
    return names.canonical(parsing.parse(values)), own


def plan_new(values: Mapping[str, Any], own: Own) -> Planned:
    """A new run, in a new folder."""
    if not values.get("env"):
        raise UsageError("no environment is given, and `out` holds no run to continue")
    draft = resolution.resolve(values)
    require_own(draft, own)
    task = open_task(draft, own)
    source = Run(draft.init_from).settings if draft.init_from else None
    inherited = {name: getattr(source, name) for name in _COME_WITH_WEIGHTS if source}
    s = resolution.resolve({**inherited, **values, **task.names}, task.traits)
    resolution.refuse_misplaced(s, values, task.traits)
    task.refuse_unfit(s)
    fingerprints = _fingerprints(s, task, own) | _starting_weights(s, task, own)
    return Planned(_fresh_folder(s), s, task, frozenset(values), fingerprints)


def plan_runs(values: dict[str, Any], own: Own, out: Path | None) -> list[Planned]:
    """One entry per seed."""
    stored = _runs_in(out) if out else []
    holds_seeds = bool(stored) and out is not None and not is_run(out)
    if holds_seeds and "seed" not in values and not ("env" in values and "seeds" in values):  # the same ones
        values = {"seeds": stored[0].settings.seeds, "seed": stored[0].settings.seed} | values
    first, count = values.get("seed", 0), values.get("seeds", 1)
    if first + count - 1 > MAX_COUNT:
        raise UsageError(f"the last seed must be at most {MAX_COUNT:,}")
    if stored and not holds_seeds and count > 1:
        raise UsageError(f"{out} holds a single run: choose another `out` for several seeds")
    if not stored:
        template = plan_new(values, own)
    else:
        template = _continued(
            stored[0], values | ({"seed": stored[0].settings.seed} if holds_seeds else {}), own
        )

    out = out or template.folder
    if count == 1 and not holds_seeds:
        return [dataclasses.replace(template, folder=out)]
    planned = []
    for seed in range(first, first + count):
        if _runs_in(folder := out / f"seed_{seed}"):
            planned.append(_continued(Run(folder), values | {"seed": seed}, own, like=template))
        else:
            settings = dataclasses.replace(template.settings, seed=seed)
            planned.append(dataclasses.replace(template, folder=folder, settings=settings, continued=False))
    return planned


def _continued(run: Run, values: Mapping[str, Any], own: Own, like: Planned | None = None) -> Planned:
    """`like` is another seed's plan, whose task and fingerprints this one shares."""
    try:
        if run.config.get("snapshot"):
            raise UsageError("it is a saved policy, which `init_from` can start a new run from")
        kwargs: Any = values.get("env_kwargs")
        if (
            "fingerprints" not in run.config
            and json.loads(json.dumps(kwargs, default=repr)) == run.settings.env_kwargs
        ):
            run.settings = dataclasses.replace(
                run.settings, env_kwargs=kwargs
            )  # format 1 passed them through JSON
        s = resolution.continue_with(run.settings, run.given, values, run.traits)
        require_own(s, own)
        for name in ("env", "eval_env"):
            if ":" in getattr(s, name) and name not in values:
                raise not_imported(name, getattr(s, name))
        task = like.task if like else open_task(s, own).with_spaces(run.spaces, of="it")
        s = dataclasses.replace(s, **task.names)  # type: ignore[arg-type]
        task.refuse_unfit(s)
        fingerprints = dict(like.fingerprints) if like else _fingerprints(s, task, own)
        _refuse_other_objects(run, s, fingerprints)
        if (run.path / BEST_EPISODE).exists() and not task.pays_as_before(
            s, Episode(**read_json(run.path / BEST_EPISODE))
        ):
            raise UsageError(
                "this env pays something other for its best episode than its own did: choose another `out`"
            )
        s = dataclasses.replace(
            s, **{name: getattr(run.settings, name) for name in OWNABLE}
        )  # as its siblings have
        source_is_there = "init_from" in values and is_run(Path(s.init_from).expanduser())
        if source_is_there and _starting_weights(s, task, own)["init_from"] != run.fingerprints.get(
            "init_from"
        ):
            raise UsageError(
                f"the weights in init_from={s.init_from} have changed since: choose another `out`"
            )
        if (
            run.status == "finished"
            and s.steps == run.settings.steps
            and _scoring(s) != _scoring(run.settings)
        ):
            raise UsageError("it is finished; `python -m experiments.evaluate` scores it in other ways")
    except UsageError as error:
        raise UsageError(f"cannot continue {run.path}: {error}") from error
    return Planned(run.path, s, task, frozenset({*run.given, *values}), run.fingerprints | fingerprints, True)


def _refuse_other_objects(run: Run, s: Settings, fingerprints: Mapping[str, Any]) -> None:
    for name in OWNABLE:
        value = getattr(s, name)
        if (value.startswith(OWN) or name in fingerprints) and not run.is_same(name, value, fingerprints):
            mine, theirs = (text.removeprefix(OWN) for text in (value, getattr(run.settings, name)))
            what = "env or one of the wrappers" if name == "env" and s.wrappers else name
            raise UsageError(
                f"this {what} ({mine}) does something other than its own ({theirs}) did: choose another `out`"
            )


def _fingerprints(s: Settings, task: Task, own: Own) -> dict[str, Any]:
    if not set(own) & set(OF_ALGORITHM):
        return task.fingerprints
    from dqn_jax.training.identity import fingerprints

    return task.fingerprints | fingerprints(s, task.spaces, own)


def _starting_weights(s: Settings, task: Task, own: Own) -> dict[str, str]:
    if not s.init_from:
        return {}
    from dqn_jax.training.identity import starting_weights

    return {"init_from": starting_weights(s, task.spaces, own)}


def _scoring(settings: Settings) -> tuple[int, str]:
    return settings.eval_episodes, recipes.protocol(settings)


def _runs_in(folder: Path) -> list[Run]:
    """The run that a folder is, or the seeds that it holds. Other content is refused, never overwritten."""
    if is_run(folder):
        return [Run(folder)]
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file: choose another `out`")
    entries = [entry for entry in folder.glob("*") if entry.name not in (LOCK, CONFIG + PARTIAL)]
    seeds = [entry for entry in entries if re.fullmatch(r"seed_\d+", entry.name) and entry.is_dir()]
    runs = sorted((run for entry in seeds for run in _runs_in(entry)), key=lambda run: run.settings.seed)
    if len(seeds) < len(entries) and not runs:
        raise UsageError(f"{folder} is not empty and holds no run: choose another `out`")
    return runs


def _fresh_folder(settings: Settings) -> Path:
    name = re.sub(r"[^\w-]+", "_", f"{re.split('[:/]', settings.env)[-1]}_{settings.agent}").strip("_")[:80]
    stem = f"{name}_{time.strftime('%Y%m%d-%H%M%S')}"
    return Path("runs") / (f"{stem}_{os.urandom(2).hex()}")
