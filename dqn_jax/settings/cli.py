"""What the commands in `experiments/` share: flags, help, and errors as one line. Imports no JAX."""

import os
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from dqn_jax.errors import Interrupted, TrainingError, UsageError, in_one_line, say, unknown
from dqn_jax.settings.fields import FIELDS
from dqn_jax.settings.recipes import RECIPES


class Flag(NamedTuple):
    doc: str
    switch: bool = False  # takes no value: --name or --noname
    repeatable: bool = False


def setting_flags(leave_out: Collection[str] = ()) -> dict[str, Flag]:
    """A flag for each setting, and `config`."""
    found = {"config": Flag("a JSON, TOML or YAML file of settings, or a run's config.json; flags win")}
    for name, field in FIELDS.items():
        choices = RECIPES if name == "recipe" else field.metadata["choices"]
        listed = f" ({', '.join(choices)})" if len(choices) > 1 else ""
        found[name] = Flag(field.metadata["doc"] + listed, switch=field.type is bool)
    return {name: flag for name, flag in found.items() if name not in leave_out}


def run_command(
    doc: str | None, known: Mapping[str, Flag], main: Callable[..., Any], *, takes_paths: bool = False
) -> None:
    """Calls `main` with the flags given as keywords, after any paths, and exits as a command should."""
    try:
        if {"-h", "-help", "--help", "--helpfull"} & set(sys.argv[1:]):
            say(_help(doc or "", known))
            return
        paths, given = _parse(sys.argv[1:], known)
        if paths and not takes_paths:
            raise UsageError(f"unexpected argument {paths[0]!r}: flags are written --name=value")
        # Compiled code is kept between commands, which makes a short run several seconds shorter.
        cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "dqn_jax"
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
        main(*paths, **given)
    except Interrupted as stopped:
        again = [*sys.orig_argv, *([] if given.get("out") else [f"--out={stopped.out}"])]
        _fail(f"Stopped. What was trained is saved; continue with:\n  {shlex.join(again)}", 130)
    except KeyboardInterrupt:
        _fail("Stopped.", 130)
    except Exception as error:
        # A failed run's folder has the traceback. Any other surprise is a bug, and shows its own.
        of_a_run = any(note.startswith("The run in") for note in getattr(error, "__notes__", ()))
        if not of_a_run and not isinstance(error, UsageError | TrainingError | OSError):
            raise
        _fail(f"Error: {in_one_line(error)}", 2 if isinstance(error, UsageError) else 1)


def _fail(message: str, status: int) -> None:
    say(message, sys.stderr)
    sys.exit(status)


def _parse(arguments: list[str], known: Mapping[str, Flag]) -> tuple[list[str], dict[str, Any]]:
    values = flags.FlagValues()
    for name, (doc, switch, _) in known.items():
        define: Any = flags.DEFINE_boolean if switch else flags.DEFINE_multi_string
        define(name, None, doc, flag_values=values)

    def plain(argument: str) -> str:  # --Learning-Rate is --learning_rate
        return re.sub(r"^--([^=]+)", lambda match: "--" + match[1].lower().replace("-", "_"), argument)

    for argument, following in zip(map(plain, arguments), [*arguments[1:], "--"], strict=False):
        if (
            (flag := known.get(argument.removeprefix("--")))
            and not flag.switch
            and following.startswith("--")
        ):
            raise UsageError(f"{argument} needs a value, as in {argument}=...")
    try:
        paths = values(["", *map(plain, arguments)])[1:]
    except flags.UnrecognizedFlagError as error:
        raise unknown("flag", f"--{error.flagname}", [f"--{name}" for name in known]) from None
    except flags.Error as error:
        raise UsageError(str(error)) from None
    given = {name: values[name].value for name in known if values[name].present}
    for name, value in given.items():
        if isinstance(value, list) and not known[name].repeatable:
            given[name] = value[-1]
    return paths, given


def _help(doc: str, known: Mapping[str, Flag]) -> str:
    lines = [doc.strip(), "", "Flags:"]
    for name, flag in known.items():
        head = f"  --{'[no]' * flag.switch}{name}".ljust(28)
        lines.append(textwrap.fill(flag.doc, 110, initial_indent=head + " ", subsequent_indent=" " * 29))
    return "\n".join(lines)
