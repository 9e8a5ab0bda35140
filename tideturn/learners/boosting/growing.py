"""Growing one tree from histograms of a sample of the window's rows and columns.

The tree that it replaces is first taken out of the rows' totals. With more than two classes, a tree's splits are
chosen to tell a random half of the classes from the rest, and its leaves then have a value for every class.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.base import Floats, Ints
from tideturn.learners.boosting.links import softmax
from tideturn.learners.boosting.trees import DEPTH, GRAIN, N_LEAVES, Trees
from tideturn.learners.boosting.window import MAX_BINS, N_ROWS, OFFSETS, TRUTH, WEIGHT, Bytes, Singles, Window
from tideturn.learners.compiling import entry_kernel, inner_kernel
from tideturn.learners.hashing import mixed

_MOST_ROWS, _MOST_COLUMNS = 6144, 20
_SLOPE, _CURVATURE = range(2)
_TOTAL_RATE = 6.0  # Of all trees together.
_L2, _L2_OF_TARGETS = 5.0, 20.0
_LONGEST_STEP = 4.0
_HUBER = 1.0  # In typical errors.
_NO_SPLIT = MAX_BINS - 1
_SHARE_BY_MERIT = 0.5
_MERIT_FADE = 0.7
_LEAST_TO_SPLIT = 0.2  # A node's curvature, against the penalty.
_IS_LEAF = 128
# The place of a node's histogram is its path from the root, read backwards. A left child so has its parent's place.
_PLACES: NDArray[np.int64] = np.array([int(f"0{node:b}"[:1:-1] or "0", 2) for node in range(N_LEAVES)])


class Workshop(NamedTuple):
    merits: Floats  # [column]: the gain that it has lately offered. This alone is state.
    rows: Ints  # [sample]
    columns: Ints  # The chosen ones.
    bins: Bytes  # [sample, chosen column]
    pulls: Singles  # [sample, _SLOPE or _CURVATURE], for the splits.
    chances: Singles  # [sample, class or 1]
    nodes: Bytes  # [sample]
    histograms: Singles  # [node of one level, chosen column, bin, _SLOPE or _CURVATURE]
    is_summed: Bytes  # [node]: whether its histogram comes from its rows, and not from its sibling's.
    split_columns: Ints  # [node], among the chosen.
    split_bins: Bytes  # [node]
    sums: Floats  # [leaf, class or 1, _SLOPE or _CURVATURE]
    scores: Floats  # [2, class or 1]
    offers: Floats  # [chosen column]


def new_workshop(merits: Floats, width: int) -> Workshop:
    return Workshop(
        merits,
        np.zeros(_MOST_ROWS, np.int64),
        np.zeros(_MOST_COLUMNS, np.int64),
        np.empty((_MOST_ROWS, _MOST_COLUMNS), np.uint8),
        np.empty((_MOST_ROWS, 2), np.float32),
        np.empty((_MOST_ROWS, width), np.float32),
        np.zeros(_MOST_ROWS, np.uint8),
        np.empty((N_LEAVES // 2, _MOST_COLUMNS, MAX_BINS + 8, 2), np.float32),
        np.zeros(2 * N_LEAVES, np.uint8),
        np.zeros(N_LEAVES, np.int64),
        np.zeros(N_LEAVES, np.uint8),
        np.empty((N_LEAVES, width, 2)),
        np.empty((2, width)),
        np.zeros(_MOST_COLUMNS),
    )


@inner_kernel
def _add_tree(trees: Trees, tree: int, n_rows: int, sign: float) -> None:
    leaves, values = trees.leaves[tree], trees.values[tree]
    for c in range(values.shape[1]):
        for row in range(n_rows):
            trees.totals[row, c] += np.float32(sign) * values[leaves[row], c]


@inner_kernel
def _choose_columns(work: Workshop, window: Window, seed: int) -> int:
    """By lot, in which a column's chance grows with its merit. Returns how many."""
    n_chosen, n_live, mean = 0, 0, 1e-30
    for column in range(len(work.merits)):
        n_live, mean = n_live + (window.n_bins[column] > 0), mean + work.merits[column] * (window.n_bins[column] > 0)
    for column in range(len(work.merits)):
        if window.n_bins[column]:
            odds = 1.0 - _SHARE_BY_MERIT + _SHARE_BY_MERIT * work.merits[column] * n_live / mean
            ticket, place = odds / (1 + (mixed(seed, ~column) & 0xFFFFFF)), min(n_chosen, _MOST_COLUMNS - 1)
            if n_chosen == _MOST_COLUMNS and ticket <= work.offers[place]:
                continue
            while place and work.offers[place - 1] < ticket:
                work.offers[place], work.columns[place] = work.offers[place - 1], work.columns[place - 1]
                place -= 1
            work.offers[place], work.columns[place], n_chosen = ticket, column, min(n_chosen + 1, _MOST_COLUMNS)
    return n_chosen


