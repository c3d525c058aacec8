"""The peers' own Python environments, and running a worker in one."""

import dataclasses
import json
import os
import subprocess
import sys
import time
import venv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dqn_jax.errors import TrainingError, say

_CLEANRL = ("torch", "gymnasium", "ale-py", "opencv-python-headless", "tyro", "tensorboard")
_GYMNAX = ("gymnax==0.0.9", "six")  # which it imports without requiring it
REQUIREMENTS = {
    "sb3": ("stable-baselines3", "ale-py", "opencv-python-headless"),
    "sbx": ("sbx-rl",),
    "rejax": ("rejax", *_GYMNAX),
    "cleanrl_jax": (*_CLEANRL, "jax", "flax", "optax"),
    "cleanrl_torch": _CLEANRL,
    "purejaxql": (*_GYMNAX, "optax", "chex", "hydra-core", "wandb"),
}
TITLES = {
    "dqn_jax": "dqn-jax",
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "rejax": "rejax",
    "cleanrl_jax": "CleanRL (JAX)",
    "cleanrl_torch": "CleanRL (PyTorch)",
    "purejaxql": "purejaxql",
}
# Those that are not on PyPI: the flag that names a clone, and the script in it that is run.
SCRIPTS = {
    "cleanrl_jax": ("cleanrl", "cleanrl/dqn_atari_jax.py"),
    "cleanrl_torch": ("cleanrl", "cleanrl/dqn_atari.py"),
    "purejaxql": ("purejaxql", "purejaxql/pqn_minatar.py"),
}


@dataclasses.dataclass(frozen=True)
class Peers:
    """Installs each peer's packages from PyPI into `folder` on first use, unless `pythons` names one that has them."""

    folder: Path
    pythons: Mapping[str, str]
    clones: Mapping[str, Path] = dataclasses.field(default_factory=dict)

    def has(self, library: str) -> bool:
        return library not in SCRIPTS or SCRIPTS[library][0] in self.clones

    def python(self, library: str) -> str:
        if library == "dqn_jax":
            return sys.executable
        if library in self.pythons:
            return self.pythons[library]
        home = self.folder / library
        if not (home / "installed").exists():
            say(f"Installing what {TITLES[library]} needs into {home}")
            venv.create(home, with_pip=True)
            timed_run([str(home / "bin/python"), "-m", "pip", "install", *REQUIREMENTS[library]])
            (home / "installed").touch()
        return str(home / "bin/python")

    def packages(self, library: str) -> str:
        """The folder of a peer's packages."""
        return timed_run([self.python(library), "-c", "import site; print(site.getsitepackages()[0])"])[
            1
        ].strip()

    def measure(self, library: str, work: Mapping[str, Any], job: str | None = None, **variables: str) -> Any:
        """A worker's result, with the `seconds` that its whole process took."""
        command = [self.python(library), "-P", str(Path(__file__).with_name("worker.py")), job or library]
        if library == "dqn_jax":  # this copy of the library, installed or not
            variables["PYTHONPATH"] = os.pathsep.join(
                [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
            )
        if library in SCRIPTS:
            flag, script = SCRIPTS[library]
            work = {**work, "script": str(self.clones[flag] / script)}
            variables |= {"PYTHONPATH": str(self.clones[flag]), "PYTHONDONTWRITEBYTECODE": "1"}
        seconds, printed = timed_run(command, json.dumps(work), **variables)
        result = json.loads(printed.splitlines()[-1]) | {"seconds": seconds}
        if library in SCRIPTS:
            result["version"] = timed_run(
                ["git", "-C", str(self.clones[flag]), "rev-parse", "--short", "HEAD"]
            )[1].strip()
        return result


def timed_run(command: list[str], given: str = "", **variables: str) -> tuple[float, str]:
    """Runs a command without a compilation cache unless `variables` set one. Returns seconds and output."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("JAX_COMPILATION")
    }
    began = time.perf_counter()
    done = subprocess.run(command, input=given, capture_output=True, text=True, env=environment | variables)
    if done.returncode:
        raise TrainingError(
            f"`{' '.join(command)}` failed: {(done.stderr.strip() or 'no message').splitlines()[-1]}"
        )
    return time.perf_counter() - began, done.stdout
