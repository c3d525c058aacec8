"""Whole trainings on environments whose true values are known."""

import functools

import flax.linen as nn
import gymnasium
import jax
import numpy as np
import optax
import probes
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import dqn_jax

STATES = np.eye(4)
PLAIN = dict(gamma=0.9, steps=8_000, target_period=50, normalize=False, output_scale=1, learning_rate=5e-3)


def q_table(run, states):
    policy = dqn_jax.load(run)
    return np.array([policy.q_values(state) for state in STATES[:states]])


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_time_limit_is_bootstrapped_over(train, n_step):
    run = train(probes.TimeLimited, n_step=n_step, **PLAIN)
    assert_allclose(q_table(run, 2), [[9, 9], [10, 10]], atol=0.1)
    assert set(run.table("episodes")["length"]) == {5}
    assert set(run.table("episodes")["return"]) == {4}


def test_a_time_limit_can_end_the_task(train):
    run = train(probes.TimeLimited, n_step=1, time_limit_terminal=True, **PLAIN)
    value = 1 / (1 - 0.9 * 3 / 4)  # one in four steps from the second state is the last
    assert_allclose(q_table(run, 2), [[0.9 * value] * 2, [value] * 2], atol=0.2)


def test_terminated_wins_over_truncated(train):
    assert_allclose(q_table(train(probes.BothFlags, n_step=1, **PLAIN), 1), [[1, 1]], atol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"agent": "dqn"},
        {"agent": "dueling", "target_tau": 0.1},
        {"prioritized": True, "noisy": True},
        {"agent": "pqn", "target_period": None},
    ],
)
def test_agents_find_the_chains_values(train, options):
    run = train(probes.Chain, n_step=1, epsilon_end=0.5, **PLAIN | options)
    assert_allclose(q_table(run, 3), [[1, 4.05], [1, 4.5], [1, 5]], atol=0.15)
    assert dqn_jax.load(run).act(STATES[0]) == 0  # the actions are -1 and 0
    assert run.summary["eval_return"] == 5


def test_clipping_changes_training_but_not_the_logs(train):
    run = train(probes.Chain, n_step=1, epsilon_end=0.5, clip_rewards=True, **PLAIN)
    assert_allclose(q_table(run, 3)[2], [1, 1], atol=0.05)
    assert set(run.table("episodes")["return"]) == {1, 5}


def test_masks_hold_in_exploring_acting_and_targets(train):
    run = train(probes.Masked, n_step=1, epsilon_end=0.5, **PLAIN)
    # Unmasked, the target would be the second state's untrained Q of action 2, which is higher.
    assert_allclose(q_table(run, 1), [[-0.9] * 3], atol=0.05)
    assert dqn_jax.load(run).act(STATES[1], action_mask=[0, 1, 0]) == 1


def test_only_a_memory_recalls_a_cue(train):
    options = PLAIN | dict(agent="mtqn", eval_episodes=40, steps=5_000, epsilon_end=0.3, optimizer="adam")
    remembering = train(probes.Recall, **options)
    assert remembering.summary["eval_return"] == 1
    assert train(probes.Recall, gate="zeroed", **options).summary["eval_return"] < 0.75

    policy = dqn_jax.load(remembering)
    for cue in (0, 1, 0):
        policy.reset()
        before = policy.q_values(STATES[cue])
        assert_allclose(policy.q_values(STATES[cue]), before, rtol=0)  # asking changes nothing
        assert [policy.act(STATES[state]) for state in (cue, 2, 2, 2, 3)][-1] == cue


@pytest.mark.parametrize("distribution", ["c51", "qr", "iqn"])
def test_distributional_heads_recover_two_points(train, distribution):
    run = train(
        probes.Coin,
        distribution=distribution,
        atoms=8,
        value_min=-2,
        value_max=5,
        epsilon_end=1,
        normalize_rewards=False,
        **PLAIN,
    )
    policy = dqn_jax.load(run)
    obs = (STATES[:1, None, None],)
    _, output = policy.actor.network.apply(policy.variables, None, obs, np.ones((1, 1), bool))
    if distribution == "c51":
        assert_allclose(jax.nn.softmax(output[0, 0, 0]), [0.75, 0, 0, 0, 0, 0, 0.25, 0], atol=0.04)
    elif distribution == "iqn":  # a smooth function of the fraction, so only the ends are sharp
        assert_allclose(output[0, 0, 0, [0, 1, 2, 3, 7]], [-2] * 4 + [4], atol=1.1)
    else:  # the Huber loss pulls quantiles near the jump inwards by up to 1
        assert_allclose(output[0, 0, 0], [-2] * 6 + [4] * 2, atol=1.1)


