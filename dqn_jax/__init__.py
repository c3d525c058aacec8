"""Deep Q-learning in JAX.

Names are imported on first use, so that help texts and refusals do not wait for JAX.
"""

import importlib
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "Agent": "settings.agents",
    "Interrupted": "errors",
    "JaxEnv": "envs.jax_env",
    "Policy": "policy",
    "Run": "runs.folder",
    "Settings": "settings.fields",
    "TrainingError": "errors",
    "UsageError": "errors",
    "act": "acting",
    "compare": "analysis.comparison",
    "evaluate": "training.evaluation",
    "film": "analysis.video",
    "load": "policy",
    "make_env": "policy",
    "train": "training.launch",
    "update": "learner",
}
_PUBLIC_MODULES = ("acting", "heads", "learner", "losses", "networks", "replay", "schedules", "targets")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"dqn_jax.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"dqn_jax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'dqn_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_PUBLIC_MODULES]
