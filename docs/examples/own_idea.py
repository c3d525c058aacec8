import gymnasium
import optax

import dqn_jax


class Corridor(gymnasium.Env):
    """Walk right along eight slippery cells. Each step costs 1."""

    observation_space, action_space = gymnasium.spaces.Discrete(8), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return self.cell, {}

    def step(self, action):
        slips = self.np_random.random() < 0.2
        self.cell = max(self.cell + (1 if action != slips else -1), 0)
        return self.cell, -1.0, self.cell == 7, False, {}


mine = dqn_jax.Agent("log_cosh", loss=optax.log_cosh)  # any function of the TD error
for name, agent in {"dqn": "dqn", "ddqn": "ddqn", "mine": mine}.items():
    dqn_jax.train(Corridor, agent=agent, steps=2_500, seeds=10, figures=False, out=f"runs/corridor/{name}")
print(dqn_jax.compare("runs/corridor", out="runs/corridor_report"))
