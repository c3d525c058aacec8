"""Random shifts, as in DrQ (Kostrikov et al. 2021), make an agent indifferent to where the camera points."""

import gymnasium
import jax
import numpy as np

import dqn_jax


class Bar(gymnasium.Env):
    """Say whether a bar lies or stands. In training it is always in the centre."""

    observation_space = gymnasium.spaces.Box(0, 255, (12, 12), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, wobble=0):
        self.wobble = wobble

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stands, self.image = self.np_random.integers(2), np.zeros((12, 12), np.uint8)
        self.image[6, 4:9] = 255
        shift = self.np_random.integers(-self.wobble, self.wobble + 1, 2)
        return np.roll(self.image.T if self.stands else self.image, shift, (0, 1)), {}

    def step(self, action):
        return self.image, float(action == self.stands), True, False, {}


def random_shifts(batch, key):
    (images,) = batch.obs  # [time, batch, frame_stack, height, width]
    shifts = jax.random.randint(key, (images.shape[1], 2), -2, 3)
    shifted = jax.vmap(lambda x, by: jax.numpy.roll(x, by, (-2, -1)), (1, 0), 1)(images, shifts)
    return batch._replace(obs=(shifted,))


for augment in (None, random_shifts):
    run = dqn_jax.train(Bar, eval_env=Bar(wobble=2), augment=augment, steps=5_000, figures=False, quiet=True)
    print(f"augment={run.settings.augment}: {run.summary['eval_return']:.2f} under a wobbling camera")
