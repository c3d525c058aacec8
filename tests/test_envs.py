import dataclasses
import functools

import gymnasium
import jax
import numpy as np
import probes
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import dqn_jax
from dqn_jax.envs import atari, cartpole, names
from dqn_jax.envs.base import TRAIN
from dqn_jax.envs.jax_env import Worlds
from dqn_jax.settings import recipes, resolution
from dqn_jax.speed import hashing
from dqn_jax.training import planning
from dqn_jax.training.evaluation import open_evaluator


def batch(env, num_envs, seed=0, **given):
    plan = planning.plan_new(*planning.read_given({"env": env, **given}))
    return plan.task.make_many(plan.settings, num_envs, (seed, TRAIN))


def step(envs, actions):
    envs.send(np.asarray(actions, np.int32))
    return envs.receive()


@pytest.mark.parametrize("skill", [0.0, 1.0])
def test_jax_cartpole_matches_gymnasium_step_by_step(skill):
    env, rng, advance = (
        gymnasium.make("CartPole-v1"),
        np.random.default_rng(0),
        cartpole.dynamics("state").advance,
    )
    for episode in range(3):
        obs, time, over = env.reset(seed=episode)[0], np.zeros(1, np.int32), False
        while not over:
            action = int(obs @ [0.1, 0.3, 3, 1] > 0 if rng.random() < skill else rng.integers(2))
            poles, ours, _ = advance(
                Worlds(obs[None], time, np.zeros(1, bool), np.uint32([[0, 0]])), np.array([action])
            )
            obs, reward, terminated, truncated, _ = env.step(action)
            time, over = poles.time, terminated or truncated
            assert_allclose(ours.obs[0][0], obs, atol=1e-6)
            assert (ours.reward[0], ours.terminated[0], ours.last[0]) == (reward, terminated, over)
        assert (time[0] == 500) == (skill == 1)


def test_the_picture_shows_small_movements_and_mirrors():
    physics = np.array(
        [[0, 0, 0, 0], [0.01, 0, 0, 0], [0, 0, 0.002, 0], [1, 0, 0.1, 0], [-1, 5, -0.1, 5]], np.float32
    )
    pictures = cartpole.render(physics).astype(int)
    assert (pictures[1] != pictures[0]).any() and (pictures[2] != pictures[0]).any()
    assert_array_equal(pictures[3], pictures[4][:, ::-1])  # and velocities do not show
    assert np.abs(jax.jit(cartpole.render)(physics) - pictures).max() <= 1


def test_seeds_share_no_environment_stream():
    starts = np.concatenate([batch("CartPole-v1", 8, seed).receive().obs[0] for seed in (0, 1)])
    assert len(np.unique(starts, axis=0)) == 16


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("space_invaders", {"env": "ALE/SpaceInvaders"}),
        ("Q*bert", {"env": "ALE/Qbert"}),
        ("ALE/Pong-v5", {"env": "ALE/Pong", "sticky_actions": 0.25}),
        ("PongNoFrameskip-v4", {"env": "ALE/Pong"}),
        ("cartpole", {"env": "CartPole-v1"}),
        ("acrobot-V1", {"env": "Acrobot-v1"}),
        ("probes:Chain-v0", {"env": "probes:Chain-v0"}),
    ],
)
def test_names_as_people_type_them(typed, meant):
    assert names.identify(typed) == meant


def test_a_lost_life_terminates_without_ending_the_game():
    envs, rng = batch("ALE/Breakout", 1), np.random.default_rng(0)
    seen = [envs.receive()]
    while not seen[-1].last[0]:
        seen.append(step(envs, rng.integers(4, size=1)))
    assert sum(s.terminated[0] for s in seen) == 5
    assert sum(s.first[0] for s in seen) == 1
    after = step(envs, [0])
    assert after.first[0] and not after.terminated[0]


def test_the_2013_protocol_crops_and_keeps_raw_rewards():
    s = resolution.resolve({"env": "ALE/SpaceInvaders", "recipe": "nips2013"})
    assert (s.frame_skip, s.noop_max, s.life_loss_terminal, s.fire_reset, s.num_envs) == (
        3,
        0,
        False,
        False,
        1,
    )
    env, whole = (
        atari.AtariEnv(s),
        atari.AtariVectorEnv(
            "space_invaders", 1, img_height=110, stack_num=1, noop_max=0, maxpool=False, use_fire_reset=False
        ),
    )
    frame = whole.reset(seed=0)[0][0, 0, 18:102]
    assert_array_equal(batch("SpaceInvaders", 1, recipe="nips2013").receive().obs[0][0], frame)
    assert_allclose(env.reset(seed=np.int64(0))[0], frame.astype(int), atol=1)
    assert max(env.step(1)[1] for _ in range(300)) >= 5
    with pytest.raises(dqn_jax.UsageError, match="action"):
        env.step(99)


@pytest.mark.parametrize("game", ["Qbert", "Breakout"])
def test_emulators_come_back_exactly_with_sticky_actions(game):
    played, restored = (batch(f"ALE/{game}", 2, sticky_actions=0.25) for _ in range(2))
    played.reseed_after = restored.reseed_after = 150
    rng, latest = np.random.default_rng(0), played.receive()
    while min(played.logbook.seedings) == 0 or not latest.last.any():
        latest = step(played, rng.integers(4, size=2))
    assert not restored.restore(played.history(), latest).any()
    for actions in rng.integers(4, size=(400, 2)):
        jax.tree.map(assert_array_equal, step(played, actions), step(restored, actions))


