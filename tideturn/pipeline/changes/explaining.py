"""Saying which fields lie behind a change."""

import math

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.base import Floats, Ints
from tideturn.learners.compiling import entry_kernel, kernel
from tideturn.pipeline.changes.memory import FEATURES, MISS, NUMBER, TRUTH

_Bins = NDArray[np.uint8]
_CLEAR_PATTERN, _JOINT_WEIGHT = 3.0, 0.03
_MOVED_INPUT_SCORE = 5.0
_QUARTILE_ROWS = 400
_CODE_BUCKETS = _CLASS_BUCKETS = 32
_NAMED_SCORE, _NAMED_SHARE, _MOST_NAMED = 5.0, 0.05, 10


def inputs_moved(rows: Floats, began: int, categorical: Ints) -> bool:
    """Whether any field's own distribution differs before and after row `began`."""
    if not len(categorical):
        return True
    scores = _difference(_bins(rows, categorical), np.zeros(len(rows), np.int64), _n_earlier(rows, began), categorical)
    return bool(scores.max() > _MOVED_INPUT_SCORE + 1.5 * math.log(len(categorical)))


def moved_features(rows: Floats, began: int, categorical: Ints, regression: bool) -> Ints:
    """The fields whose distribution given the label differs most before and after row `began`, in that order.

    New mistakes gather where the concept moved, so the change in their pattern counts too.
    """
    if (unscored := np.isnan(rows[:, MISS])).any():
        rows = rows[~unscored]
    if len(rows) < 2 or not len(categorical):
        return np.zeros(0, np.int64)
    n_earlier, bins, misses = _n_earlier(rows, began), _bins(rows, categorical), [rows[:, MISS].copy()]
    if regression:
        labels = np.searchsorted(np.quantile(rows[:, TRUTH], [1 / 3, 2 / 3]), rows[:, TRUTH])
        misses = [each.argsort().argsort() / len(rows) for each in (misses[0], np.abs(misses[0]))]
    else:
        labels = rows[:, TRUTH].astype(np.int64) & (_CLASS_BUCKETS - 1)
    # The fields that the old concept used move with any change, so those that locate the mistakes count for more.
    joint, located = _difference(bins, labels, n_earlier, categorical), np.full(len(categorical), -np.inf)
    for each in misses:
        _raise_to_pattern(bins, each, n_earlier, np.empty((2, 2, 1 + _CODE_BUCKETS)), located)
    located += 3 * np.maximum(located - _CLEAR_PATTERN, 0) - 1
    if not regression and misses[0].any():
        located = np.maximum(located, _difference(bins, np.where(misses[0], labels, -1), n_earlier, categorical))
    scores = np.minimum(joint, _CLEAR_PATTERN) + _JOINT_WEIGHT * joint + 1.5 * np.maximum(located, 0)
    order = np.argsort(-scores, kind="stable")[:_MOST_NAMED]
    named = np.maximum(scores, joint)[order] > _NAMED_SCORE + _NAMED_SHARE * scores.max()
    named[0] = True
    return np.asarray(order[named])


