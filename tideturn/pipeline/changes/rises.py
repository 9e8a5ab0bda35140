"""Saying when a rise in error began, and how abrupt it was."""

import math
from typing import NamedTuple

import numpy as np

from tideturn.learners.base import Floats
from tideturn.pipeline.changes.watching import COUNT, HISTORY_STEP, LOSS

_TYPICAL_DELAY = 1000  # Rises that show sooner are presumed abrupt, and later ones gradual.
_SURELY_ABRUPT = 128  # No drift raises the error enough to be sure of in so few rows.
_STEP_ADVANTAGE = 0.5  # A step can fit more of the noise than a ramp can.
_ONSET_DOUBT, _BUMP_BASELINE = 16, 256  # In entries of the history, like the lengths.
_BUMP_LENGTHS = np.array([3, 8, 16, 32, 64, 1024])
_FEWEST_SPANS, _RUN_SPAN = 12, 4
_SWING_QUANTILE, _NORMAL_SWING = 0.8, 1.28  # The second is that quantile of the size of a standard normal.
_RESTLESS, _SWINGS = 1.4, 4.0
_WILD = 10.0  # Times the usual loss.
_FALLEN_SCORE = -1.5


class Rise(NamedTuple):
    rows_ago: int
    before: float
    after: float
    score: float  # In standard deviations.
    gradual: bool


def fit_rise(history: Floats, delay: int, baseline: int) -> Rise:
    """Fit a step and a ramp to the history, newest entry first, of a rise that is about `delay` rows old."""
    guess = max(1, delay // HISTORY_STEP)
    history = history[: guess + max(3, min(baseline // HISTORY_STEP, max(4 * guess, 256)))]
    losses, counts = history[:, LOSS], history[:, COUNT]
    if len(history) < 2 or not losses.any():
        return Rise(delay, 0.0, 0.0, 0.0, False)
    # One wild residual in the baseline must not hide the rise.
    if len(older := losses[guess:]) and (usual := _quantile(older, 0.9)) > 0:
        losses = np.concatenate([losses[:guess], np.minimum(older, _WILD * usual)])
    n_rows, mean = counts.sum(), losses.sum() / counts.sum()
    surplus = losses / mean - counts
    # Differences between neighbours measure the noise without the rise itself.
    variance = max(np.square(np.diff(surplus)).sum() / (2 * n_rows), 1e-9)
    late, late_surplus = counts.cumsum()[:-1], surplus.cumsum()[:-1]
    steps = late_surplus / np.sqrt(variance * np.maximum(late * (1 - late / n_rows), 1e-9))
    # A ramp that is k entries long gives them the weights k, k - 1, ... 1: a sum of steps.
    weights = late.cumsum()
    squares = 2 * weights.cumsum() - weights
    ramps = late_surplus.cumsum() / np.sqrt(variance * np.maximum(squares - weights**2 / n_rows, 1e-9))
    earliest = min(guess // 4, len(steps) - 1)
    step = earliest + int(steps[earliest : 4 * guess + 1].argmax())
    log_odds = (ramps.max() ** 2 - steps[step] ** 2) / 2 + _STEP_ADVANTAGE
    gradual = late[step] > _SURELY_ABRUPT and log_odds + math.log(max(late[step], 1) / _TYPICAL_DELAY) > 0
    before = losses[step + 1 :].sum() / max(n_rows - late[step], 1)
    after = losses[: step + 1].sum() / max(late[step], 1)
    onset = max(step, int(ramps.argmax())) if gradual else step
    return Rise((onset + 1) * HISTORY_STEP, float(before), float(after), float(steps[step]), bool(gradual))


def is_usual_swing(history: Floats, rise: Rise, regression: bool) -> bool:
    """Whether errors come in runs, and have often moved nearly as far between spans of this length."""
    length = max(1, rise.rows_ago // HISTORY_STEP)
    past = history[length:]
    if len(past) < _FEWEST_SPANS * _RUN_SPAN:
        return False
    # Runs are looked for in short spans, which are many, and which a learning curve hardly affects.
    swing, mean, n_rows = _swing(past, _RUN_SPAN)
    if swing <= _RESTLESS * _NORMAL_SWING * math.sqrt(2 * _row_variance(mean, regression) / max(n_rows, 1)):
        return False
    return rise.after - rise.before < _SWINGS * _swing(past, min(length, len(past) // _FEWEST_SPANS))[0]


def _swing(history: Floats, length: int) -> tuple[float, float, float]:
    """How far the error often moves between neighbouring spans; a span's usual error; and its rows."""
    totals = history.cumsum(axis=0)
    spans = totals[length:] - totals[:-length]
    means = spans[:, LOSS] / np.maximum(spans[:, COUNT], 1)
    swing = _quantile(np.abs(means[length:] - means[:-length]), _SWING_QUANTILE)
    return float(swing), _quantile(means, 0.5), float(spans[:, COUNT].mean())


def _row_variance(mean: float, regression: bool) -> float:
    """Of a loss with this mean. Residuals are taken to be normal."""
    return (math.pi / 2 - 1) * mean**2 if regression else mean * (1 - mean)


def fit_bump(history: Floats, delay: int, regression: bool) -> Rise:
    """The clearest passing rise that began about `delay` rows ago. Its score is 0 if the error has fallen since."""
    guess = delay // HISTORY_STEP
    oldest = min(guess + _ONSET_DOUBT + guess // 4, len(history) - 2 * _ONSET_DOUBT)
    baseline = history[oldest : oldest + _BUMP_BASELINE].sum(axis=0)
    before = baseline[LOSS] / max(baseline[COUNT], 1)
    variance = _row_variance(before, regression)
    if oldest < _ONSET_DOUBT or variance <= 0:
        return Rise(delay, 0.0, 0.0, 0.0, False)
    totals = np.vstack([[0, 0], history[:oldest].cumsum(axis=0)])
    starts = np.arange(min(max(guess // 2 - _ONSET_DOUBT // 2, 1), oldest), oldest + 1)
    spans = totals[starts] - totals[np.maximum(starts - _BUMP_LENGTHS[:, None], 0)]
    counts = np.maximum(spans[..., COUNT], 1)
    afters = spans[..., LOSS] / counts
    scores = (afters - before) / np.sqrt(variance * (1 / counts + 1 / baseline[COUNT]))
    length, start = np.unravel_index(scores.argmax(), scores.shape)
    score = float(scores[length, start]) if scores[-1, start] > _FALLEN_SCORE else 0.0
    return Rise(int(starts[start]) * HISTORY_STEP, float(before), float(afters[length, start]), score, False)


def _quantile(values: Floats, share: float) -> float:
    """The nearest value: `np.quantile` has more overhead than a small fit has work."""
    rank = round(share * (len(values) - 1))
    return float(np.partition(values, rank)[rank])
