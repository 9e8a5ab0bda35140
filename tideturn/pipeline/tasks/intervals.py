"""Prediction intervals for any regressor. docs/intervals.md describes the method.

A small multiplicative model gives each row's *spread*: the absolute error to be expected. The interval's ends are
quantiles of the errors measured in spreads, and the share of rows that really fell outside corrects those quantiles'
levels, as in adaptive conformal prediction.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tideturn.learners.base import Arrays, Change, Floats, Ints, Records, Shape
from tideturn.learners.compiling import entry_kernel, inline_kernel
from tideturn.learners.scaling import new_scales, observe, standardised
from tideturn.pipeline.features.rows import Rows, Use
from tideturn.pipeline.models import Model

PREDICTION, LOWER, UPPER, _SPREAD = range(4)  # The columns of a regression's outputs.
N_OUTPUTS = _SPREAD + 1

_MOST_FEATURES, _N_BINS = 32, 32
_SIZE_VIEW, _PLACE_VIEW, _FIRST_FEATURE_VIEW = range(3)  # The first two are of the prediction itself.
_EFFECT, _VISITS = range(2)
_BINS_PER_DEVIATION = 2.0
_LABELS_PER_SCALING = 4
_LEVEL_RATE, _EFFECT_RATE, _QUANTILE_RATE, _MISS_RATE = 0.004, 0.02, 0.004, 0.002
_LABELS_TO_START = 5
_LOG_LIMIT = 230.0  # Spreads stay within about 1e100 of 1.

_HEADER = np.dtype(
    [
        ("n_errors", "f8"),
        ("level", "f8"),  # The logarithm of the usual spread.
        ("tail", "f8"),  # The share of rows that should fall outside, at each end.
        ("aim", "f8"),  # The share that the quantiles aim at, to bring that about.
        ("below", "f8"),  # The distances to the two ends, in spreads.
        ("above", "f8"),
        ("has_negative", "f8"),
    ]
)


class Spreads(NamedTuple):
    header: Records
    effects: Floats  # [view, bin, _EFFECT or _VISITS]; an effect is on the spread's logarithm.
    scales: Floats  # [statistic, view]


def new_spreads(coverage: float) -> Spreads:
    n_views, header = _FIRST_FEATURE_VIEW + _MOST_FEATURES, np.zeros(1, _HEADER)
    header["tail"] = header["aim"] = (1 - coverage) / 2
    header["below"] = header["above"] = NormalDist().inv_cdf((1 + coverage) / 2) * math.sqrt(math.pi / 2)
    return Spreads(header, np.zeros((n_views, _N_BINS, 2)), new_scales(n_views))


def spreads_state(spreads: Spreads, shape: Shape) -> Arrays:
    n_views = _FIRST_FEATURE_VIEW + len(shape.n_values)
    return {
        "header": spreads.header,
        "effects": spreads.effects[:n_views],
        "scales": spreads.scales[:, :n_views].copy(),
    }


def restore_spreads(spreads: Spreads, arrays: Arrays) -> None:
    """If the coverage has changed, only the quantiles start again."""
    same = arrays["header"]["tail"] == spreads.header["tail"]
    for name in (_HEADER.names or ()) if same else ("n_errors", "level", "has_negative"):
        spreads.header[name] = arrays["header"][name]
    n_views = len(arrays["effects"])
    spreads.effects[:n_views], spreads.scales[:, :n_views] = arrays["effects"], arrays["scales"]


@inline_kernel
def _place(scales: Floats, view: int, value: float) -> int:
    """Bin 0 is for a missing value."""
    place = _N_BINS // 2 + math.floor(_BINS_PER_DEVIATION * standardised(scales, view, value))
    return min(max(place, 1), _N_BINS - 1) if value == value else 0


@inline_kernel
def _find_spread(spreads: Spreads, is_categorical: Ints, row: Floats, prediction: float, bins: Ints) -> float:
    # The exponent and the first bit of the mantissa tell sizes apart by half octaves.
    bins[_SIZE_VIEW] = (int(np.float64(prediction).view(np.int64)) >> 51) % _N_BINS
    bins[_PLACE_VIEW] = _place(spreads.scales, _PLACE_VIEW, prediction)
    for f in range(len(is_categorical)):
        view, value = _FIRST_FEATURE_VIEW + f, row[f]
        bins[view] = (
            int(value) % _N_BINS if is_categorical[f] and value == value else _place(spreads.scales, view, value)
        )
    total = spreads.header[0]["level"]
    for view in range(len(bins)):
        total += spreads.effects[view, bins[view], _EFFECT]
    return math.exp(min(max(total, -_LOG_LIMIT), _LOG_LIMIT))


@inline_kernel
def _learn_spread(spreads: Spreads, bins: Ints, error: float, spread: float) -> None:
    """A step on the likelihood of an exponential error. Far from 1, the ratio's logarithm keeps the step in hand."""
    header, ratio = spreads.header[0], error / spread
    pull = ratio - 1.0
    if ratio > 5.0:
        pull = min(4.0 + math.log(ratio / 5.0), 20.0)
    elif 0.0 < ratio < 1e-3:
        pull = max(math.log(1e3 * ratio) - 1.0, -20.0)
    header["level"] = max(header["level"] + pull * max(1.0 / (2.0 + header["n_errors"]), _LEVEL_RATE), -_LOG_LIMIT)
    for view in range(len(bins)):
        own = spreads.effects[view, bins[view]]
        own[_VISITS] += 1.0
        # The prediction's size says most, so it takes longer steps than a field does.
        share = 0.25 if view == _SIZE_VIEW else 1.0 / (2.0 + len(bins))
        own[_EFFECT] += share * pull * max(1.0 / (2.0 + math.sqrt(own[_VISITS])), _EFFECT_RATE)


