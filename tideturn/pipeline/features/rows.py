"""Rows as models take them."""

import enum
from typing import Any, NamedTuple

import numpy as np

from tideturn.learners.base import UNLABELLED, Floats, Ints, resized


class Use(enum.Enum):
    """What rows may change as they pass."""

    QUERY = enum.auto()  # Nothing.
    FROZEN = enum.auto()  # They are a part of the stream, so they are scored and fill lags, but nothing learns.
    LEARN = enum.auto()


# For code that runs on every call of `learn_one`, since Python 3.11 is slow to look up the member of an enum.
QUERY, FROZEN, LEARN = Use.QUERY, Use.FROZEN, Use.LEARN


class Rows(NamedTuple):
    features: Floats  # [row, feature]
    labels: Ints  # A class, or UNLABELLED; for regression, 0 where there is a target.
    targets: Floats  # For regression; NaN where there is none.
    times: Floats | None = None
    texts: list[dict[str, str]] | None = None  # Each row's categories in full, for a learner that `reads_text`.
    first_number: int = 0  # How many rows the pipeline had taken before these.
    # With `group_by`, each row's group, and its features with that group's own codes and scaling.
    groups: list[str] | None = None
    own_features: Floats | None = None
    # Where rows form a series, each one's position in it, and the latest target that was known at the time.
    positions: Ints | None = None
    latest: Floats | None = None
    terms: Ints | None = None  # [row, term], for a learner that `reads_terms`; None if no row has any.
    weights: Floats | None = None  # NaN for a row that came when no weights were given.
    entities: Ints | None = None  # [row, entity field], as `entity_keys` gives them.
    # With a horizon that is a duration, the positions that `fill_dated_lags` returns.
    origins: Ints | None = None
    expired: Ints | None = None

    def unlabelled(self) -> "Rows":
        n_rows = len(self.labels)
        return self._replace(labels=np.full(n_rows, UNLABELLED), targets=np.full(n_rows, np.nan))

    def take(self, rows: slice | Ints) -> "Rows":
        """Some of the rows. `first_number` holds only for a slice."""
        parts = [some_of(column, rows) for column in self]
        if isinstance(rows, slice):
            parts[_FIRST_NUMBER] += rows.start or 0
        return Rows(*parts)

    def joined(self, later: "Rows") -> "Rows":
        """These rows and then the later ones, as far as a model reads them."""
        joined = {name: _joined(getattr(self, name), getattr(later, name)) for name in _READ_BY_MODELS}
        both = self, later
        if self.terms is not None or later.terms is not None:
            blocks = [np.zeros((len(rows.labels), 0), np.int64) if rows.terms is None else rows.terms for rows in both]
            width = max(block.shape[1] for block in blocks)
            joined["terms"] = np.concatenate([resized(block, len(block), width) for block in blocks])
        if self.weights is not None or later.weights is not None:
            joined["weights"] = np.concatenate(
                [np.full(len(r.labels), np.nan) if r.weights is None else r.weights for r in both]
            )
        return Rows(**joined)


_FIRST_NUMBER = Rows._fields.index("first_number")
_READ_BY_MODELS = ("features", "labels", "targets", "texts", "groups", "own_features")


def some_of(column: Any, rows: slice | Ints) -> Any:
    """Of an array or a list. Anything else holds for all rows."""
    if type(column) is np.ndarray:
        return column[rows]
    if type(column) is list:
        return column[rows] if isinstance(rows, slice) else list(map(column.__getitem__, rows.tolist()))
    return column


def _joined(first: Any, second: Any) -> Any:
    return None if first is None else first + second if type(first) is list else np.concatenate([first, second])
