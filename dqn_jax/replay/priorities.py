"""A sum tree for proportional prioritized replay (Schaul 2016).

It is three levels deep and wide, not binary, because a few large array operations beat twenty small ones.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dqn_jax.replay.ring import put, put_largest

DEPTH = 3


class PriorityTree(NamedTuple):
    levels: tuple[Any, ...]  # from the root's children down to the leaves; each node sums its children
    highest: Any  # the largest priority so far, which new steps get


def empty_tree(leaves: int, zeros: Any = np.zeros) -> PriorityTree:
    fan = math.ceil(leaves ** (1 / DEPTH))
    fan += fan**DEPTH < leaves
    levels = tuple(zeros(fan ** (depth + 1), np.float32) for depth in range(DEPTH))
    return PriorityTree(levels, zeros((), np.float32) + 1)


def set_priorities(tree: PriorityTree, leaves: Any, priorities: Any) -> PriorityTree:
    """Sums are recomputed from the children, never adjusted, so rounding errors cannot build up."""
    xp, fan = tree.levels[0].__array_namespace__(), len(tree.levels[0])
    levels, nodes = [put_largest(tree.levels[-1], leaves, priorities)], leaves
    for level in reversed(tree.levels[:-1]):
        nodes = nodes // fan
        levels.append(put(level, nodes, levels[-1].reshape(-1, fan)[nodes].sum(-1)))
    return PriorityTree(tuple(reversed(levels)), xp.maximum(tree.highest, priorities.max()))


def uniform_from(bits: Any) -> Any:
    """Numbers in [0, 1) from random uint32."""
    return (bits >> 8).astype(np.float32) / 2**24


def draw_leaves(tree: PriorityTree, bits: Any) -> tuple[Any, Any]:
    """Leaves [...] drawn in proportion to priority from random uint32 [..., DEPTH], and their priorities."""
    xp, fan = tree.levels[0].__array_namespace__(), len(tree.levels[0])
    uniform = uniform_from(bits)
    node = xp.zeros(bits.shape[:-1], np.int32)
    for depth, level in enumerate(tree.levels):
        children = level.reshape(-1, fan)[node]
        running = children.cumsum(-1)
        passed = running > uniform[..., depth, None] * running[..., -1:]
        # Should rounding leave no child passed, any that is not empty is taken.
        node = node * fan + xp.where(children > 0, 1 + passed, 0).argmax(-1)
    return node, tree.levels[-1][node]
