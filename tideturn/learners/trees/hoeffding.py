"""The Hoeffding tree's structure and its per-row kernels."""

from typing import NamedTuple

import numpy as np

from tideturn.learners.arithmetic import argmax, normalise
from tideturn.learners.base import UNLABELLED, Floats, Ints, Records
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
from tideturn.learners.trees.leaves import (
    WEIGHT,
    Leaves,
    add_row,
    clear_slot,
    drop_spoiled,
    load_row,
    naive_bayes,
    refresh_slot,
    widen_fences,
)
from tideturn.learners.trees.splits import NO_FEATURE, best_split, classes_that_count, hoeffding_bound, weight_below

NONE = -1
# A field that counts up would otherwise grow one branch for ever, and every row would walk all of it.
MAX_DEPTH = 48

# A node's children come after it, and are linked through `sibling`.
NODE = np.dtype(
    [
        ("feature", "i4"),  # NO_FEATURE at a leaf.
        ("first_child", "i4"),
        ("sibling", "i4"),
        ("code", "i4"),  # The category that leads here.
        ("heaviest_child", "i4"),  # Where a missing value goes.
        ("slot", "i4"),  # NONE unless this leaf has statistics.
        ("threshold", "f8"),  # NaN for a categorical split.
        ("seen", "f8"),  # Weight learned since the leaf gained or lost its slot.
        ("check_at", "f8"),
        ("refresh_at", "f8"),
        ("bayes_lead", "f8"),  # Naive Bayes's right answers less the majority class's, fading.
        ("mistakes", "f8"),  # The majority class's.
        ("born", "f8"),
    ]
)
HEADER = np.dtype(
    [
        ("n_nodes", "i8"),
        ("n_slots", "i8"),
        ("max_nodes", "i8"),
        ("max_slots", "i8"),
        ("hand", "i8"),  # The next slot to consider taking from its leaf.
        ("clock", "f8"),
        ("grace_period", "f8"),
        ("delta", "f8"),
        ("tau", "f8"),
    ]
)

_RIVALS = 16  # Slots examined each time that a leaf asks for one.
_DOUBT = 5.0
_LEAD_FADE = 0.97  # Each time that only one of the two leaf predictors is right.
_INHERITED_WEIGHT = 20.0  # Inherited counts are estimates from older rows, so a leaf's own soon outweigh them.


class Tree(NamedTuple):
    header: Records  # [1] of HEADER
    nodes: Records  # [node] of NODE
    class_counts: Floats  # [node, class], inherited ones included.
    owners: Ints  # [slot]: its leaf.


def new_tree(grace_period: int, delta: float, tau: float) -> Tree:
    tree = Tree(np.zeros(1, HEADER), np.zeros(1, NODE), np.zeros((1, 0)), np.zeros(0, np.int64))
    header = tree.header[0]
    header["grace_period"], header["delta"], header["tau"] = grace_period, delta, tau
    _plant(tree)
    return tree


@entry_kernel
def _plant(tree: Tree) -> None:
    clear_tree(tree)


@kernel
def clear_tree(tree: Tree) -> None:
    """Leave only an empty root."""
    header = tree.header[0]
    header["n_nodes"] = header["n_slots"] = header["hand"] = header["clock"] = 0
    add_node(tree, NONE, NONE)


@kernel
def add_node(tree: Tree, code: int, sibling: int) -> int:
    header = tree.header[0]
    index: int = header["n_nodes"]
    header["n_nodes"] += 1
    node = tree.nodes[index]
    node["feature"] = NO_FEATURE
    node["first_child"] = node["heaviest_child"] = node["slot"] = NONE
    node["code"], node["sibling"], node["born"] = code, sibling, header["clock"]
    node["threshold"] = node["seen"] = node["check_at"] = node["refresh_at"] = 0.0
    node["bayes_lead"] = node["mistakes"] = 0.0
    tree.class_counts[index].fill(0.0)
    return index


