import types

from dqn_jax.training import console


def test_the_time_left_ignores_setting_up_and_earlier_calls(monkeypatch, capsys):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(console, "time", clock)
    shown = console.Console(10_000, quiet=False)
    shown.skip(2_990)
    for now, steps in ((30, 10), (40, 1_000)):
        clock.monotonic = lambda now=now: now
        shown.advance(steps, 0, 10_110.0)
    assert capsys.readouterr().out == "step 4,000 of 10,000, 100 steps/s, 01:00 left, recent score 10110\n"
