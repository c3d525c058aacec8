"""The commands, as a user types them."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import jax
import numpy as np
import optax
import pytest
from probes import command

import dqn_jax
from dqn_jax import config, recipes
from dqn_jax.agents import label
from dqn_jax.naming import name_of

STORED = Path(__file__).parent / "stored_runs"


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("atari", ["--game=Pnog"], "did you mean Pong"),
        ("atari", ["--game=Pong", "--agent=ddqn", "--recipe=nips2013"], "needs a target network"),
        ("atari", ["--game=Pong", "--replay_capacity=1e9"], "needs 7,067.0 GB"),
        ("cartpole", ["--agent=mtq"], "choose from dqn, ddqn, dueling, mtqn"),
        ("cartpole", ["--lerning_rate=1"], "did you mean --learning_rate"),
        ("cartpole", ["--gamma=1.5"], "gamma must be at most 1"),
        ("cartpole", ["--out", "--steps=5"], "--out needs a value"),
        ("cartpole", ["--distribution=c51", "--loss=huber"], "has its own loss"),
        ("train", ["--env=Pendulum-v1"], "continuous"),
        ("train", ["--env=nowhere:Env-v0"], "cannot import 'nowhere'"),
        ("train", ["--env=FrozenLake-v1", '--env_kwargs={"slipery": 1}'], "slipery"),
        ("evaluate", ["missing"], "not a run folder"),
        ("compare", ["missing"], "does not exist"),
        ("reproduce", ["--study=pole"], "choose from pole_angles"),
        ("sweep", ["--game=Pong", "--steps=1,000,000", "--out=x"], "ambiguous"),
        ("benchmark", ["--case=pong_2014"], "did you mean"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(name, flags, message, tmp_path):
    printed = command(name, *flags, status=2, cwd=tmp_path)
    assert message in printed and printed.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["atari", "cartpole", "train", "evaluate", "compare", "reproduce", "sweep", "benchmark"]
)
def test_help_does_not_wait_for_jax(name):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", f"experiments.{name}", "--help"],
        capture_output=True,
        text=True,
    )
    assert f"python -m experiments.{name}" in done.stdout
    assert "jaxlib" not in done.stderr


def test_values_as_people_type_them():
    typed = {
        "steps": "1e6",
        "replay_capacity": "50K",
        "seed": " 7",
        "target_period": "10,000",
        "epsilon_steps": 2e4,
    }
    assert list(config.parse(typed).values()) == [1_000_000, 50_000, 7, 10_000, 20_000]
    typed = {"hidden_sizes": "[64, 32]", "optimizer": "RMSProp", "noisy": "True", "dueling": False}
    assert list(config.parse(typed).values()) == [(64, 32), "rmsprop", True, False]
    for name, value in [
        ("steps", "1.5"),
        ("steps", "100.000"),
        ("gamma", "0,99"),
        ("gamma", "nan"),
        ("steps", True),
    ]:
        with pytest.raises(dqn_jax.UsageError, match=name):
            config.parse({name: value})


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_no_recipe_changes_what_an_agent_is_and_no_agent_changes_evaluation(recipe):
    resolved = [
        recipes.resolve({"env": "ALE/Pong", "recipe": recipe, "agent": agent}) for agent in ("dqn", "mtqn")
    ]
    assert [label(s).split(",")[0] for s in resolved] == ["dqn", "mtqn"]
    assert config.protocol(resolved[0]) == config.protocol(resolved[1])


def test_a_mix_gets_a_name_of_its_own():
    assert (
        label(recipes.resolve({"agent": "rainbow", "noisy": False, "munchausen": True}))
        == "rainbow-noisy+munchausen, 5-step"
    )


def test_atari_from_training_to_video_and_export(tmp_path):
    flags = [
        "--game=space_invaders",
        "--Steps=480",
        "--learning-starts=400",
        "--eval_episodes=2",
        "--eval_max_steps=60",
    ]
    printed = command("atari", *flags, "--agent=MTQN", "--held_out_states=8", cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert printed.startswith(
        f"ALE/SpaceInvaders | recipe fast | agent mtqn, 5-step | device cpu | run folder runs/{folder.name}"
    )
    assert "2 stopped at the cap" in printed and "sticky actions 0," in printed
    run = dqn_jax.Run(shutil.move(folder, tmp_path / "moved"))
    assert np.isfinite(run.table("metrics")["loss"]).all() and (run.path / "curve.png").exists()
    assert list((run.path / "tensorboard").iterdir())

    printed = command(
        "evaluate", "moved", "--video=play.mp4", "--video_steps=20", "--export=policy.bin", cwd=tmp_path
    )
    assert (
        f"score {run.summary['eval_return']:g} " in printed
        and "DQN 2013 581" in printed
        and "Human-norm" in printed
    )
    assert imageio.imread(tmp_path / "play.mp4").shape == (20, 320, 480, 3)

    frames = np.random.default_rng(0).integers(256, size=(3, 84, 84), dtype=np.uint8)
    np.save(tmp_path / "frames.npy", frames)
    script = """
