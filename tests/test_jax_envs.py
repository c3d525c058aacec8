"""JAX environments, in the compiled driver and on the host."""

import dataclasses
import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import CATCH

import dqn_jax
from dqn_jax import UsageError
from dqn_jax.training import drivers, planning, seeds


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"agent": "pqn", "num_envs": 3, "update_period": 2},
        {"agent": "mtqn", "prioritized": True, "update_burst": 2, "optimizer": "adam"},
    ],
)
def test_the_two_drivers_give_the_same_run(train, options):
    host, compiled = (train(CATCH, driver=driver, steps=600, **options) for driver in ("host", None))
    assert (
        compiled.settings.driver == "compiled" and compiled.summary["updates"] == host.summary["updates"] > 0
    )
    assert (host.path / "episodes.csv").read_text() == (compiled.path / "episodes.csv").read_text()
    assert_allclose(*(dqn_jax.load(run).q_values([1, 2, 0]) for run in (host, compiled)), atol=2e-3)


class GymnaxStyle:
    """The first state pays 0 and all later ones 1. Only a time limit ends an episode, and `step` then resets."""

    default_params = types.SimpleNamespace(limit=5)

    def action_space(self, params):
        return types.SimpleNamespace(n=2)

    def reset(self, key, params):
        return jnp.zeros(1), jnp.int32(0)

    def step(self, key, time, action, params):
        over, obs = time + 1 == params.limit, jnp.ones(1)
        return obs * ~over, (time + 1) * ~over, time > 0, False, over, {"final_observation": obs}


class FiveValues(GymnaxStyle):
    def step(self, key, time, action, params):
        obs, time, reward, _, over, _ = super().step(key, time, action, params)
        return obs, time, reward, over, {}


ENDING = 1 / (1 - 0.9 * 3 / 4)  # one in four steps from the second state is the last


@pytest.mark.parametrize(
    ("env", "options", "value"),
    [
        (GymnaxStyle(), {}, 10),
        (GymnaxStyle(), {"time_limit_terminal": True}, ENDING),
        (FiveValues, {}, ENDING),
    ],
)
def test_a_time_limit_is_bootstrapped_over_unless_hidden_or_terminal(train, env, options, value):
    run = train(env, gamma=0.9, n_step=1, steps=20_000, target_period=50, **options)
    assert_allclose(dqn_jax.load(run).q_values([1]), value, rtol=0.08)
    assert set(run.table("episodes")["length"]) == {5} and dqn_jax.evaluate(run, env=env).mean == 4


def test_a_mask_in_the_observation_holds(train):
    def reset(key):
        bit = jax.random.bernoulli(key)
        return bit, {"bit": bit[None], "action_mask": jnp.arange(3) != bit}

    def step(bit, action, key):
        return bit, reset(key)[1], jnp.where(action == bit, jnp.nan, -1.0 - action), True, False

    run = train(dqn_jax.JaxEnv(reset, step, 3), steps=3000, eval_episodes=50)
    assert set(run.summary["eval_returns"]) == {-1, -2}


def test_minatar_trains_evaluates_and_exports(train):
    run = train("pgx/MinAtar_Breakout", agent="pqn", num_envs=32, steps=3200)
    assert (run.settings.env, run.settings.driver, run.spaces.has_images) == (
        "pgx/minatar-breakout",
        "compiled",
        True,
    )
    assert dqn_jax.evaluate(run).mean == run.summary["eval_return"]
    policy, obs = dqn_jax.load(run), dqn_jax.make_env(run).reset(seed=0)[0]
    policy.export("policy.bin")
    with open("policy.bin", "rb") as file:
        exported = jax.export.deserialize(bytearray(file.read()))
    assert_allclose(exported.call(np.zeros(0, np.float32), np.uint8(obs))[2], policy.q_values(obs), atol=1e-4)


def test_minatar_keeps_its_recipe_when_wrapped_and_explores_for_a_fifth_of_any_run():
    given = {"env": "pgx/minatar-breakout", "wrappers": [gymnasium.Wrapper], "steps": 12_800}
    s = planning.plan_new(*planning.read_given(given)).settings
    assert (s.recipe, s.driver, s.epsilon_steps) == ("minatar", "host", 2_560)


def test_gymnasium_wrappers_move_it_to_the_host(train):
    run = train(
        CATCH, wrappers=[lambda env: gymnasium.wrappers.TransformReward(env, lambda r: 3 * r)], steps=400
    )
    assert run.settings.driver == "host" and set(run.table("episodes")["return"]) == {0, 3}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda state, action, key: CATCH.step(state, 1 if action else 0, key), "cannot be traced"),
        (lambda state, action, key: CATCH.step(np.asarray(state), action, key), "cannot be traced"),
        (lambda state, action, key: CATCH.step(state, action + np.random.randint(10**6), key), "is not pure"),
        (lambda *now: CATCH.step(*now)[:4], "terminated, truncated"),
        (lambda *now: (jnp.zeros(9), *CATCH.step(*now)[1:]), "keep the shapes"),
    ],
)
def test_a_broken_one_gets_a_clear_error(train, step, message):
    with pytest.raises(UsageError, match=message):
        train(dataclasses.replace(CATCH, step=step))


def test_a_nan_in_the_compiled_loop_is_traced_to_the_environment(train):
    def step(state, action, key):
        state, obs, *rest = CATCH.step(state, action, key)
        return state, obs / (state[2] != 3), *rest

    with pytest.raises(dqn_jax.TrainingError, match="NaN or infinite observation"):
        train(dataclasses.replace(CATCH, step=step))


def test_seeds_in_one_program_equal_single_runs_and_resume_exactly(train, monkeypatch):
    monkeypatch.setattr(seeds, "JOINS_SEEDS_ON", ["cpu"])
    options = dict(env=CATCH, steps=600, log_period=200)
    with monkeypatch.context() as patch:
        patch.setattr(drivers, "compiled", None)
        whole = train(seeds=3, **options)
        train(seeds=3, out="cut", callback=lambda now: now.step < 200 * (1 + now.seed), **options)
        resumed = train(seeds=3, out="cut", **options)
    assert [run.summary["params_sha256"] for run in resumed] == [
        run.summary["params_sha256"] for run in whole
    ]
    single = train(seed=2, **options)
    assert (single.path / "episodes.csv").read_text() == (whole[2].path / "episodes.csv").read_text()
    assert_allclose(*(dqn_jax.load(run).q_values([1, 2, 0]) for run in (single, whole[2])), atol=2e-3)
