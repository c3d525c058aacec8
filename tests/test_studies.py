import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import command

import dqn_jax
from dqn_jax import TrainingError, UsageError
from dqn_jax.analysis import tables
from dqn_jax.errors import Interrupted
from dqn_jax.settings import resolution
from experiments.benchmark import race
from experiments.benchmark.peers import Peers
from experiments.reproduce import __main__ as reproduce
from experiments.reproduce import memory, minatar, options, pole_angles, pole_claims, runner, scores, values


def seeds(**rms_by_agent):
    return [
        {"agent": agent, "score": 500, "rms_angle": rms}
        for agent, all_rms in rms_by_agent.items()
        for rms in all_rms
    ]


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ([1, 2, 3], "reproduced"),
        ([8, 9, 9], "not reproduced"),
        ([1, 5, 9], "undecided"),
        ([1, 1], "undecided"),
    ],
)
def test_verdicts(ours, verdict):
    failed = [{"agent": "mtqn", "score": 100, "rms_angle": 99}]
    assert (
        pole_claims.verdict([("rms_angle", "mtqn", "dqn")], seeds(mtqn=ours, dqn=[4, 5, 6]) + failed)
        == verdict
    )


def test_every_claim_can_be_reproduced_and_refuted():
    for claim in pole_claims.CLAIMS.values():
        for verdict, (low, high) in (("reproduced", (0, 1e6)), ("not reproduced", (1e6, 0))):
            rows = {agent: {"agent": agent, "score": 500} for agent in pole_angles.AGENTS}
            for statistic, smaller, larger in claim:
                rows.get(smaller, {})[statistic], rows.get(larger, {})[statistic] = low, high
            assert pole_claims.verdict(claim, list(rows.values()) * 3) == verdict


def test_settling_is_the_last_unsettled_window():
    angles = np.array([0.2, 0, 0, 0.2, 0, 0, 0, 0])
    assert pole_claims.steps_to_settle(10 * np.arange(8), angles, window=2) == 40


@pytest.mark.parametrize("condition", pole_angles.CONDITIONS)
def test_the_agents_of_the_study_differ_only_by_name(condition):
    given = pole_angles.shared_settings(condition) | {"learning_rate": 1e-3}
    resolved = [
        dataclasses.asdict(resolution.resolve(given | {"agent": agent})) for agent in pole_angles.AGENTS
    ]
    differing = {name for name in resolved[0] if len({str(s[name]) for s in resolved}) > 1}
    of_a_memory = {"frame_stack", "blank_memory", "bounded_memory"}
    assert differing <= {"agent", "target", "dueling", "network"} | of_a_memory


def test_the_studys_schedules_follow_a_length_that_is_given():
    s = resolution.resolve(pole_angles.shared_settings("pixels") | {"agent": "dqn", "steps": 8000})
    assert (s.decay_steps, s.epsilon_steps) == (8000, 800)


def test_discounted_returns_stop_at_terminals_and_leave_out_cut_tails():
    assert_allclose(
        values.discounted_returns(np.array([1, 2, 4, 8]), [0, 1, 0, 0], 0.5), [2, 2, np.nan, np.nan]
    )


@pytest.mark.slow
def test_the_pole_study_from_pixels_to_verdicts(tmp_path):
    printed = command("reproduce", "--study=pole_angles", "--quick", "--only=pixels", f"--out={tmp_path}")
    (mtqn,) = [row for row in tables.read_csv(tmp_path / "pixels_seeds.csv") if row["agent"] == "mtqn"]
    angles = dqn_jax.Run(tmp_path / "runs/pixels/mtqn/seed_0").table("pole_evaluation")["angle"]
    assert mtqn["rms_angle"] == pytest.approx(np.sqrt(np.mean(angles**2)))
    assert all(claim in printed for claim in pole_claims.CLAIMS)
    assert len(list(tmp_path.glob("pixels_*.png"))) == 5
    sizes = [row["parameters"] for row in tables.read_csv(tmp_path / "pixels_seeds.csv")]
    assert len(sizes) == 4 and max(sizes) < 2 * min(sizes)


@pytest.mark.slow
def test_the_atari_study(tmp_path):
    printed = command("reproduce", "--study=atari2013", "--quick", "--only=q*bert", f"--out={tmp_path}")
    assert "GB of memory" in printed and "| 1,952 |" in printed
    assert tables.read_csv(tmp_path / "fast_Qbert_scores.csv")[0]["agent"].startswith("dqn,")
    assert len(tables.read_csv(tmp_path / "fast_Qbert_curve.csv")) == 20
    assert (tmp_path / "atari2013_fast.png").exists()