import sys, jax, numpy as np
policy = jax.export.deserialize(bytearray(open("policy.bin", "rb").read()))
state = np.zeros(policy.in_avals[0].shape, np.float32)
for obs in np.load("frames.npy"):
    state, action, q = policy.call(state, obs)
assert "dqn_jax" not in sys.modules and action == q.argmax()
print(q.tolist())
"""
    exported = subprocess.run(
        [sys.executable, "-I", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    policy = dqn_jax.load(run)
    policy.act(frames[0]), policy.act(frames[1])
    np.testing.assert_allclose(json.loads(exported.stdout), policy.q_values(frames[2]), atol=1e-4)


def test_a_convolutional_policy_exports(train, tmp_path):
    policy = dqn_jax.load(train("Pong", steps=16, replay_capacity=1000, eval_episodes=0))
    policy.export(tmp_path / "policy.bin")
    exported = jax.export.deserialize(bytearray((tmp_path / "policy.bin").read_bytes()))
    frame = np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8)
    _, _, q = exported.call(np.zeros(exported.in_avals[0].shape, np.float32), frame)
    np.testing.assert_allclose(q, policy.q_values(frame), atol=1e-4)


def test_own_environment_and_agent_are_imported_only_when_typed(tmp_path):
    flags = ["--env=probes:Chain-v0", "--agent=probes:my_agent", "--steps=3000", "--out=a b; $x"]
    assert "agent absolute" in command("train", *flags, cwd=tmp_path)
    assert "never imported" in command("evaluate", "a b; $x", status=2, cwd=tmp_path)
    assert "score 5 " in command("evaluate", "a b; $x", "--env=probes:Chain-v0", cwd=tmp_path)


@pytest.mark.parametrize("name", ["dueling", "mtqn"])
def test_format_1_still_loads_evaluates_and_compares(name):
    run = dqn_jax.Run(STORED / "v1" / name)
    expected = json.loads((STORED / "v1/expected.json").read_text())[name]
    policy = dqn_jax.load(run)
    policy.act(expected["obs"])
    np.testing.assert_allclose(policy.q_values(expected["obs"]), expected["q"], rtol=1e-4)
    assert dqn_jax.evaluate(run, 10).mean >= 475
    assert dqn_jax.compare(run).scores[0]["scores"] == [run.summary["eval_return"]]
    with pytest.raises(dqn_jax.UsageError, match="must have shape"):
        policy.act([0.0])


def test_a_format_1_checkpoint_still_continues(tmp_path):
    run = dqn_jax.train(out=shutil.copytree(STORED / "v1/unfinished", tmp_path / "run"), quiet=True)
    assert run.status == "finished"
    assert (
        (run.path / "episodes.csv")
        .read_text()
        .startswith((STORED / "v1/unfinished/episodes.csv").read_text())
    )


def test_a_gif_of_a_gymnasium_environment(tmp_path):
    command(
        "evaluate", STORED / "v1/dueling", "--episodes=1", "--video=play.GIF", "--video_steps=5", cwd=tmp_path
    )
    assert imageio.imread(tmp_path / "play.GIF", index=None).shape[:2] == (5, 320)


def test_a_module_named_only_by_the_folder_is_not_imported(tmp_path):
    config_file = shutil.copytree(STORED / "v1/dueling", tmp_path / "run") / "config.json"
    config_file.write_text(
        config_file.read_text().replace('"CartPole-v1"', '"not_to_be_imported:CartPole-v1"')
    )
    assert dqn_jax.make_env(tmp_path / "run", env="CartPole-v1").spec.id == "CartPole-v1"


def test_own_objects_that_differ_get_different_names():
    def names():
        things = [
            optax.adam(1e-3),
            optax.adam(1e-4),
            optax.sgd(1e-3),
            optax.chain(optax.clip(1), optax.adam(1e-3)),
        ]
        things += [
            lambda x: x * 2,
            lambda x: x + 2,
            *(functools.partial(optax.huber_loss, delta=d) for d in (1, 2)),
        ]
        return [name_of(thing) for thing in things]

    assert len(set(names())) == 8 and names() == names()


def test_settings_without_effect_are_pointed_out():
    given = {"agent": "mtqn", "hidden_sizes": (8,), "width": 8, "steps": 100}
    first, second = recipes.cautions(recipes.resolve(given), given)
    assert first.startswith("hidden_sizes has no effect") and "before its first update" in second
