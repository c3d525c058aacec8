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

from dqn_jax import heads, schedules, targets
from dqn_jax.acting import Actor
from dqn_jax.errors import UsageError
from dqn_jax.passes import Passes, changing
from dqn_jax.replay import Batch
from dqn_jax.speed import per_device

LARGEST_REWARD = 1000  # in the learner's unit, which is refitted so that no reward seen before is larger


class LearnerState(NamedTuple):
    variables: Any  # Flax variables: the trained `params`, the fitted `scaling`, and any of the torso's own
    target_params: Any  # None without a target network
    optimizer_state: Any
    updates: Any
    key: Any  # the same for the whole run; each use folds a count into it
    target_collections: Any  # the target network's copy of the torso's own


class Report(NamedTuple):
    """What an update found out."""

    metrics: dict[str, Array]  # for the logs; `loss` is one
    errors: Array  # [B], for prioritized replay
    values: Array  # [L, B]: max Q of the batch's states


class Munchausen(NamedTuple):
    temperature: float = 0.03
    scale: float = 0.9
    double: bool = False  # take the next-action policy from the online network


def td_loss(passes: Passes, td_losses: Array) -> Array:
    """The built-in `batch_loss`."""
    return passes.mean(td_losses)


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """Everything about an update that does not change during a run."""

    actor: Actor
    optimizer: optax.GradientTransformation
    rule: Callable[[Array, Array], Array] | None = (
        targets.max_rule
    )  # None takes the value stored in the replay
    gamma: float = 0.99
    clip_rewards: bool = False
    update_period: int = 1
    target_period: int = 0  # in steps; 0 takes targets from the parameters before each update
    target_tau: float = 1.0
    munchausen: Munchausen | None = None
    importance_start: float = 1.0  # the exponent on importance weights, which rises to 1 ...
    importance_updates: int = 0  # ... over this many updates
    td_lambda: float = 1.0
    blank_memory: float = 0.0  # the share of sequences that start without their stored memory
    batch_loss: Callable[[Passes, Array], Any] = td_loss
    augment: Callable[[Batch, Array], Batch] = lambda batch, key: batch
    after_update: Callable[[Any, Array, Array], Any] = lambda params, updates, key: params
    separable: bool = False  # no sample's loss depends on another sample

    @functools.partial(jax.jit, static_argnums=0)
    def init(self, variables: Any, key: Array | None = None) -> LearnerState:
        params, key = variables["params"], jax.random.PRNGKey(0) if key is None else key
        copies: Any = (
            jax.tree.map(jnp.copy, (params, changing(variables))) if self.target_period else (None, {})
        )
        return LearnerState(variables, copies[0], self.optimizer.init(params), jnp.int32(0), key, copies[1])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def update(learner: Learner, state: LearnerState, batch: Batch) -> tuple[LearnerState, Array, Array]:
    """`gradient_step`, compiled. Returns the next state, the loss, and each window's error [B].

    The arrays of the state passed in are reused, so use only the returned one afterwards.
    """
    state, report = gradient_step(learner, state, batch)
    return state, report.metrics["loss"], report.errors


def gradient_step(learner: Learner, state: LearnerState, batch: Batch) -> tuple[LearnerState, Report]:
    augment_key, loss_key, weights_key = jax.random.split(jax.random.fold_in(state.key, state.updates), 3)
    if batch.weight is not None:
        batch = batch._replace(weight=_importance(learner, state.updates, batch))
    if learner.blank_memory:
        batch = without_memories(batch, learner.blank_memory)
    batch = learner.augment(batch, augment_key)

    params, updates = state.variables["params"], state.updates + 1
    (loss, (report, collected)), gradient = per_device.loss_and_gradient(
        functools.partial(loss_of, learner, state, loss_key), params, batch, separable=learner.separable
    )
    change, optimizer_state = learner.optimizer.update(gradient, state.optimizer_state, params)
    params = learner.after_update(optax.apply_updates(params, change), updates, weights_key)

    variables = state.variables | collected | {"params": params}
    state = state._replace(variables=variables, optimizer_state=optimizer_state, updates=updates)
    return _follow_with_target(learner, state), report._replace(metrics=report.metrics | {"loss": loss})


