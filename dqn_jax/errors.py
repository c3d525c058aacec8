"""What reaches users as one line: failures, other messages, and the matching of names that they typed."""

import difflib
import os
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO


class UsageError(ValueError):
    """The request cannot be carried out as given."""


class TrainingError(RuntimeError):
    """A run could not go on. A note on the error says what is saved of it."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or SIGHUP stopped training, after saving it in `out`."""

    def __init__(self, out: Path) -> None:
        super().__init__(f"saved in {out}; the same call with this `out` continues the run")
        self.out = out


def in_one_line(error: BaseException) -> str:
    """An error with its notes. For one that is not ours, also its kind and where it was raised."""
    text = str(error)
    if not isinstance(error, UsageError | TrainingError | OSError):
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = f"{type(error).__name__}: {' '.join(text.split())} ({place.filename}, line {place.lineno})"
    return ". ".join([text, *getattr(error, "__notes__", ())])


def say(line: object, stream: TextIO | None = None) -> None:
    """Prints a line. A reader that has gone, as after `| head`, stops nothing."""
    stream = stream or sys.stdout
    try:
        print(line, file=stream, flush=True)
    except OSError:  # Python would otherwise fail on the same line again, when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def warn(line: str) -> None:
    say(f"Warning: {line}", sys.stderr)


def squash(name: str) -> str:
    """Drops case and punctuation, so that `space_invaders` equals `SpaceInvaders`."""
    return re.sub(r"[\W_]", "", name.lower())


def unknown(what: str, typed: str, valid: Iterable[str]) -> UsageError:
    """The error for a name that does not exist, with the nearest ones that do."""
    names = {squash(name): name for name in valid}
    near = difflib.get_close_matches(squash(typed), names, n=3, cutoff=0.5)
    if len(names) <= 8:
        hint = "choose from " + ", ".join(names.values())
    elif near:
        hint = "did you mean " + " or ".join(names[key] for key in near) + "?"
    else:
        hint = "valid names include " + ", ".join(list(names.values())[:8])
    return UsageError(f"unknown {what} {typed!r}: {hint}")


def choose(what: str, typed: str, valid: Iterable[str]) -> str:
    """The valid name that `typed` means."""
    valid = list(valid)
    matches = [name for name in valid if squash(name) == squash(typed)]
    if typed in matches:
        return typed
    if len(matches) == 1:
        return matches[0]
    raise unknown(what, typed, valid)
