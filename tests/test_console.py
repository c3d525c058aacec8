import types

import probes

import dqn_jax
from dqn_jax.training import console, evaluation


def test_the_time_left_ignores_setting_up_and_earlier_calls(monkeypatch, capsys):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(console, "time", clock)
    shown = console.Console(10_000, quiet=False)
    shown.skip(2_990)
    for now, steps in ((30, 10), (40, 1_000)):
        clock.monotonic = lambda now=now: now
        shown.advance(steps, 0, 10_110.0)
    assert capsys.readouterr().out == "step 4,000 of 10,000, 100 steps/s, 01:00 left, recent score 10110\n"


def test_a_long_scoring_shows_how_far_it_is_unless_quiet(monkeypatch, capsys, train):
    monkeypatch.setattr(evaluation, "_SECONDS_PER_LINE", 0)
    run = train(probes.TimeLimited, eval_episodes=1, quiet=False)
    lines = [f"scoring, episodes ended: 0, longest under way: {steps} steps\n" for steps in (1, 2, 3, 4)]
    assert "".join(lines) in capsys.readouterr().out
    for options, expected in (({}, ""), ({"quiet": False}, "".join(lines))):
        assert dqn_jax.evaluate(run, env=probes.TimeLimited, **options).mean == 4
        assert capsys.readouterr().out == expected
