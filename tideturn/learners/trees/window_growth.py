"""How CVFDT's tree changes: leaves split, and alternates are started, tested, promoted and dropped."""

from tideturn.learners.arithmetic import argmax
from tideturn.learners.base import Floats, Records
from tideturn.learners.binning import Bins, bin_of
from tideturn.learners.compiling import inline_kernel, kernel
from tideturn.learners.trees.hoeffding import NONE
from tideturn.learners.trees.splits import NO_FEATURE, classes_that_count, hoeffding_bound
from tideturn.learners.trees.window_counts import Window, feature_gain
from tideturn.learners.trees.window_nodes import (
    Counts,
    Tree,
    add_node,
    as_int64,
    count_descendants,
    deepest_informed,
    release,
)

_MAX_ALTERNATES = 5
_GROWTH_SHARE = 0.75  # Of the nodes. The rest are kept for starting alternates, so that a full tree still adapts.


@inline_kernel
def may_grow(tree: Tree, n_added: int) -> bool:
    return bool(tree.header[0]["n_nodes"] + n_added <= _GROWTH_SHARE * tree.max_nodes)


@kernel
def _best_split(tree: Tree, window: Window, bins: Bins, index: int) -> tuple[int, float, float, float]:
    """The best feature, its threshold, its gain and the second feature's gain, in bits."""
    rows = tree.nodes[index]["rows"]
    best, best_threshold = NO_FEATURE, 0.0
    best_gain = second_gain = 1e-7 * rows  # Not splitting is a candidate, and wins over rounding error.
    if tree.class_counts[index, argmax(tree.class_counts[index])] < rows:
        for f in range(len(bins.features)):
            gain, threshold = feature_gain(tree, window, bins, index, f, as_int64(NONE))
            if gain > best_gain:
                best, best_threshold, best_gain, second_gain = f, threshold, gain, best_gain
            else:
                second_gain = max(second_gain, gain)
    return best, best_threshold, best_gain / rows, second_gain / rows


@kernel
def _bound(tree: Tree, index: int, delta: float) -> float:
    n_classes = classes_that_count(tree.class_counts[index])
    return hoeffding_bound(n_classes, delta, float(tree.nodes[index]["rows"]))


@kernel
def _weigh_branches(tree: Tree, window: Window, bins: Bins, index: int, f: int, threshold: float) -> int:
    """Put the rows that each branch would get in column 0 of `window.table`. Returns how many get any."""
    weights, n_branches = window.table[:, 0], 0
    for branch in range(len(weights)):
        weights[branch] = 0.0
    for code in range(window.first_cells[f + 1] - window.first_cells[f] - 1):
        branch = code if threshold != threshold else int(bins.edges[f, code] > threshold)
        rows = sum(tree.counts[index, window.first_cells[f] + code])
        n_branches += rows > 0 and weights[branch] == 0
        weights[branch] += rows
    return n_branches


@kernel
def _install(tree: Tree, window: Window, index: int, f: int, threshold: float) -> None:
    """Give a node the branches that were last weighed."""
    node, most = tree.nodes[index], 0.0
    node["feature"], node["threshold"] = f, threshold
    for branch in range(len(window.table) - 1, -1, -1):
        if window.table[branch, 0] > 0:
            node["first_child"] = add_node(tree, branch, as_int64(node["first_child"]))
            if window.table[branch, 0] >= most:
                node["heaviest_child"], most = node["first_child"], window.table[branch, 0]


@kernel
def try_split(tree: Tree, window: Window, bins: Bins, settings: Records, index: int) -> None:
    f, threshold, gain, second_gain = _best_split(tree, window, bins, index)
    bound = _bound(tree, index, settings[0]["delta"])
    if f == NO_FEATURE or (gain - second_gain <= bound and bound >= settings[0]["tau"]):
        return
    if may_grow(tree, _weigh_branches(tree, window, bins, index, f, threshold)):
        _install(tree, window, index, f, threshold)


