"""Score a run's policy, and optionally film or export it.

python -m experiments.evaluate RUN [--episodes=N] [--video=FILE] [--export=FILE]
"""

from pathlib import Path
from typing import Any

import dqn_jax
from dqn_jax import UsageError
from dqn_jax.errors import say
from dqn_jax.settings import cli
from dqn_jax.settings.fields import OWN
from dqn_jax.settings.parsing import parse_number

FLAGS = {
    "episodes": cli.Flag("episodes to score; by default as many as the run's own evaluation"),
    "epsilon": cli.Flag("chance of a random action; by default the run's"),
    "seed": cli.Flag("seed of the episodes; by default the run's"),
    "max_steps": cli.Flag("cap on an episode; by default the run's"),
    "env": cli.Flag("the run's environment again, if it needs an import: module:Id-v0 or module:function"),
    "wrappers": cli.Flag("the run's wrappers again, as module:Name,module:Other"),
    "eval_env": cli.Flag("an environment to score in; by default the run's eval_env, if it has one"),
    "torso": cli.Flag("the run's own torso again: module:name"),
    "agent": cli.Flag("the run's agent again, if it has its own torso: module:name"),
    "video": cli.Flag("an .mp4 or .gif file for one episode, with the Q-values beside it"),
    "video_steps": cli.Flag("most steps in the video; 2000 by default"),
    "export": cli.Flag("a file for the policy, which JAX can then run without this library"),
}


def main(
    *paths: str, video: str | None = None, video_steps: Any = 2000, export: str | None = None, **options: Any
) -> None:
    if len(paths) != 1:
        raise UsageError("name one run folder")
    run = dqn_jax.Run(paths[0])
    video_steps = parse_number("video_steps", video_steps, whole=True, low=1)
    if video is not None:
        from dqn_jax.analysis.video import refuse_other_format

        refuse_other_format(Path(video))
    video_path, export_path = (None if name is None else _output(run, name) for name in (video, export))

    if run.status != "finished":
        say(f"This run is {run.status}; these are its latest saved weights.")
    policy = dqn_jax.load(run, agent=options.get("agent"), torso=options.get("torso"))
    if export_path:
        policy.export(export_path)
        say(f"Exported policy: {export_path}")
    _print_scores(run, dqn_jax.evaluate(run, quiet=False, **options), options.get("eval_env"))
    if video_path:
        shown = {name: value for name, value in options.items() if name not in ("episodes", "max_steps")}
        say(f"Video of {dqn_jax.film(run, video_path, video_steps, **shown)} steps: {video_path}")


def _output(run: Any, name: str) -> Path:
    path = Path(name).expanduser()
    is_run_file = path.resolve().is_relative_to(run.path.resolve()) and path.suffix in (
        ".json",
        ".csv",
        ".safetensors",
    )
    if path.is_dir() or (is_run_file and path.exists()):
        raise UsageError(f"{path} is a folder or a file of the run: choose another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _print_scores(run: Any, scores: Any, eval_env: str | None) -> None:
    from dqn_jax.analysis import published, statistics
    from dqn_jax.settings.agents import label

    env, mean = (
        (eval_env or run.settings.eval_env or run.settings.env).removeprefix(OWN).removesuffix("-v5"),
        statistics.mean(scores.returns),
    )
    say(f"{label(run.settings)} on {env}: score {scores}")
    say(f"Mean with its 95% bootstrap interval over episodes: {mean}")
    if env.startswith("ALE/") and (normalized := published.human_normalized(env, scores.mean)) is not None:
        say(f"Human-normalised score: {normalized:.1%}")
    if env.startswith("ALE/") and (papers := published.paper_scores(env)):
        figures = ", ".join(f"{title} {papers[source]:g}" for source, title in published.PAPER_AGENTS.items())
        say(f"Published, each under its own protocol and budget: {figures}")


if __name__ == "__main__":
    cli.run_command(__doc__, FLAGS, main, takes_paths=True)
