"""Environments whose true Q-values are known, and helpers for running commands."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import dqn_jax

my_agent = dqn_jax.Agent("absolute", target="double", loss=abs)


class Probe(gymnasium.Env):
    """`rule(env, action)` gives (reward, terminated, truncated); the observation is one-hot in `state`."""

    observation_space = spaces.Box(0, 1, (4,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.obs = np.zeros(4)  # one array for all steps, as some environments have

    def show(self):
        self.obs[:] = np.arange(4) == self.state
        return self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.time = 0
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        outcome = self.rule(action)
        return self.show(), *outcome, {}


class TimeLimited(Probe):
    """The first state pays 0 and all later ones 1. Only a time limit ends an episode."""

    def rule(self, action):
        reward, self.state = float(self.state), 1
        return reward, False, self.time == 5


class BothFlags(Probe):
    def rule(self, action):
        return 1.0, True, True


class Chain(Probe):
    """Action 0 (of -1 and 0) moves on and pays 5 at the end; action -1 quits for 1."""

    action_space = spaces.Discrete(2, start=-1)

    def rule(self, action):
        self.state += 1
        return (1.0, True, False) if action == -1 else (5.0 * (self.state == 3), self.state == 3, False)


class Coin(Probe):
    """One step, which pays 4 with chance 1/4 and otherwise -2."""

    def rule(self, action):
        return (4.0 if self.np_random.random() < 0.25 else -2.0), True, False


class Masked(Probe):
    """Two steps. Action 2 is allowed only in the first, and would pay 10 in the second."""

    action_space = spaces.Discrete(3)

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"action_mask": np.array([1, 1, 1], np.int8)}

    def step(self, action):
        assert not (self.state == 1 and action == 2), "a forbidden action was taken"
        reward = 0.0 if self.state == 0 else -1.0 - action
        self.state += 1
        mask = np.array([1, 1, 0], np.int8) * (self.state == 1)
        return self.show(), reward, self.state == 2, False, {"action_mask": mask}


class Recall(Probe):
    """A cue, three blank steps, and then 1 for naming the cue."""

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.state = self.cue = int(self.np_random.integers(2))
        return self.show(), {}

    def rule(self, action):
        self.state = 3 if self.time == 4 else 2
        return float(self.time == 5 and action == self.cue), self.time == 5, False


class Endless(Probe):
    def rule(self, action):
        return 1.0, False, False


class Unseeded(Probe):
    def rule(self, action):
        return float(np.random.default_rng().random()), False, self.time == 37


class Breaks(Probe):
    """Gives a NaN on the 600th step of its life."""

    def __init__(self, what="reward"):
        super().__init__()
        self.what, self.age = what, 0

    def step(self, action):
        self.age += 1
        obs, reward = self.show().copy(), 0.0
        if self.age == 600:
            obs, reward = (obs, np.nan) if self.what == "reward" else (obs + np.inf, reward)
        return obs, reward, self.age % 10 == 0, False, {}


class PreEmpted(Probe):
    """Sends its own process SIGTERM, unless the file that PRE_EMPTED names shows that one did before."""

    def rule(self, action):
        if self.time == 600 and not (mark := Path(os.environ["PRE_EMPTED"])).exists():
            mark.touch()
            signal.raise_signal(signal.SIGTERM)
        return 0.0, self.time == 700, False


class Sampled(gymnasium.Env):
    """Random observations from any space."""

    action_space = spaces.Discrete(3)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action == 1), self.np_random.random() < 0.3, False, {}


for probe in (Chain, Breaks, PreEmpted):
    if f"{probe.__name__}-v0" not in gymnasium.registry:
        gymnasium.register(f"{probe.__name__}-v0", probe)


def arguments(command, *flags):
    return [sys.executable, "-m", f"experiments.{command}", *map(str, flags)]


def command(name, *flags, status=0, **options):
    """Runs `python -m experiments.<name>`, and returns all that it printed."""
    done = subprocess.run(arguments(name, *flags), capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


class Dashboard(gymnasium.Env):
    """An image, a table, a vector and a discrete value. Naming the image's bright half pays 1."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (12, 16, 3), np.uint8),
        table=spaces.Box(-np.inf, np.inf, (6, 5)),
        gauges=spaces.Box(-np.inf, np.inf, (2,)),
        gear=spaces.Discrete(3, start=1),
    )
    action_space = spaces.Discrete(2)

    def show(self):
        rng = self.np_random
        self.side, camera = int(rng.integers(2)), rng.integers(60, size=(12, 16, 3), dtype=np.uint8)
        camera[:, 8 * self.side : 8 * self.side + 8] += 150
        table, gauges = rng.normal(size=(6, 5)), rng.normal(50, 2, 2)
        return dict(
            camera=camera, table=np.float32(table), gauges=np.float32(gauges), gear=rng.integers(1, 4)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        reward, self.time = float(action == self.side), self.time + 1
        return self.show(), reward, self.time == 5, False, {}


class Cue(gymnasium.Env):
    """Shows a random bit, and pays for naming it. `show(bit, time, rng)` makes the observation."""

    action_space = spaces.Discrete(2)

    def __init__(self, show=lambda bit, time, rng: [bit], pay=(1.0, 0.0), length=1, space=None):
        self.show, self.pay, self.length = show, pay, length
        shape = np.shape(show(0, 0, np.random.default_rng(0)))
        self.observation_space = spaces.Box(-np.inf, np.inf, shape) if space is None else space

    def look(self):
        self.bit = int(self.np_random.integers(2))
        return self.show(self.bit, self.time, self.np_random)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        reward, self.time = self.pay[int(action != self.bit)], self.time + 1
        return self.look(), reward, self.time == self.length, False, {}


class Fragile(Cue):
    """Raises, or ends its process, on the 700th step of its life, unless the file `mended` exists."""

    def __init__(self, how="raise", mended="mended"):
        super().__init__(length=7)
        self.how, self.mended, self.ages = how, Path(mended), iter(range(10**9))

    def step(self, action):
        if next(self.ages) == 700 and not self.mended.exists():
            if self.how == "exit":
                os._exit(3)
            raise RuntimeError("the simulator broke")
        return super().step(action)


def slippery_chain():
    return gymnasium.wrappers.TimeLimit(Chain(), 9)


def _drop(key):
    state = jnp.array(
        [jax.random.randint(key, (), 0, 5), 2, 0]
    )  # the ball's column, the paddle's, and the time
    return state, state.astype(float)


def _move(state, action, key):
    state = state.at[1].set(jnp.clip(state[1] + action - 1, 0, 4)).at[2].add(1)
    return state, state.astype(float), (state[2] == 4) & (state[0] == state[1]), state[2] == 4, False


CATCH = dqn_jax.JaxEnv(_drop, _move, num_actions=3, name="Catch")
