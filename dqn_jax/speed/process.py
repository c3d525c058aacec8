"""Choices that hold for the whole process."""

import ctypes
import functools
import importlib
import os
import platform
import threading
from pathlib import Path

import jax

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for these options
_REUSED_BYTES = 2**28


def configure_xla() -> None:
    """Takes effect unless JAX has already started.

    GPU runs become repeatable and modest with memory, unless the environment says otherwise. CPU programs run
    in the calling thread: a hand-over to another costs more than a small step, and emulators have their own.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("--"):  # XLA then takes it for the name of a file of flags
        flags = " ".join(Path(flags).read_text().splitlines())
    if "xla_gpu_deterministic_ops" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@functools.cache
def reuse_freed_memory() -> None:
    """glibc would hand an update's temporaries back to the system, and fault them in anew at each update."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _REUSED_BYTES)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2 * _REUSED_BYTES)


@functools.cache
def import_in_background(module: str) -> None:
    """A slow import then takes place while compiled code runs, which needs no interpreter."""
    threading.Thread(target=importlib.import_module, args=[module]).start()
