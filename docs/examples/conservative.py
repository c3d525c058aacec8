"""A conservative penalty, as in CQL (Kumar et al. 2020): Q is pushed down on actions that the replay lacks."""

import jax

import dqn_jax


def conservative(passes, td_losses):
    q = passes.online_tm1.q
    penalty = passes.mean(jax.nn.logsumexp(q, axis=-1) - passes.taken(q))
    return passes.mean(td_losses) + penalty, {"penalty": penalty}


def only_left(q, epsilon, steps, key):  # so that the replay never shows what pushing right is worth
    return jax.nn.one_hot(0 * q.argmax(-1), 2)


brief = dict(explore=only_left, steps=8_000, learning_starts=0, driver="compiled", figures=False, quiet=True)
run = dqn_jax.train("CartPole-v1", batch_loss=conservative, **brief)
left, right = dqn_jax.load(run).q_values([0, 0, 0, 0])
print(f"penalty {run.table('metrics')['penalty'].round(3)}")
print(f"Q of the action in the data {left:.1f}, and of the other {right:.1f}")
