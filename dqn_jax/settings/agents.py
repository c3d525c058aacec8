"""The table of agents. An agent fixes the algorithm; a recipe gives the numbers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dqn_jax.errors import UsageError, choose
from dqn_jax.settings.fields import OWN, Settings
from dqn_jax.settings.own import OF_ALGORITHM, imported


@dataclasses.dataclass(frozen=True)
class Agent:
    """A named algorithm. Each field is the setting of the same name; None leaves it to the recipe.

    `target`, and the fields from `torso` on, take your own objects: see docs/extending.md.
    """

    name: str
    network: str = "feedforward"
    target: Any = "max"
    dueling: bool = False
    distribution: str = "none"
    noisy: bool = False
    prioritized: bool = False
    munchausen: bool = False
    torso: Any = None
    loss: Any = None
    optimizer: Any = None
    batch_loss: Any = None
    augment: Any = None
    after_update: Any = None
    explore: Any = None

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "name" and value is not None}


AGENTS = {
    agent.name: agent
    for agent in (
        Agent("dqn"),
        Agent("ddqn", target="double"),
        Agent("dueling", target="double", dueling=True),
        Agent("mtqn", network="memory_transformer"),
        Agent("rainbow", target="double", dueling=True, distribution="c51", noisy=True, prioritized=True),
        Agent("pqn", target="stored"),
    )
}


def find_agent(agent: str | Agent) -> Agent:
    """A row of the table, an Agent as it is, or the one at `module:name`."""
    if isinstance(agent, str) and ":" in agent:
        agent = imported(agent)
    elif isinstance(agent, str):
        return AGENTS[choose("agent", agent, AGENTS)]
    if not isinstance(agent, Agent):
        raise UsageError(f"agent must be a name or a dqn_jax.Agent, not {agent!r}")
    if AGENTS.get(agent.name, agent) != agent:
        raise UsageError(f"the agent name {agent.name!r} is taken: give yours another")
    return agent


def spell_out(given: Mapping[str, Any]) -> dict[str, Any]:
    """The given settings without None, and with those that a user's own Agent stands for."""
    values = {name: value for name, value in given.items() if value is not None}
    if "agent" not in values:
        return values
    agent = find_agent(values["agent"])
    return ({} if agent.name in AGENTS else agent.settings()) | values | {"agent": agent.name}


def label(s: Settings) -> str:
    """The agent's name with every departure from it, as in `dqn+noisy, 5-step`."""
    parts = [s.agent]
    if s.agent in AGENTS:
        for name, usual in AGENTS[s.agent].settings().items():
            value = getattr(s, name)
            if value != usual and not str(value).startswith(OWN):
                switched_off = value in (False, "none")
                parts.append(f"-{name}" if switched_off else f"+{name if value is True else value}")
        parts += [f"+own {name}" for name in OF_ALGORITHM if getattr(s, name).startswith(OWN)]
    if s.network == "memory_transformer" and s.gate != "memory":
        parts.append(f"+{s.gate} gate")
    if s.n_step > 1:
        parts.append(f", {s.n_step}-step" if s.td_lambda == 1 else f", lambda {s.td_lambda:g}")
    return "".join(parts)
