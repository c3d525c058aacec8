"""Runs written by earlier releases: they give the same Q-values, and go on."""

import json
import shutil
from pathlib import Path

import numpy as np
import probes
import pytest

import dqn_jax

STORED = Path(__file__).parent / "stored_runs"
EXPECTED = json.loads((STORED / "v1/expected.json").read_text())
UNFINISHED = {"unfinished": None, "pong": None, "dashboard": probes.Dashboard}


@pytest.mark.parametrize("name", ["pong", "dashboard"])
def test_format_1_gives_the_same_q_values_along_play(name):
    run = dqn_jax.Run(STORED / "v1" / name)
    policy, env = dqn_jax.load(run), dqn_jax.make_env(run, UNFINISHED[name])
    obs = env.reset(seed=0)[0]
    for q in EXPECTED[name]["q_along_play"]:
        np.testing.assert_allclose(policy.q_values(obs), q, rtol=1e-4, atol=1e-4)
        policy.act(obs)
        obs = env.step(1)[0]
    assert dqn_jax.evaluate(run, env=UNFINISHED[name]).mean == run.summary["eval_return"]


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_format_1_checkpoint_continues(name, tmp_path):
    before = dqn_jax.Run(STORED / "v1" / name)
    run = dqn_jax.train(UNFINISHED[name], out=shutil.copytree(before, tmp_path / "run"), quiet=True)
    assert run.status == "finished" and run.summary["updates"] > before.summary["updates"]
    assert (run.path / "episodes.csv").read_text().startswith((before.path / "episodes.csv").read_text())
    assert set(before.table("metrics")["step"]) < set(run.table("metrics")["step"])
