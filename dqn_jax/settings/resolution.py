"""From what a user gives to the full settings of a new run, or of one that is continued."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from dqn_jax.errors import UsageError, choose
from dqn_jax.settings import recipes
from dqn_jax.settings.agents import AGENTS
from dqn_jax.settings.fields import MAX_COUNT, OWN, Settings, is_free, without_effect

Traits = Collection[str] | None  # None takes them from the environment's name


def resolve(given: Mapping[str, Any], traits: Traits = None) -> Settings:
    """The full, checked settings of a new run."""
    settings = fill_in(given, traits)
    _refuse_conflicts(settings, given)
    return settings


def fill_in(given: Mapping[str, Any], traits: Traits = None) -> Settings:
    """Parsed `given` settings, with the agent's and the recipe's wherever none is given."""
    traits = recipes.traits_of_name(given.get("env", "")) if traits is None else traits
    recipe = choose("recipe", given.get("recipe", recipes.default_recipe(traits)), recipes.RECIPES)
    agent = given.get("agent", recipes.default_agent(recipe, given, traits))
    chosen = {
        **(AGENTS[agent].settings() if agent in AGENTS else {}),
        **given,
        "agent": agent,
        "recipe": recipe,
    }
    numbers = recipes.numbers_for(chosen, traits)
    s = Settings(**numbers | chosen)

    steps = _whole_turns(s.steps, s.num_envs)
    usual: dict[str, Any] = {
        "learning_starts": _whole_turns(s.learning_starts, s.num_envs),
        "target_period": s.update_period if s.target_tau < 1 else s.target_period,
        "replay_capacity": max(s.replay_capacity, _least_capacity(s)),
        # Epsilon never rises unasked: the end that is not given yields to the one that is.
        "epsilon_start": max(s.epsilon_start, s.epsilon_end),
        "epsilon_end": min(s.epsilon_start, s.epsilon_end),
    }
    usual |= {name: int(value * steps) for name, value in numbers.items() if isinstance(value, recipes.Share)}
    if "jax" in traits:  # such a run may take a million steps a second
        usual |= {
            "log_period": max(s.log_period, steps // 100),
            "checkpoint_period": max(s.checkpoint_period, steps // 2),
        }
    if s.distribution == "c51" and {"value_min", "value_max"} & set(given):  # these are in the user's units
        usual["normalize_rewards"] = False
    derived = {name: value for name, value in usual.items() if name not in given}
    derived |= {
        name: getattr(Settings, name) for name, when in without_effect(s, traits).items() if when.strict
    }
    return dataclasses.replace(s, steps=steps, decay_steps=s.decay_steps or steps, **derived)


def continue_with(
    stored: Settings, given_before: Collection[str], given: Mapping[str, Any], traits: Traits = None
) -> Settings:
    """The settings for continuing a run. Only those that leave training as it was may differ.

    A call that names the environment describes a whole run, so what it leaves out is asked to be the default.
    Settings that neither call gave stay as stored, whatever today's recipe says.
    """
    left_out = [name for name in given_before if name not in given] if "env" in given else []
    defaults = fill_in(given, traits) if left_out else stored
    asked = {name: getattr(defaults, name) for name in left_out} | dict(given)
    asked["steps"] = _whole_turns(asked.get("steps", stored.steps), stored.num_envs)
    asked["recipe"] = choose("recipe", asked.get("recipe", stored.recipe), recipes.RECIPES)
    extended = "steps" in given and asked["steps"] > stored.steps
    if not given.get("decay_steps") and "decay_steps" not in left_out:
        # A rate that falls to 0 now does so at the new end, or the added steps would learn nothing.
        asked["decay_steps"] = asked["steps"] if extended and _rate_is_spent(stored) else stored.decay_steps

    may_grow = ("steps", "decay_steps") if extended else ()
    for name, value in asked.items():
        was = getattr(stored, name)
        both_own = str(was).startswith(OWN) and str(value).startswith(OWN)  # fingerprints compare those
        if value != was and not (is_free(name) or both_own or (name in may_grow and value > was)):
            if name in left_out:
                raise UsageError(
                    f"it holds a run with {name}={was}: give that again, or choose another `out`"
                )
            raise UsageError(f"it holds a run with {name}={was}, not {value}: choose another `out`")
    settings = dataclasses.replace(stored, **asked)
    if extended and _rate_is_spent(settings) and settings.decay_steps <= stored.steps:
        raise UsageError(f"its learning rate is 0 from step {stored.decay_steps:,}: raise decay_steps too")
    return settings


def refuse_misplaced(s: Settings, given: Collection[str], traits: Collection[str]) -> None:
    for name, when in without_effect(s, traits).items():
        if when.strict and name in given:
            raise UsageError(f"{name} applies only to {when.text}")


def cautions(s: Settings, given: Collection[str], traits: Collection[str]) -> list[str]:
    """What is allowed, since a loop over agents may share its flags, but is unlikely to be meant."""
    idle = without_effect(s, traits)
    found = [f"{name} has no effect here: it needs {idle[name].text}" for name in given if name in idle]
    if s.steps < s.learning_starts + s.update_period * s.update_burst:
        found.append(f"this run ends before its first update, since learning_starts is {s.learning_starts:,}")
    if s.decay_steps < s.steps and _rate_is_spent(s):
        found.append(f"nothing is learned after step {s.decay_steps:,}, where the learning rate reaches 0")
    return found


def _rate_is_spent(s: Settings) -> bool:
    return s.final_rate_fraction == 0 and s.steps >= s.decay_steps and not s.optimizer.startswith(OWN)


def _whole_turns(steps: int, num_envs: int) -> int:
    return -(-steps // num_envs) * num_envs


def _least_capacity(s: Settings) -> int:
    return 2 * s.num_envs * (s.frame_stack + s.n_step + (s.sequence_length if s.has_memory else 1))


def _refuse_conflicts(s: Settings, given: Mapping[str, Any]) -> None:
    target_never_lags = s.target_period == 0 or (s.target_period <= s.update_period and s.target_tau == 1)
    own_torso = s.torso.startswith(OWN)
    conflicts = [
        (
            s.target == "double" and target_never_lags,
            f"{s.agent} has a double target, which needs a target network: "
            f"set target_period above update_period ({s.update_period})",
        ),
        (
            s.target_tau < 1 and s.target_period == 0,
            "target_tau needs a target network, but target_period is 0",
        ),
        (
            s.distribution != "none" and given.get("loss", "squared") != "squared",
            f"distribution={s.distribution} has its own loss, so loss cannot be set",
        ),
        (
            s.munchausen and s.target.startswith(OWN),
            "munchausen has its own next-action rule, so it cannot take your own target",
        ),
        (
            own_torso and s.network in ("memory_transformer", "lstm"),
            f"your own torso replaces network={s.network}: give only one",
        ),
        (s.network == "recurrent" and not own_torso, "network=recurrent stands for your own torso: give one"),
        (
            s.optimizer.startswith(OWN) and "learning_rate" in given,
            "your own optimizer brings its own learning rate, so learning_rate cannot be set",
        ),
        (s.value_min >= s.value_max, "value_min must be below value_max"),
        (
            max(s.seed + s.seeds - 1, s.steps, s.learning_starts) > MAX_COUNT,
            f"the last seed, and steps after rounding, must be at most {MAX_COUNT:,}",
        ),
        (
            s.replay_capacity < _least_capacity(s),
            f"replay_capacity must be at least {_least_capacity(s):,} for these num_envs, frame_stack and n_step",
        ),
        (
            s.has_memory and s.batch_size % s.sequence_length > 0,
            f"batch_size ({s.batch_size}) must be a multiple of sequence_length ({s.sequence_length})",
        ),
        (
            s.network == "memory_transformer" and s.width % s.attention_heads > 0,
            f"width ({s.width}) must be a multiple of attention_heads ({s.attention_heads})",
        ),
    ]
    for holds, message in conflicts:
        if holds:
            raise UsageError(message)
