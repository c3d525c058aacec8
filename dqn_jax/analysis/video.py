"""A film of a policy playing, with its Q-values drawn beside the game."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dqn_jax.envs.gym import as_reward
from dqn_jax.errors import UsageError
from dqn_jax.policy import Policy, env_of, load
from dqn_jax.runs.folder import Run
from dqn_jax.settings import parsing

_HEIGHT, _PANEL_WIDTH = 320, 240  # video encoders want multiples of 16
_MOST_BARS = 18


def film(
    run: str | os.PathLike,
    path: str | os.PathLike,
    steps: int = 2000,
    *,
    seed: int | None = None,
    epsilon: float | None = None,
    torso: Any = None,
    agent: Any = None,
    **task: Any,
) -> int:
    """Films a run's policy where it is scored. `env`, `eval_env` and `wrappers` are as for `evaluate`."""
    run, path = Run(run), Path(path).expanduser()
    refuse_other_format(path)
    s = dataclasses.replace(run.settings, **parsing.parse({"seed": seed, "eval_epsilon": epsilon}))
    policy = load(run, torso=torso, agent=agent)
    with contextlib.closing(env_of(run, task, "rgb_array", scoring=True)) as env:
        return record(policy, env, path, steps, s.seed, s.eval_epsilon)


def refuse_other_format(path: Path) -> None:
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise UsageError(f"the video must end in .mp4 or .gif: {path}")


def record(
    policy: Policy, env: gymnasium.Env, path: Path, steps: int, seed: int = 0, epsilon: float = 0
) -> int:
    """Films one episode, or its first `steps`, as MP4 or GIF. Returns the number of frames."""
    try:
        import imageio.v2 as imageio
    except ImportError as error:
        raise UsageError("video needs the `video` extra: pip install 'imageio[ffmpeg]' pygame-ce") from error
    fps = env.metadata.get("render_fps", 30)
    timing = {"duration": 1000 / fps, "loop": 0} if path.suffix.lower() == ".gif" else {"fps": fps}
    spaces, names = policy.spaces, getattr(env.unwrapped, "action_names", None)
    names = names or [f"action {action}" for action in spaces.actions]
    rng, font = np.random.default_rng(seed), ImageFont.load_default(13)

    obs, info = env.reset(seed=seed)
    policy.reset()
    score, frames, over = 0.0, 0, False
    _screen(env)  # before the file is opened
    with imageio.get_writer(path.resolve(), **timing) as writer:
        while frames < steps and not over:
            q, allowed = policy.q_values(obs), spaces.allowed(info.get("action_mask"))
            policy.act(obs)  # advances its memory
            explores = rng.random() < epsilon
            chosen = int(
                rng.choice(np.flatnonzero(allowed)) if explores else np.where(allowed, q, -np.inf).argmax()
            )
            writer.append_data(_frame(_screen(env), q, chosen, names, score, font))
            obs, reward, terminated, truncated, info = env.step(spaces.action(chosen))
            score, frames, over = score + as_reward(reward), frames + 1, terminated or truncated
    return frames


def _screen(env: gymnasium.Env) -> np.ndarray:
    try:
        screen: Any = env.render()
    except NotImplementedError:
        screen = None
    if np.ndim(screen) not in (2, 3):
        raise UsageError(
            "video needs an environment whose `render` returns a picture under render_mode='rgb_array'"
        )
    return np.asarray(screen, np.uint8)


def _frame(screen: Any, q: np.ndarray, chosen: int, names: list[str], score: float, font: Any) -> np.ndarray:
    width = max(round(screen.shape[1] * _HEIGHT / screen.shape[0] / 16), 1) * 16
    canvas = Image.new("RGB", (width + _PANEL_WIDTH, _HEIGHT), "white")
    canvas.paste(Image.fromarray(screen).resize((width, _HEIGHT), Image.Resampling.NEAREST))
    draw, left = ImageDraw.Draw(canvas), width + 8
    draw.text((left, 6), f"Q-values        score {score:.6g}", "black", font)
    shown = sorted(np.argsort(-q)[:_MOST_BARS])
    pitch = min((_HEIGHT - 30) // len(shown), 32)
    for row, action in enumerate(shown):
        top = 30 + row * pitch
        share = 0.1 + 0.9 * (q[action] - q.min()) / (np.ptp(q) or 1)  # bars span the worst to the best
        colour = "#ffb45a" if action == chosen else "#c6dbef"
        draw.rectangle((left, top, left + share * (_PANEL_WIDTH - 16), top + pitch - 3), colour)
        draw.text((left + 3, top + pitch / 2 - 1), names[action], "black", font, anchor="lm")
        draw.text(
            (left + _PANEL_WIDTH - 20, top + pitch / 2 - 1), f"{q[action]:.4g}", "black", font, anchor="rm"
        )
    return np.asarray(canvas)
