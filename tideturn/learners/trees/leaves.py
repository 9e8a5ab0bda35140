"""The statistics that a Hoeffding tree keeps at a leaf, and naive Bayes over them.

Statistics live in numbered slots, so that a memory cap can move them from leaf to leaf.
"""

from bisect import bisect_right
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from tideturn.learners.arithmetic import argmax, exp_of_negative, log_of_positive
from tideturn.learners.base import Floats, Ints, Shape, resized
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel, vector_kernel
from tideturn.learners.trees.fences import limits, new_fences, widen

# Rows of `Leaves.numeric`. The last two are derived from the others now and then, which keeps
# logarithms out of the per-row work.
WEIGHT, MEAN, SQUARES, LOW, HIGH, PRECISION, LOG_PRECISION = range(7)
_N_STATISTICS = 7
# Rows of `Leaves.classes`.
SEEN, REFRESH_AT = range(2)
# Rows of `Leaves.row`.
VALUE, PRESENT = range(2)

_MIN_VARIANCE = 1e-100

N_THRESHOLDS = 10


class Leaves(NamedTuple):
    numeric: Floats  # [slot, class, statistic, numeric feature]
    pooled: Floats  # [slot, numeric feature]: the variance over all classes, or 0 if constant.
    categorical: Floats  # [slot, value row, class]. A feature has a row per code, then one of totals.
    classes: Floats  # [slot, 2, class]
    fences: Floats  # [statistic, numeric feature], for all slots.
    numeric_features: Ints
    categorical_features: Ints
    value_rows: Ints  # [categorical feature + 1]: where each feature's value rows start.
    row: Floats  # Scratch, [2, numeric feature]: the current row, with 0 for a missing value.
    scores: Floats  # Scratch, [class].
    thresholds: Floats  # Scratch for choosing a split.
    # A class's variance starts from the leaf's pooled one, at this weight. Unlike a fixed floor,
    # this does not depend on the feature's unit.
    pooled_weight: float = 0.1


SLOT_ARRAYS = ("numeric", "pooled", "categorical", "classes")


def new_leaves() -> Leaves:
    return Leaves(
        numeric=np.zeros((0, 0, _N_STATISTICS, 0)),
        pooled=np.zeros((0, 0)),
        categorical=np.zeros((0, 0, 0)),
        classes=np.zeros((0, 2, 0)),
        fences=new_fences(),
        numeric_features=np.zeros(0, np.int64),
        categorical_features=np.zeros(0, np.int64),
        value_rows=np.zeros(1, np.int64),
        row=np.zeros((2, 0)),
        scores=np.zeros(0),
        thresholds=np.zeros((3, N_THRESHOLDS + 2)),  # Padded to whole vectors.
    )


def slot_bytes(shape: Shape) -> int:
    n_numeric = shape.n_values.count(0)
    n_value_rows = sum(shape.n_values) + len(shape.n_values) - n_numeric
    return 8 * (n_numeric + shape.n_classes * (_N_STATISTICS * n_numeric + n_value_rows + 2))


def affordable(shape: Shape, max_bytes: float) -> Shape:
    """The shape without its newest features, as far as one slot's statistics would not fit with them."""

    def first(n_features: int) -> Shape:
        return shape._replace(n_values=shape.n_values[:n_features])

    if slot_bytes(shape) <= max_bytes:
        return shape
    return first(bisect_right(range(1, len(shape.n_values)), max_bytes, key=lambda n: slot_bytes(first(n))))


