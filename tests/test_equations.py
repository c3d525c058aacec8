import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dqn_jax import heads, losses, schedules, targets
from dqn_jax.acting import epsilon_greedy
from dqn_jax.envs.spaces import Part, Spaces
from dqn_jax.muon import orthogonalize
from dqn_jax.settings import resolution
from dqn_jax.training.assembly import build_learner

A = jnp.array


def test_epsilon_falls_linearly_then_stays():
    steps = A([0, 500_000, 1_000_000, 9_000_000])
    assert_allclose(schedules.linear_schedule(steps, 1.0, 0.1, 1_000_000), [1, 0.55, 0.1, 0.1], rtol=1e-6)
    assert schedules.linear_schedule(0, 1.0, 0.25, 0) == 0.25


def test_updates_fall_due_singly_or_in_bursts():
    assert [schedules.updates_due(step, 10, 3) for step in (0, 10, 12, 13, 31)] == [0, 0, 0, 1, 7]
    assert [schedules.updates_due(step, 10, 3, 4) for step in (21, 22, 33, 34)] == [0, 4, 4, 8]


def test_target_syncs_as_often_as_asked_when_periods_do_not_divide():
    assert sum(schedules.target_sync_due(update, 3, 10) for update in range(1, 101)) == 30


def test_max_and_double_targets_differ_where_the_networks_disagree():
    online, target = A([[9.0, 0.0]]), A([[2.0, 5.0]])
    for rule, expected in ((targets.max_rule, 1 + 0.5 * 5), (targets.double_rule, 1 + 0.5 * 2)):
        assert targets.td_target(A([1.0]), A([0.5]), rule(online, target), target) == expected


def test_a_forbidden_action_is_not_the_target():
    q = A([[1.0, 7.0, 3.0]])
    allowed = targets.allowed_only(q, A([[True, False, True]]))
    assert targets.td_target(A([0.0]), A([1.0]), targets.max_rule(allowed, allowed), q) == 3


def test_a_reward_of_the_wrong_shape_is_refused_not_broadcast():
    with pytest.raises(AssertionError, match="shape"):
        targets.td_target(jnp.ones((2, 1)), jnp.ones(2), jnp.ones((2, 3)), jnp.ones((2, 3)))


@pytest.mark.parametrize(
    ("gamma", "returns", "discounts"), [(0.5, [3, 2, 2], [0.125, 0.25, 0]), (0.0, [1] * 3, [0] * 3)]
)
def test_n_step_return_discounts_by_the_steps_taken(gamma, returns, discounts):
    result = targets.n_step_return(A([[1.0, 2.0, 4.0]] * 3), A([3, 2, 2]), A([False, False, True]), gamma)
    assert_allclose(result, [returns, discounts])


def test_losses_and_their_gradients():
    errors = A([0.5, 10.0, -10.0])
    assert_allclose(losses.squared(errors), [0.125, 50, 50])
    assert_allclose(losses.huber(errors), [0.125, 9.5, 9.5])
    assert_allclose(jax.vmap(jax.grad(losses.huber))(errors), [0.5, 1, -1])


def test_projection_splits_mass_and_clips_to_the_support():
    projected = targets.project_onto_atoms(A([0.5, 2.0, 9.0]), A([0.4, 0.5, 0.1]), A([0.0, 2.0, 4.0]))
    assert_allclose(projected, [0.3, 0.6, 0.1], rtol=1e-6)


def test_c51_loss_by_hand():
    # The chosen action puts all mass on atom 2; 0.5 + 0.5 * 2 lies midway between atoms 1 and 2.
    next_logits = A([[[50.0, 0, 0], [0, 0, 50.0]]])
    predicted = jnp.log(A([[0.5, 0.25, 0.25]]))
    loss, _ = heads.Categorical(3, 0, 2).loss(
        predicted, heads.Target(A([0.5]), A([0.5]), A([[0.0, 1.0]]), next_logits)
    )
    assert_allclose(loss, [np.log(2)], rtol=1e-5)


