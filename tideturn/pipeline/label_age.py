"""How many rows have passed since the latest label, for learners that lean on recent labels."""

import numpy as np

from tideturn.learners.base import STALE, UNLABELLED, Arrays, Ints
from tideturn.learners.compiling import entry_kernel

_IN_STREAM, _QUERIED, _COUNTS_QUERIES = range(3)


@entry_kernel
def _count_ages(counts: Ints, labels: Ints, in_stream: bool, ages: Ints) -> None:
    age = counts[_IN_STREAM] + counts[_QUERIED]
    for i in range(len(labels)):
        ages[i] = min(age, STALE)
        age = ages[i] + 1 if labels[i] == UNLABELLED else 0
    if in_stream:
        counts[_IN_STREAM] = age
    elif counts[_COUNTS_QUERIES]:
        counts[_QUERIED] += len(labels)


class LabelAge:
    def __init__(self) -> None:
        self._counts = np.zeros(3, np.int64)
        self._latest_query: object = None
        self._queried_before_it = 0

    def of_rows(self, labels: Ints, in_stream: bool) -> Ints:
        """The age of the latest label at each row. Rows that are not `in_stream` are queries, and leave no trace."""
        ages = np.empty(len(labels), np.int64)
        _count_ages(self._counts, labels, in_stream, ages)
        return ages

    def begin_query(self, query: object) -> None:
        """In Python, rows that are only predicted age the labels too, until `end_queries`. That is not stored.

        A query that equals the one before it is about the same rows, as with `predict` and then `predict_proba`.
        """
        try:
            is_repeat = bool(query == self._latest_query)
        except (ValueError, TypeError):  # Arrays and pandas' NA do not say whether they are equal.
            is_repeat = False
        if is_repeat:
            self._counts[_QUERIED] = self._queried_before_it
        else:
            self._latest_query, self._queried_before_it = query, self._counts[_QUERIED]
            self._counts[_COUNTS_QUERIES] = True

    def end_queries(self) -> None:
        """To be called before the model learns."""
        self._counts[_QUERIED] = self._counts[_COUNTS_QUERIES] = 0
        self._latest_query = None

    def make_stale(self) -> None:
        """For when the rows that were learned had no order, so that none of them is the latest."""
        self._counts[_IN_STREAM] = STALE

    def state(self) -> Arrays:
        return {"label_age": self._counts[:_QUERIED]}

    def restore(self, arrays: Arrays) -> None:
        self._counts[:_QUERIED] = arrays["label_age"]