def write_scores(folder, task, **by_variant):
    rows = [{"variant": name, "score": score} for name, each in by_variant.items() for score in each]
    tables.write_csv(folder / f"{task}.csv", rows)


def test_options_are_ranked_by_the_share_of_each_game_that_is_kept(tmp_path):
    for game, whole, adam in (("asterix", 10, 5), ("freeway", 60, 60)):
        write_scores(tmp_path, game, **dict.fromkeys(options.VARIANTS, (whole,)) | {"adam": [adam]})
    assert options.report(tmp_path).splitlines()[2] == "| Muon, for Adam | 75 | 5 | 60 |"


def test_the_minatar_table_sets_the_paper_beside_the_scores_at_its_epsilon(tmp_path):
    (tmp_path / "breakout.csv").write_text("variant,score,exploring_score\npqn,30,12\nrainbow,20,11\n")
    (tmp_path / "freeway.csv").write_text("variant,score,exploring_score\ndqn,60,52\n")
    assert minatar.report(tmp_path).splitlines()[2:] == [
        "| breakout | 0 | 30 | not run | 20 | - |",
        "| freeway | 0 | not run | 60 | not run | - |",
        "| breakout | 0.1 | 12 | not run | 11 | 10 |",
        "| freeway | 0.1 | not run | 52 | not run | 50 |",
    ]


def test_the_memory_study_aggregates_normalised_scores(tmp_path):
    write_scores(tmp_path, "flickering_breakout", mtqn=[10], lstm=[5], stack=[0])
    write_scores(tmp_path, "CountRecall", mtqn=[0.04], lstm=[-0.92], stack=[1])
    assert "| aggregate | 0.75 | 0.25 | 0.5 |" in memory.report(tmp_path)


@pytest.mark.slow
def test_the_memory_study_gives_the_lstm_the_size_of_mtqn(tmp_path):
    memory.run(tmp_path, ["MineSweeper"], None, quick=True)
    sizes = scores.read(tmp_path, ["MineSweeper"], "parameters")
    assert 1 <= sizes["lstm"]["MineSweeper"][0] / sizes["mtqn"]["MineSweeper"][0] < 1.1


def test_a_bandit_shows_which_arm_was_pulled():
    env = memory.popgym_task("MultiarmedBanditEasy")
    env.reset(seed=0)
    assert [env.step(arm)[0][1] for arm in (7, 2)] == [7, 2]


def test_flickering_blanks_half_of_the_frames():
    env, keys = memory.flickering("breakout"), jax.random.split(jax.random.key(0), 400)
    frames = jax.jit(jax.vmap(lambda key: env.step(env.reset(key)[0], 0, key)[1]))(keys)
    assert 160 < frames.any((1, 2, 3)).sum() < 240


def test_the_benchmark_takes_ratios_within_rounds_and_checks_the_work(tmp_path):
    class Scripted(Peers):
        def measure(self, library, work):
            return {"version": "1", "peak_mb": 1, "device": "cpu"} | next(results)

    results = iter([{"speed": speed, "updates": 5} for speed in (6, 2, 8, 4, 90, 10)])
    (sb3,) = race.race("pong_2015", Scripted(tmp_path, {}), rounds=3)
    assert (sb3["ratio"], sb3["lowest"], sb3["highest"]) == (3, 2, 9)
    results = iter([{"speed": 1, "updates": updates} for updates in (5, 6)])
    with pytest.raises(TrainingError, match="not the same work"):
        race.race("pong_2015", Scripted(tmp_path, {}), rounds=1)
    results = iter([{"speed": 1, "updates": 5, "device": device} for device in ("gpu", "cpu")])
    with pytest.raises(UsageError, match="we ran on the gpu and Stable-Baselines3 on the cpu"):
        race.race("pong_2015", Scripted(tmp_path, {}), rounds=1)


def test_a_short_trial_never_passes_for_the_whole_study(tmp_path):
    runner.train_seeds(tmp_path, 1, env="CartPole-v1", steps=8, eval_episodes=0)
    with pytest.raises(UsageError, match="with steps=8: give that again"):
        runner.train_seeds(tmp_path, 2, env="CartPole-v1", eval_episodes=0)


def test_an_interrupted_study_continues_from_its_own_folder(tmp_path, monkeypatch):
    def stop(folder, *_, **__):
        raise Interrupted(folder)

    monkeypatch.setattr(values, "train_seeds", stop)
    with pytest.raises(Interrupted) as stopped:
        reproduce.main("overestimation", str(tmp_path))
    assert stopped.value.out == tmp_path
