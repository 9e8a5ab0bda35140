"""Changing a number's scale: logarithms, and z-scores and ranges by the values so far."""

import math
from collections.abc import Sequence

import numpy as np

from tideturn.learners.base import Floats, Ints, Records
from tideturn.learners.compiling import entry_kernel, inline_kernel
from tideturn.learners.scaling import (
    CLIP,
    COUNT,
    MEAN,
    REACH,
    VALUES_TO_TRUST,
    deviation,
    is_far,
    learning_limit,
    new_scales,
    observe,
    tamed,
)

_LOG, _ZSCORE, _RANGE = range(3)
KINDS = {"log": _LOG, "zscore": _ZSCORE, "range": _RANGE}
_LAST_REVIEW = 2 * VALUES_TO_TRUST  # Until this many values, one that was counted may yet turn out to be wild.
SCALING = np.dtype(
    [("feature", "i8"), ("kind", "i8"), ("n", "f8"), ("mean", "f8"), ("squares", "f8"), ("low", "f8"), ("high", "f8")]
)


@inline_kernel
def _screen(scalings: Records, scales: Floats, s: int, value: float) -> None:
    """Start a field's moments again from its robust scale, if that has moved or shows an early value to be wild."""
    field, restarted = scalings[s], observe(scales, s, value)
    count, mean, spread = scales[COUNT, s], scales[MEAN, s], deviation(scales, s)
    limit = 2 * CLIP * spread if count == _LAST_REVIEW and spread > 0 else learning_limit(scales, s)
    if restarted or (count <= _LAST_REVIEW and max(field["high"] - mean, mean - field["low"]) > limit):
        reach = min(scales[REACH, s], CLIP * spread)
        field["n"], field["mean"], field["squares"] = count, mean, count * spread**2
        field["low"], field["high"] = mean - reach, mean + reach


@entry_kernel
def scale_rows(all_scalings: Records, all_scales: Floats, slots: Ints, rows: Floats, learning: bool) -> None:
    """A value is scaled as if it had already been counted, whether or not it then is. An outlier never is.

    Row i goes by line `slots[i]` of the first two arrays.
    """
    for i in range(len(rows)):
        scalings, scales = all_scalings[slots[i]], all_scales[slots[i]]
        for s in range(len(scalings)):
            field = scalings[s]
            raw = rows[i, field["feature"]]
            if raw != raw:
                continue
            if field["kind"] == _LOG:
                rows[i, field["feature"]] = math.copysign(math.log1p(abs(raw)), raw)
                continue
            is_outlier = is_far(scales, s, raw)
            value = tamed(scales, s, raw) if is_outlier and scales[REACH, s] > 0 else raw
            n, gap = field["n"] + 1, value - field["mean"]
            mean, squares = field["mean"] + gap / n, field["squares"] + gap * gap * (n - 1) / n
            low, high = (min(field["low"], value), max(field["high"], value)) if n > 1 else (value, value)
            if field["kind"] == _ZSCORE:
                rows[i, field["feature"]] = (value - mean) / math.sqrt(squares / n) if squares > 0 else 0.0
            else:
                rows[i, field["feature"]] = (value - low) / (high - low) if high > low else 0.0
            if learning and not is_outlier:
                field["n"], field["mean"], field["squares"], field["low"], field["high"] = n, mean, squares, low, high
            if learning:
                _screen(scalings, scales, s, raw)


def new_scalings(rules: Sequence[tuple[int, str]]) -> tuple[Records, Floats]:
    """For each (feature, rule), its moments and its robust scale."""
    return np.array([(feature, KINDS[rule], 0, 0, 0, 0, 0) for feature, rule in rules], SCALING), new_scales(len(rules))