@inner_kernel
def _choose_rows(work: Workshop, window: Window, trees: Trees, is_regression: bool, seed: int) -> int:
    """Draw the sample and find its slopes. Returns its size."""
    n_rows, scores, signs = window.counts[N_ROWS], work.scores[0], work.scores[1]
    n_drawn = min(n_rows - n_rows // 4, _MOST_ROWS)
    for c in range(len(signs)):
        signs[c] = (c + (mixed(seed, c >> 1) & 1)) % 2  # Of each two classes, one is on each side.
    step = n_rows / n_drawn
    for i in range(n_drawn):
        row = work.rows[i] = int((i + (mixed(seed, i) & 0xFFFF) / 0x10000) * step)
        notes, work.nodes[i] = window.notes[row], 1
        if is_regression:
            error = notes[TRUTH] - trees.totals[row, 0]
            slope, curvature = min(max(error, -_HUBER), _HUBER), 1.0
            work.chances[i, 0] = error
        else:
            for c in range(len(scores)):
                scores[c] = notes[OFFSETS + c] + trees.totals[row, c]
            softmax(scores, scores)
            chance = 0.0
            for c in range(len(scores)):
                work.chances[i, c], chance = scores[c], chance + signs[c] * scores[c]
            slope, curvature = signs[int(notes[TRUTH])] - chance, chance * (1.0 - chance) + 1e-9
        work.pulls[i, _SLOPE], work.pulls[i, _CURVATURE] = notes[WEIGHT] * slope, notes[WEIGHT] * curvature
    return int(n_drawn)


@inner_kernel
def _fill_histograms(work: Workshop, n_bins: Ints, n_drawn: int, n_chosen: int, first: int) -> None:
    """For the level whose nodes start at `first`. Only the smaller of two siblings is summed from its rows."""
    histograms, half = work.histograms, first // 2
    for place in range(half, first):
        for j in range(n_chosen):
            histograms[place, j, : n_bins[work.columns[j]]] = 0.0
    for i in range(n_drawn):
        if work.is_summed[work.nodes[i]]:
            own = histograms[np.uint64(half + _PLACES[work.nodes[i] >> 1])]
            slope, curvature, bins = work.pulls[i, _SLOPE], work.pulls[i, _CURVATURE], work.bins[i]
            for j in range(n_chosen):
                own[j, bins[j], _SLOPE] += slope
                own[j, bins[j], _CURVATURE] += curvature
    for parent in range(half, first if half else 0):
        left, right, left_is_summed = _PLACES[parent], half + _PLACES[parent], work.is_summed[2 * parent]
        for j in range(n_chosen):
            whole, part = histograms[left, j].reshape(-1), histograms[right, j].reshape(-1)
            for k in range(2 * n_bins[work.columns[j]]):
                summed, rest = part[k], whole[k] - part[k]
                whole[k], part[k] = summed if left_is_summed else rest, rest if left_is_summed else summed


@inner_kernel
def _best_split(histogram: Singles, n_bins: int, slope: float, curvature: float, l2: float) -> tuple[float, int, bool]:
    """The sum of the two sides' merits, the last bin of the left side, and whether that side is the smaller."""
    best, best_bin, is_smaller, left_slope, left_curvature = 0.0, _NO_SPLIT, False, 0.0, 0.0
    for k in range(n_bins - 1):
        left_slope, left_curvature = left_slope + histogram[k, _SLOPE], left_curvature + histogram[k, _CURVATURE]
        left, right = left_curvature + l2, curvature - left_curvature + l2
        merit = left_slope * left_slope * right + (slope - left_slope) * (slope - left_slope) * left
        if merit > best * (left * right):
            best, best_bin, is_smaller = merit / (left * right), k, left < right
    return best, best_bin, is_smaller


@inner_kernel
def _split_node(work: Workshop, n_bins: Ints, n_chosen: int, node: int, l2: float) -> None:
    histograms, slope, curvature = work.histograms[_PLACES[node]], 0.0, 0.0
    for k in range(n_bins[work.columns[0]]):
        slope, curvature = slope + histograms[0, k, _SLOPE], curvature + histograms[0, k, _CURVATURE]
    work.split_columns[node], work.split_bins[node], left_is_smaller = 0, _NO_SPLIT, False
    unsplit, top = slope * slope / (curvature + l2), 1e-6
    for j in range(n_chosen if curvature > _LEAST_TO_SPLIT * l2 else 0):
        merit, last_bin, is_smaller = _best_split(histograms[j], n_bins[work.columns[j]], slope, curvature, l2)
        if merit - unsplit > top:
            top, left_is_smaller = merit - unsplit, is_smaller
            work.split_columns[node], work.split_bins[node] = j, last_bin
    work.offers[work.split_columns[node]] += top
    work.is_summed[2 * node], work.is_summed[2 * node + 1] = left_is_smaller, not left_is_smaller


@inner_kernel
def _set_leaves(
    work: Workshop, window: Window, n_drawn: int, is_regression: bool, l2: float, rate: float, values: Singles
) -> None:
    """A Newton step. Each of two classes takes half of it, since only their difference counts."""
    sums, width = work.sums, values.shape[1]
    sums.fill(0.0)
    for i in range(n_drawn):
        own, notes = sums[work.nodes[i] - N_LEAVES], window.notes[work.rows[i]]
        if is_regression:
            own[0, _SLOPE] += work.pulls[i, _SLOPE]
            own[0, _CURVATURE] += notes[WEIGHT] * _HUBER / max(abs(work.chances[i, 0]), _HUBER)
            continue
        own[int(notes[TRUTH]), _SLOPE] += notes[WEIGHT]
        for c in range(width):
            weighted = notes[WEIGHT] * work.chances[i, c]
            own[c, _SLOPE] -= weighted
            own[c, _CURVATURE] += weighted * (1.0 - work.chances[i, c])
    rate *= 1.0 if is_regression else 1.0 - 1.0 / max(width, 2)
    for leaf in range(N_LEAVES):
        for c in range(width):
            step = sums[leaf, c, _SLOPE] / (sums[leaf, c, _CURVATURE] + l2)
            values[leaf, c] = np.rint(rate * min(max(step, -_LONGEST_STEP), _LONGEST_STEP) / GRAIN) * GRAIN


@inner_kernel
def _sort_window(work: Workshop, window: Window, leaves: Bytes) -> None:
    """Find each row's leaf. Trying every node on every row is quicker than a walk, since it vectorises."""
    n_rows = window.counts[N_ROWS]
    for start in range(0, n_rows, 4096):
        nodes = leaves[start : min(start + 4096, n_rows)]
        nodes.fill(1)
        for node in range(1, N_LEAVES):
            bins = window.bins[work.columns[work.split_columns[node]], start:]
            here, last = np.uint8(node), work.split_bins[node]
            left = np.uint8(2 * node if 2 * node < N_LEAVES else 2 * node - N_LEAVES + _IS_LEAF)
            for row in range(len(nodes)):
                moved = np.uint8(left + np.uint8(bins[row] > last))
                nodes[row] = moved if nodes[row] == here else nodes[row]
        for row in range(len(nodes)):
            nodes[row] &= _IS_LEAF - 1


@entry_kernel
def regrow(work: Workshop, window: Window, trees: Trees, tree: int, is_regression: bool, seed: int) -> None:
    n_rows, n_chosen = window.counts[N_ROWS], _choose_columns(work, window, seed)
    if not n_chosen:
        return
    _add_tree(trees, tree, n_rows, -1.0)
    n_drawn, l2 = _choose_rows(work, window, trees, is_regression, seed), _L2_OF_TARGETS if is_regression else _L2
    for j in range(n_chosen):
        bins, work.offers[j] = window.bins[work.columns[j]], 0.0
        for i in range(n_drawn):
            work.bins[i, j] = bins[np.uint64(work.rows[i])]
    work.is_summed[1] = True
    for level in range(DEPTH):
        _fill_histograms(work, window.n_bins, n_drawn, n_chosen, 1 << level)
        for node in range(1 << level, 2 << level):
            _split_node(work, window.n_bins, n_chosen, node, l2)
            column, last = work.columns[work.split_columns[node]], work.split_bins[node]
            trees.columns[tree, node] = column
            trees.thresholds[tree, node] = np.inf if last == _NO_SPLIT else window.edges[column, last]
        for i in range(n_drawn):
            node = work.nodes[i]
            work.nodes[i] = node + node + (work.bins[i, np.uint64(work.split_columns[node])] > work.split_bins[node])
    for j in range(n_chosen):
        merit = work.merits[work.columns[j]]
        work.merits[work.columns[j]] = _MERIT_FADE * merit + (1.0 - _MERIT_FADE) * work.offers[j] + 1e-30
    _set_leaves(work, window, n_drawn, is_regression, l2, min(_TOTAL_RATE / len(trees.values), 0.5), trees.values[tree])
    _sort_window(work, window, trees.leaves[tree])
    _add_tree(trees, tree, n_rows, 1.0)
