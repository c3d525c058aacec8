"""A GRU torso remembers a cue."""

import flax.linen as nn
import gymnasium

import dqn_jax


class Recall(gymnasium.Env):
    """A cue, 0 or 1, then two blank steps, and then a reward of 1 for naming the cue."""

    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.time += 1
        over = self.time == 4
        return 2 + (self.time >= 3), float(over and action == self.cue), over, False, {}


for name, torso in {"no memory": None, "GRU": nn.GRUCell(16)}.items():
    run = dqn_jax.train(Recall, torso=torso, steps=10_000, figures=False, quiet=True)
    print(f"{name}: {run.summary['eval_return']:.2f}")