def resized_leaves(old: Leaves, shape: Shape, n_slots: int) -> Leaves:
    """The same statistics in arrays for `n_slots` and this shape. Features beyond the shape's are ignored."""
    numeric = [f for f, bound in enumerate(shape.n_values) if not bound]
    categorical = [f for f, bound in enumerate(shape.n_values) if bound]
    value_rows = [0, *accumulate(shape.n_values[f] + 1 for f in categorical)]
    counts = np.zeros((n_slots, value_rows[-1], shape.n_classes))
    for f, (first, end) in enumerate(pairwise(old.value_rows[: len(value_rows)].tolist())):
        block = old.categorical[:n_slots, first:end]
        kept = counts[: len(block), value_rows[f] : value_rows[f + 1], : block.shape[2]]
        kept[:, : end - first - 1], kept[:, -1] = block[:, :-1], block[:, -1]
    return Leaves(
        numeric=resized(old.numeric, n_slots, shape.n_classes, _N_STATISTICS, len(numeric)),
        pooled=resized(old.pooled, n_slots, len(numeric)),
        categorical=counts,
        classes=resized(old.classes, n_slots, 2, shape.n_classes),
        fences=resized(old.fences, len(old.fences), len(numeric)),
        numeric_features=np.array(numeric, np.int64),
        categorical_features=np.array(categorical, np.int64),
        value_rows=np.array(value_rows, np.int64),
        row=np.zeros((2, len(numeric))),
        scores=np.zeros(shape.n_classes),
        thresholds=old.thresholds,
        pooled_weight=old.pooled_weight,
    )


@entry_kernel
def refresh_slots(leaves: Leaves, n_slots: int) -> None:
    for slot in range(n_slots):
        refresh_slot(leaves, slot)


@kernel
def clear_slot(leaves: Leaves, slot: int) -> None:
    leaves.numeric[slot].fill(0.0)
    leaves.pooled[slot].fill(0.0)
    leaves.categorical[slot].fill(0.0)
    leaves.classes[slot].fill(0.0)


@inline_kernel
def load_row(leaves: Leaves, row: Floats) -> None:
    """Gather the numeric features, for `naive_bayes` and `add_row`."""
    for f in range(len(leaves.numeric_features)):
        value = row[np.uint64(leaves.numeric_features[f])]
        present = value == value
        floor, ceiling = limits(leaves.fences, f)
        leaves.row[VALUE, f] = min(max(value, floor), ceiling) if present else 0.0
        leaves.row[PRESENT, f] = 1.0 if present else 0.0


@inline_kernel
def widen_fences(leaves: Leaves, row: Floats, label: int) -> None:
    """Once for each labelled row, after it has been learned."""
    for f in range(len(leaves.numeric_features)):
        widen(leaves.fences, f, row[np.uint64(leaves.numeric_features[f])], label)


@kernel
def drop_spoiled(leaves: Leaves, slot: int) -> bool:
    """Clear a feature's statistics if they hold values that are now far outside its fences. True if any did."""
    stats, dropped = leaves.numeric[slot], False
    for f in range(stats.shape[2]):
        low, high = value_range(stats, f)
        floor, ceiling = limits(leaves.fences, f)
        if low < floor - (ceiling - floor) or high > ceiling + (ceiling - floor):
            stats[:, :, f].fill(0.0)
            leaves.pooled[slot, f], dropped = 0.0, True
    return dropped


@vector_kernel
def _log_density(stats: Floats, row: Floats) -> float:
    total = 0.0
    for f in range(stats.shape[1]):
        gap = row[VALUE, f] - stats[MEAN, f]
        total += row[PRESENT, f] * (stats[LOG_PRECISION, f] - gap * gap * stats[PRECISION, f])
    return 0.5 * total


@inline_kernel
def naive_bayes(leaves: Leaves, slot: int, row: Floats, priors: Floats, out: Floats) -> int:
    """Fill `out` with unnormalised posteriors and return the likeliest class."""
    n_classes = len(priors)
    scores = leaves.scores
    for c in range(n_classes):
        out[c] = priors[c]
        scores[c] = _log_density(leaves.numeric[slot, c], leaves.row) if priors[c] > 0 else -np.inf
    counts = leaves.categorical[slot]
    for f in range(len(leaves.categorical_features)):
        code = row[leaves.categorical_features[f]]
        if code == code:
            first, totals = leaves.value_rows[f], leaves.value_rows[f + 1] - 1
            _weigh_category(counts[first + int(code)], counts[totals], out)
        if f % 16 == 15:  # Move the product into the logarithms before it can underflow.
            for c in range(n_classes):
                scores[c] += log_of_positive(out[c])
                out[c] = 1.0
    top = -np.inf
    for c in range(n_classes):
        top = max(top, scores[c])
    for c in range(n_classes):
        out[c] *= exp_of_negative(scores[c] - top)
    return argmax(out)