def test_quantile_loss_by_hand():
    # Quantile 0.25 is 2 too low: 0.25 * 1.5. Quantile 0.75 is 0.5 too high: 0.25 * 0.125.
    assert_allclose(losses.quantile_huber(A([0.0, 2.5]), A([2.0])), 0.375 + 0.03125)


def test_munchausen_terms_by_hand():
    q = A([[0.0, 0.5 * np.log(3)], [0.0, 100.0]])
    policy, entropy = targets.soft_policy(q, 0.5)
    assert_allclose(policy, [[0.25, 0.75], [0, 1]], atol=1e-6)
    assert_allclose(entropy, [-0.5 * (0.25 * np.log(0.25) + 0.75 * np.log(0.75)), 0], atol=1e-6)
    assert_allclose(
        targets.munchausen_bonus(q, A([0, 0]), 0.5, 0.9), [0.9 * 0.5 * np.log(0.25), -0.9], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("recipe", "step"),
    [
        ("nips2013", 2e-4 * 1e-3 / np.sqrt(0.01 * 1e-6 + 1e-6)),
        ("nature2015", 2.5e-4 * 1e-3 / np.sqrt(0.05 * 1e-6 - (0.05 * 1e-3) ** 2 + 0.01 / 32**2)),
    ],
)
def test_rmsprop_by_hand_with_epsilon_inside_the_root(recipe, step):
    settings = resolution.resolve({"env": "ALE/Pong", "recipe": recipe})
    optimizer = build_learner(settings, Spaces((Part("vector", (1,)),), 2), {}).optimizer
    change, _ = optimizer.update(A([1e-3]), optimizer.init(A([0.0])))
    assert_allclose(change, [-step], rtol=1e-5)


@pytest.mark.parametrize(
    ("mask", "shares"), [(None, [0.1, 0.7, 0.1, 0.1]), ([True, False, True, False], [0.2, 0, 0.8, 0])]
)
def test_epsilon_greedy_frequencies(mask, shares):
    uniform = np.random.default_rng(0).random((20_000, 2), np.float32)
    q = np.tile([0.0, 3.0, 2.0, 1.0], (20_000, 1))
    actions = epsilon_greedy(q, 0.4, uniform, None if mask is None else np.tile(mask, (20_000, 1)))
    assert_allclose(np.bincount(actions, minlength=4) / 20_000, shares, atol=0.01)


def test_lambda_returns_by_hand():
    rewards, values = np.array([[1.0, 2, 4]] * 3), np.array([[10.0, 20, 40]] * 3)
    total, discount = targets.lambda_return(
        rewards, values, np.array([3, 3, 1]), np.array([False, True, False]), 0.5, 0.2
    )
    going_on = 1 + 0.5 * (0.8 * 10 + 0.2 * (2 + 0.5 * (0.8 * 20 + 0.2 * (4 + 0.5 * 40))))
    ended = 1 + 0.5 * (0.8 * 10 + 0.2 * (2 + 0.5 * (0.8 * 20 + 0.2 * 4)))
    np.testing.assert_allclose(
        total + discount * np.array([40, 40, 10]), [going_on, ended, 1 + 0.5 * 10], rtol=1e-6
    )


def test_implicit_quantiles_weigh_an_error_by_their_own_fraction():
    loss = losses.quantile_huber(np.array([0.0, 6.0]), np.array([3.0]), np.array([0.1, 0.6]))
    np.testing.assert_allclose(loss, 0.1 * 2.5 + 0.4 * 2.5, rtol=1e-6)


@pytest.mark.parametrize("shape", [(40, 6), (6, 40)])
def test_muon_keeps_the_directions_and_levels_the_singular_values(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    levelled = left.T @ orthogonalize(A(left * np.geomspace(50, 0.5, 6) @ right)) @ right.T
    assert_allclose(levelled, np.diag(np.diag(levelled)), atol=0.01)
    assert_allclose(np.diag(levelled), 1, atol=0.35)
