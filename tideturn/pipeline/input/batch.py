"""Rows on their way into a pipeline, as cells that no model has yet given a meaning."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from tideturn.errors import BadRecordError
from tideturn.learners.base import Floats, Ints

SAME_COLUMNS = np.zeros(0, np.int64)


def name_keys(names: Iterable[str]) -> Ints:
    """Field names as kernels see them."""
    digests = [xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) >> 1 for name in names]
    return np.array(digests, np.int64)


@dataclass(slots=True)
class Coded:
    """A column of few different values."""

    values: list[Any]
    codes: Ints  # -1 for none.

    def __getitem__(self, row: int) -> Any:
        return None if self.codes[row] < 0 else self.values[self.codes[row]]


@dataclass(slots=True)
class Batch:
    cells: Floats  # Every row's feature cells, end to end.
    columns: Ints  # Each cell's name key; or one row's, if `starts` is SAME_COLUMNS.
    starts: Ints  # [rows + 1]: where each row's cells begin.
    labels: Floats  # [rows]: the target's cell.
    unreadable: dict[int, BadRecordError]  # Rows with no cells to speak of.
    # The values behind the cells, needed only to name a new field, category or class, or a fault.
    features_of: Callable[[int], dict[str, Any]]
    label_of: Callable[[int], Any]
    # Any named field's values as they came, with None for a row that lacks it.
    values_of: Callable[[str], Sequence[Any]] = lambda _: ()
    times: Floats | None = None  # Epoch seconds.
    categorical: Collection[str] = ()  # Fields whose values the data itself declares to be names.
    weights: Floats | None = None
    entities: Ints | None = None  # The pipeline fills this in from `values_of`.
    _columns: dict[str, Sequence[Any]] = field(default_factory=dict)

    def column(self, name: str) -> Sequence[Any]:
        """`values_of`, for a caller that comes back for a few rows at a time."""
        if len(self.labels) == 1:  # A batch of one may be written over.
            return self.values_of(name)
        if name not in self._columns:
            self._columns[name] = self.values_of(name)
        return self._columns[name]

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Sequence[int]) -> "Batch":
        """A batch of some of the rows."""
        columns, starts, picked = self.columns, self.starts, np.array(rows, np.int64)
        if len(starts):
            firsts, lengths = starts[picked], np.diff(starts)[picked]
            starts = np.concatenate([[0], lengths.cumsum()])
            chosen = np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], lengths)
            cells, columns = self.cells[chosen], columns[chosen]
        else:
            cells = self.cells.reshape(len(self), len(columns))[picked].ravel()
        return Batch(
            cells,
            columns,
            starts,
            self.labels[picked],
            {
                i: self.unreadable[row]
                for i, row in enumerate(rows if self.unreadable else ())
                if row in self.unreadable
            },
            lambda position: self.features_of(rows[position]),
            lambda position: self.label_of(rows[position]),
            lambda name: list(map(self.values_of(name).__getitem__, rows)),
            None if self.times is None else self.times[picked],
            self.categorical,
            None if self.weights is None else self.weights[picked],
        )
