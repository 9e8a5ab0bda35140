"""What CVFDT does with each row."""

import numpy as np

from tideturn.learners.arithmetic import argmax, normalise
from tideturn.learners.base import UNLABELLED, Floats, Ints, Records
from tideturn.learners.binning import Bins, bin_row, observe
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
from tideturn.learners.trees.hoeffding import MAX_DEPTH, NONE
from tideturn.learners.trees.splits import NO_FEATURE
from tideturn.learners.trees.window_counts import Window, count_reached, count_row, naive_bayes
from tideturn.learners.trees.window_growth import check_splits, judge_alternates, may_grow, score_alternates, try_split
from tideturn.learners.trees.window_nodes import (
    N_PREDICTORS,
    ROOT,
    Tree,
    add_node,
    as_int64,
    child_for,
    depth_of,
    reach,
)

# A leaf's ways to predict. Ties go to the first, which has the most rows behind it.
_ROOT_BAYES, _LEAF_BAYES, _MAJORITY = range(N_PREDICTORS)
_ERROR_FADE = 0.995
_LEAST_ERRORS = 1e-9  # Fading further would end in slow, subnormal numbers.


@entry_kernel
def run_window(
    tree: Tree, window: Window, bins: Bins, settings: Records, rows: Floats, labels: Ints, out: Floats, first: int
) -> tuple[int, bool]:
    """Run the rows from `first`. Returns the next row, and whether bins must be refitted before it.

    Also stops when the tree needs more room.
    """
    for i in range(first, len(rows)):
        if tree.header[0]["n_nodes"] > tree.safe_nodes:
            return i, False
        bin_row(bins, rows[i], window.row_codes)
        n_reached, leaf = reach(tree.nodes, rows[i], tree.header[0]["clock"], tree.reached)
        _predict(tree, window, bins, settings, leaf, labels[i], out[i])
        if labels[i] != UNLABELLED:
            _learn(tree, window, bins, settings, rows[i], labels[i], n_reached)
            if observe(bins, rows[i]):
                return i + 1, True
    return len(rows), False


@inline_kernel
def _predict(tree: Tree, window: Window, bins: Bins, settings: Records, index: int, label: int, out: Floats) -> None:
    """Answer with the leaf's best predictor, and only then tally them all against the label."""
    answers, errors, chosen = window.by_class, tree.nodes[np.uint64(index)]["errors"], as_int64(_MAJORITY)
    for c in range(len(out)):
        answers[_MAJORITY, c] = tree.class_counts[np.uint64(index), c]
    if settings[0]["naive_bayes"] and tree.nodes[ROOT]["rows"] > 0:
        naive_bayes(tree, window, bins, index, answers[_ROOT_BAYES], answers[_LEAF_BAYES])
        chosen = _LEAF_BAYES if errors[_LEAF_BAYES] < errors[_ROOT_BAYES] else _ROOT_BAYES
        chosen = _MAJORITY if errors[_MAJORITY] < errors[np.uint64(chosen)] else chosen
        if label != UNLABELLED:
            for predictor in range(N_PREDICTORS):
                wrong = argmax(answers[predictor]) != label
                errors[predictor] = max(errors[predictor] * _ERROR_FADE, _LEAST_ERRORS) + wrong
    for c in range(len(out)):
        out[c] = answers[np.uint64(chosen), c]
    normalise(out)


@inline_kernel
def _learn(tree: Tree, window: Window, bins: Bins, settings: Records, row: Floats, label: int, n_reached: int) -> None:
    header, growth_rows = tree.header[0], settings[0]["growth_rows"]
    number, length = header["clock"], len(window.rows)
    position = number % length
    if number >= length:
        count_row(tree, window, number - length, position, as_int64(-1))
    window.labels[position] = label
    for f in range(len(row)):
        window.rows[position, f], window.codes[position, f] = row[f], window.row_codes[f]

    for i in range(n_reached):
        index = tree.reached[i]
        node = tree.nodes[np.uint64(index)]
        if node["first_alternate"] != NONE and node["phase"] >= growth_rows:
            score_alternates(tree.nodes, tree.class_counts, index, row, label)
        if node["threshold"] != node["threshold"]:
            n_reached = _add_lacking_branch(tree, index, row, n_reached)
    count_reached(tree, window, tree.reached, n_reached, position, 1)
    header["clock"] += 1

    for i in range(n_reached - 1, -1, -1):  # Upwards, as a verdict frees the nodes under its host.
        index = tree.reached[np.uint64(i)]
        node = tree.nodes[np.uint64(index)]
        if node["feature"] == NO_FEATURE:
            node["phase"] += 1
            if node["phase"] >= settings[0]["grace_period"]:
                node["phase"] = 0
                if depth_of(tree.nodes, row, tree.reached, i) < MAX_DEPTH:
                    try_split(tree, window, bins, settings, index)
        elif node["first_alternate"] != NONE:
            node["phase"] += 1
            if node["phase"] >= growth_rows + settings[0]["test_rows"]:
                node["phase"] = 0
                judge_alternates(tree, settings, index)
    if header["clock"] % settings[0]["check_period"] == 0:
        check_splits(tree, window, bins, settings)


@kernel
def _add_lacking_branch(tree: Tree, index: int, row: Floats, n_reached: int) -> int:
    """Give a new category its own leaf, and list that as reached."""
    node = tree.nodes[index]
    if node["feature"] == NO_FEATURE or child_for(tree.nodes, index, row) != NONE or not may_grow(tree, 1):
        return n_reached
    node["first_child"] = add_node(tree, int(row[node["feature"]]), as_int64(node["first_child"]))
    tree.reached[n_reached] = node["first_child"]
    return n_reached + 1
