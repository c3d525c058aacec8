"""Rebuilds the docs' tables and figures from the CSV files in results/, and the list of settings from the code.

python docs/rebuild.py
"""

import inspect
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from dqn_jax import algorithm
from dqn_jax.analysis import tables
from dqn_jax.analysis.statistics import show_number
from dqn_jax.envs import cartpole
from dqn_jax.settings import cli, resolution
from experiments.benchmark import cases, report
from experiments.reproduce import atari2013, atari_unseen, memory, minatar, options, pole_angles, values

DOCS = Path(__file__).parent
RESULTS, FIGURES = DOCS.parent / "results", Path(tempfile.mkdtemp())  # drawn there, and then copied


def settings():
    tasks = {"control": "Acrobot-v1", "fast": "ALE/Pong"}
    resolved = {recipe: resolution.resolve({"env": env}) for recipe, env in tasks.items()}

    def show(value):
        return ",".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()

    rows = [
        {"setting": name, "meaning": flag.doc} | {r: show(getattr(s, name)) for r, s in resolved.items()}
        for name, flag in cli.setting_flags(leave_out=["config"]).items()
    ]
    return tables.markdown(
        [row | dict.fromkeys(tasks, "") if row["setting"] == "env" else row for row in rows]
    )


def races():
    report.draw_chart(RESULTS / "benchmark", FIGURES / "speed.png")
    rows = [
        {name: row[name] for name in ("case", "peer", "unit", "ours", "theirs")}
        | {"ratio": "{ratio:g} ({lowest:g} to {highest:g})".format(**row)}
        | {"MB, ours / theirs": f"{show_number(row['our MB'])} / {show_number(row['their MB'])}"}
        for row in report.read(RESULTS / "benchmark", cases.RACES)
    ]
    return tables.markdown(rows)


TABLES = {
    "step": lambda: f"```python\n{inspect.getsource(algorithm.step)}```\n",
    "settings": settings,
    "races": races,
    "wide": lambda: tables.markdown(report.read(RESULTS / "benchmark", ("wide", "long_run", "large_replay"))),
    "accelerator": lambda: tables.markdown(report.read(RESULTS / "benchmark", ("accelerator",))),
    "pole_angles": lambda: pole_angles.report(RESULTS / "pole_angles"),
    "memory": lambda: memory.report(RESULTS / "memory"),
    "minatar": lambda: minatar.report(RESULTS / "minatar"),
    "options": lambda: options.report(RESULTS / "options"),
    "atari_unseen": lambda: atari_unseen.report(RESULTS / "atari_unseen"),
    "overestimation": lambda: values.report(RESULTS / "overestimation", FIGURES),
    "atari2013": lambda: atari2013.report(RESULTS / "atari2013", FIGURES),
}

views = cartpole.render(np.array([[0, 0, 0, 0], [0.3, 0, 0.03, 0], [-1.5, 0, -0.15, 0]], np.float32))
strip = np.hstack([np.pad(view, 1, constant_values=255) for view in views])
Image.fromarray(strip.repeat(8, 0).repeat(8, 1)).save(FIGURES / "pixel_view.png")

for page in DOCS.glob("*.md"):
    page.write_text(
        re.sub(
            r"<!-- table: (\w+) -->\n.*?<!-- end -->",
            lambda match: f"<!-- table: {match[1]} -->\n{TABLES[match[1]]()}<!-- end -->",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        ),
        encoding="utf-8",
    )

for figure in FIGURES.glob("*.png"):
    shutil.copy(figure, DOCS / "figures")
shutil.rmtree(FIGURES)
