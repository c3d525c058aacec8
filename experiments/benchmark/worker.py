"""One measurement in a process of its own: `python worker.py LIBRARY`, with JSON in and out.

It runs in each peer's own environment, so it imports a library only inside that library's function.
"""

import importlib.metadata
import json
import resource
import sys
import tempfile
import time
from typing import Any

Work = dict[str, Any]
_UNTIMED_STEPS = 100  # after the warm-up, while first calls compile


def dqn_jax(work: Work) -> Work:
    import jax

    import dqn_jax

    def train(**changes: Any) -> Any:
        with tempfile.TemporaryDirectory() as out:
            began = time.perf_counter()
            runs = dqn_jax.train(**work | changes, out=out, eval_episodes=0, figures=False, quiet=True)
            runs = runs if isinstance(runs, list) else [runs]
            return time.perf_counter() - began, [run.summary for run in runs], runs[0].table("episodes")

    if "seeds" in work:  # compile; then time a whole call, run folders included
        train(seeds=1)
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


def rejax(work: Work) -> Work:
    import jax
    import rejax

    algorithm = rejax.DQN.create(
        env=work["env"],
        agent_kwargs={"activation": "relu"},
        num_envs=work["num_envs"],
        total_timesteps=work["steps"],
        eval_freq=work["steps"],
        skip_initial_evaluation=True,
        learning_rate=work["learning_rate"],
        batch_size=work["batch_size"],
        buffer_size=work["replay_capacity"],
        fill_buffer=work["learning_starts"] - 1,
        target_update_freq=work["target_period"],
        polyak=0.0,
        ddqn=False,
        eps_start=work["epsilon_start"],
        eps_end=work["epsilon_end"],
    ).replace(eval_callback=lambda *_: 0)

    def train(key: Any) -> Any:
        return algorithm.train(key)[0].q_ts

    keys = jax.random.split(jax.random.PRNGKey(0), work.get("seeds", 1))
    function, argument = (jax.vmap(train), keys) if "seeds" in work else (train, keys[0])
    compiled = jax.jit(function).lower(argument).compile()
    began = time.perf_counter()
    state = jax.block_until_ready(compiled(argument))
    speed = len(keys) * work["steps"] / (time.perf_counter() - began)
    version, device = importlib.metadata.version("rejax"), jax.default_backend()
    return {"speed": speed, "updates": int(state.step.max()), "version": version, "device": device}


if __name__ == "__main__":
    measure = {f.__name__: f for f in (dqn_jax, sb3, sb3_updates, sbx, rejax)}[sys.argv[1]]
    result = measure(json.load(sys.stdin))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print("\n" + json.dumps(result | {"peak_mb": peak}))
