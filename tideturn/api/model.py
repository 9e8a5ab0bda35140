"""What the Python classes of every task share: learning, saving, and the checks on what a caller passes."""

import copy
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tideturn.api.compatibility import Compatible
from tideturn.api.matching import are_names, check_keys, match_columns
from tideturn.api.tables import Rows, Table, as_labels, as_table
from tideturn.errors import BadRecordError, ConfigError, DataError
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.features.rows import QUERY
from tideturn.pipeline.input.columns import ColumnReader
from tideturn.pipeline.input.times import FormatSurvey
from tideturn.pipeline.one_row import RowRunner
from tideturn.pipeline.spec import Spec, resolve
from tideturn.pipeline.state import State, write_model_file
from tideturn.pipeline.weights import read_weights

_ROWS_PER_BATCH = 16_384
_KEYS_CHECKED = 100  # Of a list of dicts, this many rows' keys are compared with the model's fields.


def spec_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments as pipeline keys. Those that are none are taken for the learner's settings."""
    settings = {key: value.item() if isinstance(value, np.generic) else value for key, value in arguments.items()}
    options = {key: settings.pop(key) for key in Spec.__struct_fields__ if key in settings}
    for key in {"class_weights", "thresholds", "alert_rate"} & options.keys():
        options[key] = {str(label): float(value) for label, value in options[key].items()}
    return options | {"settings": options.get("settings", {}) | settings}


