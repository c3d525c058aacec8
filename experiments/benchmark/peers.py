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

REQUIREMENTS = {
    "sb3": ("stable-baselines3", "ale-py", "opencv-python-headless"),
    "sbx": ("sbx-rl",),
    "rejax": ("rejax", "gymnax==0.0.9"),
}
TITLES = {"dqn_jax": "dqn-jax", "sb3": "Stable-Baselines3", "sbx": "SBX", "rejax": "rejax"}


@dataclasses.dataclass(frozen=True)
class Peers:
    """Installs each peer from PyPI into `folder` on first use, unless `pythons` names one that has it."""

    folder: Path
    pythons: Mapping[str, str]

    def python(self, library: str) -> str:
        if library == "dqn_jax":
            return sys.executable
        if library in self.pythons:
            return self.pythons[library]
        home = self.folder / library
        if not (home / "installed").exists():
            say(f"Installing {TITLES[library]} into {home}")
            venv.create(home, with_pip=True)
            timed_run([str(home / "bin/python"), "-m", "pip", "install", *REQUIREMENTS[library]])
            (home / "installed").touch()
        return str(home / "bin/python")

    def measure(self, library: str, work: Mapping[str, Any], job: str | None = None, **variables: str) -> Any:
        """A worker's result, with the `seconds` that its whole process took."""
        command = [self.python(library), "-P", str(Path(__file__).with_name("worker.py")), job or library]
        if library == "dqn_jax":  # this copy of the library, installed or not
            variables["PYTHONPATH"] = os.pathsep.join(
                [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
            )
        seconds, printed = timed_run(command, json.dumps(work), **variables)
        return json.loads(printed.splitlines()[-1]) | {"seconds": seconds}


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
