"""A trained policy: load it, act with it, save it, export it."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from dqn_jax.acting import Actor
from dqn_jax.envs import names
from dqn_jax.envs.gym import MaskInInfo
from dqn_jax.envs.spaces import Spaces
from dqn_jax.envs.task import Task, as_eval_env, open_task
from dqn_jax.errors import UsageError
from dqn_jax.runs import weights
from dqn_jax.runs.files import write_atomically, write_json
from dqn_jax.runs.folder import CONFIG, POLICY, Run, is_run
from dqn_jax.settings import parsing
from dqn_jax.settings.agents import spell_out
from dqn_jax.settings.fields import OWN, Settings
from dqn_jax.settings.own import OF_TASK, not_imported, require_own, split_own
from dqn_jax.speed.process import configure_xla
from dqn_jax.targets import allowed_only
from dqn_jax.training.assembly import build_actor
from dqn_jax.training.identity import fingerprints


class Policy:
    """Plays one environment greedily, from the observations as that environment gives them.

    Without a memory or a frame stack, it also takes a batch of observations along a first axis.
    """

    def __init__(self, actor: Actor, variables: Any, run: Run, step: int) -> None:
        self.actor, self.variables, self.spaces, self.step = (
            actor,
            jax.device_put(variables),
            run.spaces,
            step,
        )
        self._config = run.config
        self._blank = self._carry = actor.blank_carry(variables, run.spaces.blank_step(1))

    def reset(self) -> None:
        """Call this at each episode's start: it clears the memory and the frame stack."""
        self._carry = self._blank

    def q_values(self, obs: Any) -> np.ndarray:
        """One value for each action. Changes nothing."""
        parts, is_batch = self._as_batch(obs)
        q = np.array(_see(self.actor, self.variables, self._carry, parts)[1])
        return q if is_batch else q[0]

    def act(self, obs: Any, action_mask: Any = None) -> Any:
        """The best allowed action, as an element of the action space. Advances the memory."""
        spaces, (parts, is_batch) = self.spaces, self._as_batch(obs)
        if action_mask is None and spaces.mask_index is not None:
            action_mask = parts[spaces.mask_index] if is_batch else parts[spaces.mask_index][0]
        allowed = (
            None
            if action_mask is None
            else [*map(spaces.allowed, action_mask if is_batch else [action_mask])]
        )
        self._carry, q = _see(self.actor, self.variables, self._carry, parts)
        best = (np.asarray(q) if allowed is None else np.where(allowed, q, -np.inf)).argmax(-1)
        return np.asarray(spaces.actions)[best] if is_batch else spaces.action(best[0])

    def save(self, folder: str | os.PathLike) -> None:
        """Writes a folder for `load`, `evaluate` and `init_from`. It replaces only a policy saved in this way."""
        folder = Path(folder).expanduser()
        is_snapshot = is_run(folder) and Run(folder).config.get("snapshot")
        if not is_snapshot and any((folder / name).exists() for name in (CONFIG, POLICY)):
            raise UsageError(f"{folder} holds a run or other files of those names: choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / CONFIG, self._config | {"snapshot": True})
        weights.save_weights(folder, self.variables, self.step)

    def export(self, path: str | os.PathLike) -> None:
        """Writes the policy for `jax.export.deserialize`, which needs only JAX. See docs/runs.md."""
        spaces, (blank, structure) = self.spaces, jax.tree.flatten(self._blank)
        edges = np.cumsum([0] + [leaf.size for leaf in blank])
        kinds = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in spaces.parts]
        if spaces.mask_source == "method":
            kinds.append(jax.ShapeDtypeStruct((spaces.num_actions,), bool))

        def play(state: Any, *inputs: Any) -> tuple[Any, Any, Any]:
            pieces = zip(blank, edges, edges[1:], strict=False)
            carry = [state[start:stop].reshape(leaf.shape).astype(leaf.dtype) for leaf, start, stop in pieces]
            obs = tuple(x[None] for x in inputs[: len(spaces.parts)])
            carry, (q,) = _see(self.actor, self.variables, jax.tree.unflatten(structure, carry), obs)
            flat = [leaf.ravel().astype(np.float32) for leaf in jax.tree.leaves(carry)]
            best = allowed_only(q, _exported_mask(spaces, inputs)).argmax()
            return jnp.concatenate([state[:0], *flat]), jnp.asarray(np.int32(spaces.actions))[best], q

        exporter = jax.export.export(jax.jit(play), platforms=("cpu", "cuda", "tpu"))
        exported = exporter(jax.ShapeDtypeStruct((int(edges[-1]),), np.float32), *kinds)
        try:
            content = bytes(exported.serialize())
        except ImportError as error:
            raise UsageError("exporting needs the `export` extra: pip install flatbuffers") from error
        write_atomically(Path(path), content)

    def _as_batch(self, obs: Any) -> tuple[tuple[np.ndarray, ...], bool]:
        parts = self.spaces.parts
        values = [np.asarray(part.within(obs)) for part in parts]
        is_batch = values[0].ndim == len(parts[0].shape) + 1 and values[0].shape[1:] == parts[0].shape
        if is_batch and jax.tree.leaves(self._blank):
            raise UsageError(
                f"{parts[0].title} must have shape {parts[0].shape}: "
                "a policy with a memory or a frame stack takes no batch"
            )
        arrays = tuple(
            part.as_stored(x if is_batch else x[None]) for part, x in zip(parts, values, strict=True)
        )
        for part, array in zip(parts, arrays, strict=True):
            if len(array) != len(arrays[0]):
                raise UsageError(f"{part.title} has {len(array)} entries in a batch of {len(arrays[0])}")
            if part.dtype == "float32" and not np.isfinite(array).all():
                raise UsageError(f"{part.title} is NaN or infinite")
        return arrays, is_batch


