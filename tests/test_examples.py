"""The manual's examples, with what each must learn."""

import contextlib
import inspect
import io
import re
import runpy
from pathlib import Path

import pytest

from dqn_jax import algorithm
from dqn_jax.analysis import tables

EXAMPLES = Path(__file__).parents[1] / "docs/examples"


def example(name, folder):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / name))
    return printed.getvalue()


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


@pytest.mark.slow
def test_the_plain_dqn_example_learns(tmp_path):
    assert int(example("plain_dqn.py", tmp_path).split()[-1]) > 150  # random play scores 22


def test_the_own_idea_example_compares_three_agents(tmp_path):
    assert re.search(r"log_cosh.*0, 1, 2, 3, 4, 5, 6, 7, 8, 9", example("own_idea.py", tmp_path))
    rows = tables.read_csv(tmp_path / "runs/corridor_report/table.csv")
    assert len(rows) == 3 and all(
        -13 < row["median"] < -10 for row in rows
    )  # the best policy takes 11.1 steps


@pytest.mark.parametrize("name", ["conservative", "random_shifts", "head_resets", "gru_torso", "jax_catch"])
def test_the_short_examples_are_short(name):
    assert (EXAMPLES / f"{name}.py").read_text().count("\n") < 40


def test_the_conservative_penalty_falls_and_holds_the_unseen_action_down(tmp_path):
    *penalties, seen, unseen = numbers(example("conservative.py", tmp_path))
    assert (
        penalties[-1] < penalties[0] / 2 and 8 < seen < 10 and unseen < seen - 3
    )  # pushing left lasts 9 steps


@pytest.mark.slow
def test_random_shifts_generalise(tmp_path):
    plain, shifted = numbers(example("random_shifts.py", tmp_path))
    assert plain < 0.85 and shifted > 0.97


@pytest.mark.slow
def test_values_collapse_at_a_reset_and_cartpole_is_solved_all_the_same(tmp_path):
    before, after, end, score = numbers(example("head_resets.py", tmp_path))
    assert after < 0.5 * before and end > 80 and score > 400


@pytest.mark.slow
def test_the_gru_remembers(tmp_path):
    without, gru = numbers(example("gru_torso.py", tmp_path))
    assert without < 0.65 and gru == 1


def test_an_own_jax_environment_is_solved_in_the_compiled_driver(tmp_path):
    assert example("jax_catch.py", tmp_path) == "compiled driver: score 1.00\n"


def test_the_manual_shows_the_step_that_both_drivers_call():
    assert inspect.getsource(algorithm.step) in (EXAMPLES.parent / "algorithm.md").read_text("utf-8")
