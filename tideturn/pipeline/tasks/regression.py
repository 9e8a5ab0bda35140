"""Predicting a number."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from tideturn.learners.base import Arrays, Floats, RegressionLearner, Shape
from tideturn.learners.scaling import new_scales
from tideturn.pipeline.features.rows import Rows
from tideturn.pipeline.models import Model
from tideturn.pipeline.state import prefixed, unprefixed
from tideturn.pipeline.tasks.base import Answers, Context, Reading, Sample, Totals
from tideturn.pipeline.tasks.intervals import (
    LOWER,
    N_OUTPUTS,
    PREDICTION,
    UPPER,
    IntervalModel,
    new_spreads,
    restore_spreads,
    score_intervals,
    spreads_state,
)
from tideturn.pipeline.tasks.number_scores import PREDICTORS, TALLY, score_rows, scores_of
from tideturn.pipeline.tasks.supervised import Supervised


class NumberPrediction(msgspec.Struct, gc=False, omit_defaults=True):
    id: Any
    partition: int
    offset: int
    prediction: float  # NaN, which is written as null, until something has been learned.
    lower: float
    upper: float
    group: str | None = None


@dataclass(slots=True)
class NumberAnswers(Answers):
    outputs: Floats  # [row, N_OUTPUTS]

    def __len__(self) -> int:
        return len(self.outputs)

    def decide(self, flags: Any = None) -> None:
        """The output is the prediction."""

    def messages(self, ids: Iterable[Any], partition: int, offsets: Iterable[int], groups: Any) -> Iterable[Any]:
        numbers = self.outputs[:, : UPPER + 1].T.tolist()
        return map(NumberPrediction, ids, repeat(partition), offsets, *numbers, *[groups] * bool(groups))

    def columns(self) -> dict[str, Any]:
        return {
            "prediction": self.outputs[:, PREDICTION],
            "lower": self.outputs[:, LOWER],
            "upper": self.outputs[:, UPPER],
        }


class Regression(Supervised):
    summed_metric, headline = "absolute_error", "mae"
    learner: RegressionLearner

    def __init__(self, context: Context) -> None:
        self._spreads, self._covered = new_spreads(context.spec.coverage), np.zeros(3)
        super().__init__(context)
        self._tallies, self._latest = np.zeros(1, TALLY), np.zeros(self.spec.rows_ahead or self.spec.label_delay + 1)
        self._target_scales = new_scales(1)

    @property
    def labelled(self) -> int:
        return int(self._tallies["labelled"][0])

    def report(self) -> dict[str, Any]:
        tally = self._tallies[0]
        n_scored, variance = int(tally["scored"]), tally["squares"] / max(self.labelled, 1)
        errors, targets = tally["recent"][:n_scored, :3], tally["recent"][:n_scored, 3]
        recent = scores_of(
            len(errors), np.abs(errors).sum(axis=0), np.square(errors).sum(axis=0), targets.var() if n_scored else 0
        )
        overall = scores_of(n_scored, tally["absolute_errors"], tally["squared_errors"], variance)
        n_intervals, *sums = self._covered.tolist()
        overall["coverage"], overall["interval_width"] = (
            total / n_intervals if n_intervals else None for total in sums
        )
        return overall | {"labelled": self.labelled, "capped_errors": int(tally["capped"]), "recent": recent}

    def totals(self) -> Totals:
        tally = self._tallies[0]
        return Totals(int(tally["scored"]), dict(zip(PREDICTORS, tally["absolute_errors"].tolist(), strict=True)))

    def state(self) -> Arrays:
        return (
            super().state()
            | prefixed("spreads", spreads_state(self._spreads, self.shape))
            | {
                "covered": self._covered,
                "tallies": self._tallies,
                "latest": self._latest,
                "target_scales": self._target_scales,
            }
        )

    def restore(self, arrays: Arrays, learner_arrays: Arrays, shape: Shape) -> None:
        super().restore(arrays, learner_arrays, shape)
        self._tallies, self._latest, self._target_scales = arrays["tallies"], arrays["latest"], arrays["target_scales"]
        if "covered" in arrays:  # Format 1 had no intervals.
            self._covered = arrays["covered"]
            restore_spreads(self._spreads, unprefixed("spreads", arrays))

    def _extended(self, model: Model) -> Model:
        return IntervalModel(model, self._spreads)

    def _blank_outputs(self, n_rows: int) -> Floats:
        return np.full((n_rows, N_OUTPUTS), np.nan)

    def _answers(self, outputs: Floats) -> NumberAnswers:
        return NumberAnswers(outputs)

    def _usual_answer(self) -> float:
        return float(self._tallies["mean"][0])

    def _score(self, rows: Rows, answers: NumberAnswers, baselines: Floats) -> None:
        score_rows(self._tallies, self._target_scales, self._latest, rows.targets, answers.outputs, baselines)
        score_intervals(self._covered, rows.targets, answers.outputs)

    def _score_samples(self) -> Reading:
        samples: list[Sample] = [("squared_error", (), float(self._tallies[0]["squared_errors"][0]))]
        samples += [("interval_rows", (), self._covered.item(0)), ("covered_rows", (), self._covered.item(1))]
        return samples.__iter__
