"""The structure of CVFDT's tree: nodes, their alternates, and the way that a row takes through them."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.base import Floats, Ints, Records
from tideturn.learners.compiling import inline_kernel, kernel
from tideturn.learners.trees.hoeffding import NONE
from tideturn.learners.trees.splits import NO_FEATURE

Counts = NDArray[np.int32]

# Numba compiles a kernel afresh for each constant or narrower integer that it is given.
as_int64 = cast(Callable[[Any], int], np.int64)

ROOT = 0
N_PREDICTORS = 3

# An alternate is a node that holds a rival split for its host. It would see the very rows that the
# host sees, so it keeps no counts; the nodes under it do.
NODE = np.dtype(
    [
        ("feature", "i4"),  # NO_FEATURE at a leaf.
        ("first_child", "i4"),
        ("heaviest_child", "i4"),  # Where a missing value goes. Fixed, so that a row leaves as it came.
        ("first_alternate", "i4"),
        ("sibling", "i4"),  # The next child, alternate or free node.
        ("branch", "i4"),  # The category that leads here; under a threshold, 0 for low and 1 for high.
        ("is_alternate", "i4"),
        ("rows", "i4"),  # Of the window.
        ("threshold", "f8"),  # NaN for a categorical split.
        ("id", "i8"),
        ("first_row", "i8"),  # The number of the first row that it could have counted.
        ("phase", "i8"),  # Rows since a leaf's last split attempt, or into a host's cycle.
        ("tested", "i4"),  # An alternate's rows in the present test.
        ("extra_errors", "i4"),  # Its errors on them, less its host's.
        ("least_gap", "f8"),  # The least share of extra errors in any earlier test.
        ("errors", "f8", N_PREDICTORS),  # Of each way to predict at a leaf, fading.
    ]
)
HEADER = np.dtype(
    [
        ("clock", "i8"),  # Rows learned.
        ("next_id", "i8"),
        ("n_nodes", "i8"),
        ("n_slots", "i8"),  # Nodes in use or on the free list.
        ("first_free", "i8"),
        ("started", "i8"),
        ("promoted", "i8"),
        ("dropped", "i8"),
    ]
)


class Tree(NamedTuple):
    header: Records  # [1] of HEADER
    nodes: Records  # [node] of NODE
    class_counts: Counts  # [node, class]
    counts: Counts  # [node, cell, class]. A feature has a cell for missing values, then one per code.
    reached: Ints  # Scratch, [node]: the current row's list from `reach`.
    pending: Ints  # Scratch, [node]: for any other walk.
    max_nodes: int  # By the memory cap. The arrays grow towards it.
    safe_nodes: int  # With no more nodes than this, the arrays have room for whatever one row adds.


@kernel
def add_node(tree: Tree, branch: int, sibling: int) -> int:
    """A leaf that will count rows from the clock's present number on. There must be room."""
    header = tree.header[0]
    index: int = header["first_free"]
    if index == NONE:
        index = header["n_slots"]
        header["n_slots"] += 1
    else:
        header["first_free"] = tree.nodes[index]["sibling"]
    node = tree.nodes[index]
    node["feature"], node["branch"], node["sibling"] = NO_FEATURE, branch, sibling
    node["first_child"] = node["heaviest_child"] = node["first_alternate"] = NONE
    node["is_alternate"] = node["rows"] = node["phase"] = node["tested"] = node["extra_errors"] = 0
    node["id"], node["first_row"] = header["next_id"], header["clock"]
    node["threshold"], node["least_gap"] = 0.0, 1.0
    for predictor in range(N_PREDICTORS):
        node["errors"][predictor] = 0.0
    tree.class_counts[index].fill(0)
    tree.counts[index].fill(0)
    header["next_id"] += 1
    header["n_nodes"] += 1
    return index


@kernel
def release(tree: Tree, first: int) -> None:
    """Free a node, its later siblings and everything under them."""
    header = tree.header[0]
    tree.pending[0], n_pending = first, int(first != NONE)
    while n_pending:
        n_pending -= 1
        index = tree.pending[n_pending]
        node = tree.nodes[index]
        for link in (node["sibling"], node["first_child"], node["first_alternate"]):
            if link != NONE:
                tree.pending[n_pending] = link
                n_pending += 1
        node["feature"], node["rows"], node["sibling"] = NO_FEATURE, 0, header["first_free"]
        header["first_free"] = index
        header["n_nodes"] -= 1


