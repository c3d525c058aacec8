"""Train on an Atari game from pixels.

  python -m experiments.atari --game=Pong [--recipe=fast] [--agent=dqn]

The recipe gives the default of every other flag; config.json in the run folder shows them all.
"""

from typing import Any

import dqn_jax
from dqn_jax.settings import cli


def main(game: str | None = None, **settings: Any) -> None:
    from dqn_jax.envs.names import identify_game

    if game is None and not {"out", "config"} & set(settings):
        raise dqn_jax.UsageError("name a game, as in --game=Pong")
    dqn_jax.train(**({} if game is None else identify_game(game)) | settings)


if __name__ == "__main__":
    game = {"game": cli.Flag("the game, as in Pong or space_invaders")}
    cli.run_command(__doc__, game | cli.setting_flags(leave_out=("env", "obs", "driver")), main)
