"""From an environment's name as typed to the one that a run records."""

import importlib
import re
from typing import Any

import ale_py
import gymnasium

from dqn_jax.errors import UsageError, choose, squash, unknown
from dqn_jax.settings.fields import OWN

gymnasium.register_envs(ale_py)


def atari_games() -> dict[str, str]:
    """ROM names by game, as in {"SpaceInvaders": "space_invaders"}."""
    specs = gymnasium.registry.values()
    return {spec.name: spec.kwargs["game"] for spec in specs if spec.namespace == "ALE"}


def identify_game(typed: str) -> dict[str, Any]:
    """The settings that a game's name or an Atari id implies."""
    game, version = _split_atari_id(typed)
    if version not in (None, "0", "4", "5"):
        raise UsageError(f"unknown Atari id {typed!r}: its versions are v0, v4 and v5")
    sticky = {"sticky_actions": 0.25} if version in ("0", "5") else {}
    return {"env": "ALE/" + choose("game", game, atari_games())} | sticky


def identify(typed: str) -> dict[str, Any]:
    """The settings that an environment's name implies: `env`, and for some Atari ids `sticky_actions`."""
    if typed.startswith(OWN):
        return {"env": typed}
    library, _, name = typed.partition("/")
    if library.lower() in ("gymnax", "pgx"):
        from dqn_jax.envs.jax_libraries import canonical_name

        return {"env": canonical_name(library.lower(), name)}
    module, _, name = typed.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise UsageError(f"cannot import {module!r} for the environment {typed!r}: {error}") from error
    specs = [spec for spec in gymnasium.registry.values() if "ale_py" not in str(spec.entry_point)]
    exact = [spec for spec in specs if spec.id == name]
    alike = [
        spec for spec in specs if squash(name) in (squash(spec.id), squash(re.sub(r"-v\d+$", "", spec.id)))
    ]
    if exact or alike:
        newest = max(exact or alike, key=lambda spec: spec.version or 0)
        return {"env": f"{module}:{newest.id}" if module else newest.id}
    if module and not name.upper().startswith("ALE/") and module != "ale_py":
        raise UsageError(f"{module} neither defines nor registers an environment {name!r}")
    games = atari_games()
    if name.upper().startswith("ALE/") or squash(_split_atari_id(name)[0]) in map(squash, games):
        return identify_game(name)
    raise unknown("environment", name, [*(spec.id for spec in specs), *games])


def canonical(values: dict[str, Any], *, implied: bool = True) -> dict[str, Any]:
    """Settings with the environments' names as a run records them, and with what the name of `env` implies."""
    if "env" in values:
        named = identify(values["env"])
        values = (named if implied else {}) | values | {"env": named["env"]}
    if values.get("eval_env"):  # its name must itself carry any sticky actions
        named = identify(values["eval_env"])
        values = values | {"eval_env": named["env"] + "-v5" * ("sticky_actions" in named)}
    return values


def _split_atari_id(typed: str) -> tuple[str, str | None]:
    pattern = r"(?:ALE/)?(.*?)(?:NoFrameskip|Deterministic)?(?:-v(\d+))?"
    match = re.fullmatch(pattern, typed.strip(), re.IGNORECASE | re.DOTALL)
    assert match, "every part of the pattern is optional"
    return match[1], match[2]
