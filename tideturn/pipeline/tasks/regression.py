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
from tideturn.pipeline.tasks.base import Answers, Context, Reading, Sample, Totals
from tideturn.pipeline.tasks.number_scores import PREDICTORS, TALLY, score_rows, scores_of
from tideturn.pipeline.tasks.supervised import Supervised


class NumberPrediction(msgspec.Struct, gc=False, omit_defaults=True):
    id: Any
    partition: int
    offset: int
    prediction: float  # NaN, which is written as null, until something has been learned.
    group: str | None = None


@dataclass(slots=True)
class NumberAnswers(Answers):
    outputs: Floats  # [row, 1]

    def __len__(self) -> int:
        return len(self.outputs)

    def decide(self) -> None:
        """The output is the prediction."""

    def messages(self, ids: Iterable[Any], partition: int, offsets: Iterable[int], groups: Any) -> Iterable[Any]:
        return map(
            NumberPrediction, ids, repeat(partition), offsets, self.outputs[:, 0].tolist(), *[groups] * bool(groups)
        )

    def columns(self) -> dict[str, Any]:
        return {"prediction": self.outputs[:, 0]}


class Regression(Supervised):
    summed_metric, headline = "absolute_error", "mae"
    learner: RegressionLearner

    def __init__(self, context: Context) -> None:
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
        return overall | {"labelled": self.labelled, "capped_errors": int(tally["capped"]), "recent": recent}

    def totals(self) -> Totals:
        tally = self._tallies[0]
        return Totals(int(tally["scored"]), dict(zip(PREDICTORS, tally["absolute_errors"].tolist(), strict=True)))

    def state(self) -> Arrays:
        return super().state() | {
            "tallies": self._tallies,
            "latest": self._latest,
            "target_scales": self._target_scales,
        }

    def restore(self, arrays: Arrays, learner_arrays: Arrays, shape: Shape) -> None:
        super().restore(arrays, learner_arrays, shape)
        self._tallies, self._latest, self._target_scales = arrays["tallies"], arrays["latest"], arrays["target_scales"]

    def _blank_outputs(self, n_rows: int) -> Floats:
        return np.full((n_rows, 1), np.nan)

    def _answers(self, outputs: Floats) -> NumberAnswers:
        return NumberAnswers(outputs)

    def _usual_answer(self) -> float:
        return float(self._tallies["mean"][0])

    def _score(self, rows: Rows, answers: NumberAnswers, baselines: Floats) -> None:
        score_rows(self._tallies, self._target_scales, self._latest, rows.targets, answers.outputs, baselines)

    def _score_samples(self) -> Reading:
        samples: list[Sample] = [("squared_error", (), float(self._tallies[0]["squared_errors"][0]))]
        return samples.__iter__
