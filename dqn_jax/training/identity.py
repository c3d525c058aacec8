"""Telling apart users' objects by what they compute, which neither a name nor Python's identity shows."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dqn_jax import learner as learning
from dqn_jax.algorithm import Algorithm
from dqn_jax.envs.spaces import Spaces
from dqn_jax.envs.tracing import fingerprint
from dqn_jax.errors import UsageError
from dqn_jax.passes import changing
from dqn_jax.runs import weights
from dqn_jax.runs.checkpoint import flatten
from dqn_jax.runs.folder import Run
from dqn_jax.runs.logs import METRICS
from dqn_jax.settings.fields import Settings
from dqn_jax.settings.own import OF_ALGORITHM, TRAINING_FLAGS
from dqn_jax.speed.process import configure_xla
from dqn_jax.training.assembly import build_actor, build_algorithm

_KEY, _COUNT = np.zeros(2, np.uint32), np.int32(0)
_REMEDY = "give its __call__ an argument `train`, and switch such layers by that"
_ARGUMENTS = {
    "loss": ("td_errors",),
    "target": ("q_online", "q_target"),
    "batch_loss": ("passes", "td_losses"),
    "augment": ("batch", "key"),
    "after_update": ("params", "updates", "key", "fresh_params"),
    "explore": ("q", "epsilon", "steps", "key"),
}
_MEANING_OF_WEIGHTS = (  # settings that change what weights compute, but not their shapes
    *("normalize", "refit_inputs", "normalize_rewards", "output_scale"),
    *("distribution", "value_min", "value_max", "attention_heads", "gate", "bounded_memory"),
)


def fingerprints(s: Settings, spaces: Spaces, own: Mapping[str, Any]) -> dict[str, str]:
    """A hash of what each of the user's objects traces to. One that breaks its contract is refused here."""
    names = [name for name in OF_ALGORITHM if name in own]
    if not names:
        return {}
    for name in set(names) & set(_ARGUMENTS):
        _refuse_other_arguments(name, own[name])
    configure_xla()
    specimens = Specimens(build_algorithm(s, spaces, own), spaces, own)
    return {name: getattr(specimens, f"trace_{name}")() for name in names}


def starting_weights(s: Settings, spaces: Spaces, own: Mapping[str, Any]) -> str:
    """A hash of the weights of init_from. Those that would give other Q-values here are refused."""
    configure_xla()
    source = Run(s.init_from)
    arrays = weights.read_weights(source.path)[0]
    wanted = flatten(jax.eval_shape(build_actor(s, spaces, own).init, _KEY, spaces.blank_step(1)))
    if reason := weights.misfit(
        *({k: x for k, x in named.items() if "scaling/" not in k} for named in (arrays, wanted))
    ):
        raise UsageError(
            f"the weights of init_from do not fit this network: {reason}. `config` takes over a run's settings"
        )
    for name in _MEANING_OF_WEIGHTS:
        theirs, mine = getattr(source.settings, name), getattr(s, name)
        if theirs != mine:
            raise UsageError(
                f"the weights of init_from were trained with {name}={theirs}, and this run has {mine}"
            )
    return weights.sha256(arrays)[:16]


@functools.cache
def metric_names(algorithm: Algorithm, spaces: Spaces) -> list[str]:
    """What an update reports."""
    learner = algorithm.learner
    if learner.batch_loss is learning.td_loss:  # tracing would take longer than a short run
        return ["loss"]
    specimens = Specimens(algorithm, spaces, {})
    state = jax.eval_shape(learner.init, specimens.variables)
    return list(
        jax.eval_shape(functools.partial(learning.gradient_step, learner), state, specimens.batch)[1].metrics
    )