def loss_of(
    learner: Learner, state: LearnerState, key: Array, params: Any, batch: Batch
) -> tuple[Array, Any]:
    """The batch's loss under `params`. Beside it: a Report, and the torso's changed collections."""
    target = state.variables
    if learner.target_period:
        target = target | state.target_collections | {"params": state.target_params}
    passes = Passes(learner.actor, state.variables | {"params": params}, target, batch, key, state.updates)

    online = passes.online_tm1
    y = td_target(learner, passes, state.variables)
    losses, errors = learner.actor.head.loss(passes.taken(online.output), y, online.fractions)
    chex.assert_equal_shape([losses, batch.steps], custom_message="a loss must return one value per TD error")
    loss, metrics = _loss_and_metrics(learner.batch_loss(passes, losses))

    valid = batch.steps > 0
    errors = jnp.where(valid, errors, 0).sum(0) / jnp.maximum(valid.sum(0), 1)
    return loss, (Report(metrics, errors, online.q.max(-1)), passes.collected)


def td_target(learner: Learner, passes: Passes, variables: Any) -> heads.Target:
    """y = the rewards on the way + a discount * the value of the state that they led to."""
    batch, unit = passes.batch, learner.actor.unit(variables)
    rewards = _as_learned(learner, batch.rewards, variables)
    if learner.td_lambda == 1:
        reward, discount = targets.n_step_return(rewards, batch.steps, batch.terminated, learner.gamma)
    else:
        reward, discount = targets.lambda_return(
            rewards, batch.values, batch.steps, batch.terminated, learner.gamma, learner.td_lambda
        )
    if munchausen := learner.munchausen:
        reward += targets.munchausen_bonus(passes.target_tm1.q, batch.action, *munchausen[:2])

    if learner.rule is None:
        value_t = jnp.where(jnp.arange(rewards.shape[-1]) == batch.steps[..., None] - 1, batch.values, 0).sum(
            -1
        )
        nothing = jnp.zeros((*reward.shape, 1, learner.actor.head.size))
        return heads.Target(reward + discount * value_t, 0 * discount, jnp.ones((*reward.shape, 1)), nothing)
    if munchausen:
        selector_t = passes.online_t if munchausen.double else passes.target_t
        probabilities_t, entropy_t = targets.soft_policy(selector_t.q, munchausen.temperature)
        return heads.Target(reward + discount * entropy_t, discount, probabilities_t, passes.target_t.output)
    # A rule reads values in the rewards' own unit. XLA drops the online pass if the rule does not read it.
    q_online_t, q_target_t = (
        jnp.where(q > -1e30, q * unit, q) for q in (passes.online_t.q, passes.target_t.q)
    )
    return heads.Target(reward, discount, learner.rule(q_online_t, q_target_t), passes.target_t.output)


def _as_learned(learner: Learner, rewards: Array, variables: Any) -> Array:
    """Rewards in the learner's unit. Until one has been measured, only their sign can be."""
    rewards = jnp.sign(rewards) if learner.clip_rewards else rewards
    if not learner.actor.normalize_rewards:
        return rewards
    scale = variables["scaling"]["rewards"]
    return jnp.where(
        scale.count > 0, jnp.clip(rewards / scale.unit, -LARGEST_REWARD, LARGEST_REWARD), jnp.sign(rewards)
    )


def _follow_with_target(learner: Learner, state: LearnerState) -> LearnerState:
    """Every target_period steps, the target network becomes the online one, or moves towards it."""
    if not learner.target_period:
        return state
    online, tau = (state.variables["params"], changing(state.variables)), learner.target_tau
    params, collections = per_device.changed_if(
        schedules.target_sync_due(state.updates, learner.update_period, learner.target_period),
        lambda old: online if tau == 1 else optax.incremental_update(online, old, tau),
        (state.target_params, state.target_collections),
    )
    return state._replace(target_params=params, target_collections=collections)


def without_memories(batch: Batch, share: float) -> Batch:
    """With an empty memory for that share of the windows. Their order is random, so the first will do."""
    count = round(share * batch.steps.shape[1])
    return batch._replace(memory=jax.tree.map(lambda x: jnp.asarray(x).at[:count].set(0), batch.memory))


def _importance(learner: Learner, updates: Array, batch: Batch) -> Array:
    """The weights [B] that undo prioritized sampling, at most 1 (Schaul 2016)."""
    beta = schedules.linear_schedule(updates, learner.importance_start, 1.0, learner.importance_updates)
    weight = jnp.where((batch.steps > 0).any(0), batch.weight, 0)
    return (weight / jnp.maximum(weight.max(), 1e-30)) ** beta


def _loss_and_metrics(result: Any) -> tuple[Array, dict[str, Array]]:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, dict) or any(getattr(x, "shape", ()) != () for x in (loss, *metrics.values())):
        raise UsageError("batch_loss must return one number, or that and a dict of single numbers to log")
    return loss, {str(name): jnp.float32(value) for name, value in metrics.items()}
