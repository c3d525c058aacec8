"""From settings to the actor, learner and replay that they describe. Only this module reads algorithm settings."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from dqn_jax import heads, losses, networks, targets
from dqn_jax.acting import Actor
from dqn_jax.algorithm import Algorithm
from dqn_jax.envs.spaces import Spaces
from dqn_jax.learner import Learner, Munchausen
from dqn_jax.muon import muon
from dqn_jax.networks.feedforward import CONVOLUTIONS
from dqn_jax.networks.inputs import Encoder, token_of_feature
from dqn_jax.replay import Replay
from dqn_jax.settings.fields import Settings, is_free
from dqn_jax.settings.own import OF_TASK

Own = Mapping[str, Any]
_BYTES_PER_ROUND = 64e6  # of sampled observations
_NOT_IN_COMPILED_CODE = (*OF_TASK, "env_kwargs", "seed", "steps", "init_from", "driver", "agent", "recipe")
_SHARED: dict[Any, Any] = {}


def shared[Built](key: Any, build: Callable[[], Built]) -> Built:
    """The first thing that was built for this key. JAX keeps compiled code for each, so runs share that."""
    return _SHARED[key] if key in _SHARED else _SHARED.setdefault(key, build())


def shared_algorithm(s: Settings, spaces: Spaces, own: Own, fingerprints: Mapping[str, Any]) -> Algorithm:
    """One for all runs that compute the same. A user's object counts by its fingerprint, not by its identity."""
    values = {name: value for name, value in vars(s).items() if not is_free(name)} | dict(fingerprints)
    key = spaces, tuple((name, value) for name, value in values.items() if name not in _NOT_IN_COMPILED_CODE)
    return shared(key, lambda: build_algorithm(s, spaces, own))


def build_algorithm(s: Settings, spaces: Spaces, own: Own) -> Algorithm:
    return Algorithm(
        learner=build_learner(s, spaces, own),
        replay=build_replay(s),
        batch_size=s.batch_size,
        epsilon_schedule=(s.epsilon_start, s.epsilon_end, s.epsilon_steps),
        learning_starts=s.learning_starts,
        updates_start=s.learning_starts,
        update_burst=s.update_burst,
        updates_per_round=_updates_per_round(s, spaces),
        explore=own.get("explore"),
    )


def build_actor(s: Settings, spaces: Spaces, own: Own) -> Actor:
    head: heads.Head = heads.Scalar(own.get("loss", losses.huber if s.loss == "huber" else losses.squared))
    if s.distribution == "c51":
        head = heads.Categorical(s.atoms, s.value_min, s.value_max)
    elif s.distribution != "none":
        head = heads.Quantiles(s.atoms, implicit=s.distribution == "iqn")

    style = networks.Style(s.precision, s.initializer, s.noise_scale if s.noisy else None)
    hidden_sizes, head_hidden_size = s.hidden_sizes, 0
    if s.head_has_hidden_layer:
        hidden_sizes, head_hidden_size = hidden_sizes[:-1], hidden_sizes[-1]

    torso: Any
    if "torso" in own:
        torso = own["torso"]
    elif s.network == "memory_transformer":
        tokens = token_of_feature(spaces.parts, s.frame_stack)
        torso = networks.MemoryTransformer(
            s.width,
            s.attention_heads,
            s.blocks,
            s.patch_size,
            tokens,
            s.gate,
            s.precision,
            s.readout_size,
            s.bounded_memory,
        )
    elif s.network == "lstm":
        torso = networks.LSTM(s.width)
    elif spaces.has_images:
        torso = networks.ConvNet(
            CONVOLUTIONS.get(s.convolutions), hidden_sizes, s.layer_norm, style, s.conv_norm
        )
    else:
        torso = networks.MLP(hidden_sizes, s.layer_norm, style)

    size = 1 if s.distribution == "iqn" else head.size
    output: Any = networks.PlainHead(spaces.num_actions, size, s.shared_bias, style, head_hidden_size)
    if s.dueling:
        output = networks.DuelingHead(spaces.num_actions, size, head_hidden_size, style)
    if s.distribution == "iqn":
        output = networks.ImplicitHead(output, s.atoms)
    encoder = Encoder(spaces.parts, s.normalize, s.normalize and s.refit_inputs)
    parts = (
        networks.QNetwork(torso, output, encoder, s.output_scale),
        head,
        s.frame_stack,
        s.normalize_rewards,
    )
    return Actor(*parts) if {"torso", "loss"} & set(own) else shared(parts, lambda: Actor(*parts))


