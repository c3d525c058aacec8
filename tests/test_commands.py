"""The commands, as a user types them."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import jax
import numpy as np
import pytest
from probes import command

import dqn_jax
from dqn_jax.settings import parsing, recipes, resolution
from dqn_jax.settings.agents import label
from dqn_jax.training import planning

STORED = Path(__file__).parent / "stored_runs"


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("atari", ["--game=Pnog"], "did you mean Pong"),
        ("atari", ["--game=Pong", "--agent=ddqn", "--recipe=nips2013"], "needs a target network"),
        ("atari", ["--game=Pong", "--replay_capacity=1e9", "--steps=1e9"], "needs 7,0"),
        ("atari", ["--game=Pong", '--env_kwargs={"mode": 7}'], "mode of ALE/Pong '7': choose from 0, 1"),
        ("cartpole", ["--seed=2e9", "--seeds=2"], "last seed"),
        ("cartpole", ["--hidden_sizes=" + "16384," * 200], "this network needs"),
        ("cartpole", ["--config=missing.json"], "cannot read missing.json"),
        ("train", ["--env=minigrid:MiniGrid-Empty-5x5-v0"], "observation['mission'] is text"),
        ("train", ["--env=MountainCar-v0", "--frame_skip=2"], "only to an Atari game"),
        ("train", ["--env=pgx/go_9x9"], "has 2 players"),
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
    assert list(parsing.parse(typed).values()) == [1_000_000, 50_000, 7, 10_000, 20_000]
    typed = {"hidden_sizes": "[64, 32]", "optimizer": "RMSProp", "noisy": "True", "dueling": False}
    assert list(parsing.parse(typed).values()) == [(64, 32), "rmsprop", True, False]
    for name, value in [
        ("steps", "1.5"),
        ("steps", "100.000"),
        ("gamma", "0,99"),
        ("gamma", "nan"),
        ("steps", True),
    ]:
        with pytest.raises(dqn_jax.UsageError, match=name):
            parsing.parse({name: value})


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_no_recipe_changes_what_an_agent_is_and_no_agent_changes_evaluation(recipe):
    resolved = [
        resolution.resolve({"env": "ALE/Pong", "recipe": recipe, "agent": agent}) for agent in ("dqn", "mtqn")
    ]
    assert [label(s).split(",")[0] for s in resolved] == ["dqn", "mtqn"]
    assert recipes.protocol(resolved[0]) == recipes.protocol(resolved[1])


def test_a_mix_gets_a_name_of_its_own():
    assert (
        label(resolution.resolve({"agent": "rainbow", "noisy": False, "munchausen": True}))
        == "rainbow-noisy+munchausen, 5-step"
    )


def test_atari_from_training_to_video_and_export(tmp_path):
    flags = [
        "--game=space_invaders",
        "--Steps=480",
        "--learning-starts=400",
        "--eval_episodes=2",
        "--eval_max_steps=60",
        "--num_envs=4",
        "--batch_size=16",
        "--optimizer=adam",
    ]
    printed = command("atari", *flags, "--agent=MTQN", "--held_out_states=8", cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert printed.startswith(
        f"ALE/SpaceInvaders | recipe fast | agent mtqn, lambda 0.85 | device cpu | run folder runs/{folder.name}"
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
    # IQN also makes a batch of one observation, with a row for each fraction.
    policy = dqn_jax.load(train("Pong", distribution="iqn", steps=16, replay_capacity=4000, eval_episodes=0))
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


@pytest.mark.parametrize(
    ("given", "idle"),
    [
        ({"agent": "mtqn", "hidden_sizes": (8,), "width": 8}, ["hidden_sizes"]),
        ({"agent": "mtqn", "hidden_sizes": (8,), "dueling": True, "dueling_streams": True}, []),
        ({"agent": "mtqn", "gate": "residual", "bounded_memory": True}, ["bounded_memory"]),
        ({"rmsprop_decay": 0.9, "convolutions": "small"}, ["rmsprop_decay", "convolutions"]),
        ({"steps": 100}, ["this"]),
    ],
)
def test_settings_without_effect_are_pointed_out(given, idle):
    assert [line.split()[0] for line in resolution.cautions(resolution.resolve(given), given, ())] == idle


@pytest.mark.parametrize("given", [{"noisy": True, "epsilon_end": 0.1}, {"epsilon_start": 0.0}])
def test_epsilon_never_rises_unasked(given):
    s = resolution.resolve(given)
    assert s.epsilon_start == s.epsilon_end == given.get("epsilon_end", 0)


@pytest.mark.parametrize("name", ["memory", "noisy", "pixels", "c51", "atari"])
def test_an_agents_name_changes_no_number(name):
    assert vars(resolution.resolve({"agent": name})) == vars(resolution.resolve({})) | {"agent": name}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mine.json", '{"Steps": "2k",\n"learning-rate": "1e-4", "hidden_sizes": [8, 8], "gamma": 0.5}'),
        ("mine.TOML", 'steps = "2,000"\nlearning_rate = 1e-4\nhidden_sizes = "8,8"\ngamma = 0.5\n'),
        ("mine.yaml", "steps: 2e3\nlearning_rate: 1e-4\nhidden_sizes: [8, 8]\ngamma: 0.5\n"),
    ],
)
def test_settings_in_a_file_as_windows_saves_it(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    values = planning.read_given({"config": tmp_path / name, "gamma": 0.9})[0]
    assert values == {"steps": 2000, "learning_rate": 1e-4, "hidden_sizes": (8, 8), "gamma": 0.9}


def test_a_runs_config_makes_it_again_and_flags_bring_their_own_numbers(train, tmp_path):
    run = train("CartPole-v1", driver="compiled", gamma=0.9)
    command("train", f"--config={run.path / 'config.json'}", "--out=again", cwd=tmp_path)
    assert dqn_jax.Run("again").summary["params_sha256"] == run.summary["params_sha256"]
    s = resolution.resolve(planning.read_given({"config": run, "steps": 8000, "agent": "dueling"})[0])
    assert (s.gamma, s.dueling, s.decay_steps, s.epsilon_steps) == (0.9, True, 8000, 800)
    old = STORED / "v1/dueling"
    # Its sequence_length had no effect, so taking that over would only draw a warning.
    assert resolution.resolve(planning.read_given({"config": old})[0]) == dataclasses.replace(
        dqn_jax.Run(old).settings, seeds=1, sequence_length=8
    )


def test_what_a_default_atari_run_hands_on(train):
    run = train(
        "Pong", steps="1M", num_envs=2, log_period=32, callback=lambda progress: False, eval_episodes=0
    )
    assert planning.read_given({"config": run})[0]["agent"] == "pqn"
    assert planning.read_given({"config": run, "target_period": 1000})[0]["agent"] == "dqn"
    shorter = planning.plan_new(*planning.read_given({"env": "Pong", "init_from": run}))
    assert (shorter.settings.convolutions, shorter.settings.batch_size) == ("nature2015", 32)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"agent": "dqn", "optimizer": "adam", "convolutions": "nips2013", "weight_decay": 0}),
        ({"agent": "pqn"}, {"optimizer": "muon", "n_step": 32, "learning_rate": 2e-3}),
        ({"steps": 2_500_000}, {"agent": "pqn", "target_period": 0, "convolutions": "nature2015"}),
        ({"steps": 2_500_000, "munchausen": True}, {"agent": "dqn", "target": "max", "target_period": 2_000}),
        ({"steps": 2_500_000, "optimizer": "adam"}, {"learning_rate": 5e-4, "weight_decay": 0}),
        ({"agent": "mtqn"}, {"frame_stack": 1, "target": "max", "bounded_memory": True, "n_step": 8}),
    ],
)
def test_the_numbers_for_games_follow_the_run_and_never_the_game(given, expected):
    pong, enduro = (vars(resolution.resolve({"env": f"ALE/{game}"} | given)) for game in ("Pong", "Enduro"))
    assert {name: pong[name] for name in expected} == expected
    assert pong | {"env": ""} == enduro | {"env": ""}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"env": "CartPole-v1"}, 12_800),
        ({"env": "pgx/minatar-breakout"}, 25_600),
        ({"env": "pgx/minatar-breakout", "epsilon_steps": 1}, 1),
        ({"env": "ALE/Pong"}, 60_000),
    ],
)
def test_epsilon_falls_over_a_share_of_the_run_unless_a_number_is_given(given, expected):
    assert resolution.resolve(given | {"steps": 128_000}).epsilon_steps == expected


@pytest.mark.parametrize(
    ("given", "traits", "expected"),
    [
        ({"agent": "mtqn"}, {"symbols"}, True),
        ({"network": "lstm"}, {"symbols"}, True),
        ({"agent": "mtqn", "max_episode_steps": 50}, {"symbols"}, True),
        ({"agent": "mtqn"}, set(), False),
        ({"agent": "dqn"}, {"symbols"}, False),
    ],
)
def test_only_a_memory_of_symbols_takes_a_time_limit_as_the_tasks_end(given, traits, expected):
    assert resolution.resolve(given | {"env": "Taxi-v4"}, traits).time_limit_terminal is expected
