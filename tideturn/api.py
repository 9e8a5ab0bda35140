"""The pipeline as Python objects, with River's verbs for dicts and scikit-learn's for arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from tideturn.compatibility import Compatible
from tideturn.errors import BadRecordError, TideturnError
from tideturn.learners.clustering.base import NOISE
from tideturn.pipeline.batch import Batch, Coded
from tideturn.pipeline.cells import NestedValue
from tideturn.pipeline.classification import ClassAnswers
from tideturn.pipeline.clustering.task import Clustering
from tideturn.pipeline.columns import ColumnReader
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.one_row import RowRunner
from tideturn.pipeline.records import RecordReader
from tideturn.pipeline.spec import Spec, resolve
from tideturn.pipeline.state import read_model_file, write_model_file

_ROWS_PER_BATCH = 16_384


class Model(Compatible):
    """What models of every task share."""

    _task: ClassVar[str]

    def __init__(self, learner: str = "auto", **settings: Any) -> None:
        """`settings` are the learner's, and the pipeline keys that concern fields, such as `categorical`."""
        self._parameters = {"learner": learner} | settings
        settings = {key: value.item() if isinstance(value, np.generic) else value for key, value in settings.items()}
        options = {key: settings.pop(key) for key in Spec.__struct_fields__ if key in settings}
        for key in {"class_weights", "thresholds"} & options.keys():
            options[key] = {str(label): float(value) for label, value in options[key].items()}
        settings = options.get("settings", {}) | settings
        self._adopt(Pipeline(resolve(options | {"task": self._task, "learner": learner, "settings": settings})))

    def _adopt(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._join_river()
        self._records = RecordReader(pipeline.spec)
        self._columns = ColumnReader(pipeline.spec)
        self._rows = RowRunner(pipeline)

    @property
    def changes(self) -> list[dict[str, Any]]:
        """The change events that the latest call to learn gave rise to."""
        return self._rows.changes

    @changes.setter
    def changes(self, events: list[dict[str, Any]]) -> None:
        self._rows.forget()  # A tape leaves them as they are.
        self._rows.changes = events

    def learn_one(self, x: Mapping[Any, Any], y: Any = None) -> None:
        if stop := self._rows.learn(x, y):
            self._rows.go_on(x, y, True, stop)
        else:
            self._pipeline.rows += 1

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        """Learn the rows in order. `classes` is scikit-learn's argument, and is not needed."""
        if y is None and self._task != "clustering":
            raise TideturnError("partial_fit needs y")
        for _ in self._run_many(X, y, True):
            pass
        return self

    def fit(self, X: Any, y: Any = None) -> Self:
        """Forget all, and then `partial_fit`."""
        self._adopt(Pipeline(self._pipeline.spec))
        return self.partial_fit(X, y)

    def report(self) -> dict[str, Any]:
        """Counts and prequential scores, as `tideturn evaluate --json` gives them."""
        return self._pipeline.report()

    def describe(self) -> dict[str, Any]:
        """The report, the fields and the model itself, as `tideturn inspect --json` gives them."""
        return self._pipeline.describe()

    def save(self, path: str | os.PathLike[str]) -> None:
        write_model_file(self._pipeline.state(), Path(path))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._pipeline.spec.learner!r})"

    def __getstate__(self) -> Any:
        return self._pipeline.state()

    def __setstate__(self, state: Any) -> None:
        # A pickle runs what code it likes anyway, so its learner counts as named.
        self._adopt_stored(Pipeline.restore(state, {"learner": state.facts["spec"].learner}))

    def _adopt_stored(self, pipeline: Pipeline) -> None:
        self._adopt(pipeline)
        spec, learner = pipeline.spec, pipeline.task.learner
        given, usual = (
            msgspec.to_builtins(msgspec.structs.replace(each, settings={})) | msgspec.to_builtins(settings)
            for each, settings in ((spec, learner.settings), (Spec(task=spec.task), learner.settings_type()))
        )
        self._parameters = {"learner": spec.learner} | {k: v for k, v in given.items() if v != usual.get(k)}

    def _run_many(self, X: Any, y: Any, learning: bool) -> Iterator[Any]:
        self._rows.forget()
        if learning:
            self._rows.changes = []
        done = 0
        for batch in self._batches(X, y):
            outcome = self._pipeline.process(batch, learning=learning, strict=True)
            self._rows.changes += [fields for _, fields in outcome.changes]
            for row, fault in outcome.rejected:
                kept = "; the rows before it were learned" if learning and done + row else ""
                raise BadRecordError(fault.code, f"row {done + row}: {fault}{kept}")
            yield from (answers for _, answers in outcome.answers)
            done += len(batch)

    def _batches(self, X: Any, y: Any) -> Iterator[Batch]:
        is_frame = hasattr(X, "columns")
        is_records = isinstance(X, list | tuple) and (not X or isinstance(X[0], Mapping))
        if not (is_frame or is_records):
            X = _as_array(X, 2, "X")
        labels = None if y is None else _as_array(y, 1, "y")
        if labels is not None and len(labels) != len(X):
            raise TideturnError(f"X has {len(X)} rows, but y has {len(labels)}")
        columns = {str(name): _column(X[name], name) for name in X.columns} if is_frame else {}
        for first in range(0, len(X), _ROWS_PER_BATCH):
            n_rows = min(_ROWS_PER_BATCH, len(X) - first)
            rows = slice(first, first + n_rows)
            part = None if labels is None else labels[rows]
            try:
                if is_records:
                    yield self._records.read(list(X[rows]), [None] * n_rows if part is None else part.tolist())
                elif is_frame:
                    yield self._columns.read_columns(
                        n_rows, {name: _part(a, rows) for name, a in columns.items()}, part
                    )
                else:
                    yield self._columns.read_matrix(X[rows], part)
            except NestedValue:
                raise TideturnError("a cell holds an object or array; pass such rows as a list of dicts") from None