@inline_kernel
def _learn_ends(spreads: Spreads, said: Floats, target: float) -> None:
    """The quantiles go by their present values, since a late label's interval may be from long ago."""
    header, score = spreads.header[0], (target - said[PREDICTION]) / said[_SPREAD]
    tail = header["tail"]
    rate = max(0.3 / math.sqrt(header["n_errors"]), _QUANTILE_RATE) / max(10.0 * tail, 0.05)
    header["below"] = min(max(header["below"] * (1.0 + rate * ((-score > header["below"]) - header["aim"])), 1e-3), 1e3)
    header["above"] = min(max(header["above"] * (1.0 + rate * ((score > header["above"]) - header["aim"])), 1e-3), 1e3)
    missed = 0.5 * (target < said[LOWER] or target > said[UPPER])
    header["aim"] = min(max(header["aim"] + _MISS_RATE * (tail - missed), tail / 8), min(2.0 * tail, 0.5))


@entry_kernel
def _run(
    spreads: Spreads,
    is_categorical: Ints,
    bins: Ints,
    rows: Floats,
    targets: Floats,
    predictions: Floats,
    outputs: Floats,
    late: bool,
) -> None:
    header = spreads.header[0]
    for i in range(len(rows)):
        said, target = outputs[i], targets[i]
        is_recalled = late and target == target
        prediction = said[PREDICTION] = said[PREDICTION] if is_recalled else predictions[i, 0]
        spread = _find_spread(spreads, is_categorical, rows[i], prediction, bins)
        if not is_recalled:
            said[_SPREAD] = spread if header["n_errors"] >= _LABELS_TO_START else np.nan
            said[LOWER] = prediction - header["below"] * said[_SPREAD]
            said[UPPER] = prediction + header["above"] * said[_SPREAD]
            if said[LOWER] < 0 <= prediction and not header["has_negative"]:
                said[LOWER] = 0.0
        header["has_negative"] = max(header["has_negative"], 1.0 if target < 0 else 0.0)
        if target != target or prediction != prediction:
            continue
        if said[LOWER] == said[LOWER]:
            _learn_ends(spreads, said, target)
        error = abs(target - prediction)
        if header["n_errors"] < _LABELS_TO_START or header["level"] < 1 - _LOG_LIMIT:
            # The first errors set the level outright, as does the first one after a perfect run.
            level = max(math.log(error + 1e-300), -_LOG_LIMIT)
            is_first = header["n_errors"] == 0 or header["level"] < 1 - _LOG_LIMIT
            header["level"] = level if is_first else 0.5 * (header["level"] + level) if error else header["level"]
        else:
            _learn_spread(spreads, bins, error, spread)
        header["n_errors"] += 1.0
        if header["n_errors"] < 256 or header["n_errors"] % _LABELS_PER_SCALING == 0:
            observe(spreads.scales, _PLACE_VIEW, prediction)
            for f in range(len(is_categorical)):
                if not is_categorical[f]:
                    observe(spreads.scales, _FIRST_FEATURE_VIEW + f, rows[i, f])


class IntervalModel(Model):
    """It adds an interval to the predictions of the model inside. A late label's `outputs` hold what was said."""

    def __init__(self, model: Model, spreads: Spreads) -> None:
        self._model, self._spreads = model, spreads
        self._is_categorical, self._bins = np.zeros(0, np.int64), np.zeros(_FIRST_FEATURE_VIEW, np.int64)

    @property
    def memo_width(self) -> int:
        return self._model.memo_width

    def reshape(self, shape: Shape) -> None:
        self._model.reshape(shape)
        self._is_categorical = np.array(shape.n_values[:_MOST_FEATURES], np.int64)
        self._bins = np.zeros(_FIRST_FEATURE_VIEW + len(self._is_categorical), np.int64)

    def run(self, rows: Rows, outputs: Floats, memos: Floats | None, use: Use) -> None:
        predictions = np.full((len(outputs), 1), np.nan)
        self._model.run(rows, predictions, memos, use)
        views = self._is_categorical, self._bins
        _run(self._spreads, *views, rows.features, rows.targets, predictions, outputs, memos is not None)

    def changes(self) -> list[Change] | None:
        return self._model.changes()


@entry_kernel
def score_intervals(sums: Floats, targets: Floats, outputs: Floats) -> None:
    """sums: the scored rows that had an interval, those whose target was inside, and their widths."""
    for i in range(len(targets)):
        if targets[i] == targets[i] and outputs[i, LOWER] == outputs[i, LOWER]:
            sums[0] += 1.0
            sums[1] += outputs[i, LOWER] <= targets[i] <= outputs[i, UPPER]
            sums[2] += outputs[i, UPPER] - outputs[i, LOWER]
