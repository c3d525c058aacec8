"""Train on any Gymnasium or JAX environment with discrete actions.

  python -m experiments.train --env=LunarLander-v3 [--agent=dueling] [--seeds=5]
  python -m experiments.train --env=my_module:MyEnv-v0 --agent=my_module:my_agent
  python -m experiments.train --env=pgx/minatar-breakout --agent=pqn
  python -m experiments.train --out=RUN    (continues a run as it is)

The recipe gives the default of every other flag; config.json in the run folder shows them all.
"""

from typing import Any

import dqn_jax
from dqn_jax.settings import cli


def main(**settings: Any) -> None:
    if not {"env", "out", "config"} & set(settings):
        raise dqn_jax.UsageError("name an environment, as in --env=Acrobot-v1")
    dqn_jax.train(**settings)


if __name__ == "__main__":
    cli.run_command(__doc__, cli.setting_flags(), main)
