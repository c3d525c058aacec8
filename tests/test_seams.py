"""A researcher's own pieces of the algorithm."""

import dataclasses
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from probes import Cue, Recall

import dqn_jax
from dqn_jax import UsageError


def test_a_batch_loss_sees_both_networks_and_logs_its_own_metrics(train):
    def pulled_to_seven(passes, td_losses):
        gap = passes.online_tm1.features - passes.target_tm1.features
        metrics = {
            "=gap": jnp.abs(gap).mean(),
            "random": jax.random.uniform(passes.key),
            "td": passes.mean(td_losses),
        }
        return passes.mean((passes.taken(passes.online_tm1.q) - 7) ** 2), metrics

    run = train(Cue, batch_loss=pulled_to_seven, steps=4000)
    assert_allclose(dqn_jax.load(run).q_values([1]).max(), 7, atol=0.1)
    metrics = run.table("metrics")
    assert (metrics["'=gap"] > 0).all() and metrics["td"][-1] > 15 > metrics["loss"][-1]
    assert_allclose(metrics["random"], 0.5, atol=0.06)


def test_an_exploration_rule_chooses_after_the_warm_up(train):
    def always_worst(q, epsilon, steps, key):
        return jax.nn.one_hot(q.argmin(-1), 2)

    episodes = train(Cue, explore=always_worst, steps=3000).table("episodes")
    assert 0.3 < episodes["return"][episodes["step"] < 200].mean() < 0.7
    assert episodes["return"][-200:].mean() == 0


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"batch_loss": lambda passes, losses: losses}, "must return one number"),
        ({"batch_loss": lambda passes, losses: (losses.mean(), {"epsilon": 1.0})}, "choose another name"),
        ({"loss": lambda error: error.mean()}, "one value per TD error"),
        ({"augment": lambda batch, key: batch.obs}, "a batch of the same shapes"),
        ({"explore": lambda q, *_: q.argmax(-1)}, "probabilities"),
        ({"torso": nn.Sequential([nn.Dense(4), nn.Dropout(0.5, deterministic=False)])}, "argument `train`"),
        ({"torso": nn.Sequential([nn.Dense(4), nn.Dropout(0.5)])}, "never be on"),
        ({"torso": nn.Sequential([nn.Dense(4), nn.Dropout(0.5, deterministic=True)])}, "never be on"),
        ({"augment": lambda batch: batch}, r"must take \(batch, key\)"),
        ({"torso": nn.Sequential([nn.BatchNorm(use_running_average=True)])}, "never gather"),
        ({"torso": nn.Sequential([nn.BatchNorm(use_running_average=False)])}, "argument `train`"),
    ],
)
def test_an_object_that_breaks_its_contract_is_refused_at_once(train, tmp_path, own, message):
    with pytest.raises(UsageError, match=message):
        train(Cue, **own)
    assert not list(tmp_path.iterdir())


class Regularised(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x + 50)
        return nn.Dropout(self.rate, deterministic=not train)(nn.relu(nn.Dense(32)(x)))


def test_dropout_and_batch_norm_are_on_in_training_and_resume_exactly(train):
    options = dict(torso=Regularised(0.2), steps=4000, eval_episodes=20)
    run = train(Cue, **options)
    policy = dqn_jax.load(run, torso=Regularised(0.2))
    assert run.summary["eval_return"] == 1
    assert_allclose(policy.variables["batch_stats"]["torso"]["BatchNorm_0"]["mean"], 50, atol=0.3)
    assert_array_equal(policy.q_values([1]), policy.q_values([1]))
    assert (
        run.table("metrics")["loss"][-1]
        > 10 * train(Cue, **options | {"torso": Regularised(0.0)}).table("metrics")["loss"][-1]
    )
    train(Cue, out="cut", callback=lambda _: False, **options)
    assert train(Cue, out="cut", **options).summary["params_sha256"] == run.summary["params_sha256"]


def test_a_flax_cell_with_a_tuple_of_memories_is_a_torso(train):
    cell = nn.OptimizedLSTMCell(16)
    run = train(
        Recall, torso=cell, steps=8000, gamma=0.9, output_scale=1, learning_rate=5e-3, eval_episodes=20
    )
    assert run.settings.network == "recurrent" and run.summary["eval_return"] == 1


def test_a_run_starts_from_anothers_weights(train):
    source = train(lambda: Cue(lambda bit, *_: [100 * bit], (50, 0)), steps=3000, out="source")
    options = dict(
        env=lambda: Cue(lambda bit, *_: [100 * bit], (50, 0)), init_from=source, steps=96, seed=1, out="next"
    )
    run = train(**options)
    assert_array_equal(dqn_jax.load(run).q_values([100]), dqn_jax.load(source).q_values([100]))
    for change, message in (({"hidden_sizes": (8,)}, "do not fit"), ({"output_scale": 1}, "output_scale=10")):
        with pytest.raises(UsageError, match=message):
            train(**options | change | {"out": None})
    shutil.rmtree(source)
    assert train(**options | {"steps": 1200}).summary["eval_return"] == 50


def test_weights_that_were_learned_in_the_users_unit_stay_in_it(train):
    source = train(lambda: Cue(pay=(50, 0)), steps=3000, normalize_rewards=False)
    run = train(lambda: Cue(pay=(50, 0)), init_from=source, steps=240)
    assert dqn_jax.load(run).q_values([1])[1] == pytest.approx(50, rel=0.2)


def test_weights_keep_the_kind_of_memory_that_they_were_learned_with(train):
    untrained = dict(agent="mtqn", steps=16, eval_episodes=0)
    source = train(Cue, bounded_memory=True, readout_size=8, **untrained)
    run = train(Cue, init_from=source, seed=1, **untrained)
    assert_array_equal(dqn_jax.load(run).q_values([1]), dqn_jax.load(source).q_values([1]))
    with pytest.raises(UsageError, match="bounded_memory=True"):
        train(Cue, init_from=source, bounded_memory=False, **untrained)


def test_a_callback_keeps_the_best_policy_and_logs_columns(train):
    kept = []

    def callback(progress):
        assert all(isinstance(v, int | float | None) for v in dataclasses.asdict(progress).values())
        kept.append(progress.policy)
        if progress.step == 800:
            progress.policy.save("best")
        return {"q": progress.policy.q_values([1])[1]} | ({"late": 5} if progress.step > 400 else {})

    run = train(Cue, callback=callback, log_period=400, out="run")
    metrics = run.table("metrics")
    assert_allclose(metrics["q"], [policy.q_values([1])[1] for policy in kept], rtol=1e-6)
    assert_array_equal(metrics["late"], [np.nan, 5, 5])
    assert dqn_jax.load("best").q_values([1])[1] == kept[1].q_values([1])[1] != kept[2].q_values([1])[1]
    with pytest.raises(UsageError, match="holds a run"):
        kept[0].save("run")


def test_a_policy_takes_a_batch_unless_it_has_a_past(train):
    policy = dqn_jax.load(train(Cue, steps=3000))
    assert_allclose(policy.q_values([[0], [1], [0]])[1], policy.q_values([1]), atol=1e-5)
    assert policy.act(np.array([[0], [1], [0]]), action_mask=[[1, 1], [1, 1], [0, 1]]).tolist() == [0, 1, 1]
    with pytest.raises(UsageError, match="takes no batch"):
        dqn_jax.load(train(Cue, steps=8, frame_stack=2)).act([[0], [1]])
