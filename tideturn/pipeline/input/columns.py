"""NumPy arrays and Arrow tables to batches."""

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tideturn.errors import BadRecordError
from tideturn.learners.base import Floats
from tideturn.pipeline.input.batch import SAME_COLUMNS, Batch, Coded, name_keys
from tideturn.pipeline.input.cells import NestedValue, may_be_rounded
from tideturn.pipeline.input.derived import derive
from tideturn.pipeline.input.records import RecordReader
from tideturn.pipeline.spec import Spec

_FEW_VALUES = 64
_FLOAT = np.dtype(np.float64)


class ColumnReader:
    """Reads columns of single values. Each distinct text is still given its cell by `CellMakers`."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._makers, self._times, self.records = spec.cell_makers(), spec.time_reader(), RecordReader(spec)
        self._features = functools.lru_cache(maxsize=4)(self._find_features)

    def read_matrix(self, matrix: NDArray[Any], labels: Any, names: Sequence[str]) -> Batch:
        """A 2-D array, with a name for each column."""
        if self.spec.derives_fields or self.spec.group_by or self.spec.entities or self.spec.weight:
            return self.read_columns(len(matrix), dict(zip(names, matrix.T, strict=True)), labels)
        kept, names, keys = self._features(tuple(names))
        if len(kept) < matrix.shape[1]:
            matrix = matrix[:, kept]
        cells = self._cells(matrix.ravel())
        batch = self._batch(len(matrix), cells, keys, labels, lambda row: zip(names, matrix[row], strict=True))
        batch.values_of = lambda name: _as_list(matrix[:, names.index(name)]) if name in names else [None] * len(matrix)
        return batch

    def read_arrow(self, table: Any, labels: Any = None) -> Batch:
        """An Arrow record batch. Without `labels`, it holds its own."""
        from tideturn.pipeline.input.arrow import columns_of, declared_categories

        batch = self.read_table(len(table), columns_of(table), labels)
        batch.categorical = declared_categories(table.schema)
        return batch

    def read_table(self, n_rows: int, columns: dict[str, Any], labels: Any = None) -> Batch:
        """`read_columns`, where cells may also hold objects and arrays. Without `labels`, a column holds them."""
        spec = self.spec
        if all(name in columns for name in spec.nested_names):
            with suppress(NestedValue, OverflowError, BadRecordError):  # The other reader sets aside only the bad row.
                return self.read_columns(n_rows, columns, columns.get(spec.target or "") if labels is None else labels)
        records = [dict(zip(columns, row, strict=True)) for row in zip(*map(_as_list, columns.values()), strict=True)]
        return self.records.read(records or [{}] * n_rows, None if labels is None else _as_list(labels))

    def read_columns(self, n_rows: int, columns: dict[str, Any], labels: Any) -> Batch:
        """Named lists, NumPy arrays or Arrow arrays, of single values."""
        faults: dict[int, BadRecordError] = {}
        given = columns

        def values_of(name: str) -> list[Any]:
            return _as_list(given[name]) if name in given else [None] * n_rows

        times, derived = derive(self.spec, values_of, self._times, faults)
        columns = columns | derived
        _, names, keys = self._features(tuple(columns))
        cells = np.empty((n_rows, len(names)))
        for position, name in enumerate(names):
            column = columns[name]
            cells[:, position] = column if getattr(column, "dtype", None) is _FLOAT else self._cells(column)
        batch = self._batch(
            n_rows, cells.ravel(), keys, labels, lambda row: ((name, columns[name][row]) for name in names)
        )
        batch.values_of, batch.times, batch.unreadable = values_of, times, faults
        return batch

    def _find_features(self, names: Sequence[Any]) -> tuple[list[int], list[str], Any]:
        kept = [position for position, name in enumerate(names) if self.spec.is_feature(str(name))]
        kept_names = [str(names[position]) for position in kept]
        return kept, kept_names, name_keys(kept_names)

    def _batch(self, n_rows: int, cells: Floats, keys: Any, labels: Any, items_of: Any) -> Batch:
        label_cells = np.full(n_rows, math.nan) if labels is None else self._cells(labels)
        return Batch(
            _writeable(cells),
            keys,
            SAME_COLUMNS,
            _writeable(label_cells),
            {},
            lambda row: {name: _plain(value) for name, value in items_of(row)},
            lambda row: None if labels is None else _plain(labels[row]),
        )

    def _cells(self, column: Any) -> Floats:
        if isinstance(column, list):
            return self._makers.cells(column)
        if isinstance(column, Coded):
            return self._makers.cells([*column.values, None]).take(column.codes)
        if not isinstance(column, np.ndarray):
            column = self._arrow_cells(column)
        if column.dtype.kind in "fiu":
            cells = np.ascontiguousarray(column, np.float64)
            if column.dtype.kind == "f" or not may_be_rounded(cells):
                return cells
        if column.dtype.kind == "b":
            return np.where(column, self._makers.cell(True), self._makers.cell(False))
        return self._makers.cells(_as_list(column))

    def _arrow_cells(self, column: Any) -> NDArray[Any]:
        if _is_number(column.type):
            numbers: NDArray[Any] = column.to_numpy(zero_copy_only=False)
            if not column.null_count or not may_be_rounded(numbers):  # With gaps, whole numbers come as floats.
                return numbers
        coded = column.dictionary_encode()
        cells = np.append(self._distinct_cells(coded.dictionary), math.nan)
        codes = coded.indices.cast("int64").fill_null(-1) if coded.null_count else coded.indices
        return np.asarray(cells.take(codes.to_numpy()))

    def _distinct_cells(self, values: Any) -> Floats:
        """Many different values are most often numbers with a few markers among them, which Arrow can parse."""
        if len(values) > _FEW_VALUES and values.type == "string" and self.spec.decimal != ",":
            import pyarrow as pa
            import pyarrow.compute as pc

            marked = pc.is_in(values, pa.array(self.spec.missing_values, pa.string()))
            with suppress(pa.ArrowInvalid):
                cells: Floats = as_numbers(pc.if_else(marked, None, values)).to_numpy(zero_copy_only=False).copy()
                cells[marked.to_numpy(zero_copy_only=False)] = self._makers.cells(values.filter(marked).to_pylist())
                return cells
        return self._makers.cells(values.to_pylist())


def as_numbers(text: Any) -> Any:
    """ArrowInvalid if a value is no number, or may have more digits than a float holds."""
    import pyarrow as pa

    text[:_FEW_VALUES].cast("float64")  # Arrow takes long to fail on many values.
    numbers = text.cast("float64")
    if may_be_rounded(numbers.to_numpy(zero_copy_only=False)):
        raise pa.ArrowInvalid
    return numbers


@functools.lru_cache(maxsize=64)
def _is_number(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_integer(kind) or types.is_floating(kind))


def _writeable(cells: Floats) -> Floats:
    """A kernel is compiled for one type of array, and being read-only is part of the type."""
    return cells if cells.flags.writeable else cells.copy()


def _as_list(column: Any) -> list[Any]:
    if isinstance(column, np.ndarray):
        return list(column) if column.dtype.kind in "Mm" else list(column.tolist())  # tolist makes integers of times.
    if isinstance(column, Coded):
        return list(map([*column.values, None].__getitem__, column.codes.tolist()))
    return list(column.to_pylist() if hasattr(column, "to_pylist") else column)


def _plain(value: Any) -> Any:
    return value.as_py() if hasattr(value, "as_py") else value
