"""The usual range of each number, for a model that has no room for `scaling`, which takes four times as much.

`ranges` is a [number, statistic] array that starts as zeros. The rules are those of `scaling`, but simpler: the mean
step between values stands in for the standard deviation, and a run is only counted, not measured.
"""

import math

from tideturn.learners.base import Floats
from tideturn.learners.compiling import inline_kernel

# REACH is the greatest distance from the mean that has been believed. _RUN counts far values up and small steps down.
MEAN, REACH, COUNT, _LAST, _STEP, _RUN, _RESTARTS = range(7)
N_STATISTICS = _RESTARTS + 1

DEVIATIONS_PER_REACH = 3.0  # Roughly.
_YOUNG = 10.0  # In values.
_MEMORY = 500.0  # In values.
_REACH_KEPT, _RESTARTS_KEPT = 1.0 - 1e-4, 1.0 - 2e-4  # Per value.
_FAR_REACHES, _WILD_STEPS = 4.0, 40.0
_YOUNG_REACHES = 200.0  # A few values may lie close together by chance.
_SMALL_STEP = 0.05  # Of the mean step.
_FAR_TO_RESTART, _SMALL_TO_RESTART = 8.0, 12.0
_MOST_RESTARTS = 8.0


@inline_kernel
def _far_limit(stats: Floats) -> float:
    reaches = _YOUNG_REACHES / stats[COUNT] if stats[COUNT] < _YOUNG else _FAR_REACHES
    return float(reaches * stats[REACH]) if stats[REACH] > 0 else math.inf


@inline_kernel
def is_out_of_range(stats: Floats, value: float) -> bool:
    return bool(abs(value - stats[MEAN]) > max(_far_limit(stats), _WILD_STEPS * stats[_STEP]))


@inline_kernel
def within_range(stats: Floats, value: float, n_rows: float) -> float:
    """The value to predict from: the mean for a missing one, and the edge of the range for a wild one."""
    if value != value:
        return float(stats[MEAN])
    # The slope of a field that has only just appeared rests on too few rows to be extended.
    if is_out_of_range(stats, value) or (stats[COUNT] < _YOUNG and 2 * stats[COUNT] < n_rows):
        return float(min(max(value, stats[MEAN] - stats[REACH]), stats[MEAN] + stats[REACH]))
    return value


@inline_kernel
def note_value(stats: Floats, value: float) -> bool:
    """Count a value that is not missing. True if the range starts from it: it is the first, or it ends a long run."""
    gap, step = value - stats[MEAN], abs(value - stats[_LAST])
    is_far = abs(gap) > _far_limit(stats)
    if is_far:
        stats[_RUN] = max(stats[_RUN], 0.0) + 1.0
    elif step > 0:  # The zeros of a sparse field neither end a run nor add to it.
        stats[_RUN] = min(stats[_RUN], 0.0) - 1.0 if step < _SMALL_STEP * stats[_STEP] else 0.0
    # A field that keeps switching between two states is better served by one range that covers both.
    patience = 1.0 + math.floor(stats[_RESTARTS] + 0.5) ** 2
    has_moved = not -_SMALL_TO_RESTART * patience < stats[_RUN] < _FAR_TO_RESTART * patience
    if has_moved or stats[COUNT] == 0:
        restarts = min(stats[_RESTARTS] + 1.0, _MOST_RESTARTS) if has_moved else 0.0
        stats.fill(0.0)
        stats[MEAN], stats[_LAST], stats[COUNT], stats[_RESTARTS] = value, value, 1.0, restarts
        return True
    if not is_out_of_range(stats, value):
        stats[COUNT] += 1.0
        share = 1.0 / min(stats[COUNT], _MEMORY)
        stats[MEAN] += share * gap
        stats[_LAST] = value
        if step > 0:  # A stuck field is left alone, or its range would fade to nothing.
            stats[_STEP] += share * (step - stats[_STEP])
            # A run of far values must stay far, in order to be noticed.
            stats[REACH] = max(stats[REACH] * _REACH_KEPT, abs(gap) if stats[_RUN] <= 1 else 0.0)
    if stats[_RESTARTS] > 0.25:
        stats[_RESTARTS] *= _RESTARTS_KEPT
    return False