def _column(values: Any, name: Any) -> Any:
    """pandas' own text and categories stay as they are: making a Python object of each would take most of the time."""
    is_coded = getattr(getattr(values, "dtype", None), "name", "") in ("str", "string", "category")
    return values.array if is_coded else _as_array(values, 1, f"column {name!r}")


def _part(column: Any, rows: slice) -> Any:
    if isinstance(column, np.ndarray):
        return column[rows]
    codes, values = column[rows].factorize()
    return Coded(values.tolist(), codes)


def _as_array(values: Any, n_dimensions: int, name: str) -> NDArray[Any]:
    # Left to itself, NumPy would turn a list of numbers and text into text alone.
    array = np.array(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if hasattr(values, "toarray"):  # A SciPy sparse matrix.
        array = values.toarray()
    if array.ndim != n_dimensions:
        raise TideturnError(f"{name} must have {n_dimensions} dimension(s), but its shape is {array.shape}")
    return array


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
        return _label_array(self._pipeline.schema.classes)[self._class_order()]

    def predict_one(self, x: Mapping[Any, Any]) -> Any:
        """The likeliest label, or None until something has been learned."""
        rows = self._rows  # `ask`, spelled out.
        answers: ClassAnswers = rows.go_on(x, None, False, stop) if (stop := rows.predict(x, None)) else rows.answer
        return answers.classes[code] if (code := answers.predictions.item(0)) >= 0 else None

    def predict_proba_one(self, x: Mapping[Any, Any]) -> dict[Any, float]:
        answers: ClassAnswers = self._rows.ask(x)
        return dict(zip(answers.classes, answers.outputs[0].tolist(), strict=True))

    def predict(self, X: Any) -> NDArray[Any]:
        return self._labels(self._run_many(X, None, False))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        order = self._class_order()
        parts = [answers.outputs[:, order] for answers in self._run_many(X, None, False)]
        return np.concatenate([np.empty((0, len(order))), *parts])

    def test_then_train(self, X: Any, y: Any) -> NDArray[Any]:
        """Each row's prediction, made before it was learned. A new model's first is None."""
        return self._labels(self._run_many(X, y, True))

    def score(self, X: Any, y: Any) -> float:
        """Accuracy."""
        return float(np.mean(self.predict(X) == _as_array(y, 1, "y")))

    def _class_order(self) -> list[int]:
        classes = self._pipeline.schema.classes
        return sorted(range(len(classes)), key=lambda c: (isinstance(classes[c], str), classes[c]))

    def _labels(self, runs: Iterator[ClassAnswers]) -> NDArray[Any]:
        codes = _joined((answers.predictions for answers in runs), np.int64)
        unanswered = [None] if codes.min(initial=0) < 0 else []
        return _label_array(self._pipeline.schema.classes + unanswered).take(codes)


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
        prediction: float = self._rows.ask(x).outputs.item(0)
        return prediction if prediction == prediction else None

    def predict(self, X: Any) -> NDArray[np.float64]:
        return _joined((answers.outputs[:, 0] for answers in self._run_many(X, None, False)), np.float64)

    def test_then_train(self, X: Any, y: Any) -> NDArray[np.float64]:
        """Each row's prediction, made before it was learned. A new model's first is NaN."""
        return _joined((answers.outputs[:, 0] for answers in self._run_many(X, y, True)), np.float64)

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
        cluster: int = self._rows.ask(x).ids.item(0)
        return None if cluster == NOISE else cluster

    def score_one(self, x: Mapping[Any, Any]) -> float:
        """The outlier score, from 0 to 1; NaN until there are clusters."""
        return float(self._rows.ask(x).outlier_scores[0])

    def predict(self, X: Any) -> NDArray[np.int64]:
        return _joined((answers.ids for answers in self._run_many(X, None, False)), np.int64)

    def outlier_scores(self, X: Any) -> NDArray[np.float64]:
        return _joined((answers.outlier_scores for answers in self._run_many(X, None, False)), np.float64)

    def test_then_train(self, X: Any, y: Any = None) -> NDArray[np.int64]:
        """Each row's cluster, found before it was learned."""
        return _joined((answers.ids for answers in self._run_many(X, y, True)), np.int64)

    def fit_predict(self, X: Any, y: Any = None) -> NDArray[np.int64]:
        return self.fit(X, y).predict(X)

    @property
    def centers(self) -> dict[int, dict[str, Any]]:
        """By id, as of the last offline step, which is what `predict_one` goes by."""
        return cast(Clustering, self._pipeline.task).centres_by_id()

    def clusters(self, horizon: int | str | None = None) -> list[dict[str, Any]]:
        """The clusters as of now. With clustream, over the last so many rows or, say, "6h"."""
        found: list[dict[str, Any]] = self._pipeline.report(horizon=horizon)["clusters"]
        return found


def _joined(parts: Iterable[NDArray[Any]], dtype: type) -> NDArray[Any]:
    return np.concatenate([np.empty(0, dtype), *parts])


def load(path: str | os.PathLike[str], learner: str | None = None) -> Any:
    """The model in a file written by `save` or by a command's `--save`. A learner of your own must be named."""
    pipeline = Pipeline.restore(read_model_file(Path(path)), {"learner": learner} if learner else {})
    kind = next(kind for kind in Model.__subclasses__() if kind._task == pipeline.spec.task)
    model = kind.__new__(kind)
    model._adopt_stored(pipeline)
    return model
