"""How many rows have passed since the latest label, for learners that lean on recent labels."""

import numpy as np

from tideturn.learners.base import STALE, UNLABELLED, Arrays, Ints
from tideturn.learners.compiling import entry_kernel


@entry_kernel
def _count_ages(age: int, labels: Ints, ages: Ints) -> int:
    """Given the age at the first row, returns the age after the last."""
    for i in range(len(labels)):
        ages[i] = min(age, STALE)
        age = ages[i] + 1 if labels[i] == UNLABELLED else 0
    return age


class LabelAge:
    def __init__(self) -> None:
        self._age = 0
        self._latest_query: object = None
        self._counts_queries = False
        self._queried = self._queried_before_it = 0

    def of_rows(self, labels: Ints, in_stream: bool) -> Ints:
        """The age of the latest label at each row. Rows that are not `in_stream` are queries, and leave no trace."""
        ages = np.empty(len(labels), np.int64)
        age = _count_ages(self._age + self._queried, labels, ages)
        if in_stream:
            self._age = age
        elif self._counts_queries:
            self._queried += len(labels)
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
            self._queried = self._queried_before_it
        else:
            self._latest_query, self._queried_before_it, self._counts_queries = query, self._queried, True

    def end_queries(self) -> None:
        """To be called before the model learns."""
        self._latest_query, self._queried, self._counts_queries = None, 0, False

    def make_stale(self) -> None:
        """For when the rows that were learned had no order, so that none of them is the latest."""
        self._age = STALE

    def state(self) -> Arrays:
        return {"label_age": np.array([self._age], np.int64)}

    def restore(self, arrays: Arrays) -> None:
        self._age = int(arrays["label_age"].item())
