"""Us and the peers in turn, several times. Only ratios within a round count: machines drift."""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dqn_jax.errors import TrainingError, UsageError, warn
from dqn_jax.runs.folder import Run
from experiments.benchmark.cases import CASES, SB3_STEPS_TO_PONG_18, Case
from experiments.benchmark.peers import SCRIPTS, TITLES, Peers, timed_run

Row = dict[str, Any]


def race(name: str, peers: Peers, rounds: int, **changes: Any) -> list[Row]:
    """A row for each peer, with medians over the rounds and the range of the ratio."""
    case = CASES[name]
    if case.whole_process:
        return list(_race_commands(case, peers, rounds))
    work, racing = case.work | changes, [peer for peer in case.peers if peers.has(peer)]
    for peer in (peer for peer in case.peers if peer not in racing):
        warn(f"{name} is run without {TITLES[peer]}: name a clone of it with --{SCRIPTS[peer][0]}")
    if not racing:
        return []
    # gymnax is no dependency of ours, so we play the very copy that the peer plays.
    ours = work | ({"packages": peers.packages(racing[0])} if work["env"].startswith("gymnax/") else {})
    results = [
        {"dqn_jax": peers.measure("dqn_jax", ours)} | {peer: peers.measure(peer, work) for peer in racing}
        for _ in range(rounds)
    ]
    updates = {side: result["updates"] for side, result in results[0].items()}
    if len(set(updates.values())) > 1:
        raise TrainingError(f"{name} is not the same work on each side; the updates made are {updates}")
    mine = [result["dqn_jax"] for result in results]
    return [_row(case.title, peer, "steps/s", mine, [result[peer] for result in results]) for peer in racing]


def race_to_pong_18(peers: Peers, out: Path, seed: int) -> list[Row]:
    """The default Atari command, which is a better recipe too, against SB3's steps at SB3's speed here."""
    before = peers.measure("sb3", CASES["pong_2015"].work)
    with tempfile.TemporaryDirectory() as scratch:
        ours = _our_command("atari", out / f"pong_{time.time_ns()}", scratch, "--game=Pong", f"--seed={seed}")
    theirs = [before, peers.measure("sb3", CASES["pong_2015"].work)]
    if ours["score"] < 18:
        raise TrainingError(f"this Pong run ended at {ours['score']:.1f}, below 18")
    theirs = [result | {"seconds": SB3_STEPS_TO_PONG_18 / result["speed"]} for result in theirs]
    return [
        _row(
            f"Pong to 18, better recipe too (ours: {ours['score']:.1f})", "sb3", "seconds", [ours] * 2, theirs
        )
    ]


def _race_commands(case: Case, peers: Peers, rounds: int) -> Iterator[Row]:
    first: list[Row] = []
    again: list[Row] = []
    theirs = []
    for seed in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for results in (first, again):
                results.append(
                    _our_command(
                        "cartpole", Path(cache) / f"run{len(again) + len(first)}", cache, f"--seed={seed}"
                    )
                )
        theirs.append(peers.measure(case.peers[0], case.work | {"seed": seed}))
    for title, ours in (("first use", first), ("compiled code cached", again)):
        solved = f"{sum(result['score'] >= 475 for result in ours)} of {rounds} solved"
        yield _row(f"{case.title}, {title} ({solved})", case.peers[0], "seconds", ours, theirs)


def _our_command(name: str, out: Path, cache: str, *flags: str) -> Row:
    command = [sys.executable, "-m", f"experiments.{name}", *flags, f"--out={out}"]
    seconds, _ = timed_run(command, XDG_CACHE_HOME=cache)
    run = Run(out)
    score, device = run.summary["eval_return"], run.device.split()[0]
    return {"seconds": seconds, "score": score, "peak_mb": np.nan, "device": device}


def _row(title: str, peer: str, unit: str, ours: list[Row], theirs: list[Row]) -> Row:
    if (here := ours[0]["device"]) != (there := theirs[0]["device"]):
        raise UsageError(
            f"we ran on the {here} and {TITLES[peer]} on the {there}: name another with --{peer}_python, "
            "or hide the GPU from both with CUDA_VISIBLE_DEVICES="
        )
    key = "seconds" if unit == "seconds" else "speed"
    mine, other = (np.array([result[key] for result in results]) for results in (ours, theirs))
    ratios = other / mine if unit == "seconds" else mine / other
    return {
        "case": title,
        "peer": f"{TITLES[peer]} {theirs[0]['version']}",
        "unit": unit,
        "ours": np.median(mine),
        "theirs": np.median(other),
        "ratio": round(np.median(ratios), 2),
        "lowest": round(ratios.min(), 2),
        "highest": round(ratios.max(), 2),
        "our MB": np.round(max(result["peak_mb"] for result in ours)),
        "their MB": np.round(max(result["peak_mb"] for result in theirs)),
    }
