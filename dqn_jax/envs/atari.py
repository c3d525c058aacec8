"""Atari games as single 84x84 gray frames with raw rewards: a batch on ale-py's threads, or one to wrap."""

from typing import Any

import gymnasium
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from ale_py.vector_env import AtariVectorEnv

from dqn_jax.envs.base import Logbook, derive_seed, differs
from dqn_jax.envs.names import atari_games
from dqn_jax.envs.spaces import Step
from dqn_jax.errors import UsageError, choose
from dqn_jax.settings.fields import Settings

SIDE = 84
_UNCROPPED_HEIGHT, _CROP_TOP = 110, 18
_USUAL_FRAME_LIMIT = 108_000  # 30 minutes
_KEYWORDS = ("full_action_space", "mode", "difficulty")


def reseed_after(num_envs: int) -> int:
    """Emulators cannot be saved, so each is reseeded now and then, and logs its actions in between.

    Reseeding costs as much as a few hundred steps; a resume replays about 40,000, summed over environments.
    """
    return max(40_000 // num_envs, 1_000)


def runs_on_threads(s: Settings) -> bool:
    """ale-py's vector environment takes no wrapper, mode or difficulty."""
    return not s.wrappers and set(s.env_kwargs) <= {"full_action_space"}


def _rom(s: Settings) -> str:
    ALEInterface.setLoggerMode(LoggerMode.Error)
    return atari_games()[s.env.removeprefix("ALE/")]


class AtariEnvs:
    """A batch of emulators, which step on their own threads between `send` and `receive`."""

    traces = None

    def __init__(self, s: Settings, num_envs: int, stream: tuple[int, ...], *, training: bool) -> None:
        max_steps = s.max_episode_steps if training else s.eval_max_steps
        self.emulators = AtariVectorEnv(
            _rom(s),
            num_envs,
            max_num_frames_per_episode=max_steps * s.frame_skip or _USUAL_FRAME_LIMIT,
            repeat_action_probability=s.sticky_actions,
            frameskip=s.frame_skip,
            maxpool=s.max_pool and s.frame_skip > 1,
            noop_max=s.noop_max,
            use_fire_reset=s.fire_reset,
            stack_num=1,
            reward_clipping=False,
            img_height=_UNCROPPED_HEIGHT if s.crop else SIDE,
            **s.env_kwargs,
        )
        self.stream, self.top = stream, _CROP_TOP if s.crop else 0
        self.life_loss_terminal = training and s.life_loss_terminal
        self.reseed_after = reseed_after(num_envs) if training else np.inf
        self.logbook = Logbook(num_envs)
        self.ended, self.lives = np.zeros(num_envs, bool), np.zeros(num_envs, np.int32)
        self.actions: np.ndarray | None = None  # under way

    def send(self, actions: Any) -> None:
        self.actions = np.array(actions, np.int32)
        self.emulators.send(self.actions)

    def receive(self) -> Step:
        if self.actions is None:
            never = np.zeros_like(self.ended)
            return Step((self._reseed(~never),), np.zeros(len(never), np.float32), ~never, never, never)
        screens, reward, terminated, truncated, info = self.emulators.recv()
        for log, action in zip(self.logbook.actions, self.actions.tolist(), strict=True):
            log.append(action)
        frames, first, self.ended, self.actions = (
            self._crop(screens),
            self.ended,
            terminated | truncated,
            None,
        )
        if self.life_loss_terminal:
            terminated = terminated | (info["lives"] < self.lives)
        self.lives = info["lives"]
        if first.any():
            due = first & np.array([len(log) >= self.reseed_after for log in self.logbook.actions])
            for index in np.flatnonzero(due).tolist():
                self.logbook.turn_page(index)
            if due.any():
                frames = np.where(due[:, None, None], self._reseed(due), frames)
            reward, terminated, self.ended = reward * ~first, terminated & ~first, self.ended & ~first
        return Step((frames,), reward.astype(np.float32), first, self.ended, terminated)

    def history(self) -> dict[str, np.ndarray]:
        return self.logbook.packed()

    def restore(self, history: dict[str, np.ndarray], expected: Step) -> np.ndarray:
        self.logbook.unpack(history)
        # No emulator can sit a step out, so the logs' ends are aligned and each is reseeded at its start.
        logs = self.logbook.actions
        longest = max(map(len, logs))
        starts = np.array([longest - len(log) for log in logs])
        actions = np.array([[0] * start + log for start, log in zip(starts, logs, strict=True)], np.int32)
        frames = self.receive().obs[0]
        for time in range(1, longest + 1):
            screens, _, terminated, truncated, info = self.emulators.step(actions[:, time - 1].copy())
            frames, self.ended, self.lives = self._crop(screens), terminated | truncated, info["lives"]
            if (due := starts == time).any():
                frames, self.ended = (
                    np.where(due[:, None, None], self._reseed(due), frames),
                    self.ended & ~due,
                )
        lost = differs(expected._replace(obs=(frames,), last=self.ended), expected)
        for index in np.flatnonzero(lost):  # another ale-py, say: reseed at the next step
            logs[index] = [0] * int(self.reseed_after)
        self.ended = self.ended | lost
        return lost

    def close(self) -> None:
        if self.actions is not None:
            self.emulators.recv()
            self.actions = None
        self.emulators.close()

    def _reseed(self, which: np.ndarray) -> np.ndarray:
        seeds = [derive_seed(*self.stream, int(i), self.logbook.seedings[i]) for i in np.flatnonzero(which)]
        options = None if which.all() else {"reset_mask": which}
        screens, info = self.emulators.reset(seed=np.array(seeds), options=options)
        self.lives = np.where(which, info["lives"], self.lives)
        return self._crop(screens)

    def _crop(self, screens: np.ndarray) -> np.ndarray:
        return screens[:, 0, self.top : self.top + SIDE]


class AtariEnv(gymnasium.Env):
    """One game under the same protocol, behind Gymnasium's interface."""

    def __init__(self, s: Settings, max_steps: int = 0, render_mode: str | None = None) -> None:
        self.settings, self.render_mode = s, render_mode
        self.options = {
            choose("Atari env_kwargs", name, _KEYWORDS): value for name, value in s.env_kwargs.items()
        }
        self.rom, self.ale = str(roms.get_rom_path(_rom(s))), ALEInterface()
        self.ale.setFloat("repeat_action_probability", s.sticky_actions)
        self.ale.setInt("max_num_frames_per_episode", max_steps * s.frame_skip or _USUAL_FRAME_LIMIT)
        self._load()
        full = self.options.get("full_action_space")
        self.actions = self.ale.getLegalActionSet() if full else self.ale.getMinimalActionSet()
        self.action_names = [action.name for action in self.actions]
        self.action_space = gymnasium.spaces.Discrete(len(self.actions))
        self.observation_space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 60 / s.frame_skip}
        height, width = self.ale.getScreenDims()
        rows = _areas(height, _UNCROPPED_HEIGHT)[_CROP_TOP:][:SIDE] if s.crop else _areas(height, SIDE)
        self.rows, self.columns = rows, _areas(width, SIDE).T.copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=None if seed is None else int(seed))
        if seed is not None:
            self.ale.setInt("random_seed", int(self.np_random.integers(2**31)))
            self._load()
        self.ale.reset_game()
        if self.settings.fire_reset and Action.FIRE in self.actions:
            self.ale.act(Action.FIRE)
        for _ in range(self.np_random.integers(max(self.settings.noop_max, 1))):
            self.ale.act(Action.NOOP)
        return self._shrunk(self.ale.getScreenGrayscale()), {"lives": self.ale.lives()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if not self.action_space.contains(action):
            raise UsageError(f"step needs an action in {self.action_space}, not {action!r}")
        reward, earlier = 0.0, np.zeros((), np.uint8)
        for left in range(self.settings.frame_skip, 0, -1):
            reward += self.ale.act(self.actions[action])
            if left == 2 and self.settings.max_pool:
                earlier = self.ale.getScreenGrayscale()
        frame = self._shrunk(np.maximum(self.ale.getScreenGrayscale(), earlier))
        ends = self.ale.game_over(with_truncation=False), self.ale.game_truncated()
        return frame, reward, *ends, {"lives": self.ale.lives()}

    def render(self) -> Any:
        return self.ale.getScreenRGB()

    def _load(self) -> None:
        self.ale.loadROM(self.rom)
        for name, available, choose_one in (
            ("mode", self.ale.getAvailableModes, self.ale.setMode),
            ("difficulty", self.ale.getAvailableDifficulties, self.ale.setDifficulty),
        ):
            if (value := self.options.get(name)) is not None:
                choose_one(int(choose(f"{name} of {self.settings.env}", str(value), map(str, available()))))

    def _shrunk(self, screen: np.ndarray) -> np.ndarray:
        return np.rint(self.rows @ (screen.astype(np.float32) @ self.columns)).astype(np.uint8)


def _areas(before: int, after: int) -> np.ndarray:
    """[after, before]: the share of each new pixel that each old one covers."""
    edges = np.linspace(0, before, after + 1)[:, None]
    covered = np.minimum(edges[1:], np.arange(before) + 1) - np.maximum(edges[:-1], np.arange(before))
    return (np.maximum(covered, 0) * after / before).astype(np.float32)
