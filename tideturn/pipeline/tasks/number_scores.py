"""Prequential scores of a regressor, beside those of the mean and the last value."""

import math
from typing import Any

import numpy as np

from tideturn.learners.base import Floats, Records
from tideturn.learners.compiling import entry_kernel, inline_kernel
from tideturn.learners.scaling import COUNT, MEAN, REACH, VARIANCE, observe, present

RECENT_ROWS = 1000
PREDICTORS = ("model", "mean", "last_value")
_MODEL, _MEAN, _LAST_VALUE = range(3)
# An error of this many times the targets' size has a square that leaves a float sum four digits for the usual ones.
_LARGEST_ERROR = 1e6
TALLY = np.dtype(
    [
        ("labelled", "i8"),
        ("scored", "i8"),  # Labelled rows that had a prediction.
        ("capped", "i8"),  # Scored rows at which the model's error counted for less than it was.
        ("averaged", "i8"),  # Targets in the mean.
        ("mean", "f8"),
        ("squares", "f8"),
        ("absolute_errors", "f8", (3,)),
        ("squared_errors", "f8", (3,)),
        ("recent", "f8", (RECENT_ROWS, 4)),  # A ring of the three errors and the target.
    ]
)


@inline_kernel
def error_cap(target_scales: Floats) -> float:
    """The most that one error counts for."""
    scales = target_scales[present(target_scales, 0) :]
    size = max(abs(scales[MEAN, 0]), scales[REACH, 0])
    return float(_LARGEST_ERROR * (size if size > 0 else 1.0))


@inline_kernel
def _average(tallies: Records, target_scales: Floats, target: float, cap: float) -> None:
    tally, scales = tallies[0], target_scales[present(target_scales, 0) :]
    gap = target - tally["mean"]
    if abs(target - scales[MEAN, 0]) > cap:
        # It is kept out of the mean. R² needs it in the variance, as it is in the errors.
        tally["squares"] += cap**2
    elif abs(tally["mean"] - scales[MEAN, 0]) > cap:
        # The mean holds an absurd target that came too early to be known for one.
        tally["mean"], tally["averaged"] = scales[MEAN, 0], scales[COUNT, 0]
        tally["squares"] = cap**2 + tally["labelled"] * scales[VARIANCE, 0]
    else:
        tally["averaged"] += 1
        tally["mean"] += gap / tally["averaged"]
        tally["squares"] += gap * (target - tally["mean"])


@entry_kernel
def score_rows(
    tallies: Records, target_scales: Floats, latest: Floats, targets: Floats, outputs: Floats, baselines: Floats
) -> None:
    """`latest` is a ring of targets, whose oldest is the last value that the model could have known.

    `baselines` is empty, or has for each row the mean and the last value, as they were at the time.
    """
    tally = tallies[0]
    for i in range(len(targets)):
        target, slot = targets[i], tally["labelled"] % len(latest)
        if target != target:
            continue
        observe(target_scales, 0, target)
        cap = error_cap(target_scales)
        if outputs[i, 0] == outputs[i, 0]:
            errors = tally["recent"][tally["scored"] % RECENT_ROWS]
            errors[_MODEL], errors[_MEAN] = outputs[i, 0] - target, tally["mean"] - target
            errors[_LAST_VALUE] = (latest[slot] if tally["labelled"] >= len(latest) else tally["mean"]) - target
            for baseline in range(2 if len(baselines) else 0):
                if baselines[i, baseline] == baselines[i, baseline]:
                    errors[_MEAN + baseline] = baselines[i, baseline] - target
            errors[3] = min(max(target, -cap), cap)
            tally["capped"] += abs(errors[_MODEL]) > cap
            for predictor in range(3):
                errors[predictor] = min(max(errors[predictor], -cap), cap)
                tally["absolute_errors"][predictor] += abs(errors[predictor])
                tally["squared_errors"][predictor] += errors[predictor] ** 2
            tally["scored"] += 1
        latest[slot] = target
        tally["labelled"] += 1
        _average(tallies, target_scales, target, cap)


def scores_of(n_rows: int, absolute: Floats, squared: Floats, variance: float) -> dict[str, Any]:
    scores: dict[str, Any] = {"labelled": n_rows}
    for prefix, predictor in (("", _MODEL), ("mean_", _MEAN), ("last_value_", _LAST_VALUE)):
        scores[f"{prefix}mae"] = float(absolute[predictor] / n_rows) if n_rows else None
        scores[f"{prefix}rmse"] = math.sqrt(squared[predictor] / n_rows) if n_rows else None
        scores[f"{prefix}r2"] = float(1 - squared[predictor] / n_rows / variance) if n_rows and variance else None
    return scores
