"""A result belongs to the question asked: objects count by what they compute."""

import dataclasses
import functools
import types

import flax.linen as nn
import gymnasium
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from probes import CATCH, Cue

import dqn_jax
from dqn_jax import UsageError
from dqn_jax.training import planning
from dqn_jax.training.assembly import shared_algorithm

KNOB = types.SimpleNamespace(value=1.0, array=np.ones(1, np.float32))


class Torso(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.leaky_relu(nn.Dense(8)(x), 0.1 * KNOB.value)


class Paid(Cue):
    def __init__(self):
        super().__init__(pay=(KNOB.value, 0))


def scaled_loss(error):
    return KNOB.array * error**2


def paid_catch(state, action, key):
    state, obs, reward, *ends = CATCH.step(state, action, key)
    return state, obs, KNOB.value * reward, *ends


OBJECTS = {
    "loss": {"loss": scaled_loss},
    "target": {"target": lambda online, target: nn.softmax(target * KNOB.value)},
    "torso": {"torso": Torso()},
    "optimizer": {"optimizer": optax.sgd(lambda count: 1e-3 * KNOB.value)},
    "batch_loss": {"batch_loss": lambda passes, losses: KNOB.value * passes.mean(losses)},
    "augment": {"augment": lambda batch, key: batch._replace(rewards=batch.rewards + KNOB.value)},
    "explore": {"explore": lambda q, epsilon, steps, key: nn.softmax(q * KNOB.value)},
    "env": {"env": Paid},
    "env_": {"env": dataclasses.replace(CATCH, step=paid_catch)},
    "eval_env": {"eval_env": Paid},
    "env or": {"wrappers": [lambda env: gymnasium.wrappers.TransformReward(env, lambda r: r * KNOB.value)]},
}


@pytest.fixture
def turn_knob(monkeypatch):
    def turn(value):
        monkeypatch.setattr(KNOB, "value", value)
        monkeypatch.setattr(KNOB, "array", np.float32([value]))

    return turn


@pytest.mark.parametrize("name", OBJECTS)
def test_a_changed_object_is_refused_by_name_and_an_unchanged_one_resumes(tmp_path, turn_knob, name):
    def plan():
        return planning.plan_runs(*planning.read_given({"env": Cue} | OBJECTS[name]), tmp_path)[0]

    plan().write_config("cpu")
    assert plan().continued
    turn_knob(2.0)
    with pytest.raises(UsageError, match=f"this {name.strip('_')} .* does something other"):
        plan()


@pytest.mark.parametrize("name", ["loss", "torso", "env_"])
def test_compiled_code_and_compare_follow_a_changed_value(train, turn_knob, name):
    options = {"env": Cue, "steps": 400, "normalize_rewards": False} | OBJECTS[name]
    runs = [train(**options), train(**options, seed=1)]
    turn_knob(3.0)
    runs.append(train(**options))
    assert runs[2].summary["params_sha256"] != runs[0].summary["params_sha256"]
    rows = dqn_jax.compare(runs).scores
    assert [row["seeds"] for row in rows] == [["0", "1"], ["0"]]
    assert len({(row["task"], row["group"]) for row in rows}) == 2
    if name == "torso":
        with pytest.raises(UsageError, match="computes something other"):
            dqn_jax.load(runs[0], torso=Torso())


def test_objects_that_compute_the_same_share_code_and_others_do_not():
    class Scaled:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, error):
            return self.factor * jnp.abs(error)

    def algorithm(**given):
        values, own = planning.read_given({"env": "Acrobot-v1", **given})
        plan = planning.plan_new(values, own)
        return shared_algorithm(plan.settings, plan.task.spaces, own, plan.fingerprints)

    assert algorithm(loss=Scaled(2)) is algorithm(loss=lambda td: 2 * jnp.abs(td), seed=5)
    losses = [Scaled(1), Scaled(2), *(functools.partial(optax.huber_loss, delta=d) for d in (1e5, 1e6))]
    optimizers = [
        optax.adam(1e-3),
        optax.adam(1e-4),
        optax.sgd(1e-3),
        optax.chain(optax.clip(1e9), optax.adam(1e-3)),
    ]
    assert len({*(algorithm(loss=x) for x in losses), *(algorithm(optimizer=x) for x in optimizers)}) == 8


def test_leaving_a_setting_out_asks_for_its_default(train):
    run = train(Cue, out="run", steps=208, epsilon_end=0.3, gamma=0.99)
    with pytest.raises(UsageError, match=r"epsilon_end=0\.3: give that again"):
        train(Cue, out="run", steps=208)
    assert train(Cue, out="run", steps=208, epsilon_end=0.3).summary == run.summary


def test_a_callback_loads_the_weights_that_were_scored(train):
    pairs = []

    def callback(progress):
        pairs.append([policy.q_values([1]) for policy in (progress.policy, dqn_jax.load("run"))])

    train(
        Cue,
        out="run",
        callback=callback,
        log_period=400,
        checkpoint_period=400,
        eval_period=400,
        eval_steps=5,
    )
    assert len({tuple(mine) for mine, _ in pairs}) == 3
    np.testing.assert_array_equal(*zip(*pairs, strict=True))


def test_what_a_random_trial_cannot_see_is_told_apart_too(train):
    class Lock(Cue):
        """Twenty right answers in a row open it."""

        def __init__(self, bonus=0.0, seeded=True):
            super().__init__(length=20)
            self.bonus, self.seeded = bonus, seeded

        def step(self, action):
            obs, reward, over, *rest = super().step(action)
            noise = 0 if self.seeded else np.random.default_rng().random()
            return obs, reward + over * self.bonus + noise, over or not reward, *rest

    runs = [train(lambda: Lock(0.0), steps=3000, out="run"), train(lambda: Lock(100.0), steps=8)]
    assert len({row["task"] for row in dqn_jax.compare(runs).scores}) == 2
    with pytest.raises(UsageError, match="pays something other for its best episode"):
        train(lambda: Lock(100.0), steps=3000, out="run")
    assert train(lambda: Lock(0.0), steps=3000, out="run").summary == runs[0].summary

    pairs = {
        "unseeded": [lambda bonus=bonus: Lock(bonus, seeded=False) for bonus in (1.0, 2.0)],
        "limit": [
            lambda most=most: gymnasium.make("MountainCar-v0", max_episode_steps=most) for most in (600, 900)
        ],
    }
    for out, (before, changed) in pairs.items():
        for _ in range(2):
            train(before, steps=8, eval_episodes=0, out=out)
        with pytest.raises(UsageError, match="does something other"):
            train(changed, steps=8, eval_episodes=0, out=out)


def test_after_an_upgrade_of_jax_the_names_decide(tmp_path):
    given = planning.read_given({"env": CATCH, "loss": scaled_loss})
    plan = planning.plan_runs(*given, tmp_path)[0]
    dataclasses.replace(plan, fingerprints={"env": ["other"], "loss": "other"}).write_config("cpu")
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"jax": "', '"jax": "older than '))
    assert planning.plan_runs(*given, tmp_path)[0].continued
