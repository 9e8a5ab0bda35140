"""What Python callers pass as `X` and `y`, as batches: arrays, data frames, Arrow tables and lists of dicts."""

import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tideturn.errors import DataError, quoted
from tideturn.learners.base import Ints
from tideturn.pipeline.input.batch import Batch, Coded
from tideturn.pipeline.input.cells import NestedValue
from tideturn.pipeline.input.columns import ColumnReader
from tideturn.pipeline.input.records import field_of

Rows = slice | Ints


class Table(ABC):
    names: list[str] | None = None  # Of the columns. Dicts have none.
    is_named = True  # If not, the names are only positions.

    def __init__(self, data: Any) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    @abstractmethod
    def batch(self, rows: Rows, labels: NDArray[Any] | None, reader: ColumnReader) -> Batch:
        """Without `labels`, the table holds its own."""

    @abstractmethod
    def values(self, name: str) -> Any:
        """One field's, in order. There are none if the table lacks it."""


class _Records(Table):
    def batch(self, rows: Rows, labels: NDArray[Any] | None, reader: ColumnReader) -> Batch:
        records = self._data[rows] if isinstance(rows, slice) else map(self._data.__getitem__, rows.tolist())
        listed = None if labels is None else list(labels) if labels.dtype.kind in "Mm" else labels.tolist()
        return reader.records.read(list(records), listed)

    def values(self, name: str) -> Any:
        return (field_of(record, name) for record in self._data if isinstance(record, dict))


class _Matrix(Table):
    def __init__(self, data: Any) -> None:
        super().__init__(data.tocsr() if hasattr(data, "tocsr") else as_array(data, "X"))
        if self._data.ndim != 2:
            raise DataError(
                f"X must have 2 dimensions, but its shape is {self._data.shape}. Reshape your data with "
                "reshape(-1, 1) if it has a single feature, or with reshape(1, -1) if it is a single row."
            )
        self.names: list[str] = list(map(str, range(self._data.shape[1])))
        self.is_named = False

    def __len__(self) -> int:
        return int(self._data.shape[0])

    def batch(self, rows: Rows, labels: NDArray[Any] | None, reader: ColumnReader) -> Batch:
        part = self._data[rows]
        part = part.toarray() if hasattr(part, "toarray") else part
        with suppress(NestedValue, OverflowError):
            if labels is not None:
                return reader.read_matrix(part, labels, self.names)
        return reader.read_table(len(part), dict(zip(self.names, part.T, strict=True)), labels)

    def values(self, name: str) -> Any:
        return self._data[:, self.names.index(name)] if name in self.names else ()


class _Frame(Table):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        self.names: list[str] = list(map(str, frame.columns))
        self.is_named = self.names != list(map(str, range(len(self.names))))
        series = [column for _, column in frame.items()]
        self._columns = list(map(_frame_column, series))
        self._are_categories = [str(column.dtype).startswith(("category", "dictionary")) for column in series]

    def batch(self, rows: Rows, labels: NDArray[Any] | None, reader: ColumnReader) -> Batch:
        parts = {name: _part(column, rows) for name, column in zip(self.names, self._columns, strict=True)}
        batch = reader.read_table(len(range(len(self))[rows] if isinstance(rows, slice) else rows), parts, labels)
        batch.categorical = [name for name, is_so in zip(self.names, self._are_categories, strict=True) if is_so]
        return batch

    def values(self, name: str) -> Any:
        return self._columns[self.names.index(name)] if name in self.names else ()


class _Arrow(Table):
    def __init__(self, data: Any, named_fields: Collection[str]) -> None:
        import pyarrow as pa

        from tideturn.pipeline.input.arrow import without_index

        super().__init__(without_index(pa.table(data), named_fields))
        self.names: list[str] = self._data.schema.names

    def batch(self, rows: Rows, labels: NDArray[Any] | None, reader: ColumnReader) -> Batch:
        import pyarrow as pa

        part = self._data[rows] if isinstance(rows, slice) else self._data.take(rows)
        return reader.read_arrow(pa.concat_batches(part.to_batches()).rename_columns(self.names), labels)

    def values(self, name: str) -> Any:
        from tideturn.pipeline.input.arrow import json_values

        chunks = self._data.column(self.names.index(name)).chunks if name in self.names else ()
        return (value for chunk in chunks for value in json_values(chunk))


def as_table(X: Any, named_fields: Collection[str]) -> Table:
    if hasattr(X, "iloc") and hasattr(X, "columns"):
        table: Table = _Frame(X)
    elif hasattr(X, "__arrow_c_stream__") and not hasattr(X, "ndim"):  # As those of Polars and DuckDB have too.
        table = _Arrow(X, named_fields)
    elif isinstance(X, Sequence) and (not X or isinstance(X[0], Mapping)):
        table = _Records(X)
    else:
        table = _Matrix(X)
    if table.names and len(set(table.names)) < len(table.names):
        raise DataError(f"two columns of X are named {quoted(max(table.names, key=table.names.count))}")
    return table


def as_labels(y: Any, n_rows: int) -> NDArray[Any]:
    labels = np.full(n_rows, np.nan) if y is None else as_array(y, "y")
    if labels.shape[1:] == (1,):
        from sklearn.exceptions import DataConversionWarning

        warnings.warn("A column-vector y was passed when a 1d array was expected.", DataConversionWarning, stacklevel=4)
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise DataError(f"y should be a 1d array, but its shape is {labels.shape}")
    if len(labels) != n_rows:
        raise DataError(f"X has {n_rows} rows, but y has {len(labels)}")
    return labels


def as_array(values: Any, name: str) -> NDArray[Any]:
    if isinstance(values, list | tuple):  # Left to itself, NumPy would turn numbers and text into text alone.
        return np.array(values, object)
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data)
    if getattr(values, "hasnans", False) and not isinstance(values.dtype, np.dtype):
        return np.asarray(values.astype(object))  # Otherwise pandas makes floats of whole numbers that have gaps.
    array = np.asarray(values)
    if array.dtype.kind == "c":
        raise DataError(f"Complex data not supported, and {name} holds some")
    return array


def _frame_column(series: Any) -> Any:
    """pandas' own text and categories stay as they are: making a Python object of each would take most of the time."""
    if series.dtype.name in ("str", "string", "category"):
        return series.array
    if isinstance(series.dtype, sys.modules["pandas"].ArrowDtype) and series.dtype.kind not in "iufb":
        import pyarrow as pa

        from tideturn.pipeline.input.arrow import json_values

        return np.fromiter(json_values(pa.array(series.array)), object, len(series))
    return as_array(series, f"column {series.name!r}")


def _part(column: Any, rows: Rows) -> Any:
    if isinstance(column, np.ndarray):
        return column[rows]
    codes, values = column[rows].factorize()
    return Coded(values.tolist(), codes)
