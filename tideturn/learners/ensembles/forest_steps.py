"""The adaptive random forest's per-row kernels."""

from typing import NamedTuple

import numpy as np

from tideturn.learners.arithmetic import argmax, normalise
from tideturn.learners.base import UNLABELLED, Floats, Ints, Records
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
from tideturn.learners.detector import observe
from tideturn.learners.trees.hoeffding import Tree, clear_tree, has_room, predict_and_learn, route
from tideturn.learners.trees.leaves import Leaves, load_row, widen_fences
from tideturn.learners.trees.splits import NO_FEATURE
from tideturn.learners.trees.stacking import leaves_at, tree_at

# A member holds one vote. It owns two trees, 2 * member and the next, which take turns to cast it.
MEMBER = np.dtype(
    [
        ("voter", "i8"),
        ("warned", "i8"),  # Rows for which the other tree will still grow in the background.
        ("replacements", "i8"),
        ("random", "u8"),
    ]
)
TREE_STATS = np.dtype([("seed", "u8"), ("right", "f8"), ("judged", "f8")])  # Of a tree; the counts fade.
WARNING, DRIFT, FRESH_WARNING, FRESH_DRIFT = range(4)

_FADE = 0.99
_WARNING_LIFE = 500  # Rows. Most warnings are false, and a background tree doubles the work.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class ForestState(NamedTuple):
    members: Records  # [member] of MEMBER
    tree_stats: Records  # [tree] of TREE_STATS
    detectors: Records  # [member, 4] of DETECTOR. The fresh ones are never used, only copied.
    weights: Floats  # Equally likely row weights.
    subspaces: Ints  # [subspace, place]: features.
    visible: Floats  # Scratch, [feature]: the row as a leaf sees it.
    vote: Floats  # Scratch, [class].


@inline_kernel
def _pick(key: np.uint64, count: int) -> int:
    """A number under `count`, by SplitMix64's scrambling of the key."""
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(((key >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32)))


@inline_kernel
def _hide_features(forest: ForestState, tree: int, leaf: int, row: Floats) -> None:
    """To a leaf, the features outside its subspace are missing."""
    subspace = forest.subspaces[
        _pick(forest.tree_stats[tree]["seed"] + np.uint64(leaf) * _GOLDEN, len(forest.subspaces))
    ]
    for f in range(len(row)):
        forest.visible[f] = np.nan
    for place in range(len(subspace)):
        forest.visible[np.uint64(subspace[place])] = row[np.uint64(subspace[place])]


@inline_kernel
def _step_tree(
    forest: ForestState, trees: Tree, leaves: Leaves, index: int, row: Floats, label: int, weight: float
) -> bool:
    """Fill `forest.vote` and learn. False if the tree needs more room before its next row."""
    tree, own_leaves = tree_at(trees, index), leaves_at(leaves, index)
    node, depth = route(tree.nodes, row)
    _hide_features(forest, index, node, row)
    feature = tree.nodes[node]["feature"]
    if feature != NO_FEATURE:
        forest.visible[feature] = row[feature]  # A new category, which is about to get its branch.
    load_row(own_leaves, forest.visible)
    predict_and_learn(
        tree, own_leaves, node, depth, forest.visible, label if weight > 0 else UNLABELLED, weight, forest.vote
    )
    return has_room(tree, own_leaves)


@kernel
def _replant(forest: ForestState, trees: Tree, index: int) -> None:
    clear_tree(tree_at(trees, index))
    stats = forest.tree_stats[index]
    stats["seed"], stats["right"], stats["judged"] = forest.members[index // 2]["random"] * _GOLDEN, 0.0, 0.0


@inline_kernel
def _watch(forest: ForestState, trees: Tree, position: int, error: float) -> None:
    """A warning starts a background tree, and a drift gives it the member's vote."""
    member, detectors = forest.members[position], forest.detectors[position]
    warning, drift = observe(detectors[WARNING], error), observe(detectors[DRIFT], error)
    member["warned"] = max(member["warned"] - 1, 0)
    if (drift and not member["warned"]) or (warning and not drift):
        _replant(forest, trees, member["voter"] ^ 1)
        member["warned"] = _WARNING_LIFE
    if drift:
        _replant(forest, trees, member["voter"])
        member["voter"] ^= 1
        member["warned"] = 0
        member["replacements"] += 1
        detectors[WARNING], detectors[DRIFT] = detectors[FRESH_WARNING], detectors[FRESH_DRIFT]


@entry_kernel
def run_forest(
    forest: ForestState, trees: Tree, leaves: Leaves, rows: Floats, labels: Ints, out: Floats, memos: Floats, first: int
) -> tuple[int, bool]:
    """The number of rows done, and whether the trees need more room before the next.

    memos: [row, tree], each tree's class plus 1 (0 if it was idle); or no rows, if labels come at once.
    """
    late = len(memos) > 0
    for i in range(first, len(rows)):
        label, roomy = labels[i], True
        out[i].fill(0.0)
        for position in range(len(forest.members)):
            member, weight, error = forest.members[position], 0.0, 0.0
            if label != UNLABELLED:
                member["random"] += _GOLDEN
                weight = forest.weights[_pick(member["random"], len(forest.weights))]
            for background in range(1 + (member["warned"] > 0 and (late or label != UNLABELLED))):
                index = member["voter"] ^ background
                roomy &= _step_tree(forest, trees, leaves, index, rows[i], label, weight)
                stats, choice = forest.tree_stats[index], argmax(forest.vote)
                if not background:
                    error = 1.0 if choice != label else 0.0
                    accuracy = (stats["right"] + 0.5) / (stats["judged"] + 1.0)
                    for c in range(out.shape[1]):
                        out[i, c] += accuracy * forest.vote[c]
                if label == UNLABELLED:
                    if late:
                        memos[i, index] = choice + 1
                elif not late or memos[i, index] > 0:
                    right = memos[i, index] == label + 1 if late else choice == label
                    stats["right"] = stats["right"] * _FADE + right + 1e-100  # Never a slow subnormal.
                    stats["judged"] = stats["judged"] * _FADE + 1.0
            if late and label == UNLABELLED and not member["warned"]:
                memos[i, member["voter"] ^ 1] = 0.0
            if label != UNLABELLED:
                _watch(forest, trees, position, error)
        normalise(out[i])
        if label != UNLABELLED:
            widen_fences(leaves, rows[i], label)
        if not roomy:
            return i + 1, True
    return len(rows), False
