"""Limits that keep a lone wild value out of a leaf's statistics, which never forget.

A feature's trusted range covers a value once a second one, as far out, has come soon after it. So a
spike never widens the range, even as the very first value, while a real change of level or scale
does at its second row. A running scale would not serve: it follows a long run of one class, and
would then take the other classes' values for wild.

`fences` is a [statistic, feature] array from `new_fences`. Padding it with zeros adds features.
"""

import math

import numpy as np

from tideturn.learners.base import Floats
from tideturn.learners.compiling import inline_kernel, kernel

_FLOOR, _CEILING, _LOW, _HIGH, _COUNT, _LAST, _LAST_LABEL, _NARROW_BLOCKS = range(8)
# Of the present block: its extremes, its changes of value and their total size, and its changes of label.
_BLOCK_LOW, _BLOCK_HIGH, _STEPS, _TRAVEL, _SWITCHES = range(8, 13)

_FEWEST_VALUES = 4.0  # With fewer, the trusted range is at most a point.
_MARGIN = 4.0  # In widths of the trusted range.
_YOUTH = 32.0  # The range of fewer values than this says little, so the margin is wider.
# A block is this many changes of value. Repeats do not count, so that a rare flag is confirmed whenever it comes again.
_BLOCK_STEPS = 64.0
_NARROWING, _BLOCKS_TO_NARROW = 30.0, 3.0
_ROUGHNESS, _FEWEST_SWITCHES = 8.0, 4.0


def new_fences() -> Floats:
    return np.zeros((_SWITCHES + 1, 0))


def fences_around(lows: Floats, highs: Floats) -> Floats:
    """Fences that trust these ranges, one for each feature. A feature without values has its low over its high."""
    fences = np.zeros((_SWITCHES + 1, len(lows)))
    for feature in np.flatnonzero(lows <= highs).tolist():
        own = fences[:, feature]
        own[[_LOW, _BLOCK_LOW, _LAST]], own[[_HIGH, _BLOCK_HIGH]], own[_COUNT] = lows[feature], highs[feature], _YOUTH
        widen(fences, feature, lows[feature], 0)
    return fences


@inline_kernel
def limits(fences: Floats, feature: int) -> tuple[float, float]:
    """Values beyond these are wild."""
    stands = fences[_COUNT, feature] >= _FEWEST_VALUES
    return fences[_FLOOR, feature] if stands else -math.inf, fences[_CEILING, feature] if stands else math.inf


@inline_kernel
def widen(fences: Floats, feature: int, value: float, label: int) -> None:
    """Take in a value that is being learned. NaN is skipped."""
    if value != value:
        return
    own = fences[:, feature]
    if own[_COUNT] == 0:
        own[_BLOCK_LOW] = own[_BLOCK_HIGH] = own[_LAST] = value
    low, high = max(value, own[_BLOCK_LOW]), min(value, own[_BLOCK_HIGH])
    own[_LOW] = min(own[_LOW], low) if own[_COUNT] > 1 else low
    own[_HIGH] = max(own[_HIGH], high) if own[_COUNT] > 1 else high
    own[_BLOCK_LOW], own[_BLOCK_HIGH] = min(own[_BLOCK_LOW], value), max(own[_BLOCK_HIGH], value)
    own[_STEPS] += value != own[_LAST]
    own[_TRAVEL] += abs(value - own[_LAST])
    own[_SWITCHES] += label != own[_LAST_LABEL]
    own[_COUNT], own[_LAST], own[_LAST_LABEL] = own[_COUNT] + 1.0, value, label
    if own[_STEPS] >= _BLOCK_STEPS:
        _end_block(own)
    youth = _YOUTH / own[_COUNT]
    margin = (_MARGIN + youth * youth * youth) * (own[_HIGH] - own[_LOW])
    own[_FLOOR], own[_CEILING] = own[_LOW] - margin, own[_HIGH] + margin


@kernel
def _end_block(own: Floats) -> None:
    """Narrow the trusted range if the feature has a new, smaller unit, or a burst of wild values is over."""
    width = own[_BLOCK_HIGH] - own[_BLOCK_LOW]
    # A counter is also narrow within a block, but does not go to and fro. One class alone may be narrow too.
    is_mixed = own[_TRAVEL] > _ROUGHNESS * width and own[_SWITCHES] >= _FEWEST_SWITCHES
    is_narrow = is_mixed and _NARROWING * width < own[_HIGH] - own[_LOW]
    own[_NARROW_BLOCKS] = own[_NARROW_BLOCKS] + 1.0 if is_narrow else 0.0
    if own[_NARROW_BLOCKS] >= _BLOCKS_TO_NARROW:
        own[_LOW], own[_HIGH], own[_NARROW_BLOCKS] = own[_BLOCK_LOW], own[_BLOCK_HIGH], 0.0
    own[_BLOCK_LOW] = own[_BLOCK_HIGH] = own[_LAST]
    own[_STEPS] = own[_TRAVEL] = own[_SWITCHES] = 0.0
