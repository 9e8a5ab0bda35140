"""How many rows have passed since the latest label, for learners that lean on recent labels."""

import numpy as np

from tideturn.learners.base import STALE, UNLABELLED, Arrays, Ints
from tideturn.learners.compiling import row_kernel

_IN_STREAM, _QUERIED = range(2)


@row_kernel()
def _count_ages(counts: Ints, labels: Ints, in_stream: bool, ages: Ints) -> None:
    age = counts[_IN_STREAM] + (0 if in_stream else counts[_QUERIED])
    for i in range(len(labels)):
        ages[i] = min(age, STALE)
        age = ages[i] + 1 if labels[i] == UNLABELLED else 0
    if in_stream:
        counts[_IN_STREAM] = age


class LabelAge:
    def __init__(self) -> None:
        self._counts = np.zeros(2, np.int64)

    def of_rows(self, labels: Ints, in_stream: bool) -> Ints:
        """The age of the latest label at each row. Rows that are not `in_stream` are queries, and leave no trace."""
        ages = np.empty(len(labels), np.int64)
        _count_ages(self._counts, labels, in_stream, ages)
        return ages

    def set_queried(self, n_rows: int) -> None:
        """Queries are answered as if this many rows had come before them. This is no part of the state."""
        self._counts[_QUERIED] = n_rows

    def make_stale(self) -> None:
        """For when the rows that were learned had no order, so that none of them is the latest."""
        self._counts[_IN_STREAM] = STALE

    def state(self) -> Arrays:
        return {"label_age": self._counts[:_QUERIED]}

    def restore(self, arrays: Arrays) -> None:
        self._counts[:_QUERIED] = arrays["label_age"]