@inline_kernel
def route(nodes: Records, row: Floats) -> tuple[int, int]:
    """The row's leaf, or the inner node that has no branch for its category; and the depth of its leaf."""
    index = depth = 0
    while True:
        node = nodes[np.uint64(index)]
        if node["feature"] == NO_FEATURE:
            return index, depth
        depth += 1
        value = row[np.uint64(node["feature"])]
        if value != value:
            index = node["heaviest_child"]
        elif node["threshold"] == node["threshold"]:
            index = node["first_child"] + (value > node["threshold"])
        else:
            child = node["first_child"]
            while child != NONE and nodes[child]["code"] != value:
                child = nodes[child]["sibling"]
            if child == NONE:
                return index, depth
            index = child


@inline_kernel
def predict_and_learn(
    tree: Tree, leaves: Leaves, index: int, depth: int, row: Floats, label: int, weight: float, out: Floats
) -> None:
    """One row, after `route` and `load_row`. Naive Bayes runs once, to predict and to keep its tally."""
    node, counts = tree.nodes[index], tree.class_counts[index]
    bayes = majority = argmax(counts)
    if node["slot"] != NONE:
        bayes = naive_bayes(leaves, node["slot"], row, counts, out)
    if node["slot"] == NONE or node["bayes_lead"] < 0:
        for c in range(len(counts)):
            out[c] = counts[c]
    normalise(out)
    if label == UNLABELLED:
        return
    tree.header[0]["clock"] += weight
    if node["feature"] != NO_FEATURE:
        if tree.header[0]["n_nodes"] == tree.header[0]["max_nodes"]:
            return
        index = add_node(tree, int(row[node["feature"]]), node["first_child"])
        node["first_child"] = index
    else:
        if (bayes == label) != (majority == label):
            node["bayes_lead"] = node["bayes_lead"] * _LEAD_FADE + (weight if bayes == label else -weight)
        node["mistakes"] += weight * (majority != label)
    _learn_at_leaf(tree, leaves, index, depth, row, label, weight)


@inline_kernel
def _learn_at_leaf(tree: Tree, leaves: Leaves, index: int, depth: int, row: Floats, label: int, weight: float) -> None:
    node, grace_period = tree.nodes[index], tree.header[0]["grace_period"]
    tree.class_counts[index, label] += weight
    if node["slot"] == NONE and node["seen"] >= node["check_at"]:
        node["check_at"] = node["seen"] + grace_period
        _claim_slot(tree, leaves, index)
    node["seen"] += weight
    if node["slot"] == NONE:
        return
    add_row(leaves, node["slot"], row, label, weight)
    if node["seen"] >= node["refresh_at"]:
        node["refresh_at"] = node["seen"] * 1.5
        drop_spoiled(leaves, node["slot"])
        refresh_slot(leaves, node["slot"])
    if node["seen"] >= node["check_at"]:
        node["check_at"] = node["seen"] + grace_period
        if drop_spoiled(leaves, node["slot"]):
            _give_slot(tree, leaves, node["slot"], index)  # A split must compare features over the same rows.
        elif node["mistakes"] > 0:
            _try_split(tree, leaves, index, depth)


@kernel
def _promise(tree: Tree, index: int, extra_mistakes: float) -> float:
    """The share of rows that reach this leaf and are not of its majority class."""
    node, header = tree.nodes[index], tree.header[0]
    age = header["clock"] - node["born"] + header["grace_period"]
    return float((node["mistakes"] + extra_mistakes) / age)


@kernel
def _claim_slot(tree: Tree, leaves: Leaves, index: int) -> None:
    """Take a free slot or, at the memory cap, that of a leaf with far less promise."""
    header = tree.header[0]
    if header["n_slots"] < header["max_slots"]:
        header["n_slots"] += 1
        _give_slot(tree, leaves, header["n_slots"] - 1, index)
        return
    weakest, least = NONE, _promise(tree, index, 0.0) / 2
    for _ in range(_RIVALS):
        header["hand"] = (header["hand"] + 1) % header["max_slots"]
        # The benefit of the doubt keeps a young leaf from losing its slot at once.
        promise = _promise(tree, tree.owners[header["hand"]], _DOUBT)
        if promise < least:
            weakest, least = header["hand"], promise
    if weakest != NONE:
        tree.nodes[tree.owners[weakest]]["slot"] = NONE
        _give_slot(tree, leaves, weakest, index)


