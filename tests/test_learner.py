import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from dqn_jax import networks, targets
from dqn_jax.acting import Actor
from dqn_jax.envs.spaces import Part, Spaces
from dqn_jax.learner import Learner, Munchausen, update
from dqn_jax.replay import Batch
from dqn_jax.settings import resolution
from dqn_jax.speed import per_device
from dqn_jax.training.assembly import build_learner, build_replay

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
        values=np.full((1, size, 1), 20, np.float32),
    )
    return update(learner, state, batch)


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({}, 3 + 0.5 * 6),
        ({"rule": targets.double_rule}, 3 + 0.5 * 4),
        ({"rule": None}, 3 + 0.5 * 20),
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


@pytest.mark.parametrize("agent", ["dqn", "mtqn", "rainbow", "pqn"])
def test_the_update_lowers_for_gpu_and_tpu(agent):
    settings = resolution.resolve({"env": "ALE/Pong", "agent": agent, "replay_capacity": 4000})
    spaces = Spaces((Part("image", (84, 84), "uint8", (), (0,), (255,)),), 6)
    learner, replay, step = build_learner(settings, spaces, {}), build_replay(settings), spaces.blank_step(32)
    key = jax.random.PRNGKey(0)
    variables = jax.eval_shape(learner.actor.init, key, step)
    ring = replay.empty(step, learner.actor.blank_carry(variables, step).memory)
    batch, _ = replay.sample(ring, replay.random_bits(np.random.default_rng(0), 32))
    traced = update.trace(learner, jax.eval_shape(learner.init, variables, key), batch)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.dot_general" in text
        if settings.precision == "float32":  # or a TPU would round it to bfloat16, and a GPU to TF32
            assert (
                "precision DEFAULT" not in text and "precision = [DEFAULT" not in text and "HIGHEST" in text
            )
        assert "LayoutConstraint" not in text  # that is for CPUs alone


@pytest.mark.parametrize("agent", ["rainbow", "mtqn"])
def test_a_batch_in_pieces_gives_the_update_of_the_whole(agent, monkeypatch):
    settings = resolution.resolve(
        {"env": "CartPole-v1", "agent": agent, "prioritized": True, "batch_size": 48, "num_envs": 8}
    )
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
    state = learner.init(variables, key)

    def result():
        traced = jax.jit(lambda: update.__wrapped__(learner, state, batch)).trace()
        after, loss, errors = traced.lower().compile()()
        return str(traced.jaxpr).count("scan["), (after.variables, loss, errors)

    scans, whole = result()
    monkeypatch.setattr(per_device, "_VALUES_PER_PIECE", 48 * 4 / 2.5)
    more_scans, in_pieces = result()
    assert more_scans > scans
    chex.assert_trees_all_close(in_pieces, whole, rtol=1e-4, atol=1e-4)

    # A user's loss may couple the samples, so it gets the whole batch.
    learner = build_learner(
        settings, spaces, {"optimizer": optax.sgd(1.0), "batch_loss": lambda _, td: td.max()}
    )
    assert result()[0] == scans


class RunningSum(nn.Module):
    """A memory that adds up the observations of an episode."""

    def __call__(self, memory, inputs, first):
        sums = []
        for x, starts in zip(inputs, first, strict=True):
            sums.append(memory := x + ~starts[:, None] * memory)
        return memory, jax.numpy.stack(sums)


@pytest.mark.parametrize(
    ("blank_memory", "td"),
    [
        (0.25, [1 + 0.5 * 2 + 0.25 * 32 - 11, 2 + 0.5 * 32 - 26, 8 - 4]),
        (1.0, [1 + 0.5 * 2 + 0.25 * 12 - 1, 2 + 0.5 * 12 - 6, 8 - 4]),  # the first three sums are 10 less
    ],
)
def test_a_sequences_loss_by_hand(blank_memory, td):
    actor = Actor(networks.QNetwork(RunningSum(), networks.PlainHead(2)))
    learner = Learner(actor, optax.sgd(0.1), gamma=0.5, blank_memory=blank_memory)
    batch = Batch(  # sums 11, 13, 16 (the episode's end, by time limit), then 4 and 9
        obs=np.float32([1, 2, 3, 4, 5]).reshape(5, 1, 1),
        first=np.array([False, False, False, True, False])[:, None],
        mask=None,
        memory=np.float32([[10]]),
        action=np.int32([0, 1, 0, 0])[:, None],
        rewards=np.float32([[1, 2], [2, 0], [0, 0], [8, 0]])[:, None],
        steps=np.int32([2, 1, 0, 1])[:, None],
        terminated=np.array([False, False, False, True])[:, None],
    )
    _, loss, errors = update(learner, learner.init({"params": params([[1.0, 2.0]])}), batch)
    assert_allclose([loss, errors[0]], [0.5 * np.square(td).mean(), np.abs(td).mean()], rtol=1e-6)


@pytest.mark.parametrize(("max_grad_norm", "moved"), [(0, 5 * 2**0.5), (2, 2)])
def test_the_gradient_is_clipped_to_its_norm(max_grad_norm, moved):
    given = {"recipe": "textbook", "hidden_sizes": (), "max_grad_norm": max_grad_norm, "gamma": 0.5}
    learner = build_learner(
        resolution.resolve(given), Spaces((Part("vector", (2,)),), 2), {"optimizer": optax.sgd(1.0)}
    )
    state = learner.init({"params": params(ONLINE)})._replace(target_params=params(TARGET))
    one = np.ones((1, 1), np.int32)
    obs = (np.eye(2, dtype=np.float32)[:, None, None],)
    batch = Batch(obs, np.zeros((2, 1), bool), None, None, 0 * one, np.float32([[[3]]]), one, one == 0)
    change = optax.tree.sub(update(learner, state, batch)[0].variables["params"], params(ONLINE))
    assert optax.tree.norm(change) == pytest.approx(moved)
