"""Periodic resets of the head (Nikishin et al. 2022): the values collapse, and the replay brings them back."""

import jax

import dqn_jax


def reset_head(params, updates, key, fresh_params):
    due = (updates % 10_000 == 0) & (updates <= 20_000)
    return params | {"head": jax.lax.cond(due, lambda: fresh_params()["head"], lambda: params["head"])}


run = dqn_jax.train(
    "CartPole-v1", after_update=reset_head, log_period=1_000, driver="compiled", figures=False, quiet=True
)
values = run.table("metrics")["mean_max_q"]  # update 20,000 is at step 81,000
print(
    f"mean max Q before the second reset {values[79]:.0f}, after it {values[80]:.0f}, at the end {values[-1]:.0f}"
)
print(f"score {run.summary['eval_return']:.0f}")
