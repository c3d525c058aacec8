"""One measurement in a process of its own: `python worker.py LIBRARY`, with JSON in and out.

It runs in each peer's own environment, so it imports a library only inside that library's function.
"""

import contextlib
import importlib.metadata
import json
import resource
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

Work = dict[str, Any]
_UNTIMED_STEPS = 100  # after the warm-up, while first calls compile


def dqn_jax(work: Work) -> Work:
    import jax

    import dqn_jax

    sys.path.append(work.pop("packages", ""))

    def train(**changes: Any) -> Any:
        with tempfile.TemporaryDirectory() as out:
            began = time.perf_counter()
            runs = dqn_jax.train(**work | changes, out=out, eval_episodes=0, figures=False, quiet=True)
            runs = runs if isinstance(runs, list) else [runs]
            return time.perf_counter() - began, [run.summary for run in runs], runs[0].table("episodes")

    if "seeds" in work:  # compile; then time a whole call, run folders included
        train(seeds=1 if jax.default_backend() == "cpu" else work["seeds"])
    seconds, summaries, episodes = train()
    speed = len(summaries) * work["steps"] / seconds if "seeds" in work else summaries[0]["steps_per_second"]
    curve = [episodes["step"].tolist(), episodes["return"].tolist()]
    return {
        "speed": speed,
        "updates": summaries[0]["updates"],
        "episodes": curve,
        "version": dqn_jax.__version__,
        "device": jax.default_backend(),
    }


def _zoo_arguments(work: Work) -> Work:
    return dict(
        learning_rate=work["learning_rate"],
        buffer_size=work["replay_capacity"],
        learning_starts=work["learning_starts"],
        batch_size=work["batch_size"],
        gamma=work["gamma"],
        train_freq=work["update_period"] * work["update_burst"],
        gradient_steps=work["update_burst"],
        target_update_interval=work["target_period"],
        exploration_initial_eps=work["epsilon_start"],
        exploration_final_eps=work["epsilon_end"],
        exploration_fraction=work["epsilon_steps"] / work["steps"],
        seed=work.get("seed", 0),
    )


def _learn(model: Any, work: Work, package: str) -> Work:
    started: list[float] = []
    episodes: list[list[float]] = [[], []]

    def watch(state: Work, _: Any) -> bool:
        if model.num_timesteps == work["learning_starts"] + _UNTIMED_STEPS:
            started.append(time.perf_counter())
        if episode := state["infos"][0].get("episode"):
            episodes[0].append(model.num_timesteps)
            episodes[1].append(float(episode["r"]))
        return True

    model.learn(work["steps"], callback=watch)
    speed = (work["steps"] - work["learning_starts"] - _UNTIMED_STEPS) / (time.perf_counter() - started[0])
    version = importlib.metadata.version(package)
    return {"speed": speed, "updates": model._n_updates, "episodes": episodes, "version": version}


def _sb3_model(work: Work) -> Any:
    import stable_baselines3 as sb3
    import torch

    env: Any = work["env"]
    options: Work = {
        "net_arch": work["hidden_sizes"],
        "optimizer_kwargs": {"fused": True},
    }  # its fastest Adam
    if work["env"].startswith("ALE/"):
        import ale_py  # noqa: F401 (registers the games)
        from stable_baselines3.common.env_util import make_atari_env
        from stable_baselines3.common.torch_layers import NatureCNN
        from stable_baselines3.common.vec_env import VecFrameStack

        class Nips2013(NatureCNN):
            def __init__(self, space: Any) -> None:
                super().__init__(space, 256)
                nn = torch.nn
                self.cnn = nn.Sequential(
                    nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()
                )
                self.linear = nn.Sequential(nn.Linear(2592, 256), nn.ReLU())

        env = VecFrameStack(make_atari_env(work["env"].removeprefix("ALE/") + "NoFrameskip-v4"), 4)
        torso = Nips2013 if work["convolutions"] == "nips2013" else NatureCNN
        options |= {"net_arch": [], "features_extractor_class": torso}
    policy = "MlpPolicy" if isinstance(env, str) else "CnnPolicy"
    return sb3.DQN(
        policy, env, policy_kwargs=options, max_grad_norm=work["max_grad_norm"], **_zoo_arguments(work)
    )


def sb3(work: Work) -> Work:
    model = _sb3_model(work)
    return _learn(model, work, "stable-baselines3") | {"device": model.device.type.replace("cuda", "gpu")}


def sb3_updates(work: Work) -> Work:
    """SB3's weights after an update on each given batch, from the given weights."""
    import torch
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.type_aliases import ReplayBufferSamples

    model = _sb3_model(work)
    model.set_logger(Logger(None, []))
    for network in (model.q_net, model.q_net_target):
        for parameter, values in zip(network.parameters(), work["weights"], strict=True):
            parameter.data.copy_(torch.tensor(values))
    batches = (
        ReplayBufferSamples(*(torch.tensor(x, device=model.device) for x in b)) for b in work["batches"]
    )
    model.replay_buffer.sample = lambda *_, **__: next(batches)
    model.train(len(work["batches"]), work["batch_size"])
    return {"weights": [parameter.tolist() for parameter in model.q_net.parameters()]}


def sbx(work: Work) -> Work:
    import jax
    import sbx

    options = {"net_arch": work["hidden_sizes"]}
    model = sbx.DQN("MlpPolicy", work["env"], policy_kwargs=options, **_zoo_arguments(work))
    return _learn(model, work, "sbx-rl") | {"device": jax.default_backend()}


