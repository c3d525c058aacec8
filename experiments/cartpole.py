"""Train on CartPole-v1, and draw the pole's angle during and after training.

  python -m experiments.cartpole --agent=dqn|ddqn|dueling|mtqn|rainbow|pqn [--obs=state|positions|pixels|rendered]

Training runs in the compiled driver unless --driver=host is given; evaluation always plays Gymnasium's own
environment. The recipe gives the default of every other flag; config.json in the run folder shows them all.
"""

from typing import Any

import dqn_jax
from dqn_jax.settings import cli
from dqn_jax.settings.fields import Settings, without_effect


def main(**given: Any) -> None:
    from dqn_jax.runs.config_file import with_config

    given = with_config(given)
    needs_gymnasium = any(given.get(name) for name in ("env_kwargs", "wrappers", "subprocesses"))
    needs_gymnasium |= str(given.get("obs")).lower() == "rendered"
    dqn_jax.train(**({} if needs_gymnasium else {"driver": "compiled"}) | given | {"env": "CartPole-v1"})


if __name__ == "__main__":
    of_atari = [name for name, when in without_effect(Settings(), ()).items() if when.strict]
    cli.run_command(__doc__, cli.setting_flags(leave_out=("env", *of_atari)), main)