def test_evaluation_ends_at_the_cap_and_says_so(train):
    run = train(probes.Endless, eval_max_steps=30, steps=200)
    assert (run.summary["eval_return"], run.summary["eval_capped"]) == (30, 2)
    assert "2 stopped at the cap" in str(dqn_jax.evaluate(run, env=probes.Endless))


def test_evaluation_does_not_favour_short_episodes(train):
    class ShortOrLong(probes.Probe):
        made = 0

        def __init__(self):
            super().__init__()
            ShortOrLong.made += 1
            self.length = 1 if ShortOrLong.made % 2 else 99

        def rule(self, action):
            return 1.0, self.time == self.length, False

    evaluator, variables = open_evaluator(train(ShortOrLong, steps=200), env=ShortOrLong)
    evaluator = dataclasses.replace(
        evaluator, settings=dataclasses.replace(evaluator.settings, eval_episodes=20)
    )
    assert evaluator.score(variables).mean == 50


def test_max_episode_steps_can_raise_the_registered_limit(train):
    run = train(
        "MountainCar-v0", max_episode_steps=250, num_envs=1, steps=300, epsilon_end=1, explore_duration=1
    )
    assert list(run.table("episodes")["length"]) == [250]


def test_one_wrapped_game_shows_what_the_threaded_batch_does():
    pair = [batch("Breakout", 1, noop_max=0, wrappers=wrappers) for wrappers in ([], [gymnasium.Wrapper])]
    steps = [[envs.receive()] + [step(envs, [1]) for _ in range(100)] for envs in pair]
    for ours, theirs in zip(*steps, strict=True):
        assert_allclose(ours.obs[0], theirs.obs[0].astype(int), atol=1)
        assert ours.terminated == theirs.terminated and ours.reward == theirs.reward
    assert any(seen.terminated for seen in steps[0])


def test_wrappers_mode_and_difficulty_keep_the_atari_recipe(train):
    halved = functools.partial(gymnasium.wrappers.TransformReward, func=lambda reward: reward / 2)
    options = dict(
        num_envs=1, steps=200, max_episode_steps=150, eval_episodes=0, env_kwargs={"mode": 1, "difficulty": 1}
    )
    run = train("Pong", wrappers=[halved], **options)
    assert (run.settings.recipe, run.settings.frame_stack, run.settings.wrappers) == (
        "fast",
        4,
        "own:TransformReward",
    )
    assert list(run.table("episodes")["length"]) <= [150] and run.table("episodes")["return"][0] in (
        -0.5,
        -1,
        -1.5,
    )
    plain, harder = (dqn_jax.make_env(run, wrappers=[halved]) for _ in range(2))
    plain.unwrapped.options = {}
    frames = [[env.reset(seed=0)] and [env.step(0)[0] for _ in range(30)][-1] for env in (plain, harder)]
    assert (frames[0] != frames[1]).any()  # the paddle is shorter


def test_an_own_atari_pipeline_gets_the_recipes_numbers_and_no_protocol(train):
    def cropped():
        space = gymnasium.spaces.Box(0, 255, (80, 80), np.uint8)
        game = gymnasium.make("ALE/Pong-v5", obs_type="grayscale")
        return gymnasium.wrappers.TransformObservation(game, lambda screen: screen[34:194:2, ::2], space)

    run = train(cropped, num_envs=1, steps=8, eval_episodes=0)
    assert (run.settings.recipe, run.settings.frame_stack, run.settings.clip_rewards) == ("fast", 4, True)
    assert run.config["sticky_actions"] is run.config["frame_skip"] is None
    assert "sticky" not in recipes.protocol(run.settings)


def test_an_atari_game_ends_after_thirty_minutes_by_default():
    env = atari.AtariEnv(resolution.resolve({"env": "ALE/Pong", "max_episode_steps": 0}))
    assert env.ale.getInt("max_num_frames_per_episode") == 108_000


def test_cartpoles_starts_are_uniform_and_independent():
    words = np.stack(np.meshgrid(np.arange(50), np.arange(400)), -1).reshape(-1, 2).astype(np.uint32)
    numbers = np.asarray(jax.vmap(lambda key: hashing.uniform(key, 4))(jax.random.wrap_key_data(words)))
    assert scipy.stats.kstest(numbers.ravel(), "uniform").pvalue > 0.01
    neighbours = np.hstack(
        [numbers[50:], numbers[49:-1], numbers[:-50]]
    )  # another environment; the next step
    assert_allclose(np.corrcoef(neighbours.T), np.eye(12), atol=0.03)


def test_the_rendered_view_is_gymnasiums_picture_shrunk():
    env = cartpole.View(gymnasium.make("CartPole-v1", render_mode="rgb_array"), "rendered")
    env.reset(seed=0)
    for _ in range(8):
        picture = env.step(1)[0]
    grey = env.render() @ [0.299, 0.587, 0.114]
    assert grey[:160].min() > 254 and grey[320:].min() > 254
    assert_allclose(picture, grey[160:320].reshape(16, 10, 60, 10).mean((1, 3)), atol=30)  # a pixel in ten
    assert picture.shape == env.observation_space.shape and picture.min() < 50
