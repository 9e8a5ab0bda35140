"""C4.5 (Quinlan, 1993), for learners that fit a tree to a batch of rows. See docs/learners/sea.md.

From Python, `fit_tree` makes a `Tree`, a `TreePool` stores several, and `describe_c45` shows one.
In a kernel, `tree_probabilities(nodes, shares, row, probabilities)` predicts; for a tree in a pool,
pass `pool.nodes[slot]` and `pool.shares[slot]`. A tree stays valid however the shape grows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.arithmetic import n_log_n_table
from tideturn.learners.base import Arrays, Floats, Ints, Names, Records, Shape, resized
from tideturn.learners.compiling import entry_kernel
from tideturn.learners.trees.c45_growing import MAX_DEPTH, OUT_OF_ROOM, Path, grow
from tideturn.learners.trees.c45_pruning import Draft
from tideturn.learners.trees.c45_splits import Table, Tallies
from tideturn.learners.trees.c45_walking import NODE, tree_probabilities
from tideturn.learners.trees.describing import branch_test, describe_tree

__all__ = ["NODE", "Tree", "TreePool", "describe_c45", "fit_tree", "grow_tree", "predict", "presort"]
__all__ += ["tree_probabilities"]

_USUAL_DEPTH = 16
_NODE_BYTES = np.dtype((np.void, NODE.itemsize))  # NumPy copies records field by field, which is slow.


class Tree(NamedTuple):
    nodes: Records  # Of type `NODE`; at most twice the training rows.
    shares: Floats  # [node, class]: class probabilities.


def fit_tree(rows: Floats, labels: Ints, shape: Shape, *, pruned: bool = True, smoothing: float = 0.0) -> Tree:
    """A tree for one or more labelled rows. `smoothing` adds that many rows, shared as at its parent, to each node."""
    return grow_tree(presort(rows, labels, shape), pruned=pruned, smoothing=smoothing)


def presort(rows: Floats, labels: Ints, shape: Shape) -> Table:
    """The first half of `fit_tree`, which trees on subsets of the same rows can share."""
    n_values, columns = np.array(shape.n_values, np.int64), rows.T.copy()
    order = columns[n_values == 0].argsort().astype(np.uint32)
    return Table(np.ascontiguousarray(rows), labels.astype(np.uint32), columns, order, n_values, shape.n_classes)


def grow_tree(table: Table, chosen: NDArray[np.bool_] | None = None, *, pruned: bool, smoothing: float) -> Tree:
    """The second half of `fit_tree`, on all rows or on the one or more that are `chosen`."""
    (n_rows, n_features), n_classes = table.rows.shape, table.n_classes
    n_codes = max([2, *table.n_values.tolist()])
    tallies = Tallies(
        whole_terms=n_log_n_table(1 << n_rows.bit_length()),
        weights=np.empty(n_rows),
        by_class=np.empty((3, n_classes)),
        by_code=np.zeros(n_codes),
        by_code_and_class=np.zeros((n_codes, n_classes)),
        tests=np.empty((n_features, 3)),
    )
    for depth in (_USUAL_DEPTH, MAX_DEPTH):
        counts, recounts = np.empty((2 * n_rows, n_classes)), np.empty((2 * n_rows, n_classes))
        draft = Draft(np.zeros(2 * n_rows, NODE), counts, recounts, np.empty(2 * n_rows))
        kept = np.ones(n_rows, np.uint8) if chosen is None else chosen.astype(np.uint8)
        n_cases = (depth + 1) * n_rows + 1
        lists = np.empty(n_cases * (len(table.order) + 1), np.uint32)
        path = Path(np.zeros(MAX_DEPTH + 2, np.int64), np.empty(n_cases), lists, kept)
        if (n_nodes := grow(table, tallies, draft, path, bool(pruned), float(smoothing))) != OUT_OF_ROOM:
            break
    return Tree(draft.nodes[:n_nodes], counts[:n_nodes])


def predict(tree: Tree, rows: Floats, n_classes: int) -> Floats:
    """Class probabilities, [row, class]."""
    probabilities = np.empty((len(rows), n_classes))
    _predict_rows(tree.nodes, tree.shares, np.ascontiguousarray(rows), probabilities)
    return probabilities


def describe_c45(tree: Tree, names: Names) -> dict[str, Any]:
    """The tree as nested `children`, for a learner's `describe`."""
    nodes = tree.nodes

    def branches(at: int) -> Iterator[tuple[str, int]]:
        feature, threshold, first = int(nodes[at]["feature"]), nodes[at]["threshold"], int(nodes[at]["first_child"])
        for child in range(first, first + int(nodes[at]["n_branches"])):
            yield branch_test(names, feature, threshold, int(nodes[child]["branch"])), child

    return describe_tree(0, branches, lambda at: tree.shares[at] * nodes[at]["weight"], names)


class TreePool:
    """Trees in numbered slots of two arrays that a kernel can take. Any method may replace the arrays.

    nodes: [slot, node]. shares: [slot, node, class]. sizes: nodes per slot, and 0 for an empty one.
    """

    def __init__(self, n_slots: int = 0) -> None:
        self.sizes = np.zeros(n_slots, np.int64)
        self.nodes: Records = np.zeros((n_slots, 1), NODE)
        self.shares = np.zeros((n_slots, 1, 0))

    def __getitem__(self, slot: int) -> Tree:
        """Views, which change when the slot does."""
        return Tree(self.nodes[slot, : self.sizes[slot]], self.shares[slot, : self.sizes[slot]])

    def __setitem__(self, slot: int, tree: Tree) -> None:
        """Copy a tree in, adding slots if need be."""
        n_nodes, n_classes = tree.shares.shape
        self.reserve(slot + 1, n_nodes, n_classes)
        self.sizes[slot] = n_nodes
        self.nodes.view(_NODE_BYTES)[slot, :n_nodes] = tree.nodes.view(_NODE_BYTES)
        self.shares[slot, :n_nodes, :n_classes] = tree.shares
        self.shares[slot, :n_nodes, n_classes:] = 0.0

    def reserve(self, n_slots: int = 0, n_nodes: int = 0, n_classes: int = 0) -> None:
        """Make at least this much room. Call it with `n_classes` when the shape grows."""
        shape = tuple(map(max, self.shares.shape, (n_slots, n_nodes, n_classes)))
        if shape != self.shares.shape:
            self.sizes, self.nodes = resized(self.sizes, shape[0]), resized(self.nodes, *shape[:2])
            self.shares = resized(self.shares, *shape)

    def state(self) -> Arrays:
        used = np.arange(self.nodes.shape[1]) < self.sizes[:, None]
        return {"tree_sizes": self.sizes, "tree_nodes": self.nodes[used], "tree_shares": self.shares[used]}

    def restore(self, arrays: Arrays) -> None:
        """Take over the entries of `state`, ignoring any others."""
        sizes, nodes, shares = arrays["tree_sizes"], arrays["tree_nodes"], arrays["tree_shares"]
        for slot, (size, end) in enumerate(zip(sizes, sizes.cumsum(), strict=True)):
            self[slot] = Tree(nodes[end - size : end], shares[end - size : end])


@entry_kernel
def _predict_rows(nodes: Records, shares: Floats, rows: Floats, probabilities: Floats) -> None:
    for i in range(len(rows)):
        tree_probabilities(nodes, shares, rows[i], probabilities[i])
