"""Time this library beside Stable-Baselines3, SBX, CleanRL, rejax and purejaxql, on the same work.

  python -m experiments.benchmark [--case=NAME] [--out=DIR]

Each peer's packages are installed from PyPI into an environment of its own on first use. CleanRL and purejaxql
race only if a clone is named. Keep the machine otherwise idle. All cases take about an hour on two cores.
"""

from pathlib import Path
from typing import Any

from dqn_jax.errors import Interrupted, UsageError, choose, say
from dqn_jax.runs.files import claim
from dqn_jax.settings import cli
from dqn_jax.settings.parsing import parse_number
from experiments.benchmark.cases import NAMES, RACES
from experiments.benchmark.peers import REQUIREMENTS, SCRIPTS, TITLES, Peers

FLAGS = {
    "case": cli.Flag(f"cases, parted by commas; by default all: {', '.join(NAMES)}", repeatable=True),
    "cleanrl": cli.Flag("a clone of github.com/vwxyzjn/cleanrl"),
    "purejaxql": cli.Flag("a clone of github.com/mttga/purejaxql"),
    "rounds": cli.Flag("turns that each side gets; 3 by default"),
    "seed": cli.Flag("seed of the Pong run in pong_to_18"),
    "out": cli.Flag("folder for the results, and for the peers' environments; runs/benchmark by default"),
    "replay_on_device": cli.Flag("in races of steps per second, keep our replay on the device", switch=True),
} | {
    f"{peer}_python": cli.Flag(f"a Python that already has what {TITLES[peer]} needs")
    for peer in REQUIREMENTS
}


def main(
    case: Any = NAMES,
    rounds: Any = 3,
    seed: Any = 0,
    out: str = "runs/benchmark",
    replay_on_device: bool = False,
    **places: str,
) -> None:
    # Races go first: a worker's peak memory starts at that of this process, which the other cases raise.
    names = sorted(
        {choose("case", name, NAMES) for text in case for name in text.split(",")}, key=NAMES.index
    )
    rounds, folder = parse_number("rounds", rounds, whole=True, low=1), Path(out).expanduser()
    seed = parse_number("seed", seed, whole=True)
    folder.mkdir(parents=True, exist_ok=True)
    clones = {
        name: Path(path).expanduser().resolve()
        for name, path in places.items()
        if not name.endswith("_python")
    }
    for flag, script in SCRIPTS.values():
        if flag in clones and not (clones[flag] / script).exists():
            raise UsageError(f"{clones[flag]} is not a clone of {flag}: it has no {script}")
    claim(folder, ["speed.png", *(f"{name}.csv" for name in names)])
    peers = Peers(
        folder / "peers",
        {name.removesuffix("_python"): path for name, path in places.items() if name not in clones},
        clones,
    )

    from dqn_jax.analysis import tables
    from experiments.benchmark import accelerator, race, report, same_work, wide

    special = {
        "pong_to_18": lambda: race.race_to_pong_18(peers, folder, seed),
        "same_updates": lambda: same_work.compare_updates(peers),
        "same_curve": lambda: same_work.compare_curves(peers, folder),
        "wide": lambda: list(wide.measure_variations()),
        "large_replay": lambda: list(wide.measure_large_replay()),
        "accelerator": lambda: list(accelerator.check_and_time()),
        "long_run": lambda: list(wide.measure_long_runs()),
    }
    for name in names:
        try:
            rows = (
                special[name]()
                if name in special
                else race.race(name, peers, rounds, replay_on_device=replay_on_device)
            )
        except Interrupted:  # its runs are temporary, so there is nothing to continue
            raise KeyboardInterrupt from None
        if not rows:
            continue
        tables.write_csv(folder / f"{name}.csv", rows)
        say(tables.markdown(rows))
        if name in RACES:
            report.draw_chart(folder, folder / "speed.png")
    say(f"Results: {folder}")


if __name__ == "__main__":
    cli.run_command(__doc__, FLAGS, main)
