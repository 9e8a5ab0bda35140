"""Rows on their way into a pipeline, as cells that no model has yet given a meaning."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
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
    ids: Sequence[Any] | None = None
    times: Floats | None = None  # Epoch seconds.
    categorical: Collection[str] = ()  # Fields whose values the data itself declares to be names.

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Sequence[int]) -> "Batch":
        """A batch of some of the rows."""
        columns, starts = self.columns, self.starts
        if len(starts):
            chosen = np.concatenate([np.arange(starts[row], starts[row + 1]) for row in rows])
            cells, columns = self.cells[chosen], columns[chosen]
            starts = np.cumsum([0, *(starts[row + 1] - starts[row] for row in rows)])
        else:
            cells = self.cells.reshape(len(self), len(columns))[rows].ravel()
        return Batch(
            cells,
            columns,
            starts,
            self.labels[rows],
            {position: self.unreadable[row] for position, row in enumerate(rows) if row in self.unreadable},
            lambda position: self.features_of(rows[position]),
            lambda position: self.label_of(rows[position]),
            None if self.ids is None else [self.ids[row] for row in rows],
            None if self.times is None else self.times[rows],
            self.categorical,
        )
