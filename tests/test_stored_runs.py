"""Runs written by earlier releases: they give the same Q-values, and go on."""

import json
import shutil
from pathlib import Path

import numpy as np
import probes
import pytest

import dqn_jax
from dqn_jax.settings import parsing

STORED = Path(__file__).parent / "stored_runs"
UNFINISHED = {
    "v1/unfinished": None,
    "v1/pong": None,
    "v1/dashboard": probes.Dashboard,
    "v2/dashboard": probes.Dashboard,
    "v2/catch": probes.CATCH,
}


@pytest.mark.parametrize("name", list(UNFINISHED)[1:])
def test_a_stored_run_gives_the_same_q_values_along_play(name):
    run = dqn_jax.Run(STORED / name)
    expected = json.loads((run.path.parent / "expected.json").read_text())[run.path.name]
    policy, env = dqn_jax.load(run), dqn_jax.make_env(run, UNFINISHED[name])
    obs = env.reset(seed=0)[0]
    for time, q in enumerate(expected["q_along_play"]):
        if name == "v1/pong":
            obs = (np.arange(84 * 84).reshape(84, 84) * (time + 1) % 251).astype(np.uint8)
        np.testing.assert_allclose(policy.q_values(obs), q, rtol=1e-4, atol=1e-4)
        policy.act(obs)
        obs = env.step(1)[0]
    assert dqn_jax.evaluate(run, env=UNFINISHED[name]).mean == run.summary["eval_return"]


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_stored_checkpoint_continues(name, tmp_path):
    before, folder = dqn_jax.Run(STORED / name), shutil.copytree(STORED / name, tmp_path / "run")
    given = {key: getattr(before.settings, key) for key in before.given if key != "env"}
    run = dqn_jax.train(UNFINISHED[name], out=folder, quiet=True, **given)
    assert run.status == "finished" and run.summary["updates"] > before.summary["updates"]
    assert (run.path / "episodes.csv").read_text().startswith((before.path / "episodes.csv").read_text())
    assert set(before.table("metrics")["step"]) < set(run.table("metrics")["step"])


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


def test_a_finished_format_1_run_is_trained_on_from_its_weights(tmp_path):
    before = dqn_jax.Run(STORED / "v1/dueling")
    run = dqn_jax.train(
        out=shutil.copytree(before, tmp_path / "run"), steps=160_000, figures=False, quiet=True
    )
    assert run.summary["updates"] == before.summary["updates"] + 9_000 // 4
    assert (
        run.summary["params_sha256"] != before.summary["params_sha256"] and run.summary["eval_return"] > 400
    )
    assert (run.path / "episodes.csv").read_text().startswith((before.path / "episodes.csv").read_text())


def test_defaults_never_change_since_stored_runs_rely_on_them():
    """A new setting adds its line to this file. Its default must mean what runs did before it."""
    pinned = json.loads((STORED / "defaults.json").read_text())
    assert parsing.parse(pinned) == vars(dqn_jax.Settings())


def test_weights_that_the_settings_have_no_place_for_are_refused(tmp_path):
    config = shutil.copytree(STORED / "v1/dueling", tmp_path / "run") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_sizes": [64]}))
    with pytest.raises(dqn_jax.UsageError, match="do not fit its settings"):
        dqn_jax.load(tmp_path / "run")
