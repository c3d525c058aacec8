"""Compare runs: group those that differ only by seed, and give tables with intervals and learning curves.

python -m experiments.compare RUN_OR_FOLDER... --out=DIR
"""

import dqn_jax
from dqn_jax.errors import say
from dqn_jax.settings import cli


def main(*paths: str, out: str | None = None) -> None:
    say(dqn_jax.compare(*paths, out=out))
    say(f"Tables and curves: {out}" if out else "Give --out=DIR for these tables as files, and for curves.")


if __name__ == "__main__":
    cli.run_command(__doc__, {"out": cli.Flag("folder for the tables and curves")}, main, takes_paths=True)
