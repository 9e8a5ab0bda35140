"""Features that depend on earlier rows, or change a number's scale: logarithms, running scaling and lags."""

import math

import numpy as np

from tideturn.learners.base import Arrays, Floats, Ints, Records
from tideturn.learners.compiling import inline_kernel, row_kernel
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
from tideturn.pipeline.features.schema import Rows, Schema
from tideturn.pipeline.spec import Spec

_LOG, _ZSCORE, _RANGE = range(3)
_KINDS = {"log": _LOG, "zscore": _ZSCORE, "range": _RANGE}
_LAST_REVIEW = 2 * VALUES_TO_TRUST  # Until this many values, one that was counted may yet turn out to be wild.
_SCALING = np.dtype(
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


@row_kernel()
def _scale(scalings: Records, scales: Floats, rows: Floats, learning: bool) -> None:
    """A value is scaled as if it had already been counted, whether or not it then is. An outlier never is."""
    for i in range(len(rows)):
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


@row_kernel()
def _fill_lags(history: Floats, clock: Ints, lags: Ints, rows: Floats, targets: Floats, learning: bool) -> None:
    """`lags` has a (feature, rows back) for each; 0 rows back is the row's own target."""
    for i in range(len(rows)):
        for j in range(len(lags)):
            back = lags[j, 1]
            rows[i, lags[j, 0]] = history[(clock[0] - back) % len(history)] if back else targets[i]
        if learning:
            history[clock[0] % len(history)] = targets[i]
            clock[0] += 1


class Transforms:
    """Its fields are all declared, so they have their places in a schema from the start."""

    def __init__(self, spec: Spec, schema: Schema) -> None:
        rules = [
            (name, rule) for name, rule in sorted(spec.features.items()) if isinstance(rule, str) and rule in _KINDS
        ]
        self._scalings = np.array(
            [(schema.features.index(name), _KINDS[rule], 0, 0, 0, 0, 0) for name, rule in rules], _SCALING
        )
        self._scales = new_scales(len(rules))
        lags = [(schema.features.index(name), lag - spec.horizon) for name, lag in spec.lag_fields.items()]
        self._lags = np.array(lags, np.int64).reshape(-1, 2)
        self._history = np.full(self._lags[:, 1].max(initial=1), np.nan)
        self._clock = np.zeros(1, np.int64)
        self.active = bool(rules or lags)

    def apply(self, rows: Rows, learning: bool) -> None:
        """In place."""
        _scale(self._scalings, self._scales, rows.features, learning)
        _fill_lags(self._history, self._clock, self._lags, rows.features, rows.targets, learning)

    def state(self) -> Arrays:
        return {"scalings": self._scalings, "scales": self._scales, "history": self._history, "clock": self._clock}

    def restore(self, arrays: Arrays) -> None:
        self._scalings, self._history, self._clock = arrays["scalings"], arrays["history"], arrays["clock"]
        self._scales = arrays["scales"]