@kernel
def _give_slot(tree: Tree, leaves: Leaves, slot: int, index: int) -> None:
    clear_slot(leaves, slot)
    tree.owners[slot] = index
    node = tree.nodes[index]
    node["slot"], node["check_at"] = slot, tree.header[0]["grace_period"]
    node["seen"] = node["refresh_at"] = node["bayes_lead"] = 0.0


@kernel
def _inherit(counts: Floats) -> float:
    """Scale class counts down to what a new leaf may inherit, and return their former total."""
    total = sum(counts)
    for c in range(len(counts)):
        counts[c] *= min(1.0, _INHERITED_WEIGHT / total)
    return float(total)


@kernel
def _try_split(tree: Tree, leaves: Leaves, index: int, depth: int) -> None:
    header, node = tree.header[0], tree.nodes[index]
    room = header["max_nodes"] - header["n_nodes"]
    if room < 2:
        return
    slot = node["slot"]
    f, threshold, lead = best_split(leaves, slot, node["seen"])
    n_classes = classes_that_count(tree.class_counts[index])
    bound = hoeffding_bound(n_classes, header["delta"], node["seen"])
    if f == NO_FEATURE or (lead <= bound and bound >= header["tau"]):
        return
    if depth >= MAX_DEPTH:
        # The leaf starts again as a child would have, so that it still follows the rows that come its way.
        _inherit(tree.class_counts[index])
        _give_slot(tree, leaves, slot, index)
        return
    first = header["n_nodes"]
    if threshold == threshold:
        node["feature"] = leaves.numeric_features[f]
        node["first_child"] = add_node(tree, NONE, first + 1)
        add_node(tree, NONE, NONE)
        for c in range(tree.class_counts.shape[1]):
            below = tree.class_counts[first, c] = weight_below(leaves.numeric[slot, c], f, threshold)
            tree.class_counts[first + 1, c] = leaves.numeric[slot, c, WEIGHT, f] - below
    else:
        counts = leaves.categorical[slot, leaves.value_rows[f] : leaves.value_rows[f + 1] - 1]
        if room < len(counts):
            return
        node["feature"] = leaves.categorical_features[f]
        for code in range(len(counts)):
            if sum(counts[code]) > 0:
                node["first_child"] = add_node(tree, code, node["first_child"])
                for c in range(counts.shape[1]):
                    tree.class_counts[node["first_child"], c] = counts[code, c]
    heaviest, most = first, 0.0
    for child in range(first, header["n_nodes"]):
        inherited = _inherit(tree.class_counts[child])
        if inherited > most:
            heaviest, most = child, inherited
    node["threshold"], node["heaviest_child"], node["slot"] = threshold, heaviest, NONE
    _give_slot(tree, leaves, slot, heaviest)


@inline_kernel
def has_room(tree: Tree, leaves: Leaves) -> bool:
    """Whether the arrays can take all that one more row may add, within the cap."""
    header = tree.header[0]
    most_added = 2 + leaves.categorical.shape[1]
    return bool(
        len(tree.nodes) >= min(header["n_nodes"] + most_added, header["max_nodes"])
        and len(tree.owners) >= min(header["n_slots"] + 1, header["max_slots"])
    )


@entry_kernel
def run_tree(tree: Tree, leaves: Leaves, rows: Floats, labels: Ints, probabilities: Floats, first: int) -> int:
    """Run the rows from `first` until the arrays must grow. Returns the next row."""
    for i in range(first, len(rows)):
        if not has_room(tree, leaves):
            return i
        load_row(leaves, rows[i])
        index, depth = route(tree.nodes, rows[i])
        predict_and_learn(tree, leaves, index, depth, rows[i], labels[i], 1.0, probabilities[i])
        if labels[i] != UNLABELLED:
            widen_fences(leaves, rows[i], labels[i])
    return len(rows)