@kernel
def count_descendants(tree: Tree, index: int) -> int:
    """Not counting their alternates."""
    tree.pending[0], n_pending, n_found = index, 1, 0
    while n_pending:
        n_pending -= 1
        child = tree.nodes[tree.pending[n_pending]]["first_child"]
        while child != NONE:
            tree.pending[n_pending], child = child, tree.nodes[child]["sibling"]
            n_pending += 1
            n_found += 1
    return n_found


@inline_kernel
def child_for(nodes: Records, index: int, row: Floats) -> int:
    """`NONE` at a leaf, or where the row's category has no branch."""
    node = nodes[np.uint64(index)]
    if node["feature"] == NO_FEATURE:
        return NONE
    value, child = row[np.uint64(node["feature"])], as_int64(node["first_child"])
    if value != value:
        return int(node["heaviest_child"])
    if node["threshold"] == node["threshold"]:
        high = as_int64(nodes[np.uint64(child)]["sibling"])
        return int(child + (high - child) * (value > node["threshold"]))
    while child != NONE and nodes[child]["branch"] != value:
        child = as_int64(nodes[child]["sibling"])
    return int(child)


@inline_kernel
def deepest_informed(nodes: Records, host: int, split: int, row: Floats) -> int:
    """The row's last node that holds any rows, if `host` had the split of itself or of an alternate."""
    while True:
        child = child_for(nodes, split, row)
        if child == NONE or nodes[np.uint64(child)]["rows"] == 0:
            return host
        host = split = child


@inline_kernel
def reach(nodes: Records, row: Floats, number: int, reached: Ints) -> tuple[int, int]:
    """List the nodes and alternates that the row reaches and that are old enough to have met it.

    Each comes before those under it. Returns how many there are, and the last of the main tree that holds rows.
    """
    reached[0], n_reached, position, informed = ROOT, 1, 0, as_int64(ROOT)
    while position < n_reached:
        index = reached[np.uint64(position)]
        position += 1
        while True:
            alternate = nodes[np.uint64(index)]["first_alternate"]
            while alternate != NONE:
                if nodes[np.uint64(alternate)]["first_row"] <= number:
                    reached[np.uint64(n_reached)] = alternate
                    n_reached += 1
                alternate = nodes[np.uint64(alternate)]["sibling"]
            child = child_for(nodes, index, row)
            if child == NONE or nodes[np.uint64(child)]["first_row"] > number:
                break
            if index == informed and nodes[np.uint64(child)]["rows"] > 0:
                informed = child
            reached[np.uint64(n_reached)] = index = child
            n_reached += 1
            if n_reached > position + 1:  # Others are waiting in the list before it.
                break
            position += 1
    return n_reached, informed


@kernel
def depth_of(nodes: Records, row: Floats, reached: Ints, position: int) -> int:
    """Of the node at this position in the row's list from `reach`. An alternate is as deep as its host."""
    index, depth = reached[position], 0
    for earlier in range(position - 1, -1, -1):
        above = reached[earlier]
        alternate = nodes[above]["first_alternate"]
        while alternate != NONE and alternate != index:
            alternate = nodes[alternate]["sibling"]
        if alternate == index:
            index = above
        elif child_for(nodes, above, row) == index:
            index, depth = above, depth + 1
    return depth


def chain(nodes: Records, first: int) -> list[int]:
    """A node and its later siblings."""
    found = []
    while first != NONE:
        found.append(int(first))
        first = nodes[first]["sibling"]
    return found


def trimmed(nodes: Records, limit: int) -> Records:
    """At most `limit` of the nodes, renumbered: the top of the main tree, without alternates."""
    kept, cut = [ROOT], []
    for position, index in enumerate(kept):
        children = chain(nodes, nodes[index]["first_child"])
        if len(kept) + len(children) <= limit:
            kept.extend(children)
        else:
            cut.append(position)
    places = np.full(len(nodes) + 1, NONE)  # The spare place maps NONE to itself.
    places[kept] = np.arange(len(kept))
    result = nodes[kept]
    for link in ("first_child", "heaviest_child", "sibling"):
        result[link] = places[result[link]]
    result["first_alternate"], result["phase"] = NONE, 0
    result["feature"][cut] = NO_FEATURE
    return result
