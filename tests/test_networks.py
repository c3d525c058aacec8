import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dqn_jax import networks
from dqn_jax.acting import Actor
from dqn_jax.envs.spaces import Part, Spaces, Step
from dqn_jax.networks.layers import NoisyDense
from dqn_jax.networks.memory import MemoryGate
from dqn_jax.settings import resolution
from dqn_jax.speed.norms import norm_relu
from dqn_jax.speed.products import convolve, multiply, plain_convolve, plain_multiply
from dqn_jax.training.assembly import build_actor

KEY = jax.random.key(0)


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("recipe", "torso", "count"),
    [("nips2013", networks.Nips2013(), 677_686), ("nature2015", networks.Nature2015(), 1_687_206)],
)
def test_the_recipes_build_the_papers_networks(recipe, torso, count):
    spaces = Spaces((Part("image", (84, 84), "uint8", (), (0,), (255,)),), 6)
    actor = build_actor(resolution.resolve({"env": "ALE/Pong", "recipe": recipe}), spaces, {})
    shapes = jax.eval_shape(actor.init, KEY, spaces.blank_step(1))["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count
    assert jax.eval_shape(torso.init, KEY, jnp.zeros((1, 84, 84, 4)))["params"] == shapes["torso"]


@pytest.mark.parametrize(
    ("shape", "side", "stride", "filters"),
    [
        ((3, 20, 20, 4), 8, 4, 16),
        ((3, 12, 17, 3), 3, 2, 20),
        ((3, 13, 11, 1), 5, 5, 4),
        ((3, 11, 14, 16), 6, 2, 5),
        ((3, 10, 9, 17), 4, 2, 8),
        ((3, 7, 9, 4), 3, 1, 6),
        # Winograd's, with tiles that overhang the edge on one axis and fit it on the other
        ((8, 24, 17, 4), 8, 4, 16),
        ((9, 6, 7, 32), 3, 1, 17),
    ],
)
def test_the_quick_convolution_equals_the_plain_one(shape, side, stride, filters):
    x, kernel = random(*shape), random(side, side, shape[-1], filters) / side

    def value_and_gradients(way):
        return jax.jit(jax.value_and_grad(lambda x, k: jnp.sin(way(x, k, stride)).sum(), (0, 1)))(x, kernel)

    quick, plain = value_and_gradients(convolve), value_and_gradients(plain_convolve)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-4), quick, plain)


def test_a_large_kernel_taken_in_blocks_gives_the_plain_product():
    x, kernel = random(8, 2592), random(2592, 256) / 50
    assert_allclose(jax.jit(multiply)(x, kernel), x @ kernel, atol=1e-4)


@pytest.mark.parametrize(
    ("quick", "plain", "shapes", "stride"),
    [
        (convolve, plain_convolve, ((8, 20, 20, 4), (8, 8, 4, 16)), (4,)),
        (multiply, plain_multiply, ((3, 8, 40), (40, 9)), ()),
    ],
)
@pytest.mark.parametrize("native", [True, False])
def test_bfloat16_rounds_only_what_is_multiplied(quick, plain, shapes, stride, native, monkeypatch):
    monkeypatch.setattr("dqn_jax.speed.products._has_bfloat16", lambda: native)
    x, kernel = (jnp.asarray(random(*shape), jnp.bfloat16).astype(jnp.float32) for shape in shapes)

    def value_and_gradients(way, dtype):
        value, backward = jax.vjp(
            lambda x, k: way(x, k, *stride, dtype), x + (dtype == "bfloat16") * 1e-4 * x, kernel
        )
        return value, backward(jnp.ones_like(value))

    ours, exact = value_and_gradients(quick, "bfloat16"), value_and_gradients(plain, "float32")
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), ours, exact)


def test_the_quick_norm_equals_flaxs():
    def plain(x, scale, bias):
        return nn.relu(nn.LayerNorm().apply({"params": {"scale": scale, "bias": bias}}, x))

    inputs = 3 + random(2, 3, 4, 5), random(5), random(1, 5)[0]
    quick, flaxs = (
        jax.value_and_grad(lambda *x, f=f: jnp.sin(f(*x)).sum(), (0, 1, 2))(*inputs)
        for f in (norm_relu, plain)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), quick, flaxs)


def test_dueling_takes_the_mean_over_actions_only():
    layers = {"value": [[2.0]], "advantage": [[1.0, 2.0, 6.0]]}
    params = {
        name: {"dense": {"kernel": np.array(k), "bias": np.zeros(len(k[0]))}} for name, k in layers.items()
    }
    for shape in ((1, 1), (2, 1), (2, 2, 1)):
        features = 1 + np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        q = networks.DuelingHead(3).apply({"params": params}, features)[..., 0]
        assert_allclose(q, features * [0, 1, 5], atol=1e-5)


