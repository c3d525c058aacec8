"""Run a grid of trainings on Ray, on this machine or on a cluster.

  python -m experiments.sweep --game=atari57 --agent=dqn,rainbow --seeds=5 --out=runs/sweep [--address=auto]
  python -m experiments.sweep --env=Acrobot-v1 --learning_rate=1e-3,3e-4 --out=runs/rates --print

Any setting takes several values (switches too: --noisy=true,false), parted by commas or by repeating the
flag (hidden_sizes, env_kwargs and wrappers: only by repeating). The same command again does only what is missing.
"""

from pathlib import Path
from typing import Any

from dqn_jax import TrainingError, UsageError
from dqn_jax.errors import say
from dqn_jax.settings import cli
from dqn_jax.settings.parsing import parse_number

FLAGS = {
    "game": cli.Flag("Atari games; atari57 and atari2013 stand for those sets", repeatable=True),
    "out": cli.Flag("folder for all runs; on a cluster, one that every node sees"),
    "address": cli.Flag("an existing Ray cluster, as in auto or host:6379"),
    "cpus": cli.Flag("CPUs that each run asks for; 1 by default"),
    "gpus": cli.Flag("GPU share that each run asks for, as in 0.25; 0 by default"),
    "tpus": cli.Flag("TPU chips that each run asks for, 0 or 1; 0 by default"),
    "print": cli.Flag("only list one resumable command for each run; needs no Ray", switch=True),
}


def main(
    out: str = "", address: str | None = None, cpus: Any = 1, gpus: Any = 0, tpus: Any = 0, **typed: Any
) -> None:
    from dqn_jax.runs.config_file import with_config
    from experiments.sweep import grid

    if not out:
        raise UsageError("name a folder for the runs, as in --out=runs/sweep")
    only_print, folder = typed.pop("print", False), Path(out).expanduser()
    cpus, gpus = parse_number("cpus", cpus, whole=True, low=1), parse_number("gpus", gpus, whole=False)
    if gpus > 1:
        raise UsageError("a run uses one device, so gpus must be at most 1")
    resources = {"CPU": cpus, "GPU": gpus, "TPU": parse_number("tpus", tpus, whole=True, high=1)}
    axes = {name: grid.split_values(name, texts) for name, texts in typed.items() if name != "config"}
    if "config" in typed:  # one value for each setting that no flag names
        filed = with_config({"config": typed["config"][-1]} | {name: True for name in axes})
        axes = {
            name: [value]
            for name, value in filed.items()
            if name != "out" and (name != "env" or "game" not in axes)
        } | axes
    runs = grid.expand(axes, folder)
    if only_print:
        say("\n".join(run.command for run in runs))
        return

    from experiments.sweep.cluster import sweep

    if failures := sweep(runs, folder, address, resources):
        raise TrainingError(f"{len(failures)} of {len(runs)} runs failed; the others are finished")
    say(f"All runs are finished. `python -m experiments.compare` makes tables of {folder}")


if __name__ == "__main__":
    axes = {
        name: cli.Flag(flag.doc, repeatable=True)
        for name, flag in cli.setting_flags(leave_out=("out",)).items()
    }
    cli.run_command(__doc__, FLAGS | axes, main)