class Specimens:
    """The shapes of a run's arrays, and each kind of object traced on them."""

    def __init__(self, algorithm: Algorithm, spaces: Spaces, own: Mapping[str, Any]) -> None:
        self.algorithm, self.learner, self.own = algorithm, algorithm.learner, own
        self.actor, self.step = algorithm.learner.actor, spaces.blank_step(algorithm.replay.num_envs)
        with nn.intercept_methods(functools.partial(_watch_dropout, training=False)):
            self.variables = jax.eval_shape(self.actor.init, _KEY, spaces.blank_step(1))
        self.params = self.variables["params"]
        self.q = jax.ShapeDtypeStruct((1, 8, spaces.num_actions), np.float32)

    @functools.cached_property
    def batch(self) -> Any:
        replay, memory = self.algorithm.replay, self.actor.blank_carry(self.variables, self.step).memory
        bits = replay.random_bits(np.random.default_rng(0), self.algorithm.batch_size)
        return jax.eval_shape(lambda: replay.sample(replay.empty(self.step, memory, jnp.zeros), bits)[0])

    def trace_torso(self) -> str:
        step = jax.tree.map(lambda x: x[:1], self.step)
        try:
            carry = self.actor.blank_carry(self.variables, step)
            acting = fingerprint(self.actor.step, self.variables, carry, step.obs, step.first)
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            raise UsageError(
                f"the torso drops out or gathers statistics even when acting: {_REMEDY}"
            ) from error
        arguments = inspect.signature(self.own["torso"].__call__).parameters
        if "batch_stats" in self.variables and not set(arguments) & set(TRAINING_FLAGS):
            raise UsageError(f"the torso's BatchNorm would never gather statistics: {_REMEDY}")

        def training(key: Any) -> Any:
            variables = self.actor.init(key, step)
            obs = jax.tree.map(lambda x: jnp.stack([x] * self.actor.frame_stack, 1)[None], step.obs)
            options = dict(train=True, rngs=key, mutable=list(changing(variables)))

            def output(params: Any) -> Any:
                with nn.intercept_methods(functools.partial(_watch_dropout, training=True)):
                    result: Any = self.actor.network.apply(
                        variables | {"params": params}, None, obs, step.first[None], **options
                    )
                return result[0][1].sum(), result

            return jax.value_and_grad(output, has_aux=True)(variables["params"])

        return acting[:8] + fingerprint(training, _KEY)[:8]

    def trace_target(self) -> str:
        return self._trace("target", "probabilities shaped like the Q-values", self.q, self.q, self.q)

    def trace_loss(self) -> str:
        errors = jax.ShapeDtypeStruct((1, 8), np.float32)
        self._trace("loss", "one value per TD error", errors, errors)
        return fingerprint(jax.value_and_grad(lambda x: self.own["loss"](x).sum()), errors)

    def trace_optimizer(self) -> str:
        optimizer = self.own["optimizer"]
        state = jax.eval_shape(lambda params: optimizer.init(params), self.params)

        def both(params: Any, state: Any) -> Any:
            return optimizer.init(params), optimizer.update(params, state, params)

        return fingerprint(both, self.params, state)

    def trace_batch_loss(self) -> str:
        state = jax.eval_shape(self.learner.init, self.variables)
        loss = functools.partial(learning.loss_of, self.learner)
        if taken := set(jax.eval_shape(loss, state, _KEY, self.params, self.batch)[1][0].metrics) & set(
            METRICS
        ):
            raise UsageError(
                f"batch_loss logs {min(taken)!r}, which metrics.csv has already: choose another name"
            )
        return fingerprint(jax.value_and_grad(loss, 2, has_aux=True), state, _KEY, self.params, self.batch)

    def trace_augment(self) -> str:
        return self._trace("augment", "a batch of the same shapes", self.batch, self.batch, _KEY)

    def trace_after_update(self) -> str:
        return self._trace(
            "after_update", "weights of the same shapes", self.params, self.params, _COUNT, _KEY
        )

    def trace_explore(self) -> str:
        q = jax.ShapeDtypeStruct((len(self.step.first), self.q.shape[-1]), np.float32)
        return self._trace(
            "explore", "probabilities shaped like the Q-values", q, q, np.float32(0), _COUNT, _KEY
        )

    def _trace(self, name: str, wanted: str, like: Any, *arguments: Any) -> str:
        function = self.learner.after_update if name == "after_update" else self.own[name]
        result = jax.eval_shape(lambda *values: function(*values), *arguments)
        if jax.tree.map(np.shape, result) != jax.tree.map(np.shape, like):
            raise UsageError(f"{name} must return {wanted}")
        return fingerprint(function, *arguments)


def _watch_dropout(call: Any, arguments: Any, keywords: Any, context: Any, *, training: bool) -> Any:
    if isinstance(layer := context.module, nn.Dropout) and context.method_name == "__call__":
        off = keywords.get("deterministic", arguments[1] if len(arguments) > 1 else layer.deterministic)
        if off is None or (training and off and layer.rate > 0):
            raise UsageError(f"the torso's Dropout would never be on: {_REMEDY}")
    return call(*arguments, **keywords)


def _refuse_other_arguments(name: str, function: Any) -> None:
    try:
        inspect.signature(function).bind(*_ARGUMENTS[name])
    except TypeError:
        raise UsageError(f"{name} must take ({', '.join(_ARGUMENTS[name])})") from None
    except ValueError:  # a built-in without a signature
        return