def test_two_dueling_streams_scale_the_torsos_gradient():
    head, x = networks.DuelingHead(3, stream_size=8), random(1, 2)
    variables = head.init(KEY, x)
    slope = (
        head.apply(variables, x + np.array([1e-2, 0], np.float32)) - head.apply(variables, x)
    ).sum() / 1e-2
    assert jax.grad(lambda x: head.apply(variables, x).sum())(x)[0, 0] == pytest.approx(
        float(slope) / 2**0.5, rel=1e-2
    )


@pytest.mark.parametrize("bounded", [False, True])
def test_the_gate_by_hand(bounded):
    # Width 1. The columns are i, f and z; the inputs are x and the sublayer's output, then the memory.
    params = {
        "input": {"kernel": np.array([[1.0, 0, 0], [0, 0, 1]]), "bias": np.zeros(3)},
        "recurrent": np.array([[0.0, 1, 0]]),
    }
    ones, sigmoid = np.ones((2, 1, 1, 1), np.float32), lambda v: 1 / (1 + np.exp(-v))
    first = np.array([[False], [True]])
    _, c = MemoryGate(bounded=bounded).apply({"params": params}, 2 * ones[0], ones, 3 * ones, first)
    written = sigmoid(1) * np.tanh(3) * (1 - sigmoid(np.array([2, 0])) if bounded else 1)
    assert_allclose(c.ravel(), np.array([sigmoid(2) * 2, 0]) + written, rtol=1e-5)


def test_gates_that_stick_count_the_steps_unless_the_memory_is_bounded():
    params = {"input": {"kernel": np.zeros((2, 3)), "bias": np.full(3, 9.0)}, "recurrent": np.zeros((1, 3))}
    x, first = np.zeros((100, 1, 1, 1), np.float32), np.zeros((100, 1), bool)
    free, bounded = (
        MemoryGate(bounded=bounded).apply({"params": params}, x[0] + 1, x, x, first)[0].item()
        for bounded in (False, True)
    )
    assert (free, bounded) == pytest.approx((100.4, 1), rel=1e-3)


@pytest.mark.parametrize(
    ("torso", "shape"),
    [
        (networks.MemoryTransformer(blocks=2), (3,)),
        (networks.MemoryTransformer(), (10, 17, 2)),
        (networks.LSTM(), (3,)),
    ],
)
def test_stepping_equals_unrolling_over_an_episode_end(torso, shape):
    network = networks.QNetwork(torso, networks.PlainHead(2))
    obs, first = random(7, 2, *shape), np.zeros((7, 2), bool)
    first[0], first[4, 0] = True, True
    variables, apply = jax.jit(network.init)(KEY, None, obs, first), jax.jit(network.apply)
    memory, whole = apply(variables, None, obs, first)
    for time in range(7):
        if time == 2:  # a window starts from the memory held before its first observation
            assert_allclose(apply(variables, memory, obs[2:], first[2:])[1], whole[2:], atol=1e-5)
        memory, output = apply(variables, memory, obs[time : time + 1], first[time : time + 1])
        assert_allclose(output[0], whole[time], atol=1e-5)
    afresh = apply(variables, None, obs[4:5], first[4:5])[1][0]
    assert_allclose(afresh[0], whole[4, 0], atol=1e-5)
    assert np.abs(afresh[1] - whole[4, 1]).max() > 1e-3  # the other episode went on, and remembers


def test_noisy_layers_have_factorised_noise_of_the_stated_size():
    layer, x = NoisyDense(3, noise_scale=0.5), np.array([[1.0, 2, 0, 2]], np.float32)
    variables = layer.init(KEY, x)
    draws = jax.vmap(lambda key: layer.apply(variables, x, rngs={"noise": key}))(
        jax.random.split(KEY, 40_000)
    )
    power, sigma = np.sqrt(2 / np.pi), 0.5 / np.sqrt(4)  # power is the mean of f(noise)^2 = |noise|
    assert_allclose(draws.mean(0), layer.apply(variables, x), atol=0.02)
    assert_allclose(draws.var(0), sigma**2 * (9 * power + 1) * power, rtol=0.05)


def test_one_draw_of_noise_for_each_input_and_output_serves_the_kernel_and_the_bias():
    layer, x = NoisyDense(3, noise_scale=0.5), np.eye(5, 4, dtype=np.float32)  # the last row shows the bias
    variables = layer.init(KEY, x)
    noise = layer.apply(variables, x, rngs={"noise": KEY}) - layer.apply(variables, x)
    assert np.linalg.matrix_rank(noise, tol=1e-5) == 1
    assert np.abs(noise[:4] - noise[4]).min() > 1e-4


def test_the_frame_stack_is_zero_padded_and_cleared_by_first():
    actor = Actor(networks.QNetwork(lambda x: x, lambda x: x[..., None]), frame_stack=3)
    carry = actor.blank_carry({}, Step(np.zeros(1, np.float32), None, [True], None, None))
    seen = []
    for value, first in [(1, True), (2, False), (3, False), (4, False), (5, True)]:
        carry, q = actor.step({}, carry, np.array([value], np.float32), np.array([first]))
        seen.append(q[0].tolist())
    assert seen == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 5]]
