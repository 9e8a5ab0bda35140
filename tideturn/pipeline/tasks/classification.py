"""Predicting a class: from probabilities to a decision, and its message."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from tideturn.learners.base import Arrays, ClassLearner, Floats, Ints, Shape
from tideturn.learners.compiling import entry_kernel
from tideturn.pipeline.features.encoding import key_of
from tideturn.pipeline.features.rows import Rows
from tideturn.pipeline.input.batch import Coded
from tideturn.pipeline.input.decoding import struct_with_keys
from tideturn.pipeline.tasks.base import Answers, Context, Reading, Totals, short_name
from tideturn.pipeline.tasks.budget import Budgets
from tideturn.pipeline.tasks.class_metrics import OCTAVES, class_samples
from tideturn.pipeline.tasks.class_scores import NO_PREDICTION, ClassScores
from tideturn.pipeline.tasks.supervised import Supervised

_FEW_CLASSES = 50
_CLASSES_ALWAYS_LISTED, _COMMONEST_CLASSES = 32, 6
_ROWS_TO_JUDGE_A_CLASS = 20
_WEIGHT, _THRESHOLD = range(2)
_OUT_OF_REACH = 2.0  # The threshold of a class that only a budget may choose.


class ClassPrediction(msgspec.Struct, gc=False, omit_defaults=True):
    id: Any
    partition: int
    offset: int
    prediction: Any
    probabilities: Any  # An object, keyed by the labels as text.
    group: str | None = None


@functools.lru_cache(maxsize=256)
def _probabilities_struct(keys: tuple[str, ...]) -> Any:
    """Cheaper to make and encode than a dict, where the labels allow it."""
    with suppress(ValueError):
        return struct_with_keys(dict.fromkeys(keys, True)) if keys else None


@entry_kernel
def _decide(probabilities: Floats, policy: Floats, predictions: Ints) -> None:
    """A class with a threshold wins if it reaches it, and only then. The earliest seen wins a tie."""
    for i in range(len(probabilities)):
        best, top = NO_PREDICTION, 0.0
        for c in range(probabilities.shape[1]):
            chance, threshold = probabilities[i, c], policy[_THRESHOLD, c]
            claim = chance * policy[_WEIGHT, c] * (1.0 if threshold == 0 else 1e100 if chance >= threshold else 1e-100)
            best, top = c if claim > top else best, max(claim, top)
        predictions[i] = best


@dataclass(slots=True)
class ClassAnswers(Answers):
    classes: list[Any]  # Those known at the time.
    outputs: Floats  # [row, class]: probabilities.
    predictions: Ints  # [row]: a position in `classes`, or NO_PREDICTION.
    policy: Floats  # [weight or threshold, class]

    def __len__(self) -> int:
        return len(self.predictions)

    def decide(self, flags: Any = None) -> None:
        """`flags` has the class, if any, that a budget has flagged each row as."""
        _decide(self.outputs, self.policy, self.predictions)
        if flags is not None:
            flagged = np.flatnonzero((flags >= 0) & (flags < len(self.classes)))
            self.predictions[flagged] = flags[flagged]

    def messages(self, ids: Iterable[Any], partition: int, offsets: Iterable[int], groups: Any) -> Iterable[Any]:
        keys = self._keys()
        predictions = map([*self.classes, None].__getitem__, self.predictions.tolist())
        if groups and len(keys) > _CLASSES_ALWAYS_LISTED:  # Most of them are other groups'.
            probabilities: Iterable[Any] = ({keys[c]: row.item(c) for c in row.nonzero()[0]} for row in self.outputs)
        elif struct := _probabilities_struct(tuple(keys)):
            probabilities = map(struct, *self.outputs.T.tolist())
        else:
            probabilities = map(dict, map(zip, repeat(keys), self.outputs.tolist()))
        return map(
            ClassPrediction, ids, repeat(partition), offsets, predictions, probabilities, *[groups] * bool(groups)
        )

    def columns(self) -> dict[str, Any]:
        is_uniform = len(set(map(type, self.classes))) == 1 and all(
            type(c) is not int or abs(c) < 2**63 for c in self.classes
        )
        labels = self.classes if is_uniform else self._keys()
        chances = {f"probabilities.{key}": column for key, column in zip(self._keys(), self.outputs.T, strict=True)}
        return {"prediction": Coded(labels, self.predictions), **chances}

    def _keys(self) -> list[str]:
        return [label if type(label) is str else msgspec.json.encode(label).decode() for label in self.classes]


class Classification(Supervised):
    summed_metric, headline = "correct_rows", "accuracy"
    learner: ClassLearner

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.scores = ClassScores(self.spec.label_delay, self.spec.holds_rows)
        self._classes: list[Any] = []
        self._budgets = Budgets(self.spec.alert_rate)

    @property
    def labelled(self) -> int:
        return self.scores.labelled

    def reshape(self, shape: Shape) -> None:
        self._take_classes()
        self.scores.reshape(shape.n_classes)
        super().reshape(shape)

    def replace_class(self, code: int) -> None:
        self._take_classes()
        self.scores.start_class_anew(code)
        self.one_answer = self._answers(self._blank_outputs(1))

    def report(self) -> dict[str, Any]:
        return self.scores.report(self._classes)

    def totals(self) -> Totals:
        return self.scores.totals()

    def commonest_classes(self) -> list[tuple[str, int, int, int]]:
        counts = self.scores.by_class()
        commonest = np.argsort(-counts[:, 0], kind="stable")[:_COMMONEST_CLASSES].tolist()
        return [
            (short_name(self._classes[c]), counts.item(c, 0), counts.item(c, 1), counts.item(c, 2)) for c in commonest
        ]

    def target_problem(self) -> str | None:
        if len(self._classes) + self.schema.n_replaced_classes > max(_FEW_CLASSES, self.labelled / 2):
            return f"the target {self.spec.target!r} looks continuous or like an id: most of its values occur only once"
        return super().target_problem()

    def warnings(self) -> list[str]:
        crowded = (
            f"the target has had more than {len(self._classes)} different values, so stale classes have given way to "
            "new ones; if they are all real, raise `max_classes`"
        )
        return [crowded] * bool(self.schema.n_replaced_classes) + [
            f"the model never gets the class {scores['label']!r} right, whatever its accuracy; see `thresholds`"
            for scores in self.report()["classes"]
            if scores["rows"] >= _ROWS_TO_JUDGE_A_CLASS and scores["recall"] == 0
        ][:3]

    def state(self) -> Arrays:
        return super().state() | self.scores.state() | self._budgets.state()

    def restore(self, arrays: Arrays, learner_arrays: Arrays, shape: Shape) -> None:
        super().restore(arrays, learner_arrays, shape)
        self.scores.restore(arrays)
        self._budgets.restore(arrays)

    def _take_classes(self) -> None:
        self._classes = list(self.schema.classes)
        self._policy = np.array(
            [self._by_class(self.spec.class_weights, 1.0), self._by_class(self.spec.thresholds, 0.0)]
        )
        places = self._by_class({label: place for place, label in enumerate(self._budgets.labels)}, -1)
        self._budgets.codes[:] = [places.index(b) if b in places else -1 for b in range(len(self._budgets.labels))]
        self._policy[_THRESHOLD, np.greater_equal(places, 0)] = _OUT_OF_REACH

    def _flag(self, outputs: Floats, in_stream: bool) -> Any:
        return self._budgets.flag(outputs, in_stream) if self._budgets.labels else None

    def _by_class(self, values: dict[str, float], default: float) -> list[float]:
        if not values:
            return [default] * len(self._classes)
        cell = self.spec.cell_makers().cell
        by_key = {key_of(cell(label)): value for label, value in values.items()}
        return [by_key.get(key_of(cell(label)), default) for label in self._classes]

    def _blank_outputs(self, n_rows: int) -> Floats:
        return np.zeros((n_rows, len(self._classes)))

    def _answers(self, outputs: Floats) -> ClassAnswers:
        return ClassAnswers(self._classes, outputs, np.empty(len(outputs), np.int64), self._policy)

    def _usual_answer(self) -> float:
        return self.scores.majority

    def _score(self, rows: Rows, answers: ClassAnswers, baselines: Floats) -> None:
        self.scores.add(rows.labels, answers.predictions, answers.outputs, baselines)

    def _score_samples(self) -> Reading:
        return functools.partial(class_samples, self._classes, self.scores.by_class(), self.scores.by_odds(OCTAVES))
