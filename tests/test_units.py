"""With default settings, neither the observations' units nor the rewards' change what is learned."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import Cue, TimeLimited

import dqn_jax
from dqn_jax.envs.spaces import Part, Spaces
from dqn_jax.replay import Replay
from dqn_jax.settings import resolution
from dqn_jax.training import scaling


@pytest.mark.parametrize(
    ("seed", "agent"),
    [
        (0, "dqn"),
        (1, "dueling"),
        pytest.param(2, "rainbow", marks=pytest.mark.slow),
        (3, "pqn"),
        pytest.param(4, "mtqn", marks=pytest.mark.slow),
    ],
)
def test_a_change_of_units_leaves_the_policy_right(train, seed, agent):
    rng = np.random.default_rng(seed)
    scale, pay = 10 ** rng.uniform(-3, 4, 3), 10 ** rng.uniform(-4, 4)
    offset = scale * rng.uniform(-1000, 1000, 3)

    def show(bit, time, rng):
        return offset + scale * [bit, *rng.normal(size=2)]

    run = train(lambda: Cue(show, (pay, 0)), agent=agent, steps=6000, eval_episodes=50)
    assert run.summary["eval_return"] == pytest.approx(pay)
    policy = dqn_jax.load(run)
    assert np.mean([policy.q_values(show(1, 0, rng))[1] for _ in range(50)]) == pytest.approx(pay, rel=0.05)


@pytest.mark.slow
def test_a_feature_that_is_quiet_in_the_warm_up(train):
    def show(bit, time, rng):
        return [bit, rng.normal() * (1e-3 if time < 130 else 1)]

    run = train(lambda: Cue(show, length=200), steps=40_000, learning_starts=1000, gamma=0.5)
    assert run.summary["eval_return"] == 200


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(10, 5), (5, 5), (2, 6, 6)])
def test_a_table_learns_as_the_same_numbers_flattened(train, shape):
    def table(bit, time, rng):
        values = np.zeros(shape)
        values[..., 2] = rng.normal(1e4, 1, shape[:-1])
        values.flat[0] = 1e-3 * bit
        return values

    runs = [
        train(lambda show=show: Cue(show), steps=6000, eval_episodes=50)
        for show in (table, lambda *now: table(*now).ravel())
    ]
    assert runs[0].summary["eval_return"] == runs[1].summary["eval_return"] > 0.95


def test_a_frame_stacks_padding_is_not_scaled_as_data(train):
    def offset_by(offset):
        def show(bit, time, rng):
            return [offset + 0.2 * bit - 0.1]

        return train(lambda: Cue(show, length=3), frame_stack=4, steps=6000, eval_episodes=30).summary[
            "eval_return"
        ]

    assert offset_by(1000) == offset_by(0) == 3


@pytest.mark.slow
def test_c51_finds_its_range(train):
    run = train(lambda: Cue(pay=(1000, 200)), agent="rainbow", steps=6000, epsilon_end=0.5)
    assert_allclose(dqn_jax.load(run).q_values([1]), [200, 1000], rtol=0.05)
    run = train(
        TimeLimited, distribution="c51", gamma=0.95, atoms=21, steps=12_000, target_period=20, n_step=5
    )
    assert_allclose(dqn_jax.load(run).q_values([0, 1, 0, 0]), 20, rtol=0.05)  # far above any episode's score


@pytest.mark.parametrize("pay", [1e-4, 1e4])
def test_a_reward_that_first_comes_long_after_the_warm_up(train, pay):
    class Late(Cue):
        def step(self, action):
            self.pay = (pay * (self.time >= 150), 0)
            return super().step(action)

    run = train(lambda: Late(lambda bit, time, rng: [bit, time >= 150], length=200), steps=20_000, gamma=0.5)
    assert run.summary["eval_return"] == pytest.approx(50 * pay)


def test_images_stay_in_range_when_the_scenery_changes():
    s = resolution.resolve({"env": "ALE/Enduro", "num_envs": 1, "learning_starts": 100, "steps": 4000})
    spaces, rng = Spaces((Part("image", (6, 6), "uint8", (), (0,), (255,)),), 2), np.random.default_rng(0)
    replay, step = Replay(4000), spaces.blank_step(1)
    ring = replay.empty(step)
    fitted = {
        "encoder": {"mean_0": np.zeros((6, 6)), "spread_0": np.ones((1, 1))},
        "rewards": scaling.RewardScale(),
    }
    for turn in range(1, 2001):
        frame = rng.integers(10, size=(1, 6, 6)) + 230 * (turn > 1000)
        ring = replay.add(ring, step._replace(obs=(frame,)), 0)
        if turn in scaling.fitting_turns(s):
            fitted = scaling.refit(fitted, s, spaces, ring, turn, 0)
            assert np.abs((frame - fitted["encoder"]["mean_0"]) / fitted["encoder"]["spread_0"]).max() < 6


def test_a_reward_too_large_for_float32_is_named(train):
    with pytest.raises(dqn_jax.TrainingError, match=r"reward of size 1e\+20, above the limit"):
        train(lambda: Cue(pay=(1e20, 0)))


def test_one_wild_observation_does_not_flatten_a_feature(train):
    def show(bit, time, rng):
        return [1e4 if rng.random() < 5e-4 else bit]

    assert train(lambda: Cue(show), steps=12_000, eval_episodes=50).summary["eval_return"] > 0.95
