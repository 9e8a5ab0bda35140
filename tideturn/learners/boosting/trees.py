"""Boosted trees that are grown one at a time, each in the place of the oldest.

A tree is complete and lies in an array, with the children of node n at 2n and 2n + 1. A node that does not split sends
all rows to the left. A missing value goes left, so a split at -inf tells missing values from all others.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.base import Floats, resized
from tideturn.learners.boosting.window import N_ROWS, Bytes, Singles, Window
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel

DEPTH = 5
N_LEAVES = 1 << DEPTH
# Leaves' values are whole multiples of this. Their sums are then exact, so that the rows' totals need not be stored.
GRAIN = 2.0**-12


class Trees(NamedTuple):
    columns: NDArray[np.uint32]  # [tree, node]
    thresholds: Singles  # [tree, node]
    values: Singles  # [tree, leaf, class or 1]
    # These follow from the rest and the window.
    leaves: Bytes  # [tree, row]
    totals: Singles  # [row, class or 1]
    reached: Bytes  # Scratch, [tree]: the leaves of the latest call to `walk`.


TREE_STATE = ("columns", "thresholds", "values")


def new_trees(n_trees: int, n_rows: int = 0, width: int = 0) -> Trees:
    return Trees(
        np.zeros((n_trees, N_LEAVES), np.uint32),
        np.full((n_trees, N_LEAVES), np.inf, np.float32),
        np.zeros((n_trees, N_LEAVES, width), np.float32),
        np.empty((n_trees, n_rows + 64), np.uint8),
        np.empty((n_rows, width), np.float32),
        np.zeros(n_trees, np.uint8),
    )


def resized_trees(old: Trees, window: Window, width: int) -> Trees:
    trees, n_rows = new_trees(len(old.columns), len(window.values), width), window.counts[N_ROWS]
    trees.leaves[:, :n_rows], trees.totals[:n_rows] = (
        old.leaves[:, :n_rows],
        resized(old.totals[:n_rows], n_rows, width),
    )
    values = resized(old.values, len(old.values), N_LEAVES, width)
    return trees._replace(columns=old.columns, thresholds=old.thresholds, values=values)


@kernel
def walk(trees: Trees, values: Singles, total: Floats) -> None:
    """All trees take each step together, so that the CPU need not wait for one step's loads before the next."""
    nodes, columns, thresholds = trees.reached, trees.columns, trees.thresholds
    nodes.fill(1)
    for _ in range(DEPTH):
        for t in range(len(nodes)):
            node = nodes[t]
            nodes[t] = node + node + (values[columns[t, node]] > thresholds[t, node])
    for t in range(len(nodes)):
        nodes[t] -= N_LEAVES
    for c in range(len(total)):
        even = odd = np.float32(0)
        for t in range(0, len(nodes) - 1, 2):
            even, odd = even + trees.values[t, nodes[t], c], odd + trees.values[t + 1, nodes[t + 1], c]
        total[c] = even + odd + (trees.values[-1, nodes[-1], c] if len(nodes) % 2 else 0.0)


@inline_kernel
def note_walk(trees: Trees, row: int, total: Floats) -> None:
    """The latest walk was that of this row of the window."""
    for t in range(len(trees.reached)):
        trees.leaves[t, row] = trees.reached[t]
    for c in range(len(total)):
        trees.totals[row, c] = total[c]


@entry_kernel
def walk_window(trees: Trees, window: Window, total: Floats) -> None:
    for row in range(window.counts[N_ROWS]):
        walk(trees, window.values[row], total)
        note_walk(trees, row, total)
