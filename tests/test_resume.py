"""One seed, one result: however a run is cut up, stopped or killed."""

import errno
import gc
import os
import shlex
import shutil
import signal
import subprocess
import time

import filelock
import probes
import pytest

import dqn_jax
from dqn_jax import TrainingError, UsageError
from dqn_jax.runs import files
from dqn_jax.training import loop
from dqn_jax.training.session import Session

EVERYTHING = dict(
    agent="rainbow",
    network="memory_transformer",
    munchausen=True,
    target_tau=0.1,
    atoms=11,
    batch_size=16,
    num_envs=8,
    optimizer="adam",  # Muon is slow to compile, and Pong below has it
)


def outcome(run):
    run = dqn_jax.Run(run)
    return run.summary["params_sha256"], (run.path / "episodes.csv").read_text(), run.summary["eval_return"]


def stop_at(step):
    return lambda progress: progress.step < step


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {"driver": "compiled"}),
        ("CartPole-v1", {"driver": "compiled", **EVERYTHING}),
        ("CartPole-v1", {"driver": "host", **EVERYTHING}),
        ("CartPole-v1", {"driver": "compiled", "agent": "pqn", "distribution": "iqn", "frame_stack": 2}),
        (probes.CATCH, {"driver": "host"}),
        ("Taxi-v4", {"frame_stack": 2, "eval_max_steps": 20}),
        (
            "Pong",
            {
                "agent": "pqn",
                "n_step": 8,
                "steps": 720,
                "sticky_actions": 0.25,
                "max_episode_steps": 40,
                "eval_max_steps": 20,
                "num_envs": 2,
                "batch_size": 8,
                "hidden_sizes": (32,),
            },
        ),
    ],
)
def test_stopping_and_continuing_changes_nothing(train, env, options):
    options = {"replay_capacity": 400, "epsilon_steps": 700} | options
    whole = train(env, **options)
    for step in (100, 450, 700):
        cut = train(env, out="cut", callback=stop_at(step), log_period=50, checkpoint_period=130, **options)
        assert cut.status == "unfinished" and step <= cut.summary["steps"] < step + 8
    assert outcome(train(env, out="cut", **options)) == outcome(whole)


def test_evaluation_subprocesses_and_the_replays_place_change_nothing(train):
    plain = train("CartPole-v1", num_envs=2)
    assert outcome(train("CartPole-v1", num_envs=2, eval_period=300, eval_steps=50)) == outcome(plain)
    assert outcome(train("CartPole-v1", num_envs=2, replay_on_device=True)) == outcome(plain)
    assert outcome(train("CartPole-v1", num_envs=2, subprocesses=True)) == outcome(plain)
    assert outcome(train("CartPole-v1", num_envs=2, seed=1)) != outcome(plain)


def test_seeds_equal_single_runs(train):
    runs = train("CartPole-v1", driver="compiled", seed=5, seeds=3, out="many")
    assert [run.path.name for run in runs] == ["seed_5", "seed_6", "seed_7"]
    assert outcome(runs[1]) == outcome(train("CartPole-v1", driver="compiled", seed=6))
    assert [outcome(run) for run in dqn_jax.train(out="many", quiet=True)] == list(map(outcome, runs))


def test_an_extended_run_equals_the_longer_one(train):
    options = dict(driver="compiled", final_rate_fraction=0.5, decay_steps=1200, epsilon_steps=500)
    train("CartPole-v1", out="short", **options)
    assert outcome(train("CartPole-v1", out="short", steps=2400, **options)) == outcome(
        train("CartPole-v1", steps=2400, **options)
    )


@pytest.mark.parametrize("small_replay_bytes", [1e9, 0])
def test_a_default_run_goes_on_learning_with_or_without_its_replay(train, monkeypatch, small_replay_bytes):
    monkeypatch.setattr(loop, "_SMALL_REPLAY_BYTES", small_replay_bytes)
    short = train("CartPole-v1", driver="compiled", out="run")
    before = outcome(short)
    assert (short.path / "checkpoint").exists() == (small_replay_bytes > 0)
    shutil.copytree("run", "cut")
    whole = dqn_jax.train(out="run", steps=8000, quiet=True)
    assert whole.summary["eval_return"] > 100 and outcome(whole)[1].startswith(before[1])
    dqn_jax.train(out="cut", steps=8000, log_period=100, callback=stop_at(1300), quiet=True)
    assert outcome(dqn_jax.train(out="cut", quiet=True)) == outcome(whole)


def test_nothing_is_overwritten(train, tmp_path):
    before = outcome(run := train("CartPole-v1", driver="compiled"))
    for change in ({"gamma": 0.5}, {"agent": "ddqn"}, {"seed": 1}, {"steps": 800}):
        with pytest.raises(UsageError, match=f"with {next(iter(change))}="):
            train("CartPole-v1", driver="compiled", out=run, **change)
    assert outcome(train("CartPole-v1", driver="compiled", out=run)) == before
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="not empty"):
        train("CartPole-v1", out=tmp_path)
    with filelock.FileLock(run.path / ".lock"), pytest.raises(UsageError, match="in use"):
        dqn_jax.train(out=run)


