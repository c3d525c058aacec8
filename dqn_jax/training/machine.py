"""What this machine offers: devices, cores and memory. No setting is ever derived from them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from dqn_jax.algorithm import Algorithm
from dqn_jax.envs.spaces import Spaces
from dqn_jax.errors import UsageError
from dqn_jax.runs.checkpoint import stored_bytes
from dqn_jax.settings.fields import Settings

BYTES_OF_A_PROCESS = 1e9  # Python, JAX, the environments and a usual update's temporaries
_COPIES_OF_WEIGHTS = 7  # online, target, gradient, two of the optimiser's, the change, and one being saved
# For each version of cgroups: its folder, and the names of the limit, the usage and the cache that can be dropped.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def describe(device: Any) -> str:
    return (
        device.platform
        if device.device_kind == device.platform
        else f"{device.platform} ({device.device_kind})"
    )


def cores() -> int:
    return os.process_cpu_count() or 1


def free_memory(root: Path = Path("/")) -> float:
    """Bytes of RAM that this process can still get."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Under each limit from this process's cgroup up to the root: Slurm sets its own on one in between."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for mount, limit, usage, caches in (
            _CGROUPS[name] for name in controllers.split(",") if name in _CGROUPS
        ):
            inside = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / mount / level for level in (inside, *inside.parents)):
                if (most := _text(folder / limit)).isdigit():
                    counts = dict(row.split() for row in _text(folder / "memory.stat").splitlines())
                    yield (
                        int(most)
                        - int(_text(folder / usage) or 0)
                        + sum(int(counts.get(name, 0)) for name in caches)
                    )


def _text(path: Path) -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else ""


def bytes_needed(s: Settings, spaces: Spaces, algorithm: Algorithm) -> dict[str, int]:
    """By each large part of a run, found without allocating it."""
    actor, step = algorithm.learner.actor, spaces.blank_step(s.num_envs)
    variables = jax.eval_shape(actor.init, np.zeros(2, np.uint32), spaces.blank_step(1))
    memory = actor.blank_carry(variables, step).memory
    replay = stored_bytes(jax.eval_shape(lambda: algorithm.replay.empty(step, memory, jax.numpy.zeros)))
    filled = (
        1 if _on_device(s) else min(s.steps / s.replay_capacity, 1)
    )  # NumPy takes memory as it is written
    per_sample = 2 * s.frame_stack * stored_bytes(spaces.blank_step(1).obs) + 16 * sum(s.hidden_sizes)
    return {
        "replay": int(replay * filled),
        "network": _COPIES_OF_WEIGHTS * stored_bytes(variables),
        "batch": 2 * s.batch_size * per_sample,
    }


def runs_that_fit(s: Settings, spaces: Spaces, algorithm: Algorithm, wanted: int) -> int:
    """How many runs can be held at once. NumPy would allocate a replay that is too large, and die hours later."""
    parts, stats = bytes_needed(s, spaces, algorithm), jax.local_devices()[0].memory_stats()
    needed, room, place = sum(parts.values()), free_memory(), "memory"
    if _on_device(s) and stats:
        room, place = stats["bytes_limit"], "device memory"
    room -= min(BYTES_OF_A_PROCESS, room / 2)
    if needed > room:
        what, remedy = {
            "replay": (f"a replay of {s.replay_capacity:,} steps", "replay_capacity"),
            "network": ("this network", "hidden_sizes or width"),
            "batch": (f"a batch of {s.batch_size:,}", "batch_size"),
        }[largest := max(parts, key=parts.__getitem__)]
        left = max(room - needed + parts[largest], 0)
        raise UsageError(
            f"{what} needs {parts[largest] / 1e9:,.1f} GB, "
            f"and {left / 1e9:,.1f} GB of {place} is free for it: lower {remedy}"
        )
    return min(wanted, int(room // needed))


def _on_device(s: Settings) -> bool:
    return s.replay_on_device or s.driver == "compiled"
