"""Every stop keeps the training, and no file of the user's is touched."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import probes
import pytest
from probes import Cue, Fragile

import dqn_jax
from dqn_jax import TrainingError
from dqn_jax.speed import process
from dqn_jax.training import loop, machine

SHORT = ["--env=probes:Fragile", "--learning_starts=200", "--eval_episodes=2", "--nofigures", "--out=run"]


def outcome(run):
    return run.summary["params_sha256"], (run.path / "episodes.csv").read_text()


def test_an_exception_in_a_step_is_saved_and_continued_exactly(train):
    with pytest.raises(RuntimeError, match="broke") as failure:
        train(Fragile, num_envs=2, steps=2000, out="run")
    assert "is saved up to step 1,602" in failure.value.__notes__[0]
    assert dqn_jax.load("run").step == 1602
    Path("mended").touch()
    assert outcome(train(Fragile, num_envs=2, steps=2000, out="run")) == outcome(
        train(Fragile, num_envs=2, steps=2000)
    )


def test_an_exit_in_a_callback_is_saved(train):
    with pytest.raises(SystemExit):
        train(Cue, out="run", log_period=400, callback=lambda _: sys.exit())
    assert dqn_jax.load("run").step == 400


def test_a_worker_that_dies_is_named_and_the_run_saved(train, monkeypatch):
    monkeypatch.setattr("dqn_jax.envs.probe._MOST_STEPS", 64)
    options = dict(env_kwargs={"how": "exit"}, num_envs=2, steps=2000, out="run")
    with pytest.raises(TrainingError, match="worker process died with exit code 3"):
        train(Fragile, subprocesses=True, **options)
    assert dqn_jax.load("run").step == 1602
    Path("mended").touch()
    assert train(Fragile, **options).status == "finished"


def test_the_command_says_in_one_line_what_failed_and_what_is_saved(tmp_path):
    printed = probes.command("train", *SHORT, "--num_envs=1", "--steps=2000", status=1, cwd=tmp_path)
    assert "RuntimeError: the simulator broke" in printed and "saved up to step 801" in printed
    assert "in step" in (tmp_path / "run/failure.txt").read_text()


def test_a_closed_stdout_stops_nothing_and_a_hangup_saves(tmp_path):
    (tmp_path / "mended").touch()
    arguments = probes.arguments("train", *SHORT, "--steps=40000", "--log_period=400")
    for hang_up in (True, False):
        with subprocess.Popen(
            arguments, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as running:
            running.stdout.readline()
            running.stdout.close()
            metrics = tmp_path / "run/metrics.csv"
            while hang_up and not (metrics.exists() and metrics.read_text().count("\n") > 2):
                assert running.poll() is None
                time.sleep(0.01)
            if hang_up:
                running.send_signal(signal.SIGHUP)
            assert running.wait(120) == (130 if hang_up else 0), running.stderr.read()
        assert dqn_jax.load(tmp_path / "run").step in (range(800, 40_000) if hang_up else [40_000])


def test_a_slow_simulator_is_checkpointed_by_the_clock(train):
    saved = []

    def callback(progress):
        saved.append(Path("run/checkpoint/state.safetensors").exists() and dqn_jax.load("run").step)
        time.sleep(0.3)

    train(Cue, out="run", steps=400, log_period=80, checkpoint_seconds=0.25, callback=callback)
    assert (np.array(saved[1:]) > [80, 160, 240, 320]).all()


def test_after_a_failed_final_evaluation_the_next_call_only_evaluates(train, monkeypatch):
    monkeypatch.setattr(loop, "_SMALL_REPLAY_BYTES", 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop.Evaluator, "score", lambda *_: 1 / 0)
        train(Cue, out="run")
    whole = outcome(train(Cue))
    monkeypatch.setattr(loop.Session, "advance", None)
    assert outcome(train(Cue, out="run")) == whole


def test_the_users_files_in_the_checkpoint_folder_stay(train, monkeypatch):
    monkeypatch.setattr(loop, "_SMALL_REPLAY_BYTES", 0)
    folder = train(Cue, out="run", log_period=400, callback=lambda _: False).path / "checkpoint"
    (folder / "mine").mkdir()
    (folder / "replay_notes.txt").touch()
    assert train(Cue, out="run", checkpoint_period=200).status == "finished"
    assert sorted(path.name for path in folder.iterdir()) == ["mine", "replay_notes.txt"]


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/slurm/job_1/task", "slurm/job_1", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/slurm/job_1",
            "memory/slurm",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_limit_on_any_enclosing_cgroup_counts_with_its_usage(tmp_path, line, folder, names):
    files = {"proc/self/cgroup": f"2:cpu:/\n{line}\n", "sys/fs/cgroup/memory.max": "max\n"}
    texts = {names[0]: "1000\n", names[1]: "700\n", "memory.stat": f"anon 1\n{names[2]} 50\n"}
    for name, text in (
        files | {f"sys/fs/cgroup/{folder}/{name}": text for name, text in texts.items()}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.free_memory(tmp_path) == 350


def test_xla_flags_that_name_a_file_are_kept(tmp_path, monkeypatch):
    (tmp_path / "flags").write_text("--xla_force_host_platform_device_count=2\n")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
    process.configure_xla()
    assert (
        os.environ["XLA_FLAGS"] == "--xla_force_host_platform_device_count=2 --xla_gpu_deterministic_ops=true"
    )
