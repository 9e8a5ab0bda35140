"""What a supervised task predicts with: one learner, a learner for each group, or either of them frozen."""

from abc import ABC, abstractmethod

import numpy as np

from tideturn.learners.base import NO_TERMS, NO_WEIGHTS, UNLABELLED, Arrays, Change, Floats, Shape, SupervisedLearner
from tideturn.pipeline.features.rows import FROZEN, LEARN, QUERY, Rows, Use
from tideturn.pipeline.label_age import LabelAge


class Model(ABC):
    """`outputs` are [row, class or 1] and come holding what stands for no answer.

    `memos` are for rows whose labels come later: an unlabelled row fills its memo, and a labelled one brings it back.
    Its `outputs` then come holding what was said of it at the time.
    """

    @property
    @abstractmethod
    def memo_width(self) -> int: ...

    @abstractmethod
    def reshape(self, shape: Shape) -> None: ...

    @abstractmethod
    def run(self, rows: Rows, outputs: Floats, memos: Floats | None, use: Use) -> None:
        """What the two methods below share, since a learner's kernel does both."""

    def predict(self, rows: Rows, outputs: Floats) -> None:
        """Answer a query, whose rows have no labels, and change nothing."""
        self.run(rows, outputs, None, QUERY)

    def test_then_train(self, rows: Rows, outputs: Floats, memos: Floats | None = None) -> None:
        """Predict each row of the stream, and then learn it if it has a label."""
        self.run(rows, outputs, memos, LEARN)

    def changes(self) -> list[Change] | None:
        """Those of the latest call, if the model finds its own."""
        return None


class SingleModel(Model):
    """The learner may know fewer classes than the rows have. It gives the others no chance, and cannot learn them."""

    def __init__(self, learner: SupervisedLearner, is_regression: bool, label_age: LabelAge | None = None) -> None:
        self.learner, self._is_regression, self.label_age = learner, is_regression, label_age or LabelAge()

    @property
    def memo_width(self) -> int:
        return self.learner.memo_width

    def reshape(self, shape: Shape) -> None:
        """A learner never shrinks. One that was a group's own may have room to spare."""
        known = self.learner.shape
        n_values = (*map(max, known.n_values, shape.n_values), *shape.n_values[len(known.n_values) :])
        if (shape := Shape(n_values, max(known.n_classes, shape.n_classes))) != known:
            self.learner.reshape(shape)

    def run(self, rows: Rows, outputs: Floats, memos: Floats | None, use: Use) -> None:
        learner, labels, said = self.learner, rows.labels, outputs
        width, wanted = 1 if self._is_regression else learner.shape.n_classes, outputs.shape[1]
        if width != wanted:
            labels, said = np.where(labels < width, labels, UNLABELLED), np.zeros((len(labels), width))
        if learner.leans_on_recent_labels:
            if use is FROZEN:
                self.label_age.make_stale()  # Otherwise the answers would move as the last label aged.
            learner.label_ages = self.label_age.of_rows(labels, use is not QUERY)
        if learner.reads_text:
            learner.texts = rows.texts or ()
        if learner.reads_terms:
            learner.row_terms = NO_TERMS if rows.terms is None else rows.terms
        if learner.takes_weights:
            learner.row_weights = NO_WEIGHTS if rows.weights is None else rows.weights
        truths = rows.targets if self._is_regression else labels
        if width and memos is None:
            learner.run(rows.features, truths, said)
        elif width and memos is not None:
            learner.run_late(rows.features, truths, said, memos)
        if width < wanted:
            outputs[:, :width], outputs[:, width:] = said, 0
        elif width > wanted:
            known = said[:, :wanted]
            outputs[:] = known / known.sum(axis=1, keepdims=True).clip(1e-300)

    def changes(self) -> list[Change] | None:
        return self.learner.changes(self.learner.names) if self.learner.notices_changes else None

    def state(self) -> Arrays:
        return self.learner.state() | self.label_age.state()

    def restore(self, arrays: Arrays) -> None:
        self.label_age.restore(arrays)
        self.learner.restore({name: array for name, array in arrays.items() if name not in self.label_age.state()})


class FrozenModel(Model):
    """It answers as the model inside does, and keeps labels and new classes from it."""

    def __init__(self, model: Model, n_classes: int) -> None:
        self._model, self._n_classes = model, n_classes

    @property
    def memo_width(self) -> int:
        return self._model.memo_width

    def reshape(self, shape: Shape) -> None:
        self._model.reshape(shape._replace(n_classes=self._n_classes))

    def run(self, rows: Rows, outputs: Floats, memos: Floats | None, use: Use) -> None:
        self._model.run(rows.unlabelled(), outputs, memos, QUERY if use is QUERY else FROZEN)
