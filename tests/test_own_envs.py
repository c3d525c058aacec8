"""Environments as people write them: they train rightly, or are refused at once with the remedy."""

import functools
import shlex
import subprocess
import sys

import gymnasium
import imageio.v3 as imageio
import jax
import numpy as np
import pytest
from gymnasium import spaces
from probes import Cue, command

import dqn_jax
from dqn_jax import UsageError


class OldReset(Cue):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


class NoSeed(Cue):
    def reset(self):
        return super().reset()


class OldStep(Cue):
    def step(self, action):
        obs, reward, done, _, info = super().step(action)
        return obs, reward, done, info


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            lambda: Cue(lambda bit, *_: [0.5 * bit], space=spaces.Box(0, 1, (1,), np.uint8)),
            r"value 0\.5.*np\.float32",
        ),
        (
            lambda: Cue(lambda bit, *_: {"a": 1 + bit}, space=spaces.Dict(a=spaces.Discrete(2))),
            r"\['a'\] has the value 2",
        ),
        (OldReset, r"`reset` must return \(observation, info\)"),
        (NoSeed, r"seed=None"),
        (OldStep, r"`step` must return \(observation, reward, terminated, truncated, info\)"),
        (lambda: Cue(pay=([1, 2], [3, 4])), "one number"),
        (lambda: 5, "not int"),
    ],
)
def test_a_broken_environment_is_refused_before_anything_is_written(train, tmp_path, env, message):
    with pytest.raises(UsageError, match=message):
        train(env)
    assert not list(tmp_path.iterdir())


class MaskMethod(Cue):
    """The best action would be the one that is forbidden."""

    action_space = spaces.Discrete(3)

    def action_masks(self):
        return np.arange(3) != self.bit

    def step(self, action):
        assert action != self.bit
        self.pay = (0, -1 - action)
        return super().step(action)


