"""Files that are either whole or absent, and that show when they are damaged."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from dqn_jax.errors import UsageError

PARTIAL = ".dqn_jax_partial"  # ending of a file that is being written
_WRITTEN = ".dqn_jax_outputs"  # the hashes of what `write_output` wrote in a folder


def damaged(path: Path, reason: object) -> UsageError:
    return UsageError(f"{path} is damaged or missing ({reason})")


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def claim(folder: Path, names: Iterable[str]) -> None:
    """Refuses to go on if a file of such a name is there, and is not as `write_output` left it."""
    for path in (folder / name for name in names):
        if path.exists() and not _is_ours(path):
            raise UsageError(
                f"{path} is not a file that this command wrote: move it, or choose another `out`"
            )


def write_output(path: Path, content: bytes | None) -> None:
    """Writes a table or figure in a folder that may hold the user's files too. None removes an earlier one."""
    if content is None:
        if path.exists() and _is_ours(path):
            path.unlink()
        return
    claim(path.parent, [path.name])
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / _WRITTEN).open("a") as record:  # first, so that a stop cannot disown the file
        record.write(hashlib.sha256(content).hexdigest() + "\n")
    write_atomically(path, content)


def _is_ours(path: Path) -> bool:
    record = path.parent / _WRITTEN
    return (
        path.is_file()
        and record.exists()
        and hashlib.sha256(path.read_bytes()).hexdigest() in record.read_text()
    )


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = 2) -> None:
    write_atomically(path, (json.dumps(content, indent=indent) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise damaged(path, error) from error


def write_arrays(path: Path, arrays: Mapping[str, Any], notes: Mapping[str, Any] | None = None) -> None:
    """A safetensors file, with JSON notes and a checksum of both in its metadata."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}  # others get scrambled
    text = json.dumps(notes or {})
    write_atomically(path, safetensors.numpy.save(arrays, {"notes": text, "crc32": _checksum(arrays, text)}))


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays, metadata = (
                {name: file.get_tensor(name) for name in file.offset_keys()},
                file.metadata() or {},
            )
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from error
    if metadata.get("crc32") != _checksum(arrays, metadata.get("notes", "")):
        raise damaged(path, "its checksum does not match")
    return arrays, json.loads(metadata["notes"])


def _checksum(arrays: Mapping[str, np.ndarray], notes: str) -> str:
    crc = zlib.crc32(notes.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(array.data, zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), crc))
    return str(crc)
