"""Choosing a leaf's split by information gain and the Hoeffding bound."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.arithmetic import n_log_n
from tideturn.learners.base import Floats
from tideturn.learners.compiling import inline_kernel, kernel, vector_kernel
from tideturn.learners.trees.leaves import HIGH, LOW, MEAN, N_THRESHOLDS, SQUARES, WEIGHT, Leaves, value_range

NO_FEATURE = -1

_MIN_BRANCH_SHARE = 0.01
# With over 100 equally common values no branch reaches that share, so this weight counts too.
_AMPLE_BRANCH_WEIGHT = 30.0
_STRAY_SHARE = 0.01  # Of the commonest class. A class with only one row, and less than this, is a stray.
_LN2 = math.log(2.0)

# Interpolating this table is right to 1e-5, and much faster than erfc.
_MAX_Z, _STEPS_PER_Z = 6, 64
_NORMAL_CDF = np.array(
    [0.5 * math.erfc((_MAX_Z - step / _STEPS_PER_Z) / math.sqrt(2)) for step in range(2 * _MAX_Z * _STEPS_PER_Z + 2)]
)
_NORMAL_SLOPE = np.diff(_NORMAL_CDF)


@kernel
def hoeffding_bound(n_classes: int, delta: float, weight: float) -> float:
    return math.log2(max(n_classes, 2)) * math.sqrt(-math.log(delta) / (2.0 * weight))


@inline_kernel
def classes_that_count(counts: NDArray[Any]) -> int:
    """How many classes set the range of a gain. Many stray labels add little to it, and must not hold up splits."""
    most, n_classes = 0.0, 0
    for count in counts:
        most = max(most, count)
    for count in counts:
        n_classes += count > min(1.0, _STRAY_SHARE * most)
    return n_classes


@kernel
def weighted_entropy(counts: Floats) -> tuple[float, float]:
    """The counts' total, and that total times their entropy in bits."""
    total = terms = 0.0
    for c in range(len(counts)):
        total += counts[c]
        terms += n_log_n(counts[c])
    return total, n_log_n(total) - terms


@inline_kernel
def weight_below(stats: Floats, f: int, threshold: float) -> float:
    """How much of one class lies at or under a threshold, taking it to be normal within its range."""
    weight = stats[WEIGHT, f]
    z = (threshold - stats[MEAN, f]) * math.sqrt(max(weight - 1.0, 0.0) / (stats[SQUARES, f] + 1e-250))
    position = (min(max(z, -_MAX_Z), _MAX_Z) + _MAX_Z) * _STEPS_PER_Z
    step = np.uint32(position)
    share = _NORMAL_CDF[step] + (position - step) * _NORMAL_SLOPE[step]
    share = 0.0 if threshold < stats[LOW, f] else share
    return float(weight if threshold >= stats[HIGH, f] else weight * share)


@kernel
def _numeric_gain(stats: Floats, f: int, scratch: Floats) -> tuple[float, float]:
    """The best threshold's gain times the weight that has this feature, and the threshold."""
    low, high = value_range(stats, f)
    best_gain = best_threshold = weight = undivided = 0.0
    if low >= high:
        return best_gain, best_threshold
    below, left, gains = scratch[0], scratch[1], scratch[2]
    left.fill(0.0)
    gains.fill(0.0)
    spacing = (high - low) / (N_THRESHOLDS + 1)
    for c in range(len(stats)):
        class_weight = stats[c, WEIGHT, f]
        weight += class_weight
        undivided += n_log_n(class_weight)
        if class_weight > 0:
            for step in range(N_THRESHOLDS):
                below[step] = weight_below(stats[c], f, low + (step + 1) * spacing)
            _add_sides(below, class_weight, 1.0, gains)
            for step in range(N_THRESHOLDS):
                left[step] += below[step]
    _add_sides(left, weight, -1.0, gains)
    before = n_log_n(weight) - undivided
    for step in range(N_THRESHOLDS):
        gain = before + gains[step]
        if gain > best_gain and min(left[step], weight - left[step]) > _MIN_BRANCH_SHARE * weight:
            best_gain, best_threshold = gain, low + (step + 1) * spacing
    return best_gain, best_threshold


@vector_kernel
def _add_sides(left: Floats, weight: float, sign: float, gains: Floats) -> None:
    for step in range(len(left)):
        gains[step] += sign * (n_log_n(left[step]) + n_log_n(weight - left[step]))


@kernel
def categorical_gain(counts: Floats, totals: Floats) -> float:
    """The gain of a branch per value, times the weight that has this feature. counts: [value, class].

    What a feature with that many values would gain by chance is taken off (the Miller-Madow
    correction), or an id would look like the best split of all.
    """
    weight, gain = weighted_entropy(totals)
    n_branches = n_large = n_classes = 0
    for code in range(len(counts)):
        branch_weight, branch_entropy = weighted_entropy(counts[code])
        gain -= branch_entropy
        n_branches += branch_weight > 0
        n_large += branch_weight > min(_MIN_BRANCH_SHARE * weight, _AMPLE_BRANCH_WEIGHT)
    for c in range(len(totals)):
        n_classes += totals[c] > 0
    by_chance = (n_branches - 1) * (n_classes - 1) / (2.0 * _LN2)
    return gain - by_chance if n_large >= 2 else 0.0


@kernel
def best_split(leaves: Leaves, slot: int, weight: float) -> tuple[int, float, float]:
    """The best split's position among its kind of features, its threshold, and its lead in bits.

    The threshold is NaN for a categorical feature. With nothing to gain, the position is `NO_FEATURE`.
    """
    best, best_threshold = NO_FEATURE, 0.0
    best_gain = second_gain = 1e-7 * weight  # Not splitting is a candidate, and wins over rounding error.
    n_numeric = len(leaves.numeric_features)
    for candidate in range(n_numeric + len(leaves.categorical_features)):
        if candidate < n_numeric:
            f = candidate
            gain, threshold = _numeric_gain(leaves.numeric[slot], f, leaves.thresholds)
        else:
            f = candidate - n_numeric
            counts = leaves.categorical[slot, leaves.value_rows[f] : leaves.value_rows[f + 1]]
            gain, threshold = categorical_gain(counts[:-1], counts[-1]), np.nan
        if gain > best_gain:
            best, best_threshold, best_gain, second_gain = f, threshold, gain, best_gain
        else:
            second_gain = max(second_gain, gain)
    return best, best_threshold, (best_gain - second_gain) / weight
