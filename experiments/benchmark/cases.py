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
# The JAX races run as users run us: with the default recipe's scaling of inputs and rewards, and its logging.
_AS_USERS_DO = dict(
    normalize=True, refit_inputs=True, normalize_rewards=True, loss="squared", max_grad_norm=0.0
)
_GYMNAX_DQN = (
    _SHARED
    | _AS_USERS_DO
    | dict(  # rejax updates once per step of all environments, hence ten of them
        env="gymnax/Acrobot-v1",
        agent="ddqn",
        num_envs=10,
        hidden_sizes=(64, 64),
        learning_rate=2.5e-4,
        batch_size=128,
        update_period=10,
        target_period=500,
        learning_starts=1_000,
        steps=300_000,
    )
)
_GYMNAX_PQN = _GYMNAX_DQN | dict(  # rejax's defaults: 64 steps of 64 environments, once over in 16 batches
    agent="pqn",
    num_envs=64,
    n_step=32,
    td_lambda=0.9,
    batch_size=256,
    update_period=256,
    update_burst=16,
    target_period=0,
    replay_capacity=8_192,
    learning_starts=0,
    steps=4_096 * 500,
)
_MINATAR = _GYMNAX_PQN | dict(  # purejaxql's: 32 steps of 128 environments, twice over in 32 batches
    env="gymnax/Breakout-MinAtar",
    num_envs=128,
    hidden_sizes=(128,),
    n_step=16,
    td_lambda=0.65,
    learning_rate=5e-4,
    final_rate_fraction=0.0,
    max_grad_norm=10.0,
    batch_size=128,
    update_period=64,
    update_burst=64,
    replay_capacity=4_608,
    steps=4_096 * 25,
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

_ATARI_PEERS = ("sb3", "cleanrl_jax", "cleanrl_torch")
CASES = {
    "pong_2015": Case("Pong, 2015 network", _PONG, _ATARI_PEERS),
    "pong_2015_bfloat16": Case(
        "Pong, 2015 network, ours in bfloat16", _PONG | {"precision": "bfloat16"}, _ATARI_PEERS
    ),
    "pong_2013": Case(
        "Pong, 2013 network", _PONG | {"convolutions": "nips2013", "hidden_sizes": (256,)}, _ATARI_PEERS
    ),
    "minatar": Case("MinAtar Breakout, PQN", _MINATAR, ("purejaxql",)),
    "gymnax_dqn": Case("gymnax's Acrobot, Double DQN, 1 seed", _GYMNAX_DQN, ("rejax",)),
    "gymnax_dqn_16": Case(
        "gymnax's Acrobot, Double DQN, 16 seeds", _GYMNAX_DQN | {"seeds": 16, "steps": 60_000}, ("rejax",)
    ),
    "gymnax_pqn": Case("gymnax's Acrobot, PQN, 1 seed", _GYMNAX_PQN, ("rejax",)),
    "gymnax_pqn_16": Case(
        "gymnax's Acrobot, PQN, 16 seeds", _GYMNAX_PQN | {"seeds": 16, "steps": 4_096 * 120}, ("rejax",)
    ),
    "acrobot": Case("Acrobot, host loop, SB3's default sizes", _ACROBOT | _SB3_DEFAULTS, ("sb3", "sbx")),
    "acrobot_zoo": Case("Acrobot, host loop, the Zoo's sizes", _ACROBOT, ("sb3", "sbx")),
    "cartpole_command": Case(
        "Whole command to a solved CartPole", ZOO_CARTPOLE, ("sbx",), whole_process=True
    ),
}
RACES = (*CASES, "pong_to_18")
NAMES = (*RACES, "same_updates", "same_curve", "wide", "long_run", "large_replay", "accelerator")
SB3_STEPS_TO_PONG_18 = 1_000_000  # its published evaluation log first reaches 18 at 1.01M steps
