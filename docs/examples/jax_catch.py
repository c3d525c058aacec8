"""Catch, as two pure JAX functions. Acting, the game, the replay and learning run in one XLA loop."""

import jax
import jax.numpy as jnp

import dqn_jax

ROWS, COLUMNS = 8, 5


def picture(state):
    board = jnp.zeros((ROWS, COLUMNS), bool)
    return board.at[state["row"], state["ball"]].set(True).at[-1, state["paddle"]].set(True).ravel()


def reset(key):
    state = {"row": 0, "ball": jax.random.randint(key, (), 0, COLUMNS), "paddle": COLUMNS // 2}
    return state, picture(state)


def step(state, action, key):
    state = state | {
        "row": state["row"] + 1,
        "paddle": jnp.clip(state["paddle"] + action - 1, 0, COLUMNS - 1),
    }
    landed = state["row"] == ROWS - 1
    reward = landed * jnp.where(state["ball"] == state["paddle"], 1.0, -1.0)
    return state, picture(state), reward, landed, False  # the last two: terminated, truncated


catch = dqn_jax.JaxEnv(reset, step, num_actions=3, name="Catch")
run = dqn_jax.train(catch, steps=40_000, figures=False, quiet=True)
print(f"{run.settings.driver} driver: score {run.summary['eval_return']:.2f}")