class MaskInObservation(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(MaskMethod())
        self.observation_space = spaces.Dict(
            action_mask=spaces.MultiBinary(3), bit=self.env.observation_space
        )

    def observation(self, obs):
        return {"action_mask": self.env.action_masks(), "bit": obs}


@pytest.mark.parametrize("kind", [MaskMethod, MaskInObservation])
def test_masks_hold_wherever_they_are_kept_and_in_exports(train, kind):
    run = train(kind, steps=3000)
    policy, env = dqn_jax.load(run), dqn_jax.make_env(run, kind)
    obs, info = env.reset(seed=0)
    assert policy.act(obs, action_mask=info["action_mask"]) == 1 - env.unwrapped.bit
    policy.export("policy.bin")
    with open("policy.bin", "rb") as file:
        exported = jax.export.deserialize(bytearray(file.read()))
    for only in np.eye(3, dtype=bool):
        inputs = (np.float32([0]), only) if kind is MaskMethod else (np.uint8(only), np.float32([0]))
        assert exported.call(np.zeros(0, np.float32), *inputs)[1] == only.argmax()
        assert kind is MaskMethod or policy.act({"action_mask": only, "bit": [0]}) == only.argmax()


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([3, 2], start=[-1, 0]), spaces.MultiBinary(2)])
def test_actions_of_several_elements(train, space):
    class Several(Cue):
        action_space = space

        def step(self, action):
            assert space.contains(action)
            return super().step(action[1] if action[0] == 1 else None)

    policy = dqn_jax.load(train(Several, steps=4000))
    assert policy.act([0]).tolist() == [1, 0] and policy.act([[0], [1]]).tolist() == [[1, 0], [1, 1]]
    assert policy.act([1], action_mask=(np.ones(len(policy.spaces.actions) // 2), [1, 0]))[1] == 0
    Several.action_space = spaces.MultiBinary(13)
    with pytest.raises(UsageError, match="8,192 combinations, and the most is 4,096"):
        train(Several)


def test_an_eval_env_may_keep_its_mask_elsewhere(train):
    class InInfo(MaskMethod):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"action_mask": self.action_masks()}

    run = train(InInfo, eval_env=MaskMethod, steps=8)  # its `step` refuses a forbidden action
    assert dqn_jax.evaluate(run, 20, epsilon=1, eval_env=MaskMethod).mean < 0


def test_an_unrepeatable_mask_is_not_broken_by_a_resume(train):
    class Unseeded(MaskMethod):
        def __init__(self):
            super().__init__(length=9)

        def look(self):
            self.bit = int(np.random.default_rng().integers(2))
            return [self.bit]

    train(Unseeded, out="run", log_period=200, callback=lambda _: False)
    assert train(Unseeded, out="run").status == "finished"


def test_a_simulator_that_allows_one_live_instance(train):
    class Licensed(Cue):
        live = False

        def __init__(self):
            super().__init__()
            assert not Licensed.live
            Licensed.live = True

        def close(self):
            Licensed.live = False

    runs = train(Licensed, num_envs=1, seeds=2, steps=2000, eval_episodes=20)
    assert [run.summary["eval_return"] for run in runs] == [1, 1]
    with pytest.raises(UsageError, match="eval_period needs a second environment"):
        train(Licensed, num_envs=1, eval_period=100)


def test_one_object_serves_one_environment_and_is_refused_for_more(train):
    env = Cue(length=5)
    assert set(train(lambda: env, num_envs=1).table("episodes")["length"]) == {5}
    for options in ({"num_envs": 2}, {"num_envs": 1, "eval_period": 100}):
        with pytest.raises(UsageError, match="new environment on each call"):
            train(lambda: env, **options)


def test_an_id_registered_under_the_main_guard_trains_in_subprocesses(tmp_path):
    (tmp_path / "script.py").write_text("""
import gymnasium, dqn_jax
from gymnasium.envs.toy_text import FrozenLakeEnv
if __name__ == "__main__":
    gymnasium.register("Mine-v0", lambda: FrozenLakeEnv(desc=["SG"], is_slippery=False))
    brief = dict(steps=800, learning_starts=200, eval_episodes=2, gamma=0.5, eval_max_steps=9, quiet=True)
    print(dqn_jax.train("Mine-v0", num_envs=2, subprocesses=True, **brief).summary["eval_return"])
""")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "1.0\n", done.stderr


def test_env_kwargs_arrive_as_given(train):
    given, arrived = {"pay": {1: 5.0}, "goal": (3, 3), "limit": np.inf, "rate": np.float64(2)}, []

    def make(**keywords):
        arrived.append(keywords)
        return Cue()

    dqn_jax.evaluate(train(make, env_kwargs=given, steps=8), env=make)
    assert all(keywords == given for keywords in arrived)


def test_an_environment_that_counts_its_episodes_is_pointed_out_on_resume(train, capsys):
    class Counts(Cue):
        def __init__(self):
            super().__init__()
            self.episodes = 0

        def reset(self, **kwargs):
            self.episodes += 1
            return super().reset(**kwargs)

    for env in (Cue, Counts):
        train(env, out=env.__name__, log_period=400, callback=lambda _: False)
        train(env, out=env.__name__)
        assert ("carries `episodes`" in capsys.readouterr().err) == (env is Counts)


def test_seeds_that_share_the_global_generator_equal_single_runs(train):
    class Global(Cue):
        def reset(self, *, seed=None, options=None):
            np.random.seed(seed)
            self.pay = (np.random.random(), 0)
            return super().reset(seed=seed)

        def step(self, action):
            self.pay = (np.random.random(), 0)
            return super().step(action)

    together = train(Global, seeds=2, eval_period=400, eval_steps=9)[1]
    assert together.summary["params_sha256"] == train(Global, seed=1).summary["params_sha256"]


def test_a_wrapped_environment_goes_wherever_an_id_does(train):
    class ArrayReward(gymnasium.RewardWrapper):
        def reward(self, reward):
            return np.array([reward])

    def wrapped():
        return ArrayReward(gymnasium.make("CartPole-v1"))

    ways = [{"env": lambda: wrapped()}, {"env": wrapped()}, {"env": "CartPole-v1", "wrappers": [ArrayReward]}]
    runs = [train(**way) for way in ways]
    assert len({run.summary["params_sha256"] for run in runs}) == 1
    assert [row["task"] for row in dqn_jax.compare(runs).scores] == [
        "ArrayReward(CartPole-v1)",
        "CartPole-v1 with ArrayReward",
    ]
    for run, way in zip(runs, ways, strict=True):
        assert dqn_jax.evaluate(run, **way).mean == run.summary["eval_return"]
        assert dqn_jax.film(run, "film.gif", 3, **way) == 3 and imageio.imread("film.gif", index=0).std() > 10


def test_scores_are_taken_in_the_eval_env(train):
    shaped = functools.partial(Cue, pay=(7, 0))
    run = train(shaped, eval_env=Cue, steps=3000, eval_period=2000, eval_steps=20)
    assert max(run.table("episodes")["return"]) == 7 and list(run.table("metrics")["eval_return"]) == [1, 1]
    assert dqn_jax.evaluate(run, eval_env=Cue).mean == 1 and dqn_jax.evaluate(run, eval_env=shaped).mean == 7
    with pytest.raises(UsageError, match="eval_env must have the spaces"):
        train(Cue, eval_env="CartPole-v1")


def test_functions_and_wrappers_on_the_command_line(tmp_path):
    task = ["--env=probes:slippery_chain", "--wrappers=gymnasium.wrappers:RecordEpisodeStatistics"]
    line = command("sweep", *task, "--steps=3000", "--figures=no", "--out=runs", "--print", cwd=tmp_path)
    flags = shlex.split(line)[3:]
    assert "score 5 " in command("train", *flags, cwd=tmp_path)
    assert "score 5 " in command("evaluate", flags[-1].removeprefix("--out="), *task, cwd=tmp_path)
    assert dqn_jax.compare(tmp_path).scores[0]["task"] == "slippery_chain with RecordEpisodeStatistics"


@pytest.mark.slow
def test_minigrid_learns_once_its_text_is_dropped(train):
    options = dict(
        wrappers="minigrid.wrappers:ImgObsWrapper", steps=16_000, output_scale=0.3, eval_episodes=1
    )
    assert train("minigrid:MiniGrid-Empty-5x5-v0", **options).summary["eval_return"] > 0.9
