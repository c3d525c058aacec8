"""One gradient step of Q-learning, the same for every agent."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from dqn_jax import per_device, schedules, targets
from dqn_jax.acting import Actor
from dqn_jax.replay import Batch


class LearnerState(NamedTuple):
    variables: Any  # Flax variables: the trained `params`, and any fixed input `scaling`
    target_params: Any  # None without a target network
    optimizer_state: Any
    updates: Array
    noise_key: Any  # None without noisy layers


class Munchausen(NamedTuple):
    temperature: float = 0.03
    scale: float = 0.9


@dataclasses.dataclass(frozen=True)
class Learner:
    """Everything about an update that does not change during a run."""

    actor: Actor
    optimizer: optax.GradientTransformation
    rule: Callable[[Array, Array], Array] = targets.max_rule
    gamma: float = 0.99
    clip_rewards: bool = False
    update_period: int = 1
    target_period: int = 0  # in steps; 0 takes targets from the parameters before each update
    target_tau: float = 1.0
    munchausen: Munchausen | None = None
    importance_start: float = 1.0  # the exponent on importance weights, which rises to 1 ...
    importance_updates: int = 0  # ... over this many updates

    @functools.partial(jax.jit, static_argnums=0)
    def init(self, variables: Any, noise_key: Array | None = None) -> LearnerState:
        params = variables["params"]
        target_params = jax.tree.map(jnp.copy, params) if self.target_period else None
        return LearnerState(variables, target_params, self.optimizer.init(params), jnp.int32(0), noise_key)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def update(learner: Learner, state: LearnerState, batch: Batch) -> tuple[LearnerState, Array, Array]:
    """Returns the next state, the loss, and each window's error [B] for prioritized replay.

    The arrays of the state passed in are reused, so use only the returned one afterwards.
    """
    params = state.variables["params"]
    if batch.weight is not None:
        batch = batch._replace(weight=_importance(learner, state.updates, batch))
    loss_of = functools.partial(batch_loss, learner, state)
    (loss, errors), gradient = per_device.loss_and_gradient(loss_of, params, batch)
    change, optimizer_state = learner.optimizer.update(gradient, state.optimizer_state, params)
    params = optax.apply_updates(params, change)
    updates = state.updates + 1

    target_params = state.target_params
    if learner.target_period:
        tau = learner.target_tau
        due = schedules.target_sync_due(updates, learner.update_period, learner.target_period)
        target_params = per_device.changed_if(
            due, lambda old: params if tau == 1 else optax.incremental_update(params, old, tau), target_params
        )
    variables = state.variables | {"params": params}
    return LearnerState(variables, target_params, optimizer_state, updates, state.noise_key), loss, errors


def batch_loss(learner: Learner, state: LearnerState, params: Any, batch: Batch) -> tuple[Array, Array]:
    """The mean loss of the transitions from time tm1 to time t, and each window's mean error."""
    actor, head, length = learner.actor, learner.actor.head, len(batch.action)
    online_params = state.variables["params"]  # equal to `params`, but no gradient flows through it
    target_params = state.target_params if learner.target_period else online_params
    keys: Any = [None] * 3
    if state.noise_key is not None:
        keys = jax.random.split(jax.random.fold_in(state.noise_key, state.updates), 3)

    def unroll(weights: Any, times: slice, key: Any) -> Array:
        obs, first = jax.tree.map(lambda x: x[times], (batch.obs, batch.first))
        return actor.unroll(state.variables | {"params": weights}, batch.memory, obs, first, key)[1]

    # A sequence is unrolled whole and read where each transition ends; otherwise that end is all there is.
    ahead = slice(None) if actor.network.has_memory else slice(1, 2)

    def at_t(values: Any) -> Any:
        if not actor.network.has_memory:
            return values
        return values[jnp.arange(length)[:, None] + batch.steps, jnp.arange(batch.steps.shape[1])]

    output_t = at_t(unroll(target_params, ahead, keys[0]))
    mask_tm1, mask_t = (None, None) if batch.mask is None else (batch.mask[:length], at_t(batch.mask[ahead]))
    q_target_t = targets.allowed_only(head.q(output_t), mask_t)
    # XLA drops this pass when the rule does not read it.
    q_online_t = targets.allowed_only(head.q(at_t(unroll(online_params, ahead, keys[1]))), mask_t)

    rewards = jnp.sign(batch.rewards) if learner.clip_rewards else batch.rewards
    reward, discount = targets.n_step_return(rewards, batch.steps, batch.terminated, learner.gamma)
    if learner.munchausen is None:
        probabilities_t = learner.rule(q_online_t, q_target_t)
    else:
        selector_t = q_online_t if learner.rule is targets.double_rule else q_target_t
        probabilities_t, entropy_t = targets.soft_policy(selector_t, learner.munchausen.temperature)
        q_target_tm1 = targets.allowed_only(head.q(unroll(target_params, slice(length), keys[0])), mask_tm1)
        reward += (
            targets.munchausen_bonus(q_target_tm1, batch.action, *learner.munchausen) + discount * entropy_t
        )

    output_tm1 = unroll(params, slice(length), keys[2])
    taken_tm1 = (output_tm1 * jax.nn.one_hot(batch.action, output_tm1.shape[-2])[..., None]).sum(-2)
    losses, errors = head.loss(taken_tm1, reward, discount, probabilities_t, output_t)
    chex.assert_equal_shape([losses, batch.steps], custom_message="a loss must return one value per TD error")

    valid = batch.steps > 0
    if batch.weight is not None:
        losses *= batch.weight
    mean_loss = jnp.where(valid, losses, 0).sum() / jnp.maximum(valid.sum(), 1)
    return mean_loss, jnp.where(valid, errors, 0).sum(0) / jnp.maximum(valid.sum(0), 1)


def _importance(learner: Learner, updates: Array, batch: Batch) -> Array:
    """The weights [B] that undo prioritized sampling, at most 1 (Schaul 2016)."""
    beta = schedules.linear_schedule(updates, learner.importance_start, 1.0, learner.importance_updates)
    weight = jnp.where((batch.steps > 0).any(0), batch.weight, 0)
    return (weight / jnp.maximum(weight.max(), 1e-30)) ** beta
