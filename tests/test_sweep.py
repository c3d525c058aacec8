import os
import shlex
import subprocess
import sys
import time

import psutil
import pytest
from probes import arguments, command

import dqn_jax

SHORT = ["--eval_episodes=2", "--figures=false"]


def test_print_lists_one_resumable_command_per_run(tmp_path):
    flags = [
        "--env=probes:Chain-v0",
        "--agent=dqn,probes:my_agent",
        "--hidden_sizes=8,8",
        "--hidden_sizes=4",
        "--seeds=2",
    ]
    lines = command(
        "sweep", *flags, "--steps=2k", *SHORT, "--out=my runs", "--print", cwd=tmp_path
    ).splitlines()
    assert len(set(lines)) == 8
    for expected in ("score", "already finished"):
        done = subprocess.run(
            [sys.executable, *shlex.split(lines[-1])[1:]], cwd=tmp_path, capture_output=True, text=True
        )
        assert expected in done.stdout
    (config,) = tmp_path.glob("my runs/*/*/seed_1/config.json")
    assert dqn_jax.Run(config.parent).settings.hidden_sizes == (4,)
    assert len(command("sweep", "--game=atari57", "--seeds=5", "--out=x", "--print").splitlines()) == 285


@pytest.mark.slow
def test_a_failed_run_is_reported_and_the_others_finish(tmp_path):
    flags = [
        "--env=probes:Chain-v0,probes:Breaks-v0",
        "--num_envs=1",
        "--steps=1200",
        *SHORT,
        f"--out={tmp_path}",
    ]
    printed = command("sweep", *flags, status=1)
    assert "NaN or infinite reward" in printed and "1 of 2 runs failed" in printed
    assert sorted(dqn_jax.Run(path.parent).status for path in tmp_path.rglob("config.json")) == [
        "failed",
        "finished",
    ]


def test_a_pre_empted_run_continues(tmp_path, monkeypatch):
    monkeypatch.setenv("PRE_EMPTED", str(tmp_path / "once"))
    flags = [
        "--env=probes:PreEmpted-v0",
        "--num_envs=1",
        "--steps=1200",
        *SHORT,
        f"--out={tmp_path / 'sweep'}",
    ]
    assert "All runs are finished" in command("sweep", *flags)
    assert (tmp_path / "once").exists()


@pytest.fixture
def cluster(monkeypatch):
    """A head without CPUs on loopback; the test adds the nodes that work."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray.cluster_utils import Cluster

    small = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
    quick_to_notice = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 1000,
        "health_check_failure_threshold": 3,
    }
    head = small | {"num_cpus": 0, "include_dashboard": False, "_system_config": quick_to_notice}
    started = Cluster(initialize_head=True, head_node_args=head)
    yield started, [started.add_node(num_cpus=1, **small) for _ in range(2)]
    started.shutdown()


@pytest.mark.slow
def test_a_run_continues_on_another_node_when_its_node_dies(cluster, tmp_path):
    cluster, nodes = cluster
    settings = dict(
        env="CartPole-v1",
        driver="compiled",
        steps=48_000,
        checkpoint_period=4_000,
        eval_episodes=2,
        figures=False,
    )
    flags = [*(f"--{name}={value}" for name, value in settings.items()), f"--out={tmp_path / 'sweep'}"]
    sweep = subprocess.Popen(
        arguments("sweep", *flags, f"--address={cluster.address}"), stdout=subprocess.PIPE, text=True
    )
    try:
        deadline = time.monotonic() + 120
        while not list(tmp_path.glob("sweep/*/*/*/checkpoint/state.safetensors")):
            assert sweep.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)

        def workers_of(node):
            children = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
            return [child for child in children if "_train" in " ".join(child.cmdline())]

        (busy,) = [node for node in nodes if workers_of(node)]
        for process in [psutil.Process(busy.all_processes["raylet"][0].process.pid), *workers_of(busy)]:
            os.kill(process.pid, 9)
        assert not list(tmp_path.rglob("summary.json"))
        assert "All runs are finished" in sweep.communicate(timeout=240)[0]
    finally:
        sweep.kill()
    (summary,) = tmp_path.glob("sweep/*/*/*/summary.json")
    undisturbed = dqn_jax.train(**settings, out=tmp_path / "undisturbed", quiet=True)
    assert dqn_jax.Run(summary.parent).summary["params_sha256"] == undisturbed.summary["params_sha256"]
    assert "of which 0 are still to do" in command("sweep", *flags, f"--address={cluster.address}")