def build_learner(s: Settings, spaces: Spaces, own: Own) -> Learner:
    actor, schedule_updates = build_actor(s, spaces, own), _schedule_updates(s)
    optimizer = own.get("optimizer") or _optimizer(s, flatten=not spaces.has_images)
    if s.max_grad_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(s.max_grad_norm), optimizer)
    seams = {name: own[name] for name in ("batch_loss", "augment") if name in own}
    if "after_update" in own:

        def after_update(params: Any, updates: Any, key: Any) -> Any:
            key, fresh_key = jax.random.split(key)
            return own["after_update"](
                params, updates, key, lambda: actor.init(fresh_key, spaces.blank_step(1))["params"]
            )

        seams["after_update"] = after_update
    rules = {"max": targets.max_rule, "double": targets.double_rule, "stored": None}
    munchausen = Munchausen(s.munchausen_temperature, s.munchausen_scale, s.target == "double")
    return Learner(
        actor=actor,
        optimizer=optimizer,
        rule=own.get("target", rules.get(s.target)),
        gamma=s.gamma,
        clip_rewards=s.clip_rewards,
        update_period=s.update_period,
        target_period=s.target_period,
        target_tau=s.target_tau,
        munchausen=munchausen if s.munchausen else None,
        importance_start=s.importance_start,
        importance_updates=schedule_updates,
        td_lambda=s.td_lambda,
        blank_memory=s.blank_memory if s.has_memory else 0.0,
        separable=s.distribution != "iqn" and not {"torso", "target", "loss", "batch_loss"} & set(own),
        **seams,
    )


def build_replay(s: Settings) -> Replay:
    return Replay(
        s.replay_capacity,
        s.num_envs,
        s.n_step,
        s.frame_stack,
        sequence_length=s.sequence_length if s.has_memory else None,
        priority_exponent=s.priority_exponent if s.prioritized else None,
        recency=s.recency,
        with_values=s.target == "stored" or s.td_lambda < 1,
        with_next=s.target != "stored" or s.batch_loss != "builtin",
        time_limit_terminal=s.time_limit_terminal,
    )


def _schedule_updates(s: Settings) -> int:
    return max((s.decay_steps - s.learning_starts) // s.update_period, 1)


def _optimizer(s: Settings, flatten: bool) -> Any:
    rate: Any = s.learning_rate
    if s.final_rate_fraction < 1:
        rate = optax.linear_schedule(rate, rate * s.final_rate_fraction, _schedule_updates(s))
    if s.optimizer == "muon":
        return muon(rate, s.optimizer_epsilon, s.weight_decay, s.precision)
    if s.optimizer == "adam":
        adam = functools.partial(optax.adamw, weight_decay=s.weight_decay) if s.weight_decay else optax.adam
        optimizer = adam(rate, eps=s.optimizer_epsilon)
    else:  # epsilon goes inside the root, as in the papers' code
        centered = s.optimizer == "centered_rmsprop"
        optimizer = optax.rmsprop(
            rate, s.rmsprop_decay, s.optimizer_epsilon, eps_in_sqrt=True, centered=centered
        )
    # For a small network, one operation on all weights is faster than one for each array.
    return optax.flatten(optimizer) if flatten else optimizer


def _updates_per_round(s: Settings, spaces: Spaces) -> int:
    """The most that always fall due together, and whose batches are small enough to draw at once."""
    bursts, rest = divmod(math.gcd(s.num_envs, s.learning_starts), s.update_period * s.update_burst)
    together = s.update_burst * (1 if rest else bursts)
    batch_bytes = 2 * s.batch_size * s.frame_stack * sum(part.nbytes for part in spaces.blank_step(1).obs)
    return next(
        n
        for n in range(together, 0, -1)
        if together % n == 0 and (n == 1 or n * batch_bytes <= _BYTES_PER_ROUND)
    )
