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
from tideturn.pipeline.batch import SAME_COLUMNS, Batch, Coded, name_keys
from tideturn.pipeline.cells import CellMakers
from tideturn.pipeline.derived import derive
from tideturn.pipeline.spec import Spec

_FEW_VALUES = 64
_FLOAT = np.dtype(np.float64)


class ColumnReader:
    """Reads columns of single values. Each distinct text is still given its cell by `CellMakers`."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._makers = CellMakers(spec.missing_values)
        self._features = functools.lru_cache(maxsize=4)(self._find_features)

    def read_matrix(self, matrix: NDArray[Any], labels: Any) -> Batch:
        """A 2-D array, whose features are named by position."""
        if self._spec.derives_fields:
            return self.read_columns(len(matrix), {str(i): column for i, column in enumerate(matrix.T)}, labels)
        kept, names, keys = self._features(range(matrix.shape[1]))
        if len(kept) < matrix.shape[1]:
            matrix = matrix[:, kept]
        cells = self._cells(matrix.ravel())
        return self._batch(len(matrix), cells, keys, labels, lambda row: zip(names, matrix[row], strict=True))

    def read_columns(self, n_rows: int, columns: dict[str, Any], labels: Any) -> Batch:
        """Named lists, NumPy arrays or Arrow arrays."""
        faults: dict[int, BadRecordError] = {}
        times, derived = derive(
            self._spec, lambda name: _as_list(columns.get(name, [None] * n_rows)), self._makers, faults
        )
        columns = columns | derived
        _, names, keys = self._features(tuple(columns))
        cells = np.empty((n_rows, len(names)))
        for position, name in enumerate(names):
            column = columns[name]
            cells[:, position] = column if getattr(column, "dtype", None) is _FLOAT else self._cells(column)
        batch = self._batch(
            n_rows, cells.ravel(), keys, labels, lambda row: ((name, columns[name][row]) for name in names)
        )
        batch.times, batch.unreadable = times, faults
        return batch

    def _find_features(self, names: Sequence[Any]) -> tuple[list[int], list[str], Any]:
        kept = [position for position, name in enumerate(names) if self._spec.is_feature(str(name))]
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
            return np.ascontiguousarray(column, np.float64)
        if column.dtype.kind == "b":
            return np.where(column, self._makers.cell(True), self._makers.cell(False))
        return self._makers.cells(column.tolist())

    def _arrow_cells(self, column: Any) -> NDArray[Any]:
        if _is_number(column.type):
            numbers: NDArray[Any] = column.to_numpy(zero_copy_only=False)
            return numbers
        coded = column.dictionary_encode()
        cells = np.append(self._distinct_cells(coded.dictionary), math.nan)
        codes = coded.indices.cast("int64").fill_null(-1) if coded.null_count else coded.indices
        return np.asarray(cells.take(codes.to_numpy()))

    def _distinct_cells(self, values: Any) -> Floats:
        """Many different values are most often numbers with a few markers among them, which Arrow can parse."""
        if len(values) > _FEW_VALUES and values.type == "string":
            import pyarrow as pa
            import pyarrow.compute as pc

            marked = pc.is_in(values, pa.array(self._spec.missing_values, pa.string()))
            with suppress(pa.ArrowInvalid):
                cells: Floats = as_numbers(pc.if_else(marked, None, values)).to_numpy(zero_copy_only=False).copy()
                cells[marked.to_numpy(zero_copy_only=False)] = self._makers.cells(values.filter(marked).to_pylist())
                return cells
        return self._makers.cells(values.to_pylist())


def as_numbers(text: Any) -> Any:
    """ArrowInvalid if a value is no number. Arrow takes long to fail on many, so a few are tried first."""
    text[:_FEW_VALUES].cast("float64")
    return text.cast("float64")


@functools.lru_cache(maxsize=64)
def _is_number(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_integer(kind) or types.is_floating(kind))


@functools.lru_cache(maxsize=64)
def is_flat(kind: Any) -> bool:
    """Whether an Arrow type can be read as a column."""
    from pyarrow import types

    tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_string, types.is_large_string)
    return any(test(kind.value_type if types.is_dictionary(kind) else kind) for test in tests)


def _writeable(cells: Floats) -> Floats:
    """A kernel is compiled for one type of array, and being read-only is part of the type."""
    return cells if cells.flags.writeable else cells.copy()


def _as_list(column: Any) -> list[Any]:
    if isinstance(column, np.ndarray):
        return list(column) if column.dtype.kind == "M" else list(column.tolist())  # tolist makes integers of times.
    return list(column.to_pylist() if hasattr(column, "to_pylist") else column)


def _plain(value: Any) -> Any:
    return value.as_py() if hasattr(value, "as_py") else value