PICTURE = functools.partial(spaces.Box, 0, 255, dtype=np.uint8)
MIXED = spaces.Dict(
    gray=PICTURE((9, 70)),
    channels_first=PICTURE((3, 17, 20)),
    floats=spaces.Box(-1, 1, (6, 6, 7)),
    rest=spaces.Tuple(
        [
            spaces.Discrete(3, start=-1),
            spaces.MultiDiscrete([[2, 3], [4, 2]]),
            spaces.MultiBinary([2, 2]),
            spaces.Box(-(2**40), 2**40, (2,), np.int64),
            spaces.Box(0, 1, ()),
        ]
    ),
)


@pytest.mark.parametrize("agent", ["dueling", "mtqn"])
def test_every_kind_of_observation_trains(train, agent):
    options = dict(gamma=0.0, n_step=1, batch_size=16, frame_stack=2, output_scale=1, epsilon_end=1)
    run = train(lambda: probes.Sampled(MIXED), agent=agent, update_period=8, optimizer="adam", **options)
    images = {part.path[0]: part.height_axis for part in run.spaces.parts if part.kind == "image"}
    assert images == {"gray": 0, "channels_first": 1, "floats": 0}
    policy = dqn_jax.load(run)
    assert np.mean([policy.act(MIXED.sample()) == 1 for _ in range(20)]) > 0.7


class Torso(nn.Module):
    size: int

    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(self.size)(x))


def test_own_torso_loss_optimizer_and_target(train):
    def uniform_next_action(q_online, q_target):
        return 0 * q_target + 0.5

    agent = dqn_jax.Agent(
        "mine", torso=Torso(16), loss=optax.log_cosh, optimizer=optax.adam(5e-3), target=uniform_next_action
    )
    run = train(probes.Chain, agent=agent, n_step=1, epsilon_end=1, **PLAIN | {"learning_rate": None})
    assert dqn_jax.load(run, agent=agent).q_values(STATES[1])[1] == pytest.approx(0.9 * (1 + 5) / 2, abs=0.1)
    assert run.settings.torso == "own:Torso(size=16)"
    with pytest.raises(dqn_jax.UsageError, match="own torso"):
        dqn_jax.load(run)
    with pytest.raises(dqn_jax.UsageError, match="other objects"):
        dqn_jax.load(run, torso=Torso(8))
    with pytest.raises(dqn_jax.UsageError, match="never imported"):
        dqn_jax.make_env(run)


@pytest.mark.parametrize(("driver", "num_envs"), [("host", 1), ("host", 8), ("compiled", 1), ("compiled", 8)])
def test_update_counts_when_periods_do_not_divide(train, driver, num_envs):
    run = train(
        "CartPole-v1", driver=driver, num_envs=num_envs, update_period=3, target_period=10, eval_episodes=0
    )
    assert (run.summary["steps"], run.summary["updates"]) == (1200, 333)


def test_a_burst_saves_updates_up(train):
    losses = []
    options = dict(num_envs=1, update_period=2, update_burst=150, log_period=100)
    run = train(probes.Coin, callback=lambda progress: losses.append(progress.loss), **options)
    assert [100 * (row + 1) for row, loss in enumerate(losses) if loss is not None] == [500, 800, 1100]
    assert run.summary["updates"] == 450


@pytest.mark.parametrize("options", [{"frame_stack": 2}, {"agent": "mtqn"}])
def test_mean_max_q_is_the_policys_on_a_random_walk(train, options):
    run = train(
        probes.TimeLimited, held_out_states=12, **options
    )  # two episodes, whose steps no action changes
    policy, values = dqn_jax.load(run), []
    for state in [0, 1, 1, 1, 1, 1]:
        values.append(policy.q_values(STATES[state]).max())
        policy.act(STATES[state])
    assert np.ptp(values) > 1e-3 and run.table("metrics")["mean_max_q"][-1] == pytest.approx(
        np.mean(values), rel=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {"agent": "dqn"},
        {"agent": "pqn", "precision": "bfloat16", "optimizer": "muon"},
        {"agent": "mtqn", "learning_rate": 4e-3},
    ],
)
def test_a_reward_that_depends_on_the_image_is_learned(train, options):
    wrappers = [lambda env: gymnasium.wrappers.FilterObservation(env, ["camera"])]
    run = train(probes.Dashboard, wrappers=wrappers, steps=2400, gamma=0.5, eval_episodes=20, **options)
    assert run.summary["eval_return"] >= 4.8  # of 5; guessing gives 2.5


def test_cartpole_is_solved_with_default_settings(tmp_path):
    run = dqn_jax.train("CartPole-v1", agent="dueling", driver="compiled", out=tmp_path, quiet=True)
    assert run.summary["eval_return"] >= 475
    assert (tmp_path / "pole_angles.png").read_bytes().startswith(b"\x89PNG")
    assert np.abs(run.table("pole_evaluation")["angle"]).max() < 0.21


@pytest.mark.slow
def test_pqn_finds_the_goal_of_mountain_car(tmp_path):
    run = dqn_jax.train("MountainCar-v0", agent="pqn", seed=100, out=tmp_path, quiet=True, figures=False)
    assert run.summary["eval_return"] > -120  # -200 if it never gets there
