"""Limits that keep a lone wild value out of statistics that never forget.

A column's trusted range covers a value once a second one, as far out, has come soon after it. So a
spike never widens the range, even as the very first value, while a real change of level or scale
does at its second row. Unlike a limit in standard deviations, the range never shrinks, so the values
of a class that has been absent for long are still taken as they are.

`fences` is a [statistic, column] array from `new_fences`. Padding it with zeros adds columns.
"""

import math

import numpy as np

from tideturn.learners.base import Floats
from tideturn.learners.compiling import entry_kernel, inline_kernel

_FLOOR, _CEILING, _LOW, _HIGH, _PENDING_LOW, _PENDING_HIGH, _COUNT, _LAST, _CHANGES = range(9)
_FEWEST_VALUES = 4.0  # With fewer, the trusted range is at most a point.
_MARGIN = 4.0  # In widths of the trusted range.
_YOUTH = 32.0  # The range of fewer values than this says little, so the margin is wider.
# An unconfirmed extreme is dropped after at most this many changes of value. Repeats do not count,
# so that a rare flag is confirmed however long it takes to come again.
_PATIENCE = 64.0


def new_fences(n_columns: int = 0) -> Floats:
    return np.zeros((_CHANGES + 1, n_columns))


def fences_around(values: Floats) -> Floats:
    """Those that these [row, column] values would have left."""
    fences = new_fences(values.shape[1])
    _widen_by_rows(fences, np.array(values, order="C"))
    return fences


@entry_kernel
def _widen_by_rows(fences: Floats, values: Floats) -> None:
    for i in range(len(values)):
        for column in range(values.shape[1]):
            widen(fences, column, values[i, column])


@inline_kernel
def floor_of(fences: Floats, column: int) -> float:
    return float(fences[_FLOOR, column]) if fences[_COUNT, column] >= _FEWEST_VALUES else -math.inf


@inline_kernel
def ceiling_of(fences: Floats, column: int) -> float:
    return float(fences[_CEILING, column]) if fences[_COUNT, column] >= _FEWEST_VALUES else math.inf


@inline_kernel
def fenced(fences: Floats, column: int, value: float) -> float:
    """The value, or the limit that it is beyond. It must not be NaN."""
    return min(max(value, floor_of(fences, column)), ceiling_of(fences, column))


@inline_kernel
def widen(fences: Floats, column: int, value: float) -> None:
    """Take in a value that is being learned. NaN is skipped."""
    if value != value:
        return
    own = fences[:, column]
    if own[_COUNT] == 0:
        own[_PENDING_LOW] = own[_PENDING_HIGH] = value
    else:
        low, high = max(value, own[_PENDING_LOW]), min(value, own[_PENDING_HIGH])
        own[_LOW] = min(own[_LOW], low) if own[_COUNT] > 1 else low
        own[_HIGH] = max(own[_HIGH], high) if own[_COUNT] > 1 else high
        own[_CHANGES] += value != own[_LAST]
        if own[_CHANGES] >= _PATIENCE:
            own[_CHANGES], own[_PENDING_LOW], own[_PENDING_HIGH] = 0.0, value, value
        own[_PENDING_LOW], own[_PENDING_HIGH] = min(own[_PENDING_LOW], value), max(own[_PENDING_HIGH], value)
    own[_COUNT], own[_LAST] = own[_COUNT] + 1.0, value
    youth = _YOUTH / own[_COUNT]
    margin = (_MARGIN + youth * youth * youth) * (own[_HIGH] - own[_LOW])
    own[_FLOOR], own[_CEILING] = own[_LOW] - margin, own[_HIGH] + margin
