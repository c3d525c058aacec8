"""Running a grid on Ray, whose scheduler places the runs and retries those whose worker or node dies."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dqn_jax.errors import Interrupted, UsageError, in_one_line, say
from dqn_jax.runs.folder import Run, is_run
from dqn_jax.training import launch, planning
from experiments.sweep.grid import GridRun

_RETRIES = 20  # of one run, after deaths; an error in the run itself is never retried
_RETRIES_WITHOUT_MEMORY = 2  # after Ray's memory monitor has killed it


def sweep(
    runs: list[GridRun], out: Path, address: str | None, resources: dict[str, float]
) -> dict[Path, str]:
    """Makes the runs that are not finished, each with this much CPU, GPU and TPU. Returns why each failure failed."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # planning must leave the accelerators to the runs
    failures, missing, sizes = {}, [], {}
    for run in runs:
        try:  # a finished run is planned too: it may have been made with other objects than these
            if is_run(run.folder) and Run(run.folder).status == "finished":
                planning.plan_runs(*planning.read_given(run.settings), run.folder)
            else:
                if run.folder.parent not in sizes:  # seeds share a parent folder and a size
                    sizes[run.folder.parent] = _memory_needed(run)
                missing.append(run)
        except Exception as error:  # a user's environment may raise anything
            failures[run.folder] = in_one_line(error)
            say(f"FAILED {run.folder}: {failures[run.folder]}")
    say(f"{len(runs)} runs, of which {len(missing)} are still to do, in {out}")
    if not missing:
        return failures
    with _connected(address) as ray:
        _refuse_unshared(ray, out)
        if address is None:  # a cluster may still grow; this machine will not
            _refuse_unplaceable(ray, resources | {"memory": max(sizes.values())})
        asked = {
            "num_cpus": resources["CPU"],
            "num_gpus": resources["GPU"],
            "resources": {"TPU": 1} if resources["TPU"] else {},
        }
        task = ray.remote(max_calls=1, max_retries=_RETRIES, **asked)(_train)
        on_cpu = not resources["GPU"] and not resources["TPU"]
        pending = {
            task.options(memory=sizes[run.folder.parent]).remote(
                run.settings, run.folder.resolve(), on_cpu
            ): run.folder
            for run in missing
        }
        while pending:
            (done,), _ = ray.wait(list(pending))
            folder = pending.pop(done)
            try:
                say(f"done   {folder}: score {ray.get(done)} ({len(pending)} left)")
            except ray.exceptions.RayError as error:
                failures[folder] = str(getattr(error, "cause", error)).strip().split("\n")[0]
                say(f"FAILED {folder}: {failures[folder]}")
    return failures


def _train(settings: dict[str, Any], folder: Path, on_cpu: bool) -> float | None:
    import jax

    if on_cpu:  # Ray does not hide accelerators from a task that asks for none
        jax.config.update("jax_platforms", "cpu")
    try:
        launch.train(**settings, out=folder, quiet=True)
    except Interrupted:  # pre-empted and saved; Ray retries only a worker that dies
        os._exit(1)
    return Run(folder).summary["eval_return"]


def _memory_needed(run: GridRun) -> int:
    from dqn_jax.training import machine
    from dqn_jax.training.assembly import build_algorithm

    values, own = planning.read_given(run.settings)
    plan = planning.plan_new(values, own)
    s, spaces = plan.settings, plan.task.spaces
    return int(
        sum(machine.bytes_needed(s, spaces, build_algorithm(s, spaces, own)).values())
        + machine.BYTES_OF_A_PROCESS
    )


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # they call out, and probe cloud metadata addresses
    os.environ.setdefault("RAY_task_oom_retries", str(_RETRIES_WITHOUT_MEMORY))  # by default there is no end
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name: listen on loopback only
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # runs may share a GPU
    try:
        import ray
    except ImportError as error:
        raise UsageError("sweeps need the `ray` extra (pip install ray); --print works without it") from error
    local = {"include_dashboard": False, "object_store_memory": 100 * 2**20, "_node_ip_address": "127.0.0.1"}
    try:
        ray.init(address or "local", logging_level="error", **({} if address else local))  # type: ignore[arg-type]
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"cannot reach a Ray cluster at {address}: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _refuse_unshared(ray: Any, out: Path) -> None:
    """A run that moves to another node must find its checkpoint there."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    out.mkdir(parents=True, exist_ok=True)
    look = ray.remote(num_cpus=0)(lambda path: os.path.exists(path))
    with tempfile.NamedTemporaryFile(dir=out.resolve(), prefix=".shared-") as token:
        looks = {
            node["NodeID"]: (node, NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU")
        }
        seen = ray.get(
            [look.options(scheduling_strategy=there).remote(token.name) for _, there in looks.values()]
        )
    blind = [
        node["NodeManagerAddress"] for (node, _), sees in zip(looks.values(), seen, strict=True) if not sees
    ]
    if blind:
        raise UsageError(
            f"{out.resolve()} must be shared by all nodes, and these do not see it: {', '.join(blind)}"
        )


def _refuse_unplaceable(ray: Any, wanted: dict[str, float]) -> None:
    for name, amount in wanted.items():
        if amount > (there := ray.cluster_resources().get(name, 0)):
            raise UsageError(f"a run needs {amount:,.4g} of {name}, and Ray has {there:,.4g} on this machine")
