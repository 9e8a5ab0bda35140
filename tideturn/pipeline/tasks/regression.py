"""Predicting a number, and scoring the prediction beside the mean and the last value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from tideturn.learners.base import Arrays, Floats, Records, RegressionLearner
from tideturn.learners.compiling import inline_kernel, row_kernel
from tideturn.learners.scaling import COUNT, MEAN, REACH, VARIANCE, new_scales, observe, present
from tideturn.pipeline.features.schema import Rows, Schema
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.tasks.base import Answers, Totals
from tideturn.pipeline.tasks.class_scores import RECENT_ROWS
from tideturn.pipeline.tasks.supervised import Supervised

_PREDICTORS = ("model", "mean", "last_value")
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


class NumberPrediction(msgspec.Struct, gc=False):
    id: Any
    partition: int
    offset: int
    prediction: float  # NaN, which is written as null, until something has been learned.


@dataclass(slots=True)
class NumberAnswers(Answers):
    outputs: Floats  # [row, 1]

    def __len__(self) -> int:
        return len(self.outputs)

    def decide(self) -> None:
        """The output is the prediction."""

    def messages(self, ids: Iterable[Any], partition: int, offsets: Iterable[int]) -> Iterable[Any]:
        return map(NumberPrediction, ids, repeat(partition), offsets, self.outputs[:, 0].tolist())

    def columns(self) -> dict[str, Any]:
        return {"prediction": self.outputs[:, 0]}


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


@row_kernel()
def _score_rows(tallies: Records, target_scales: Floats, latest: Floats, targets: Floats, outputs: Floats) -> None:
    """`latest` is a ring of targets, whose oldest is the last value that the model could have known."""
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


class Regression(Supervised):
    learner: RegressionLearner

    def __init__(self, spec: Spec, schema: Schema, partition: int) -> None:
        super().__init__(spec, schema, partition)
        self._tallies, self._latest = np.zeros(1, TALLY), np.zeros(spec.horizon or spec.label_delay + 1)
        self._target_scales = new_scales(1)

    @property
    def labelled(self) -> int:
        return int(self._tallies["labelled"][0])

    def report(self) -> dict[str, Any]:
        tally = self._tallies[0]
        n_scored, variance = int(tally["scored"]), tally["squares"] / max(self.labelled, 1)
        errors, targets = tally["recent"][:n_scored, :3], tally["recent"][:n_scored, 3]
        recent = _scores(
            len(errors), np.abs(errors).sum(axis=0), np.square(errors).sum(axis=0), targets.var() if n_scored else 0
        )
        overall = _scores(n_scored, tally["absolute_errors"], tally["squared_errors"], variance)
        return overall | {"labelled": self.labelled, "capped_errors": int(tally["capped"]), "recent": recent}

    def totals(self) -> Totals:
        tally = self._tallies[0]
        return Totals(int(tally["scored"]), dict(zip(_PREDICTORS, tally["absolute_errors"].tolist(), strict=True)))

    @property
    def squared_error(self) -> float:
        return float(self._tallies[0]["squared_errors"][_MODEL])

    def state(self) -> Arrays:
        return super().state() | {
            "tallies": self._tallies,
            "latest": self._latest,
            "target_scales": self._target_scales,
        }

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        self._tallies, self._latest, self._target_scales = arrays["tallies"], arrays["latest"], arrays["target_scales"]

    def _blank_outputs(self, n_rows: int) -> Floats:
        return np.full((n_rows, 1), np.nan)

    def _call_learner(self, rows: Rows, outputs: Floats, memos: Floats | None) -> None:
        if memos is None:
            self.learner.run(rows.features, rows.targets, outputs)
        else:
            self.learner.run_late(rows.features, rows.targets, outputs, memos)

    def _answers(self, outputs: Floats) -> NumberAnswers:
        return NumberAnswers(outputs)

    def _score(self, rows: Rows, answers: NumberAnswers) -> None:
        _score_rows(self._tallies, self._target_scales, self._latest, rows.targets, answers.outputs)


def _scores(n_rows: int, absolute: Floats, squared: Floats, variance: float) -> dict[str, Any]:
    scores: dict[str, Any] = {"labelled": n_rows}
    for prefix, predictor in (("", _MODEL), ("mean_", _MEAN), ("last_value_", _LAST_VALUE)):
        scores[f"{prefix}mae"] = float(absolute[predictor] / n_rows) if n_rows else None
        scores[f"{prefix}rmse"] = math.sqrt(squared[predictor] / n_rows) if n_rows else None
        scores[f"{prefix}r2"] = float(1 - squared[predictor] / n_rows / variance) if n_rows and variance else None
    return scores