class Model(Compatible):
    """Any thread may call any method. Calls on one model take turns, since they share its working memory."""

    _task: ClassVar[str]

    def __init__(self, learner: str = "auto", **settings: Any) -> None:
        """`settings` are the learner's, and the pipeline keys that concern fields, such as `categorical`."""
        self._parameters = {"learner": learner} | settings
        if late := sorted({"late_labels", "labels", "label_wait", "default_label"} & settings.keys()):
            raise ConfigError(f"`{late[0]}` is for a worker or `backtest`. Here, learn a row when its label comes.")
        self._lock = threading.RLock()
        self._adopt(Pipeline(resolve(spec_options(settings) | {"task": self._task, "learner": learner})))

    def _adopt(self, pipeline: Pipeline, columns: list[str] | None = None) -> None:
        self._pipeline, self._columns = pipeline, columns  # Those of the latest table that was learned.
        self._join_river()
        self._reader = ColumnReader(pipeline.spec)
        self._rows = RowRunner(pipeline, self._check_keys)
        leans = getattr(pipeline.task.learner, "leans_on_recent_labels", False)
        self._label_age = pipeline.task.label_age if leans else None

    @property
    def changes(self) -> list[dict[str, Any]]:
        """The change events that the latest call to learn gave rise to."""
        return self._rows.changes

    @changes.setter
    def changes(self, events: list[dict[str, Any]]) -> None:
        self._rows.changes = events

    @property
    def n_features_in_(self) -> int:
        """The width of the latest array or data frame that was learned."""
        if self._columns is None:
            raise AttributeError("n_features_in_ is known once the model has learned from an array or a data frame")
        return len(self._columns)

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The columns of the latest data frame that was learned."""
        if self._columns is None or not are_names(self._columns):
            raise AttributeError("feature_names_in_ is known once the model has learned from a data frame")
        return np.array(self._columns, object)

    def learn_one(self, x: Mapping[Any, Any], y: Any = None, w: float | None = None) -> None:
        """`w` is the row's weight."""
        with self._lock:
            if self._label_age:
                self._label_age.end_queries()
            self._rows.run(x, y, self._pipeline.stream_use, w if w is None else self._weights([w], 1)[0])

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn the rows in order. `classes` is scikit-learn's argument, and is not needed."""
        self._learn_many(X, y, sample_weight)
        return self

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Forget all, and learn the rows as a batch, in which none is later than another.

        With `lags`, `horizon`, `label_delay` or `entities`, the rows keep their order.
        """
        with self._lock:
            earlier, spec = (self._pipeline, self._columns), self._pipeline.spec
            is_series = spec.is_ordered
            table = as_table(X, spec.named_fields)
            if not len(table) or (table.names == [] and not is_series):
                shape = (len(table), len(table.names or ()))
                what = "feature" if len(table) else "sample"
                raise DataError(f"X has 0 {what}(s) (shape={shape}) while a minimum of 1 is required.")
            weights = self._weights(sample_weight, len(table))
            if weights is not None and not weights.any():
                raise DataError("Sample weights must contain at least one non-zero number.")
            order = None if is_series else np.random.default_rng(0).permutation(len(table))
            self._adopt(Pipeline(spec))
            try:
                self._learn_table(table, y, order, weights)
                if self._supervised and not is_series and not self._pipeline.task.labelled:
                    raise DataError("Input y contains NaN or another missing value in every row: it has no labels")
            except Exception:
                self._adopt(*earlier)
                raise
            if not is_series:
                self._pipeline.task.label_age.make_stale()
        return self

    def report(self) -> dict[str, Any]:
        """Counts and prequential scores, as `tideturn evaluate --json` gives them."""
        with self._lock:
            return self._pipeline.report()

    def describe(self) -> dict[str, Any]:
        """The report, the fields and the model itself, as `tideturn inspect --json` gives them."""
        with self._lock:
            return self._pipeline.describe()

    def save(self, path: str | os.PathLike[str]) -> None:
        write_model_file(self.__getstate__(), Path(path))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._pipeline.spec.learner!r})"

    def __getstate__(self) -> State:
        with self._lock:
            metadata, arrays = copy.deepcopy(self._pipeline.state())  # Another thread may learn while it is written.
            return State(metadata if self._columns is None else metadata | {"columns": self._columns}, arrays)

    def __setstate__(self, state: State) -> None:
        # A pickle runs what code it likes anyway, so its learner counts as named.
        learner = msgspec.convert(state.metadata["spec"], Spec).learner
        state = copy.deepcopy(state)  # joblib may hand over read-only maps of a file, and a model writes to its arrays.
        self._adopt_stored(Pipeline.restore(state, {"learner": learner}), state)

    def _adopt_stored(self, pipeline: Pipeline, state: State) -> None:
        self._lock = threading.RLock()
        self._adopt(pipeline, state.metadata.get("columns"))
        spec, learner = pipeline.spec, pipeline.task.learner
        given, usual = (
            msgspec.to_builtins(msgspec.structs.replace(each, settings={}), order="deterministic")
            | msgspec.to_builtins(settings)
            for each, settings in ((spec, learner.settings), (Spec(task=spec.task), learner.settings_type()))
        )
        self._parameters = {"learner": spec.learner} | {k: v for k, v in given.items() if v != usual.get(k)}

    def _ask(self, x: Any) -> Any:
        """One row's answer. The caller holds the lock, since the next call writes over it."""
        if self._label_age:
            self._label_age.begin_query(x.copy() if type(x) is dict else x)
        return self._rows.run(x, None, QUERY)

    def _check_keys(self, x: Any) -> None:
        if self._columns is not None:
            check_keys(x.keys(), self._pipeline, type(self).__name__)

    def _weights(self, given: Any, n_rows: int) -> Any:
        if given is None:
            return None
        if not self._supervised:
            raise ConfigError("row weights are for classification and regression")
        values, faults = np.asarray(given), dict[int, BadRecordError]()
        if values.shape not in ((n_rows,), ()):
            raise DataError(f"sample_weight has the shape {values.shape}, but X has {n_rows} rows")
        spec = self._pipeline.spec
        weights = read_weights(np.broadcast_to(values, n_rows).tolist(), spec, spec.cell_makers(), faults)
        for row, fault in faults.items():
            raise BadRecordError(fault.code, f"row {row}: {fault}")
        return weights

    def _learn_many(self, X: Any, y: Any, sample_weight: Any = None) -> list[Any]:
        """The answers, which were made before each row was learned."""
        with self._lock:
            table = as_table(X, self._pipeline.spec.named_fields)
            return self._learn_table(table, y, None, self._weights(sample_weight, len(table)))

    def _learn_table(self, table: Table, y: Any, order: NDArray[np.int64] | None, weights: Any) -> list[Any]:
        if y is None and self._supervised:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        labels = as_labels(y, len(table))
        match_columns(table, self._columns, self._pipeline, type(self).__name__, learning=True)
        if (reader := self._reader_for(table)) is not self._reader:  # What the column has shown holds from now on.
            self._pipeline.spec = reader.spec
            self._adopt(self._pipeline, self._columns)
        self._columns, self._rows.changes = table.names or self._columns, []
        self._pipeline.task.label_age.end_queries()
        return self._run(table, labels, order, reader, learning=True, weights=weights)

    def _predict_many(self, X: Any) -> list[Any]:
        with self._lock:
            if not self.__sklearn_is_fitted__():
                from sklearn.exceptions import NotFittedError

                raise NotFittedError(
                    f"This {type(self).__name__} is not fitted yet: call `fit` or `partial_fit` first."
                )
            table = as_table(X, self._pipeline.spec.named_fields)
            match_columns(table, self._columns, self._pipeline, type(self).__name__, learning=False)
            if table.names is None:
                keys = {key for record in X[:_KEYS_CHECKED] if isinstance(record, Mapping) for key in record}
                check_keys(keys, self._pipeline, type(self).__name__)
            return self._run(table, as_labels(None, len(table)), None, self._reader_for(table), learning=False)

    def _reader_for(self, table: Table) -> ColumnReader:
        """The usual one, unless the table's times show a format that the model has not been told."""
        spec, survey = self._pipeline.spec, FormatSurvey()
        if spec.time and spec.uses_times and not spec.time_format:
            survey.add(table.values(spec.time))
        time_format = survey.conclude()
        return ColumnReader(msgspec.structs.replace(spec, time_format=time_format)) if time_format else self._reader

    def _run(
        self,
        table: Table,
        labels: NDArray[Any],
        order: NDArray[np.int64] | None,
        reader: ColumnReader,
        learning: bool,
        weights: Any = None,
    ) -> list[Any]:
        answers: list[Any] = []
        for first in range(0, len(table), _ROWS_PER_BATCH):
            part = slice(first, min(first + _ROWS_PER_BATCH, len(table)))
            rows: Rows = part if order is None else order[part]
            batch = table.batch(rows, labels[rows], reader)
            batch.weights = None if weights is None else weights[rows]
            if self._label_age and not learning and not first:
                self._label_age.begin_query((len(table), xxhash.xxh3_64_intdigest(batch.cells.data)))
            outcome = self._pipeline.process(batch, strict=True) if learning else self._pipeline.predict(batch)
            self._rows.changes += [fields for _, fields in outcome.changes]
            for position, fault in outcome.rejected:
                row = first + position if order is None else order[first + position]
                kept = "; the rows before it were learned" if learning and order is None and row else ""
                raise BadRecordError(fault.code, f"row {row}: {fault}{kept}")
            answers += (each for _, each in outcome.answers)
        return answers
