import gc
import os
import tempfile
from pathlib import Path

import pytest

# Most of the suite's time is compilation: its processes share what they compile, and optimise little.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / "dqn_jax_test_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=FAST_COMPILE")
os.environ.setdefault("PJRT_NPROC", "1")  # XLA's threads would only compete with the other worker
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), str(Path(__file__).parent)])
os.environ.update(RAY_worker_niceness="0")  # or Ray's workers starve beside other tests
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
os.environ["PYGAME_HIDE_SUPPORT_PROMPT"] = "1"
gc.set_threshold(100_000)  # tracing makes many objects, and the usual 2,000 has them searched over and over


@pytest.fixture
def train(tmp_path, monkeypatch):
    """`dqn_jax.train` for short, quiet runs without figures, each in a new folder unless `out` is given."""
    import dqn_jax

    monkeypatch.chdir(tmp_path)
    brief = dict(
        steps=1200, learning_starts=200, eval_episodes=2, held_out_states=8, figures=False, quiet=True
    )
    return lambda env, **settings: dqn_jax.train(env, **brief | settings)
