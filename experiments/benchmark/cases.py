"""The work of each benchmark case, as our settings. The peers' workers read the same settings."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    title: str
    work: dict[str, Any]
    peers: tuple[str, ...]
    whole_process: bool = False  # time everything from start-up on, not steps per second


# Exploration is at its final rate, as in nearly all of a real run. SB3 always clips the gradient, so we do.
_SHARED: dict[str, Any] = dict(
    recipe="textbook",
    loss="huber",
    max_grad_norm=10.0,
    gamma=0.99,
    num_envs=1,
    epsilon_start=0.01,
    epsilon_end=0.01,
    epsilon_steps=1,
    update_burst=1,
    replay_capacity=10_000,
)
_PONG = _SHARED | dict(
    env="ALE/Pong",
    convolutions="nature2015",
    hidden_sizes=(512,),
    learning_rate=1e-4,
    batch_size=32,
    update_period=4,
    target_period=1_000,
    learning_starts=200,
    steps=1_400,
)
_COMPILED = _SHARED | dict(  # rejax updates once per step of all environments, hence ten of them
    env="CartPole-v1",
    driver="compiled",
    num_envs=10,
    hidden_sizes=(64, 64),
    loss="squared",
    max_grad_norm=0.0,
    learning_rate=2.5e-4,
    batch_size=128,
    update_period=10,
    target_period=500,
    learning_starts=1_000,
    steps=400_000,
    log_period=50_000,
)
_ACROBOT = _SHARED | dict(  # the Zoo's numbers
    env="Acrobot-v1",
    hidden_sizes=(256, 256),
    learning_rate=6.3e-4,
    batch_size=128,
    update_period=1,
    update_burst=4,
    target_period=250,
    learning_starts=200,
    steps=3_200,
)
_SB3_DEFAULTS = dict(hidden_sizes=(64, 64), batch_size=32, update_period=4, update_burst=1, steps=10_000)
ZOO_CARTPOLE: dict[str, Any] = _SHARED | dict(
    env="CartPole-v1",
    hidden_sizes=(256, 256),
    initializer="uniform",
    learning_rate=2.3e-3,
    batch_size=64,
    replay_capacity=100_000,
    update_period=2,
    update_burst=128,
    target_period=256,  # the Zoo's 10 takes effect only between bursts
    epsilon_start=1.0,
    epsilon_end=0.04,
    epsilon_steps=8_000,
    learning_starts=1_024,
    steps=49_920,
)

CASES = {
    "pong_2015": Case("Pong, 2015 network", _PONG, ("sb3",)),
    "pong_2015_bfloat16": Case("Pong, 2015 network, bfloat16", _PONG | {"precision": "bfloat16"}, ("sb3",)),
    "pong_2013": Case(
        "Pong, 2013 network", _PONG | {"convolutions": "nips2013", "hidden_sizes": (256,)}, ("sb3",)
    ),
    "cartpole_compiled": Case("CartPole, compiled, 1 seed", _COMPILED, ("rejax",)),
    "cartpole_16_seeds": Case(
        "CartPole, compiled, 16 seeds", _COMPILED | {"seeds": 16, "steps": 60_000}, ("rejax",)
    ),
    "acrobot": Case("Acrobot, host loop, SB3's default sizes", _ACROBOT | _SB3_DEFAULTS, ("sb3", "sbx")),
    "acrobot_zoo": Case("Acrobot, host loop, the Zoo's sizes", _ACROBOT, ("sb3", "sbx")),
    "cartpole_command": Case(
        "Whole command to a solved CartPole", ZOO_CARTPOLE, ("sbx",), whole_process=True
    ),
}
RACES = (*CASES, "pong_to_18")
NAMES = (*RACES, "same_updates", "same_curve", "wide", "long_run", "large_replay")
CLEANRL_OVER_SB3 = (
    1.2  # on Atari; CleanRL is not on PyPI, so it stands in at the most that it was seen to gain
)
SB3_STEPS_TO_PONG_18 = 1_000_000  # its published evaluation log first reaches 18 at 1.01M steps
