import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dqn_jax.envs.spaces import Part, Spaces
from dqn_jax.replay import Replay, Step, priorities
from dqn_jax.settings import resolution
from dqn_jax.speed import scatter
from dqn_jax.training.assembly import build_algorithm
from dqn_jax.training.machine import bytes_needed


def play(rng, rows, envs):
    """Numbered observations, with terminations, truncations and lost lives at different times."""
    steps, ended = [], np.ones(envs, bool)
    for row in range(rows):
        first, last = ended, ~ended & (rng.random(envs) < 0.2)
        obs = 1 + row * envs + np.arange(envs, dtype=np.int32)
        steps.append(Step(obs, rng.random(envs, np.float32), first, last, ~first & (rng.random(envs) < 0.3)))
        ended = last
    return steps


def filled(replay, steps, zeros=np.zeros):
    memory_of = (lambda step: -step.obs) if replay.sequence_length else (lambda step: ())
    ring, add = (
        replay.empty(steps[0], memory_of(steps[0]), zeros),
        replay.add if zeros is np.zeros else jax.jit(replay.add),
    )
    for step in steps:
        ring = add(ring, step, step.obs % 7, memory_of(step), step.obs / 2)
    return ring


def stack_when_acting(steps, row, env, size):
    stack = []
    for step in steps[: row + 1]:
        stack = [*([0] * size if step.first[env] else stack), step.obs[env]][-size:]
    return stack


def plain_transition(steps, row, env, n):
    rewards, terminated = [], False
    while len(rewards) < n and row + 1 < len(steps) and not steps[row].last[env] and not terminated:
        row += 1
        rewards.append(steps[row].reward[env])
        terminated = steps[row].terminated[env]
    return rewards, terminated


@pytest.mark.parametrize("seed", range(40))
def test_every_sample_equals_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    envs, n, stack = map(int, rng.integers(1, 5, 3))
    length, exponent = [None, 1, 3][seed % 3], [None, 0.5][seed % 2]
    replay = Replay(envs * int(rng.integers(14, 20)), envs, n, stack, length, exponent, with_values=True)
    steps = play(rng, int(rng.integers(5, 90)), envs)
    ring = filled(replay, steps)
    batch, _ = replay.sample(ring, replay.random_bits(rng, 120))
    assert (batch.steps > 0).any()
    for time, index in zip(*np.nonzero(batch.steps), strict=True):
        start, env = divmod(batch.obs[0, index, -1] - 1, envs)
        row, taken = start + time, batch.steps[time, index]
        rewards, terminated = plain_transition(steps, row, env, n)
        assert list(batch.rewards[time, index, :taken]) == rewards
        assert batch.terminated[time, index] == terminated
        assert list(batch.values[time, index, :taken]) == [s.obs[env] / 2 for s in steps[row + 1 :][:taken]]
        assert stack == 1 or list(batch.padding[time, index]) == list(batch.obs[time, index] == 0)
        assert batch.action[time, index] == steps[row].obs[env] % 7
        assert list(batch.obs[time, index]) == stack_when_acting(steps, row, env, stack)
        end = time + taken if length else 1
        assert list(batch.obs[end, index]) == stack_when_acting(steps, row + taken, env, stack)
        if length:
            assert batch.memory[index] == -steps[start].obs[env]
            assert batch.first[time, index] == steps[row].first[env]


def test_uniform_sampling_reaches_every_stored_transition_equally():
    rng, replay = np.random.default_rng(0), Replay(20, 2, frame_stack=3)
    steps = play(rng, 37, 2)
    batch, _ = replay.sample(filled(replay, steps), replay.random_bits(rng, 70_000))
    seen, counts = np.unique(batch.obs[0, batch.steps[0] > 0, -1], return_counts=True)
    assert list(seen) == [step.obs[env] for step in steps[29:36] for env in range(2) if not step.last[env]]
    assert_allclose(counts, 5_000, rtol=0.06)


def test_recency_draws_by_age():
    rng, replay = np.random.default_rng(0), Replay(10, 2, recency=2)
    batch, _ = replay.sample(filled(replay, play(rng, 13, 2)), replay.random_bits(rng, 100_000))
    seen, counts = np.unique(batch.obs[0], return_counts=True)
    assert list(seen) == list(range(17, 25))  # of rows 8 to 11, in both environments
    newest_first = np.diff(np.sqrt([0, 0.25, 0.5, 0.75, 1]))
    assert_allclose(counts / 100_000, newest_first[::-1].repeat(2) / 2, rtol=0.04)


