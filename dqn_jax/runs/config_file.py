"""Settings from a file: one that a user wrote, or another run's config.json."""

import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dqn_jax.errors import UsageError
from dqn_jax.runs.folder import CONFIG, Run
from dqn_jax.settings import recipes, resolution
from dqn_jax.settings.agents import AGENTS, Agent
from dqn_jax.settings.fields import FIELDS, without_effect
from dqn_jax.settings.own import not_imported


def with_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, laid over the settings of the file that its `config` names, if any."""
    given = {name: value for name, value in given.items() if value is not None}
    if "config" not in given:
        return given
    if not isinstance(path := given.pop("config"), str | os.PathLike):
        raise UsageError(f"config must be the path of a file, not {path!r}")
    path = Path(path).expanduser()
    path = path / CONFIG if path.is_dir() else path
    content = _read(path)
    if "format_version" in content:
        return _of_run(Run(path.parent, content), given) | given
    content = {str(name).strip().lower().replace("-", "_"): value for name, value in content.items()}
    return {("env" if name == "game" else name): value for name, value in content.items()} | given


def _read(path: Path) -> dict[str, Any]:
    import yaml

    readers: dict[str, Any] = {
        ".toml": lambda content: tomllib.loads(content.decode("utf-8-sig")),
        ".yaml": yaml.safe_load,
        ".yml": yaml.safe_load,
    }
    try:
        content = readers.get(path.suffix.lower(), json.loads)(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise UsageError(
            f"cannot read {path} as JSON, or as .toml or .yaml by its ending: {reason}"
        ) from error
    if not isinstance(content, dict):
        raise UsageError(f'{path} must hold settings by name, as in {{"steps": 50000}}')
    return content


def _of_run(run: Run, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fewest settings that make this run again, so that a new `steps` or `agent` brings its own numbers."""
    s = run.settings
    names = [*run.given, "env", "agent", "recipe", "steps"]
    idle = without_effect(s, run.traits)
    for _ in FIELDS:  # one departure at a time, since others may merely follow from it
        usual = resolution.fill_in({name: getattr(s, name) for name in names}, run.traits)
        departures = [name for name in FIELDS if getattr(usual, name) != getattr(s, name)]
        if not (departures := [name for name in departures if name not in names and name not in idle]):
            break
        names.append(departures[0])
    values = {name: getattr(s, name) for name in names if name not in ("out", "seeds")}
    if "agent" in given and s.agent not in AGENTS:
        values = {name: value for name, value in values.items() if name not in Agent.__dataclass_fields__}
    agent = s.agent if "agent" in run.given else recipes.agent_that_suits(s.agent, given)
    values["agent"] = agent if agent in AGENTS else Agent(agent)
    for name, value in values.items():
        if name not in given and name != "init_from" and isinstance(value, str) and ":" in value:
            raise not_imported(name, value)
    return values
