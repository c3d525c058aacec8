"""Q-learning's targets. Leading axes are batch axes throughout."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from dqn_jax.speed.layout import kept


@jax.jit
def allowed_only(q: Array, mask: Array | None) -> Array:
    """Q [..., actions] with forbidden actions so low that no rule picks them."""
    if mask is None:
        return q
    chex.assert_equal_shape([q, mask])
    return jnp.where(mask, q, -1e30)  # finite, so that probability 0 times it is 0


@jax.jit
def greedy(q: Array) -> Array:
    """Probability 1 on the first best action. [..., actions] in and out."""
    return jax.nn.one_hot(q.argmax(-1), q.shape[-1], dtype=q.dtype)


@jax.jit
def max_rule(q_online_t: Array, q_target_t: Array) -> Array:
    """Next-action probabilities of DQN: the target network both selects and evaluates (Mnih 2015)."""
    chex.assert_equal_shape([q_online_t, q_target_t])
    return greedy(q_target_t)


@jax.jit
def double_rule(q_online_t: Array, q_target_t: Array) -> Array:
    """Next-action probabilities of Double DQN: the online network selects (van Hasselt 2016)."""
    chex.assert_equal_shape([q_online_t, q_target_t])
    return greedy(q_online_t)


@jax.jit
def td_target(reward: Array, discount: Array, probabilities_t: Array, q_t: Array) -> Array:
    """y = r + discount * Q(s', a'), with a' chosen by a rule. The last two inputs are [..., actions]."""
    chex.assert_equal_shape([probabilities_t, q_t])
    chex.assert_equal_shape([reward, discount, q_t[..., 0]])
    return reward + discount * (probabilities_t * q_t).sum(-1)


@jax.jit
def n_step_return(rewards: Array, steps: Array, terminated: Array, gamma: float) -> tuple[Array, Array]:
    """The discounted sum of the first `steps` of `rewards` [..., n], and the discount on what follows.

    That discount is gamma to the steps really taken, or 0 if the last of them terminated.
    """
    chex.assert_equal_shape([rewards[..., 0], steps, terminated])
    delay = jnp.arange(rewards.shape[-1])
    weight = jnp.power(gamma, delay)
    total = jnp.where(delay < steps[..., None], weight * rewards, 0).sum(-1)
    return total, jnp.where(terminated, 0, jnp.power(gamma, steps))


@jax.jit
def lambda_return(
    rewards: Array, values: Array, steps: Array, terminated: Array, gamma: float, td_lambda: float
) -> tuple[Array, Array]:
    """Q(lambda): G = r + gamma * ((1 - lambda) * v' + lambda * G'), over `steps` steps (Peng and Williams 1996).

    `values` [..., n] is max Q of the state that each reward led to. Like `n_step_return`, which is lambda = 1,
    this returns all but the last state's value, and the discount on that.
    """
    chex.assert_equal_shape([rewards, values])
    delay = jnp.arange(rewards.shape[-1])
    on_the_way = jnp.where(delay < steps[..., None] - 1, gamma * (1 - td_lambda) * values, 0)
    total, _ = n_step_return(rewards + on_the_way, steps, terminated, gamma * td_lambda)
    return total, jnp.where(terminated, 0, gamma * jnp.power(gamma * td_lambda, jnp.maximum(steps - 1, 0)))


@jax.jit
def soft_policy(q: Array, temperature: float) -> tuple[Array, Array]:
    """softmax(Q / temperature) [..., actions], and its entropy times the temperature [...]."""
    log_policy = jax.nn.log_softmax((q - q.max(-1, keepdims=True)) / temperature)
    policy = jnp.exp(log_policy)
    return policy, -temperature * jnp.where(policy > 0, policy * log_policy, 0).sum(-1)


@jax.jit
def munchausen_bonus(q_tm1: Array, a_tm1: Array, temperature: float, scale: float) -> Array:
    """scale * temperature * log policy(a), floored at -scale, to add to the reward (Vieillard 2020)."""
    chex.assert_equal_shape([q_tm1[..., 0], a_tm1])
    log_policy = jax.nn.log_softmax((q_tm1 - q_tm1.max(-1, keepdims=True)) / temperature)
    taken = jnp.take_along_axis(log_policy, a_tm1[..., None], axis=-1)[..., 0]
    return scale * jnp.maximum(temperature * taken, -1)


@jax.jit
def project_onto_atoms(values: Array, probabilities: Array, atoms: Array) -> Array:
    """Shares each value's probability between its two nearest, evenly spaced atoms (Bellemare 2017).

    `values` and `probabilities` are [..., n]; the result is [..., len(atoms)].
    """
    chex.assert_equal_shape([values, probabilities])
    chex.assert_rank(atoms, 1)
    # Kept, or XLA would compute them anew for every atom.
    values, probabilities = kept(jnp.clip(values, atoms[0], atoms[-1])), kept(probabilities)
    distance = jnp.abs(values[..., None] - atoms) / (atoms[1] - atoms[0])
    return (probabilities[..., None] * jnp.maximum(1 - distance, 0)).sum(-2)
