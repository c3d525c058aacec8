import chex
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from dqn_jax import networks, per_device, recipes, targets
from dqn_jax.acting import Actor
from dqn_jax.assembly import build_learner, build_replay
from dqn_jax.learner import Learner, Munchausen, update
from dqn_jax.replay import Batch
from dqn_jax.spaces import Part, Spaces

# With one-hot states and no hidden layer, the kernel is the table of Q-values.
TABLE = Actor(networks.QNetwork(networks.MLP(()), networks.PlainHead(2)))
ONLINE, TARGET = [[1.0, 0.0], [9.0, 2.0]], [[0.0, 0.0], [4.0, 6.0]]


def params(table):
    return {"head": {"dense": {"kernel": np.array(table, np.float32), "bias": np.zeros(2, np.float32)}}}


def one_update(rewards=(3.0,), steps=1, mask=None, weight=None, **options):
    """An SGD step on transitions from state 0, by action 0, to state 1."""
    learner, size = (
        Learner(TABLE, optax.sgd(0.1), gamma=0.5, **{"target_period": 100} | options),
        len(rewards),
    )
    state = learner.init({"params": params(ONLINE)})
    if learner.target_period:
        state = state._replace(target_params=params(TARGET))
    batch = Batch(
        obs=np.eye(2, dtype=np.float32)[:, None].repeat(size, 1),
        first=np.zeros((2, size), bool),
        mask=mask,
        memory=None,
        action=np.zeros((1, size), np.int32),
        rewards=np.array(rewards, np.float32).reshape(1, size, 1),
        steps=np.ones((1, size), np.int32) * steps,
        terminated=np.zeros((1, size), bool),
        weight=weight,
    )
    return update(learner, state, batch)


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({}, 3 + 0.5 * 6),
        ({"rule": targets.double_rule}, 3 + 0.5 * 4),
        ({"target_period": 0}, 3 + 0.5 * 9),
        ({"clip_rewards": True}, 1 + 0.5 * 6),
        ({"mask": np.array([[[True, True]], [[True, False]]])}, 3 + 0.5 * 4),
        ({"munchausen": Munchausen(1.0, 0.9)}, 3 + 0.9 * np.log(0.5) + 0.5 * np.logaddexp(4, 6)),
    ],
)
def test_one_update_by_hand(options, target):
    state, loss, errors = one_update(**options)
    assert_allclose([loss, errors[0]], [0.5 * (target - 1) ** 2, target - 1], rtol=1e-5)
    # Only Q(0, 0) moves: no gradient flows through the target.
    assert_allclose(
        state.variables["params"]["head"]["dense"]["kernel"], [[1 + 0.1 * (target - 1), 0], [9, 2]], rtol=1e-5
    )


def test_importance_weights_and_empty_windows():
    weight, steps = np.array([1.0, 4.0, 1e9], np.float32), np.array([1, 1, 0])
    _, loss, errors = one_update(
        (0.0, 2.0, 50.0), steps, weight=weight, importance_start=0.5, importance_updates=10
    )
    assert loss == pytest.approx((0.25**0.5 * 0.5 * 2**2 + 0.5 * 4**2) / 2)
    assert_allclose(errors, [2, 4, 0])


@pytest.mark.parametrize(
    ("options", "corner"),
    [({"target_period": 2}, 0), ({"target_period": 1}, 1.5), ({"target_period": 1, "target_tau": 0.1}, 0.15)],
)
def test_the_target_network_waits_copies_or_blends(options, corner):
    assert one_update(**options)[0].target_params["head"]["dense"]["kernel"][0, 0] == pytest.approx(corner)


@pytest.mark.parametrize("agent", ["dqn", "mtqn", "rainbow"])
def test_the_update_lowers_for_gpu_and_tpu(agent):
    settings = recipes.resolve({"env": "ALE/Pong", "agent": agent, "replay_capacity": 1000})
    spaces = Spaces((Part("image", (84, 84), "uint8", (), (0,), (255,)),), 6)
    learner, replay, step = build_learner(settings, spaces, {}), build_replay(settings), spaces.blank_step(8)
    key = jax.random.PRNGKey(0)
    variables = jax.eval_shape(learner.actor.init, key, step)
    ring = replay.empty(step, learner.actor.blank_carry(variables, step).memory)
    batch, _ = replay.sample(ring, replay.random_bits(np.random.default_rng(0), 32))
    traced = update.trace(
        learner, jax.eval_shape(learner.init, variables, key if settings.noisy else None), batch
    )
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.dot_general" in text
        assert "LayoutConstraint" not in text  # that is for CPUs alone


@pytest.mark.parametrize("agent", ["rainbow", "mtqn"])
def test_a_batch_in_pieces_gives_the_update_of_the_whole(agent, monkeypatch):
    settings = recipes.resolve({"env": "CartPole-v1", "agent": agent, "prioritized": True, "batch_size": 48})
    spaces, rng = Spaces((Part("vector", (4,)),), 2), np.random.default_rng(0)
    learner = build_learner(settings, spaces, {"optimizer": optax.sgd(1.0)})
    replay, step, key = build_replay(settings), spaces.blank_step(8), jax.random.PRNGKey(0)
    variables = learner.actor.init(key, step)
    memory = learner.actor.blank_carry(variables, step).memory
    ring = replay.empty(step, memory)
    for _ in range(40):  # short episodes, so that the pieces hold unequal numbers of transitions
        obs, reward = rng.normal(size=(8, 4)), rng.random(8)
        step = step._replace(obs=(obs,), reward=reward, first=step.last, last=rng.random(8) < 0.3)
        held = jax.tree.map(lambda x: rng.normal(size=x.shape), memory)
        ring = replay.add(ring, step, rng.integers(2, size=8), held)
    batch, _ = replay.sample(ring, replay.random_bits(rng, 48))
    batch = batch._replace(weight=rng.random(len(batch.weight), np.float32))
    state = learner.init(variables, key if settings.noisy else None)

    def result():
        traced = jax.jit(lambda: update.__wrapped__(learner, state, batch)).trace()
        after, loss, errors = traced.lower().compile()()
        return str(traced.jaxpr).count("scan["), (after.variables, loss, errors)

    scans, whole = result()
    monkeypatch.setattr(per_device, "_BYTES_PER_PIECE", batch.obs[0].nbytes / 2.5)
    more_scans, in_pieces = result()
    assert more_scans > scans
    chex.assert_trees_all_close(in_pieces, whole, rtol=1e-4, atol=1e-4)
