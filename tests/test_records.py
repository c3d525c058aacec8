import contextlib

import numpy as np
import pytest

from dqn_jax.training.drivers import Played
from dqn_jax.training.records import Records

# Two environments over six turns. The turn after an episode's last shows the next one's start.
REWARD = np.array([[1, 8], [2, 16], [0, 32], [4, 64], [0, 0], [3, 5]], np.float32)
LAST = np.array([[0, 0], [1, 0], [0, 0], [1, 1], [0, 0], [0, 1]], bool)
FIRST = np.array([[0, 0], [0, 0], [1, 0], [0, 0], [1, 1], [0, 0]], bool)


@pytest.mark.parametrize("turns", [1, 2, 4, 6])
def test_episodes_are_totalled_by_environment_however_the_steps_are_cut(tmp_path, turns):
    with contextlib.closing(Records(tmp_path, 2, None, 2, {})) as records:
        for start in range(0, 6, turns):
            part = slice(start, start + turns)
            records.add(Played(REWARD[part], FIRST[part], LAST[part]), 2 + 2 * start)
        notes = records.notes()
    assert (tmp_path / "episodes.csv").read_text().split()[1:] == ["4,3,2", "8,4,1", "8,120,4", "12,5,1"]
    assert (notes["returns"], notes["lengths"], notes["recent"]) == ([3, 0], [1, 0], [3, 4, 120, 5])