@kernel
def check_splits(tree: Tree, window: Window, bins: Bins, settings: Records) -> None:
    """Doubt every split, the root's included."""
    for index in range(tree.header[0]["n_slots"]):
        node = tree.nodes[index]
        if node["feature"] == NO_FEATURE or node["is_alternate"]:
            continue
        if node["rows"] > 0:
            _check_split(tree, window, bins, settings, index)
        else:  # The window has moved on, and nothing under here knows anything.
            release(tree, as_int64(node["first_child"]))
            release(tree, as_int64(node["first_alternate"]))
            node["feature"], node["phase"] = NO_FEATURE, 0
            node["first_child"] = node["heaviest_child"] = node["first_alternate"] = NONE


@kernel
def _check_split(tree: Tree, window: Window, bins: Bins, settings: Records, index: int) -> None:
    node, tau = tree.nodes[index], settings[0]["tau"]
    f, threshold, gain, _ = _best_split(tree, window, bins, index)
    if f == NO_FEATURE:
        return
    installed = as_int64(node["feature"])
    edge = bin_of(bins, installed, node["threshold"])
    lead = gain - feature_gain(tree, window, bins, index, installed, edge)[0] / node["rows"]
    bound = _bound(tree, index, settings[0]["delta"])
    if not (lead > bound or (bound < tau and lead >= tau / 2)):
        return
    alternate, n_alternates = node["first_alternate"], 0
    while alternate != NONE:
        if tree.nodes[alternate]["feature"] == f:
            return
        alternate, n_alternates = tree.nodes[alternate]["sibling"], n_alternates + 1
    n_added = 1 + _weigh_branches(tree, window, bins, index, f, threshold)
    if n_alternates < _MAX_ALTERNATES and tree.header[0]["n_nodes"] + n_added <= tree.max_nodes:
        added = add_node(tree, as_int64(NONE), as_int64(node["first_alternate"]))
        node["first_alternate"], tree.nodes[added]["is_alternate"] = added, True
        _install(tree, window, added, f, threshold)
        tree.header[0]["started"] += 1


@inline_kernel
def score_alternates(nodes: Records, class_counts: Counts, host: int, row: Floats, label: int) -> None:
    """Test a node and its alternates, by their leaves' majorities, on a row that they have yet to learn."""
    host_error = argmax(class_counts[deepest_informed(nodes, host, host, row)]) != label
    index = as_int64(nodes[host]["first_alternate"])
    while index != NONE:
        alternate = nodes[index]
        error = argmax(class_counts[deepest_informed(nodes, host, index, row)]) != label
        alternate["tested"] += 1
        alternate["extra_errors"] += int(error) - int(host_error)
        index = as_int64(alternate["sibling"])


@kernel
def judge_alternates(tree: Tree, settings: Records, host: int) -> None:
    """End a test: promote the best alternate if it beat its host, and drop those that are falling behind."""
    node, test_rows = tree.nodes[host], settings[0]["test_rows"]
    # An outdated split can be patched further down until it makes no extra error, so size settles a tie.
    best, to_beat = NONE, (0, count_descendants(tree, host))
    index = as_int64(node["first_alternate"])
    while index != NONE:
        alternate = tree.nodes[index]
        result = (as_int64(alternate["extra_errors"]), count_descendants(tree, index))
        if alternate["tested"] == test_rows and result < to_beat:
            best, to_beat = index, result
        index = as_int64(alternate["sibling"])
    index, node["first_alternate"] = as_int64(node["first_alternate"]), NONE
    while index != NONE:
        alternate = tree.nodes[index]
        following, gap = as_int64(alternate["sibling"]), alternate["extra_errors"] / test_rows
        judged = alternate["tested"] == test_rows  # One that was started during the test waits for the next.
        alternate["sibling"], alternate["tested"], alternate["extra_errors"] = NONE, 0, 0
        if index == best:
            node["feature"], node["threshold"] = alternate["feature"], alternate["threshold"]
            node["heaviest_child"] = alternate["heaviest_child"]
            node["first_child"], alternate["first_child"] = alternate["first_child"], node["first_child"]
            release(tree, index)
            tree.header[0]["promoted"] += 1
        elif judged and gap > alternate["least_gap"] + settings[0]["margin"]:
            release(tree, index)
            tree.header[0]["dropped"] += 1
        else:
            if judged:
                alternate["least_gap"] = min(alternate["least_gap"], gap)
            alternate["sibling"], node["first_alternate"] = node["first_alternate"], index
        index = following