def _cleanrl(work: Work) -> Work:
    """Runs the script as it is, and watches its replay for the time and the updates."""
    import ale_py  # noqa: F401 (registers the games)
    import gymnasium.wrappers as wrappers
    from cleanrl_utils.buffers import ReplayBuffer

    wrappers.GrayScaleObservation, wrappers.FrameStack = (
        wrappers.GrayscaleObservation,
        wrappers.FrameStackObservation,
    )
    calls: dict[str, list[float]] = {"add": [], "sample": []}

    def watched(method: Any) -> Any:
        def call(*given: Any) -> Any:
            calls[method.__name__].append(time.perf_counter())
            return method(*given)

        return call

    ReplayBuffer.add, ReplayBuffer.sample = watched(ReplayBuffer.add), watched(ReplayBuffer.sample)
    flags = {
        "env-id": work["env"].removeprefix("ALE/") + "NoFrameskip-v4",
        "total-timesteps": work["steps"] + 1,  # it counts from 0
        "buffer-size": work["replay_capacity"],
        "target-network-frequency": work["target_period"],
        "train-frequency": work["update_period"],
        "start-e": work["epsilon_start"],
        "end-e": work["epsilon_end"],
    } | {name.replace("_", "-"): work[name] for name in ("learning_rate", "batch_size", "learning_starts")}
    sys.argv[1:] = [f"--{name}={value}" for name, value in flags.items()]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        runpy.run_path(work["script"], run_name="__main__")
    timed = calls["add"][work["learning_starts"] + _UNTIMED_STEPS :]
    return {"speed": (len(timed) - 1) / (timed[-1] - timed[0]), "updates": len(calls["sample"])}


def cleanrl_jax(work: Work) -> Work:
    import flax.linen as nn
    import jax

    if (
        work["convolutions"] == "nips2013"
    ):  # its script has the 2015 network: halve each layer, and drop the third
        flax: Any = nn
        conv, dense = nn.Conv, nn.Dense
        flax.Conv = lambda size, **rest: (
            (lambda x: x) if rest["kernel_size"] == (3, 3) else conv(size // 2, **rest)
        )
        flax.Dense = lambda size: dense(256 if size == 512 else size)
    return _cleanrl(work) | {"device": jax.default_backend()}


def cleanrl_torch(work: Work) -> Work:
    import torch
    from torch import nn

    if work["convolutions"] == "nips2013":
        conv, linear, sizes = nn.Conv2d, nn.Linear, {32: 16, 64: 32, 512: 256, 3136: 2592}
        nn.Conv2d = lambda a, b, side, **rest: (
            nn.Identity() if side == 3 else conv(sizes.get(a, a), sizes[b], side, **rest)
        )
        nn.Linear = lambda a, b: linear(sizes[a], sizes.get(b, b))
    return _cleanrl(work) | {"device": "gpu" if torch.cuda.is_available() else "cpu"}


def _time_compiled(train: Any, work: Work) -> Work:
    """`train(key)` returns its count of updates, and whatever else must not be optimised away."""
    import jax

    keys = jax.random.split(jax.random.PRNGKey(0), work.get("seeds", 1))
    function, argument = (jax.vmap(train), keys) if "seeds" in work else (train, keys[0])
    compiled = jax.jit(function).lower(argument).compile()
    began = time.perf_counter()
    updates, _ = jax.block_until_ready(compiled(argument))
    speed = len(keys) * work["steps"] / (time.perf_counter() - began)
    return {"speed": speed, "updates": int(updates.max()), "device": jax.default_backend()}


def rejax(work: Work) -> Work:
    import rejax

    shared = dict(
        env=work["env"].removeprefix("gymnax/"),
        num_envs=work["num_envs"],
        total_timesteps=work["steps"],
        eval_freq=work["steps"],
        skip_initial_evaluation=True,
        learning_rate=work["learning_rate"],
        eps_start=work["epsilon_start"],
        eps_end=work["epsilon_end"],
    )
    if work["agent"] == "pqn":
        turns = work["update_burst"] * work["update_period"] // work["num_envs"]
        algorithm = rejax.PQN.create(
            num_steps=turns, num_minibatches=work["update_burst"], td_lambda=work["td_lambda"], **shared
        )
    else:
        algorithm = rejax.DQN.create(
            agent_kwargs={"activation": "relu"},
            batch_size=work["batch_size"],
            buffer_size=work["replay_capacity"],
            fill_buffer=work["learning_starts"] - 1,
            target_update_freq=work["target_period"],
            polyak=0.0,
            ddqn=True,
            **shared,
        )

    def train(key: Any) -> Any:
        state = algorithm.replace(eval_callback=lambda *_: 0).train(key)[0].q_ts
        return state.step, state.params

    return _time_compiled(train, work) | {"version": importlib.metadata.version("rejax")}


def purejaxql(work: Work) -> Work:
    from omegaconf import OmegaConf

    config = OmegaConf.to_container(
        OmegaConf.load(Path(work["script"]).parent / "config/alg/pqn_minatar.yaml")
    )
    config |= dict(
        ENV_NAME=work["env"].removeprefix("gymnax/"), TEST_DURING_TRAINING=False, WANDB_MODE="disabled"
    )
    config |= dict(TOTAL_TIMESTEPS=work["steps"], TOTAL_TIMESTEPS_DECAY=work["steps"])
    whole = runpy.run_path(work["script"])["make_train"](config)

    def train(key: Any) -> Any:
        state = whole(key)["runner_state"][0]
        return state.grad_steps, state.params

    return _time_compiled(train, work)


if __name__ == "__main__":
    measure = {
        f.__name__: f for f in (dqn_jax, sb3, sb3_updates, sbx, rejax, cleanrl_jax, cleanrl_torch, purejaxql)
    }[sys.argv[1]]
    result = measure(json.load(sys.stdin))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print("\n" + json.dumps(result | {"peak_mb": peak}))
