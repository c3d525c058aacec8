import numpy as np
import pytest

import dqn_jax
from dqn_jax.analysis import curves, published, statistics, tables
from dqn_jax.envs.spaces import Part, Spaces
from dqn_jax.runs.files import write_json
from dqn_jax.runs.folder import write_config
from dqn_jax.settings import resolution


def made_up_run(folder, score, seed, env="Acrobot-v1", **settings):
    folder = folder / str(len(list(folder.iterdir())))
    folder.mkdir()
    resolved = resolution.resolve({"env": env, "seed": seed, "steps": 800, **settings})
    write_config(folder, resolved, Spaces((Part("vector", (1,)),), 2), "cpu")
    (folder / "episodes.csv").write_text(f"step,return,length\n400,0,5\n800,{score or 0},5\n")
    (folder / "metrics.csv").write_text("step,seconds\n800,60\n")
    if score is not None:
        write_json(folder / "summary.json", {"steps": 800, "eval_return": score})
    return folder


def test_groups_labels_intervals_and_notes(tmp_path):
    (runs := tmp_path / "runs").mkdir()
    for seed in range(5):
        made_up_run(runs, 10 + seed, seed)
        made_up_run(runs, 20 + seed, seed, agent="rainbow")
    made_up_run(runs, 99, 0)
    made_up_run(runs, 7, 0, learning_rate=0.500001, eval_epsilon=0.1)
    made_up_run(runs, None, 5)
    (made_up_run(runs, None, 6) / "failure.txt").write_text("the loss is NaN")

    result = dqn_jax.compare(runs, out=tmp_path / "report")
    assert [(row["group"], row["scores"]) for row in result.scores] == [
        ("dqn, 5-step, learning_rate=0.002, eval_epsilon=0", [10, 11, 12, 13, 14]),
        ("rainbow, 5-step, learning_rate=0.002, eval_epsilon=0", [20, 21, 22, 23, 24]),
        ("dqn, 5-step, learning_rate=0.5, eval_epsilon=0.1", [7]),
    ]
    assert result.differences[0]["difference"] == pytest.approx((10, 8.2, 11.8), abs=0.21)
    notes = " ".join(result.notes)
    for expected in (
        "Seed 5",
        "is unfinished",
        "failed (the loss is NaN)",
        "Too few seeds",
        "Protocols differ",
        "repeats",
    ):
        assert expected in notes
    assert tables.read_csv(tmp_path / "report/table.csv")[1]["mean"] == 22
    assert {"table.md", "curves_by_steps.png", "curves_by_minutes.png"} <= {
        p.name for p in (tmp_path / "report").iterdir()
    }


def test_users_text_stays_text(tmp_path):
    (runs := tmp_path / "runs").mkdir()
    made_up_run(runs, 1, 0, agent="=cmd|<b>$\\oops$")
    dqn_jax.compare(runs, out=tmp_path)
    assert ",\"'=cmd|" in (tmp_path / "table.csv").read_text()
    assert "=cmd\\|\\<b\\>" in (tmp_path / "table.md").read_text()


def test_aggregates_over_games(tmp_path):
    for game, random, human in (("Pong", -20.7, 14.6), ("Breakout", 1.7, 30.5)):
        for seed, (a, b) in enumerate([(0, 1), (1, 1), (2, 3), (9, 4)]):
            for agent, normalized in (("dqn", a), ("ddqn", b)):
                made_up_run(
                    tmp_path, random + normalized * (human - random), seed, f"ALE/{game}", agent=agent
                )
    result = dqn_jax.compare(tmp_path)
    assert [row["iqm"].value for row in result.aggregates] == pytest.approx([1.5, 2])
    assert result.improvements[0]["probability"].value == pytest.approx((1.5 + 1.5 + 3 + 3) / 16)
    assert published.human_normalized("ALE/Adventure", 0) is None


def test_the_bootstrap_is_stratified_by_task():
    assert statistics.interquartile_mean([[0, 0], [10, 10]]) == (5, 5, 5)
    assert np.isnan(statistics.mean([3]).low)


def test_the_users_files_are_never_overwritten_or_deleted(tmp_path):
    (runs := tmp_path / "runs").mkdir()
    made_up_run(runs, 1, 0)
    second = made_up_run(runs, 2, 0, agent="ddqn")
    (tmp_path / "aggregates.csv").write_text("mine")
    dqn_jax.compare(runs, out=tmp_path)
    dqn_jax.compare(second, out=tmp_path)  # replaces its own files, and removes the one that would mislead
    assert (tmp_path / "aggregates.csv").read_text() == "mine" and not (tmp_path / "differences.csv").exists()
    with (tmp_path / "table.csv").open("a") as table:
        table.write("my note")
    before = (tmp_path / "table.md").read_text()
    with pytest.raises(dqn_jax.UsageError, match=r"table\.csv is not a file that this command wrote"):
        dqn_jax.compare(runs, out=tmp_path)
    assert (tmp_path / "table.csv").read_text().endswith("my note") and (
        tmp_path / "table.md"
    ).read_text() == before


@pytest.mark.parametrize(
    ("name", "content"),
    [("summary.json", "{"), ("summary.json", '{"steps": "x"}'), ("episodes.csv", "a,b\n1,2\n")],
)
def test_a_damaged_run_is_listed_and_a_byte_order_mark_changes_nothing(tmp_path, name, content):
    (runs := tmp_path / "runs").mkdir()
    marked, broken = made_up_run(runs, 1, 0) / "episodes.csv", made_up_run(runs, 2, 1) / name
    marked.write_text(marked.read_text(), "utf-8-sig", newline="\r\n")
    broken.write_text(content)
    result = dqn_jax.compare(runs, out=tmp_path / "report")
    assert result.scores[0]["scores"] == [1] and f"{broken} is damaged" in result.notes[-1]


def test_evaluation_scores_get_a_panel_and_the_legend_lies_off_the_curves(tmp_path, monkeypatch):
    (made_up_run(tmp_path, 9, 0) / "metrics.csv").write_text(
        "step,seconds,eval_return\n400,1,3\n600,2,\n800,3,9\n"
    )
    figures = []
    monkeypatch.setattr(curves, "save", lambda figure, path: figures.append(figure))
    dqn_jax.compare(tmp_path, out=tmp_path / "report")
    training, evaluation = figures[0].axes
    assert evaluation.get_ylabel() == "evaluation score" and list(evaluation.lines[0].get_ydata()) == [3, 9]
    figures[0].draw_without_rendering()
    assert figures[0].legends[0].get_window_extent().y1 <= training.get_tightbbox().y0
