"""The Python class of each task."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from tideturn.api.model import Model
from tideturn.api.tables import as_labels
from tideturn.learners.clustering.base import NOISE
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.features.encoding import key_of
from tideturn.pipeline.input.cells import is_missing
from tideturn.pipeline.state import State, read_model_file
from tideturn.pipeline.tasks.classification import ClassAnswers
from tideturn.pipeline.tasks.clustering.task import Clustering
from tideturn.pipeline.tasks.intervals import LOWER, UPPER


class Classifier(Model):
    """An online classifier. Fields, categories and classes may appear at any time.

    >>> model = Classifier("vfdt")
    >>> model.predict_one({"sky": "grey"}) is None
    True
    >>> for _ in range(20):
    ...     model.learn_one({"sky": "grey", "wind": 7.5}, "rain")
    ...     model.learn_one({"sky": "blue", "wind": 2.0}, "dry")
    >>> model.predict_one({"sky": "grey"})
    'rain'
    """

    _task, _kind = "classification", "classifier"

    @property
    def classes_(self) -> NDArray[Any]:
        """The labels seen so far, sorted. They name the columns of `predict_proba`."""
        with self._lock:
            return _label_array(self._pipeline.schema.classes)[self._class_order()]

    def predict_one(self, x: Mapping[Any, Any]) -> Any:
        """The likeliest label, or None until something has been learned."""
        with self._lock:
            answers: ClassAnswers = self._ask(x)
            return answers.classes[code] if (code := answers.predictions.item(0)) >= 0 else None

    def predict_proba_one(self, x: Mapping[Any, Any]) -> dict[Any, float]:
        with self._lock:
            answers: ClassAnswers = self._ask(x)
            return dict(zip(answers.classes, answers.outputs[0].tolist(), strict=True))

    def predict(self, X: Any) -> NDArray[Any]:
        return self._labels(self._predict_many(X))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        with self._lock:
            order = self._class_order()
            parts = [answers.outputs[:, order] for answers in self._predict_many(X)]
        return np.concatenate([np.empty((0, len(order))), *parts])

    def test_then_train(self, X: Any, y: Any, sample_weight: Any = None) -> NDArray[Any]:
        """Each row's prediction, made before it was learned. A new model's first is None."""
        return self._labels(self._learn_many(X, y, sample_weight))

    def score(self, X: Any, y: Any) -> float:
        """Accuracy, over the rows that have a label. Labels are compared as the model compares them."""
        cell, predictions = self._pipeline.spec.cell_makers().label_cell, self.predict(X).tolist()
        pairs = zip(map(cell, predictions), map(cell, as_labels(y, len(predictions)).tolist()), strict=True)
        return float(np.mean([key_of(said) == key_of(label) for said, label in pairs if not is_missing(label)]))

    def _class_order(self) -> list[int]:
        classes = self._pipeline.schema.classes
        return sorted(range(len(classes)), key=lambda c: (isinstance(classes[c], str), classes[c]))

    def _labels(self, runs: list[ClassAnswers]) -> NDArray[Any]:
        """Each run is read by the classes of its own time, since a stale class may since have given way."""
        labels: list[Any] = []
        codes, classes, start = [], None, 0
        for answers in runs:
            if answers.classes is not classes:
                classes, start = answers.classes, len(labels)
                labels += classes
            codes.append(
                np.where(answers.predictions < 0, -1, answers.predictions + start) if start else answers.predictions
            )
        joined = _joined(codes, np.int64)
        return _label_array(labels + [None] * bool(joined.min(initial=0) < 0)).take(joined)


def _label_array(labels: list[Any]) -> NDArray[Any]:
    kinds = set(map(type, labels))
    return np.array(labels, None if kinds in ({int}, {float}, {bool}) else object)


class Regressor(Model):
    """An online regressor. It needs no scaling and no learning rate.

    >>> model = Regressor("linear").partial_fit([[1], [10], [100], [200]], [25, 250, 2500, 5000])
    >>> round(model.predict_one({0: 40}))
    1000
    """

    _task, _kind = "regression", "regressor"

    def predict_one(self, x: Mapping[Any, Any]) -> float | None:
        """None until something has been learned."""
        with self._lock:
            prediction: float = self._ask(x).outputs.item(0)
        return prediction if prediction == prediction else None

    def predict(self, X: Any) -> NDArray[np.float64]:
        return _joined((answers.outputs[:, 0] for answers in self._predict_many(X)), np.float64)

    def predict_interval_one(self, x: Mapping[Any, Any]) -> tuple[float, float] | None:
        """The lower and upper ends, between which the target lies with the chance `coverage`. None at first."""
        with self._lock:
            lower, upper = self._ask(x).outputs[0, LOWER : UPPER + 1].tolist()
        return (lower, upper) if lower == lower else None

    def predict_interval(self, X: Any) -> NDArray[np.float64]:
        """[row, lower or upper]."""
        return np.concatenate(
            [np.empty((0, 2)), *(each.outputs[:, LOWER : UPPER + 1] for each in self._predict_many(X))]
        )

    def test_then_train(self, X: Any, y: Any, sample_weight: Any = None) -> NDArray[np.float64]:
        """Each row's prediction, made before it was learned. A new model's first is NaN."""
        return _joined((answers.outputs[:, 0] for answers in self._learn_many(X, y, sample_weight)), np.float64)

    def score(self, X: Any, y: Any) -> float:
        """R²."""
        from sklearn.metrics import r2_score

        return float(r2_score(y, self.predict(X)))


class Clusterer(Model):
    """An online clusterer. A cluster keeps its id while it lasts; None, or -1 in an array, means noise.

    >>> model = Clusterer("kmeans", k=2).partial_fit([[1.0], [2.0], [10.0], [11.0]])
    >>> sorted(round(cluster["center"]["0"], 6) for cluster in model.clusters())
    [1.5, 10.5]
    """

    _task, _kind = "clustering", "clusterer"

    def predict_one(self, x: Mapping[Any, Any]) -> int | None:
        with self._lock:
            cluster: int = self._ask(x).ids.item(0)
        return None if cluster == NOISE else cluster

    def score_one(self, x: Mapping[Any, Any]) -> float:
        """The outlier score, from 0 to 1; NaN until there are clusters."""
        with self._lock:
            return float(self._ask(x).outlier_scores[0])

    def predict(self, X: Any) -> NDArray[np.int64]:
        return _joined((answers.ids for answers in self._predict_many(X)), np.int64)

    def outlier_scores(self, X: Any) -> NDArray[np.float64]:
        return _joined((answers.outlier_scores for answers in self._predict_many(X)), np.float64)

    def test_then_train(self, X: Any, y: Any = None) -> NDArray[np.int64]:
        """Each row's cluster, found before it was learned."""
        return _joined((answers.ids for answers in self._learn_many(X, y)), np.int64)

    def fit(self, X: Any, y: Any = None) -> Self:  # type: ignore[override]
        """As for the other classes, less `sample_weight`: scikit-learn passes weights to any `fit` that names them."""
        return super().fit(X, y)

    def fit_predict(self, X: Any, y: Any = None) -> NDArray[np.int64]:
        return self.fit(X, y).predict(X)

    @property
    def centers(self) -> dict[int, dict[str, Any]]:
        """By id, as of the last offline step, which is what `predict_one` goes by."""
        with self._lock:
            return cast(Clustering, self._pipeline.task).centres_by_id()

    def clusters(self, horizon: int | str | None = None) -> list[dict[str, Any]]:
        """The clusters as of now. With clustream, over the last so many rows or, say, "6h"."""
        with self._lock:
            found: list[dict[str, Any]] = self._pipeline.report(horizon=horizon)["clusters"]
        return found


def _joined(parts: Iterable[NDArray[Any]], dtype: type) -> NDArray[Any]:
    return np.concatenate([np.empty(0, dtype), *parts])


def load(path: str | os.PathLike[str], learner: str | None = None) -> Any:
    """The model in a file written by `save` or by a command's `--save`. A learner of your own must be named."""
    return estimator_for(read_model_file(Path(path)), learner)


def estimator_for(state: State, learner: str | None) -> Any:
    pipeline = Pipeline.restore(state, {"late_labels": False} | ({"learner": learner} if learner else {}))
    kind = next(kind for kind in Model.__subclasses__() if kind._task == pipeline.spec.task)
    model = kind.__new__(kind)
    model._adopt_stored(pipeline, state)
    return model
