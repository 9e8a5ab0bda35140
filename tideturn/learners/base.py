"""The contract that every learner keeps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Records = NDArray[Any]  # A structured array.
Arrays = dict[str, NDArray[Any]]

UNLABELLED = -1
# The code of every category that has none of its own: unseen so far, or too rare for a full dictionary.
OTHER = 0
STALE = 1 << 40  # The greatest age of a label, in rows. After `fit`, every label is this old.
NO_MEMOS: Floats = np.zeros((0, 0))  # Where labels come at once, or a part's opinions are not wanted.
NO_TERMS: Ints = np.zeros((0, 0), np.int64)
NO_WEIGHTS: Floats = np.zeros(0)


class Shape(NamedTuple):
    """What the rows look like. Features and classes are only ever appended, and `n_values` only grows."""

    n_values: tuple[int, ...] = ()  # Per feature: 0 if numeric, else a bound on its category codes.
    n_classes: int = 0


class Names(NamedTuple):
    """The user's words for a shape's numbers."""

    features: Sequence[str]
    categories: Sequence[Sequence[Any]]  # Per feature and code; empty for a numeric feature.
    classes: Sequence[Any]


def resized(array: NDArray[Any], *shape: int) -> NDArray[Any]:
    """A copy with its leading axes cut, or padded with zeros, to the given lengths."""
    result = np.zeros(shape + array.shape[len(shape) :], array.dtype)
    overlap = tuple(map(slice, map(min, shape, array.shape)))
    result[overlap] = array[overlap]
    return result


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A learner's settings. Each has a default, bounds and a description, in `msgspec.Meta`."""


class Learner(ABC):
    """A model whose state depends only on the rows that it has learned and the shapes it was given.

    Neither the way that rows are split into calls, nor rows that are only predicted, nor a trip
    through `state` and `restore` may change one bit of what follows.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    most_features: ClassVar[float] = math.inf  # For a learner that stores their numbers, or codes, in few bits.
    most_values: ClassVar[float] = math.inf
    # If so, the pipeline sets `texts` before each call to `run`. For each of the call's rows, it has the values of the
    # categorical fields in full, by name. A row that was stored by a release without this has none.
    reads_text: ClassVar[bool] = False
    texts: Sequence[Mapping[str, str]] = ()
    names: Callable[[], Names]  # Set by the pipeline, for a learner that cannot do without words.

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.shape = Shape()

    @abstractmethod
    def reshape(self, shape: Shape) -> None:
        """Make room for a larger shape and set `self.shape`. Earlier rows lack the new features."""

    @abstractmethod
    def describe(self, names: Names) -> dict[str, Any]:
        """The model as a person would read it, in plain JSON types. Changes nothing.

        `tideturn inspect` shows a list of flat dicts as a table, and a dict with `children` as a tree.
        """

    @abstractmethod
    def state(self) -> Arrays:
        """Everything learned, random state included and spare capacity left out. May be views."""

    @abstractmethod
    def restore(self, arrays: Arrays) -> None:
        """Take over a `state`. Called on a new learner, after one `reshape` to the saved shape."""


class Change(NamedTuple):
    """A change of concept that a learner has noticed for itself."""

    position: int  # The row, in the latest call to `run`, at which it was noticed.
    delay: int  # Labelled rows since it began.
    error_before: float
    error_after: float
    details: dict[str, Any]  # More fields for the event, in the user's words.


class SupervisedLearner(Learner):
    # If so, its `changes` are published in place of those that the pipeline's detector finds.
    notices_changes: ClassVar[bool] = False
    # If so, the pipeline sets `label_ages` before each call to `run` or `run_late`. For each of the call's rows, it has
    # the number of unlabelled rows since the latest labelled one. It is empty where there is no pipeline.
    leans_on_recent_labels: ClassVar[bool] = False
    label_ages: Ints = np.zeros(0, np.int64)
    # If so, the pipeline likewise sets `row_terms`, [row, term], as `hashing.py` describes them.
    reads_terms: ClassVar[bool] = False
    row_terms: Ints = NO_TERMS
    # If so, the pipeline likewise sets `row_weights`, whose mean is 1. Others get a weighted sample of the labels.
    takes_weights: ClassVar[bool] = False
    row_weights: Floats = NO_WEIGHTS
    # If so, it has `run_each`. The sizes of its `state` arrays depend only on the shape and the settings, and all their
    # items, or the fields of their records, take 8 bytes.
    has_fixed_size: ClassVar[bool] = False
    # A part of this learner, of fixed size and with the same settings, that stands in for it as a group's own.
    for_groups: ClassVar[type["SupervisedLearner"] | None] = None

    def changes(self, names: Callable[[], Names]) -> list[Change]:
        """Those of the latest call to `run`, in row order. They are no part of the state."""
        return []

    @property
    def memo_width(self) -> int:
        """How many numbers `run_late` notes for a row. As the shape grows, zeros are appended to old memos."""
        return 0

    @abstractmethod
    def run(self, rows: Floats, truths: Any, outputs: Floats, /) -> None: ...

    def run_late(self, rows: Floats, truths: Any, outputs: Floats, memos: Floats) -> None:
        """`run`, where every row is first only predicted, and comes again later with its label.

        A row that is only predicted fills its memo. A labelled row brings that memo back, so that a
        learner which judges its own parts can go by what they said at the time. Its output is not used.
        """
        self.run(rows, truths, outputs)

    def run_each(self, states: Floats, slots: Ints, rows: Floats, truths: Any, outputs: Floats, memos: Floats) -> None:
        """`run_late`, or `run` if given `NO_MEMOS`, where row i belongs to the model in line `slots[i]` of `states`.

        states: [model, width], C order, changed in place. A line has the bytes of a model's `state` arrays, end to end
            and in their order. This learner gives only the shape, the settings and scratch space.
        """
        raise NotImplementedError


class RegressionLearner(SupervisedLearner):
    @abstractmethod
    def run(self, rows: Floats, targets: Floats, predictions: Floats, /) -> None:
        """Predict each row, then learn it unless its target is NaN. Rows are as for `ClassLearner`.

        predictions: [n, 1]; finite, or NaN while nothing has been learned.
        """


class ClassLearner(SupervisedLearner):
    @abstractmethod
    def run(self, rows: Floats, labels: Ints, probabilities: Floats, /) -> None:
        """Predict each row, then learn it unless it is `UNLABELLED`. There is at least one class.

        rows: [n, features], C order. NaN is missing; a category is its code; magnitudes are at most 1e100.
        probabilities: [n, classes], uninitialised; each row is filled and sums to 1.
        """