@functools.partial(jax.jit, static_argnums=0)
def _see(actor: Actor, variables: Any, carry: Any, obs: Any) -> Any:
    return actor.step(
        variables, carry, obs, np.zeros(len(obs[0]), bool)
    )  # a blank carry is all that `first` means


def _exported_mask(spaces: Spaces, inputs: Any) -> Any:
    if spaces.mask_source == "info":
        return None
    mask = inputs[-1 if spaces.mask_index is None else spaces.mask_index] != 0
    if (
        spaces.choices and spaces.mask_index is not None and mask.shape == (sum(spaces.choices.span),)
    ):  # as in `allowed`
        columns = np.reshape(spaces.actions, (spaces.num_actions, -1)) - spaces.choices.low
        mask = mask[columns + np.int32(np.cumsum([0, *spaces.choices.span[:-1]]))].all(-1)
    return mask | ~mask.any()


def load(run: str | os.PathLike, *, torso: Any = None, agent: Any = None) -> Policy:
    """The policy of a run folder. If it has your own torso, pass that again, or the Agent that holds it."""
    configure_xla()
    run = Run(run)
    values, own = split_own(spell_out({"torso": torso, "agent": agent}))
    require_own(run.settings, own, ("torso",))
    own = {"torso": own["torso"]} if run.settings.torso.startswith(OWN) else {}
    actor = build_actor(run.settings, run.spaces, own)
    like = jax.eval_shape(actor.init, np.zeros(2, np.uint32), run.spaces.blank_step(1))
    variables = weights.load_weights(run.path, like)
    if own and not run.is_same("torso", values["torso"], fingerprints(run.settings, run.spaces, own)):
        raise UsageError(f"this torso computes something other than the one that {run.path} was trained with")
    return Policy(actor, variables, run, weights.read_weights(run.path)[1])


def task_of(run: Run, given: Mapping[str, Any], *, scoring: bool) -> tuple[Task, Settings]:
    """A run's task, and its settings with `given` ones replaced. Only what the user gives is imported.

    With `scoring`, it is the task that scores are taken in.
    """
    values, own = split_own(spell_out(given))
    values, s = names.canonical(parsing.parse(values), implied=False), run.settings
    if scoring and values.get("eval_env", s.eval_env):  # it stands in, so the training one need not be given
        if ":" in s.eval_env and "eval_env" not in values:
            raise not_imported("eval_env", s.eval_env)
        s = as_eval_env(dataclasses.replace(s, eval_env=values.pop("eval_env", s.eval_env)))
        own = {"env" if name == "eval_env" else name: thing for name, thing in own.items() if name != "env"}
        values.pop("env", None)
    elif "env" not in values and ":" in s.env:
        raise not_imported("env", s.env)
    elif "env" in own and not s.env.startswith(OWN):  # it stands for the id, with the id's arguments and view
        del values["env"]
    elif (
        "env" in values and not s.env.startswith(OWN) and values["env"].split(":")[-1] != s.env.split(":")[-1]
    ):
        raise UsageError(
            f"this run's environment is {s.env}, not {values['env']}; `eval_env` scores it in another"
        )
    values["eval_env"] = ""
    s = dataclasses.replace(s, **values)
    require_own(s, own, OF_TASK)
    return open_task(s, own).with_spaces(run.spaces, of=run.path, own_masks=True), s


def make_env(
    run: str | os.PathLike, env: Any = None, render_mode: str | None = None, *, wrappers: Any = None
) -> gymnasium.Env:
    """A run's environment, with its preprocessing and raw rewards. Any action mask is in `info`."""
    return env_of(Run(run), {"env": env, "wrappers": wrappers}, render_mode, scoring=False)


def env_of(run: Run, given: Mapping[str, Any], render_mode: str | None, *, scoring: bool) -> gymnasium.Env:
    task, settings = task_of(run, given, scoring=scoring)
    made = task.make_one(settings, render_mode)
    return made if task.spaces.mask_source == "info" else MaskInInfo(made, task.spaces)