def test_an_unrepeatable_environment_starts_new_episodes(train, capsys):
    train(probes.Unseeded, out="run", callback=stop_at(400), log_period=400)
    run = train(probes.Unseeded, out="run")
    assert "8 of 8 environments did not repeat" in capsys.readouterr().err
    assert run.status == "finished"
    assert set(run.table("episodes")["length"]) == {37}


@pytest.mark.parametrize(
    "name",
    ["checkpoint/state.safetensors", "checkpoint/replay_0_50.safetensors", "episodes.csv", "config.json"],
)
def test_a_damaged_file_is_named(train, name):
    run = train("CartPole-v1", driver="compiled", callback=stop_at(400), log_period=400)
    content = bytearray((run.path / name).read_bytes())
    content[-2] ^= 1
    (run.path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        dqn_jax.train(out=run.path, quiet=True)


def test_a_full_disk_loses_nothing_saved(train, monkeypatch):
    options = dict(driver="compiled", replay_capacity=400, checkpoint_period=400)
    write = files.write_atomically

    def until_full(path, content):
        if path.name == "state.safetensors" and path.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="No space left"):
        patch.setattr(files, "write_atomically", until_full)
        train("CartPole-v1", out="run", **options)
    assert dqn_jax.Run("run").status == "failed"
    assert outcome(dqn_jax.train(out="run")) == outcome(train("CartPole-v1", **options))


@pytest.mark.parametrize("what", ["reward", "observation"])
def test_a_nan_from_the_environment_is_named_with_its_step(train, what):
    with pytest.raises(TrainingError, match=f"{what} at step 659"):  # 600 steps and 59 resets
        train("Breaks-v0", env_kwargs={"what": what}, num_envs=1, checkpoint_period=400, out="run")
    assert dqn_jax.load("run").q_values([1, 0, 0, 0]).shape == (2,)


def test_a_nan_loss_stops_the_run(train):
    with pytest.raises(TrainingError, match="loss is NaN or infinite at step 204"):
        train("CartPole-v1", driver="compiled", loss=lambda error: error / 0)


def test_signals_and_kills_leave_the_result_unchanged(tmp_path):
    flags = [
        "--steps=24k",
        "--checkpoint_period=2k",
        "--replay_capacity=5k",
        "--eval_episodes=2",
        "--nofigures",
    ]
    probes.command("cartpole", *flags, f"--out={tmp_path / 'whole'}")
    out, again = tmp_path / "cut run", None
    state = out / "checkpoint/state.safetensors"
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGINT):
        was = state.exists() and state.stat().st_mtime_ns
        process = subprocess.Popen(
            probes.arguments("cartpole", *flags, f"--out={out}"), stderr=subprocess.PIPE, text=True
        )
        while process.poll() is None and (state.exists() and state.stat().st_mtime_ns) == was:
            time.sleep(0.002)
        time.sleep(0.03)
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
        assert process.returncode == (-9 if number == signal.SIGKILL else 130), errors
        again = errors.splitlines()[-1] if errors else None
    assert (
        "Continuing" in subprocess.run(shlex.split(again), check=True, capture_output=True, text=True).stdout
    )
    assert outcome(out) == outcome(tmp_path / "whole")


def test_seeds_spread_over_devices(tmp_path, train):
    environment = os.environ | {
        "XLA_FLAGS": os.environ["XLA_FLAGS"] + " --xla_force_host_platform_device_count=2"
    }
    flags = [
        "--steps=1200",
        "--learning_starts=200",
        "--eval_episodes=2",
        "--seeds=2",
        f"--out={tmp_path / 'two'}",
    ]
    probes.command("cartpole", *flags, env=environment)
    runs = [dqn_jax.Run(tmp_path / f"two/seed_{seed}") for seed in range(2)]
    assert [run.summary["device_index"] for run in runs] == [0, 1]
    assert outcome(runs[1]) == outcome(train("CartPole-v1", driver="compiled", seed=1))


def test_a_missing_checkpoint_does_not_restart_the_run(train):
    run = train("CartPole-v1", driver="compiled", callback=stop_at(400), log_period=400)
    (run.path / "checkpoint/state.safetensors").unlink()
    with pytest.raises(UsageError, match=r"state\.safetensors is damaged or missing"):
        dqn_jax.train(out=run, quiet=True)
    assert dqn_jax.Run(run).summary == run.summary


def test_a_failed_extension_leaves_the_run_finished(train):
    run = train("CartPole-v1", driver="compiled", final_rate_fraction=0.5)
    next(run.path.glob("checkpoint/replay_*")).unlink()
    with pytest.raises(UsageError, match="replay_"):
        dqn_jax.train(out=run, steps=2400, quiet=True)
    assert dqn_jax.Run(run).status == "finished"


def test_an_error_in_a_callback_saves_the_run(train, capsys):
    with pytest.raises(ZeroDivisionError):
        train("CartPole-v1", driver="compiled", out="run", log_period=400, callback=lambda progress: 1 / 0)
    dqn_jax.train(out="run")
    assert "from step 400" in capsys.readouterr().out


def test_a_finished_run_frees_its_replay_at_once(train):
    def drivers():
        return sum(type(thing) is Session for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = drivers()
        train("CartPole-v1", driver="host")
        assert drivers() == before
    finally:
        gc.enable()