@inline_kernel
def _weigh_category(counts: Floats, totals: Floats, out: Floats) -> None:
    # Smoothing towards the value's overall share needs no count of the possible values, which
    # is unknown on a stream. A value that this leaf has never seen is no evidence.
    seen = everything = 0.0
    for c in range(len(out)):
        seen += counts[c]
        everything += totals[c]
    if seen > 0:
        share = seen / everything
        for c in range(len(out)):
            out[c] *= (counts[c] + share) / (totals[c] + 1.0)


@vector_kernel
def _add_numeric(stats: Floats, row: Floats, weight: float) -> None:
    for f in range(stats.shape[1]):
        value, added, before = row[VALUE, f], weight * row[PRESENT, f], stats[WEIGHT, f]
        # No branch on a missing value: a forest hides features at random, so it could never be predicted.
        gap, share = value - stats[MEAN, f], added / max(before + added, 1e-300)
        stats[WEIGHT, f] = before + added
        stats[MEAN, f] += gap * share
        stats[SQUARES, f] += gap * gap * share * before
        low, high, is_present = stats[LOW, f], stats[HIGH, f], added > 0
        stats[LOW, f] = value if is_present & ((before == 0) | (value < low)) else low
        stats[HIGH, f] = value if is_present & ((before == 0) | (value > high)) else high


@inline_kernel
def add_row(leaves: Leaves, slot: int, row: Floats, label: int, weight: float) -> None:
    _add_numeric(leaves.numeric[slot, label], leaves.row, weight)
    for f in range(len(leaves.categorical_features)):
        code = row[leaves.categorical_features[f]]
        if code == code:
            leaves.categorical[slot, leaves.value_rows[f] + int(code), label] += weight
            leaves.categorical[slot, leaves.value_rows[f + 1] - 1, label] += weight
    classes = leaves.classes[slot]
    classes[SEEN, label] += weight
    if classes[SEEN, label] >= classes[REFRESH_AT, label]:
        classes[REFRESH_AT, label] = classes[SEEN, label] * 1.0625
        _refresh_class(leaves.numeric[slot, label], leaves.pooled[slot], leaves.pooled_weight)


@kernel
def _refresh_class(stats: Floats, pooled: Floats, pooled_weight: float) -> None:
    for f in range(len(pooled)):
        if pooled[f] > 0:
            freedom = max(stats[WEIGHT, f] - 1.0, 0.0) + pooled_weight
            stats[PRECISION, f] = freedom / (stats[SQUARES, f] + pooled_weight * pooled[f])
            stats[LOG_PRECISION, f] = log_of_positive(stats[PRECISION, f])


@kernel
def refresh_slot(leaves: Leaves, slot: int) -> None:
    """Renew the pooled variances, which also stand in for classes that lack a feature."""
    stats = leaves.numeric[slot]
    n_classes = len(stats)
    for f in range(stats.shape[2]):
        weight = mean = squares = 0.0
        for c in range(n_classes):
            added = stats[c, WEIGHT, f]
            if added > 0:
                gap = stats[c, MEAN, f] - mean
                squares += stats[c, SQUARES, f] + gap * gap * weight * added / (weight + added)
                weight += added
                mean += gap * added / weight
        low, high = value_range(stats, f)
        leaves.pooled[slot, f] = max(squares / weight, _MIN_VARIANCE) if low < high else 0.0
        for c in range(n_classes):
            if stats[c, WEIGHT, f] == 0:
                stats[c, MEAN, f] = mean
    for c in range(n_classes):
        _refresh_class(stats[c], leaves.pooled[slot], leaves.pooled_weight)


@kernel
def value_range(stats: Floats, f: int) -> tuple[float, float]:
    """The least and greatest value of a numeric feature in one slot's statistics."""
    low, high = np.inf, -np.inf
    for c in range(len(stats)):
        if stats[c, WEIGHT, f] > 0:
            low, high = min(low, stats[c, LOW, f]), max(high, stats[c, HIGH, f])
    return low, high
