"""The targets of the latest rows of a series, from which lags are filled.

A table of series has a line for each: its count of rows, its latest known target, and then a ring of targets.
In classification, a target is 1 more than its class's code, as the codes of categories are.
"""

import numpy as np

from tideturn.learners.base import Floats, Ints
from tideturn.learners.compiling import entry_kernel

COUNT, LATEST, _RING = range(3)


def new_series(n_lags: int) -> Floats:
    series = np.full(_RING + n_lags, np.nan)
    series[COUNT] = 0
    return series


def resized_series(series: Floats, like: Floats) -> Floats:
    """With a ring as long as the other's, which keeps as many of the targets as fit."""
    result, ring, count = like.copy(), series[_RING:], int(series[COUNT])
    result[:_RING] = series[:_RING]
    kept = np.arange(max(0, count - min(len(ring), len(like) - _RING)), count)
    result[_RING + kept % (len(like) - _RING)] = ring[kept % len(ring)]
    return result


@entry_kernel
def fill_lags(
    table: Floats,
    slots: Ints,
    lags: Ints,
    rows: Floats,
    targets: Floats,
    advance: bool,
    knows_own_target: bool,
    positions: Ints,
    latest: Floats,
) -> None:
    """Row i belongs to the series in line `slots[i]`. `lags` has a (feature, rows back) for each lag."""
    length = table.shape[1] - _RING
    for i in range(len(rows)):
        series, target = table[slots[i]], targets[i]
        count = positions[i] = int(series[COUNT])
        for j in range(len(lags)):
            back = lags[j, 1]
            rows[i, lags[j, 0]] = series[_RING + (count - back) % length] if back else target
        newest = target if target == target else series[LATEST]
        latest[i] = newest if knows_own_target else series[LATEST]
        if advance:
            series[_RING + count % length], series[COUNT], series[LATEST] = target, count + 1, newest


@entry_kernel
def fill_in_targets(table: Floats, slots: Ints, positions: Ints, targets: Floats) -> None:
    """A target that comes late takes its row's place in the ring, if the row is still there."""
    length = table.shape[1] - _RING
    for i in range(len(targets)):
        series = table[slots[i]]
        if targets[i] == targets[i]:
            series[LATEST] = targets[i]
            if 0 < series[COUNT] - positions[i] <= length:
                series[_RING + positions[i] % length] = targets[i]