def _n_earlier(rows: Floats, began: int) -> int:
    return int(rows[:, NUMBER].searchsorted(max(began, rows[len(rows) // 8, NUMBER]), "right"))


def _bins(rows: Floats, categorical: Ints) -> _Bins:
    """[feature, row]: quartiles, or buckets of codes. Bin 0 is for missing values."""
    sample = rows[:: 1 + len(rows) // _QUARTILE_ROWS, FEATURES:].T.copy()
    sample.sort(axis=1)
    bins = np.empty((len(categorical), len(rows)), np.uint8)
    _fill_bins(rows, sample, np.ascontiguousarray(categorical), bins)
    return bins


@entry_kernel
def _fill_bins(rows: Floats, sample: Floats, categorical: Ints, bins: _Bins) -> None:
    for f in range(len(categorical)):
        n_known = 0
        for value in sample[f]:
            n_known += value == value
        low, middle, high = sample[f, n_known // 4], sample[f, n_known // 2], sample[f, 3 * n_known // 4]
        for i in range(len(rows)):
            value = rows[i, FEATURES + f]
            quartile = np.int64(value > low) + np.int64(value > middle) + np.int64(value > high)
            bins[f, i] = 0 if value != value else 1 + (int(value) % _CODE_BUCKETS if categorical[f] else quartile)


@kernel
def _standardised(chi_squared: float, freedom: int) -> float:
    return (chi_squared - freedom) / math.sqrt(2 * max(freedom, 1))


def _difference(bins: _Bins, groups: Ints, n_earlier: int, categorical: Ints) -> Floats:
    """Per feature, Pearson's statistic for bin against period and, if ordered, the trend's, over all groups.

    A row of group -1 is left out.
    """
    scores, table = np.empty(len(categorical)), np.empty((2 + int(groups.max()), 2, 1 + _CODE_BUCKETS))
    _fill_differences(bins, groups, n_earlier, np.ascontiguousarray(categorical), table, scores)
    return scores


@entry_kernel
def _fill_differences(bins: _Bins, groups: Ints, n_earlier: int, categorical: Ints, table: Floats, out: Floats) -> None:
    for f in range(len(out)):
        table.fill(0.0)
        for i in range(len(groups)):
            table[np.uint64(groups[i] + 1), np.uint64(i >= n_earlier), bins[f, i]] += 1
        chi_squared, freedom, trends, n_trends = 0.0, 0, 0.0, 0
        n_bins = 1 + (_CODE_BUCKETS if categorical[f] else 4)
        for group in range(1, len(table)):
            n_rows = n_later = ranks = 0.0
            for b in range(n_bins):
                both = table[group, 0, b] + table[group, 1, b]
                n_rows, n_later, ranks = n_rows + both, n_later + table[group, 1, b], ranks + b * both
            if n_later == 0 or n_later == n_rows:
                continue
            share, spread, slope = n_later / n_rows, 0.0, 0.0
            for b in range(n_bins):
                both, rank = table[group, 0, b] + table[group, 1, b], b - ranks / n_rows
                if both > 0:
                    variance = both * share * (1 - share)
                    chi_squared, freedom = (
                        chi_squared + (table[group, 1, b] - both * share) ** 2 / variance,
                        freedom + 1,
                    )
                    spread, slope = spread + variance * rank * rank, slope + table[group, 1, b] * rank
            freedom -= 1
            if spread > 1e-9:
                trends, n_trends = trends + slope * slope / spread, n_trends + 1
        out[f] = max(
            _standardised(chi_squared, freedom), -np.inf if categorical[f] else _standardised(trends, n_trends)
        )


@kernel
def _variance(values: Floats) -> float:
    total = squares = 0.0
    for value in values:
        total, squares = total + value, squares + value * value
    return max(squares / len(values) - (total / len(values)) ** 2, 1e-3) if len(values) else 1.0


@entry_kernel
def _raise_to_pattern(bins: _Bins, misses: Floats, n_earlier: int, table: Floats, out: Floats) -> None:
    """Per feature, how unevenly over its bins the mean of `misses` has changed. `table` has counts, then sums."""
    earlier_variance, later_variance = _variance(misses[:n_earlier]), _variance(misses[n_earlier:])
    for f in range(len(out)):
        table.fill(0.0)
        for i in range(len(misses)):
            table[0, np.uint64(i >= n_earlier), bins[f, i]] += 1
            table[1, np.uint64(i >= n_earlier), bins[f, i]] += misses[i]
        weights, total, squares, n_bins = 0.0, 0.0, 0.0, 0
        for b in range(table.shape[2]):
            if table[0, 1, b] > 0:
                n_before, n_after = max(table[0, 0, b], 1.0), table[0, 1, b]
                gap = table[1, 1, b] / n_after - table[1, 0, b] / n_before
                weight = 1 / (earlier_variance / n_before + later_variance / n_after)
                weights, total, squares, n_bins = (
                    weights + weight,
                    total + weight * gap,
                    squares + weight * gap**2,
                    n_bins + 1,
                )
        out[f] = max(out[f], _standardised(squares - total * total / max(weights, 1e-9), n_bins - 1))