@pytest.mark.parametrize(("length", "exponent", "recency"), [(None, None, 1), (3, 0.5, 1), (3, None, 3)])
def test_the_ring_on_the_device_gives_the_same_batches(length, exponent, recency):
    rng, replay = np.random.default_rng(1), Replay(45, 3, 3, 2, length, exponent, recency)
    steps, bits = play(rng, 50, 3), replay.random_bits(rng, 30, (2,))
    on_device = jax.jit(replay.sample)(filled(replay, steps, jnp.zeros), bits)
    jax.tree.map(assert_array_equal, replay.sample(filled(replay, steps), bits), on_device)


@pytest.mark.parametrize("write", [scatter.scatter, scatter.in_parallel])
def test_the_last_value_for_a_place_is_kept_on_every_device(write):
    rows, columns, values = np.array([[0, 1, 0], [1, 1, 0]]), np.array([[0, 1, 0]]), -jnp.arange(6.0)
    assert_array_equal(write(jnp.ones((2, 2)), (rows, columns), values.reshape(2, 3)), [[-5, 1], [-3, -4]])


def test_no_write_to_the_replay_makes_a_gpu_take_its_places_in_turn():
    rng, replay = np.random.default_rng(0), Replay(45, 3, priority_exponent=0.5, with_values=True)
    ring = filled(replay, play(rng, 50, 3))
    batch, slots = replay.sample(ring, replay.random_bits(rng, 12))

    def write_back(ring, errors):
        return replay.revalue(replay.reprioritize(ring, slots, batch, errors), slots, batch, errors[None])

    text = jax.jit(write_back).trace(ring, np.ones(12)).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r'"stablehlo.scatter".*?stablehlo\.(\w+) %', text, re.DOTALL)) == {"maximum"}


def test_a_million_atari_steps_fit_in_7_3_gb():
    settings = resolution.resolve({"env": "ALE/Pong", "recipe": "nature2015"})
    spaces = Spaces((Part("image", (84, 84), "uint8", (), (0,), (255,)),), 6)
    assert 7.056e9 < bytes_needed(settings, spaces, build_algorithm(settings, spaces, {}))["replay"] < 7.1e9


def test_prioritized_frequencies_and_weights_follow_the_errors():
    rng, replay = np.random.default_rng(0), Replay(100, priority_exponent=0.5)
    never = np.zeros(1, bool)
    ring = filled(replay, [Step(np.array([i]), np.zeros(1), never, never, never) for i in range(5)])
    slots = np.arange(4)
    ring = replay.reprioritize(ring, slots, replay.windows(ring, slots, 0 * slots), np.array([1.0, 4, 9, 16]))
    batch, drawn = replay.sample(ring, replay.random_bits(rng, 50_000))
    assert_allclose(np.bincount(drawn) / 50_000, [0.1, 0.2, 0.3, 0.4], atol=0.007)
    assert_allclose(batch.weight, 1 / (1 + drawn), rtol=1e-5)
    ring = replay.add(ring, Step(np.array([5]), np.zeros(1), never, never, never), 0)
    assert ring.priorities.levels[-1][4] == pytest.approx(4)  # a new transition gets the highest so far


def test_the_tree_stays_exact_over_two_million_updates():
    rng, tree = np.random.default_rng(0), priorities.empty_tree(5_000)
    for _ in range(16_000):
        values = (10.0 ** rng.uniform(-6, 4, 128) * (rng.random(128) < 0.5)).astype(np.float32)
        tree = priorities.set_priorities(tree, rng.integers(3_000, size=128), values)
    assert tree.levels[0].sum() == pytest.approx(tree.levels[-1].sum(dtype=float), rel=1e-6)
    bits = rng.integers(2**32, size=(20_000, 3), dtype=np.uint32)
    bits[:2] = [[0], [2**32 - 1]]
    assert (priorities.draw_leaves(tree, bits)[1] > 0).all()


@pytest.mark.parametrize(("length", "exponent"), [(None, None), (3, None), (3, 0.5)])
def test_fresh_values_go_to_the_rows_that_they_are_of(length, exponent):
    rng, replay = (
        np.random.default_rng(0),
        Replay(45, 3, 2, 1, length, exponent, with_values=True, with_next=False),
    )
    ring = filled(replay, play(rng, 50, 3))
    batch, slots = replay.sample(ring, replay.random_bits(rng, 12, (2,)))
    ring = replay.revalue(ring, slots, batch, -1.0 * batch.obs[..., 0])
    changed = ring.value[:-1] != ring.step.obs[:-1] / 2
    assert set(batch.obs[..., 0][batch.steps > 0]) <= set(ring.step.obs[:-1][changed])
    assert_array_equal(ring.value[:-1][changed], -ring.step.obs[:-1][changed])
