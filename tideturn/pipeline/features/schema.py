"""The fields, categories and classes met so far, and the admission of new ones."""

import math
from typing import Any, NamedTuple

import numpy as np

from tideturn.errors import BadRecordError, quoted
from tideturn.learners.base import Arrays, Floats, Ints, Names, Shape
from tideturn.pipeline.features.dictionaries import (
    ABSENT,
    CLOCK,
    COUNTERS,
    N_REPLACED,
    enter,
    new_dictionaries,
    replace_class,
    stalest_class,
)
from tideturn.pipeline.features.encoding import (
    BAD_TARGET,
    FLAGS,
    MAX_MAGNITUDE,
    NAME_KEY,
    NEW_CATEGORICAL,
    NEW_CATEGORY,
    NEW_CLASS,
    NEW_NUMERIC,
    NOT_A_NUMBER,
    OUT_OF_RANGE,
    encode_rows,
    key_of,
)
from tideturn.pipeline.input.batch import Batch, name_keys
from tideturn.pipeline.input.cells import LARGEST_EXACT, NESTED_TYPES, as_json_value
from tideturn.pipeline.input.spellings import is_in_doubt, plain_text, spelled_number
from tideturn.pipeline.spec import Spec

MAX_FRACTIONAL_CLASSES = 20  # Enough for half-star ratings; more means a continuous target.
MAX_LABEL_LENGTH = 1000
_SHOWN_LENGTH = 100  # Of a category. Its identity is the hash of the whole text.
_CELLS_PER_STEP = 1 << 15  # Few enough to stay in the CPU's cache between kernels.


class Rows(NamedTuple):
    features: Floats  # [row, feature]
    labels: Ints  # A class, or UNLABELLED; for regression, 0 where there is a target.
    targets: Floats  # For regression; NaN where there is none.
    times: Floats | None
    texts: list[dict[str, str]] | None = None  # Each row's categories in full, for a learner that `reads_text`.


class Schema:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._numeric_target = spec, spec.task == "regression"
        self.features: list[str] = []
        self.categories: dict[str, list[str]] = {}  # By categorical feature, in feature order, then by code.
        self.classes: list[Any] = []
        self._dictionaries = new_dictionaries(0, spec.max_categories)
        self._class_dictionary = new_dictionaries(1, spec.max_classes)[0]
        numbers = map(spelled_number, sorted(spec.missing_values))
        self._missing_numbers = np.array([number for number in numbers if number is not None], np.float64)
        self._notes, self._n_notes = np.zeros((FLAGS + 1, 0), np.int64), 0
        self._add_features(spec.declared_fields)

    @property
    def shape(self) -> Shape:
        # Room for categories doubles, so that learners are seldom reshaped.
        bounds = {name: max(4, 1 << len(values).bit_length()) for name, values in self.categories.items()}
        return Shape(tuple(bounds.get(name, 0) for name in self.features), len(self.classes))

    @property
    def names(self) -> Names:
        categories = [["(other)", *self.categories[f]] if f in self.categories else [] for f in self.features]
        return Names(self.features, categories, self.classes)

    @property
    def n_replaced_classes(self) -> int:
        return int(self._class_dictionary[COUNTERS, N_REPLACED])

    def texts_of(self, batch: Batch, row: int) -> dict[str, str]:
        """A row's values in the categorical fields, whether or not they have a code."""
        values = batch.features_of(row)
        return {name: _category_text(values[name]) for name in self.categories if name in values}

    def encode(self, batch: Batch, first: int, stop: int, learning: bool) -> tuple[Rows, int]:
        """Rows from `first` on, valid until the next call, and the next row's flags."""
        n_rows, flags = self._encode(batch, first, min(stop, first + len(self._rows)), learning)
        times = None if batch.times is None else batch.times[first : first + n_rows]
        return Rows(self._rows[:n_rows], self._labels[:n_rows], self._targets[:n_rows], times), flags

    def encode_one(self, batch: Batch, learning: bool) -> Rows | None:
        """The first row, unless it has a flag."""
        return None if self._encode(batch, 0, 1, learning)[1] else self._one_row

    def features_of(self, batch: Batch) -> Floats:
        """Every row's features, as a query sees them. A bad cell is missing."""
        features, row = np.empty((len(batch), len(self.features))), 0
        while row < len(batch):
            n_rows, flags = self._encode(batch, row, min(len(batch), row + len(self._rows)), learning=False)
            n_rows += bool(flags)
            features[row : row + n_rows] = self._rows[:n_rows]
            row += n_rows
        return features

    def _encode(self, batch: Batch, first: int, stop: int, learning: bool) -> tuple[int, int]:
        if self._n_notes < len(batch.columns):
            self._notes, self._n_notes = np.zeros((FLAGS + 1, len(batch.columns)), np.int64), len(batch.columns)
        return encode_rows(
            batch.cells,
            batch.columns,
            batch.starts,
            batch.labels,
            first,
            stop,
            learning,
            self._numeric_target,
            self._fields,
            self._dictionaries,
            self._class_dictionary,
            self._missing_numbers,
            self._notes,
            self._rows,
            self._labels,
            self._targets,
        )

    def fault(self, batch: Batch, row: int, flags: int) -> BadRecordError | None:
        """Why the features of the row at which `encode` has just stopped are refused, if they are."""
        cells = self._flagged_cells(batch, row, flags)
        for name, value, flag, _ in cells:
            if flag in (NOT_A_NUMBER, NEW_CATEGORICAL) and (doubt := _doubt_about(value)):
                return BadRecordError("not_a_number", f"{quoted(name)} holds {quoted(value)}{doubt}")
            if flag == NOT_A_NUMBER:
                return BadRecordError("not_a_number", f"{quoted(name)} is numeric, but holds {quoted(value)}")
            if flag == OUT_OF_RANGE:
                detail = f"{quoted(name)} is infinite, or larger than {MAX_MAGNITUDE:g}"
                return BadRecordError("out_of_range", detail)
        new = [name for name, _, flag, _ in cells if flag in (NEW_NUMERIC, NEW_CATEGORICAL)]
        if new and len(self.features) + len(new) > self._spec.max_features:
            detail = f"{quoted(new[-1])} would pass the limit of {self._spec.max_features} features (max_features)"
            return BadRecordError("too_many_features", detail)
        return None

    def refuse_label(self, batch: Batch, row: int, flags: int) -> BadRecordError | None:
        """Why that row's label cannot be learned, if it cannot."""
        if not flags & (BAD_TARGET | NEW_CLASS):
            return None
        label = batch.label_of(row)
        if isinstance(label, NESTED_TYPES):
            return BadRecordError("unsupported_value", "the target must be a single value, not an object or array")
        if flags & BAD_TARGET:
            doubt = _doubt_about(label) or " is not a finite number"
            return BadRecordError("not_a_number", f"the target {quoted(label)}{doubt}")
        if math.isinf(batch.labels[row]):
            return BadRecordError("out_of_range", f"the target {quoted(label)} is infinite, or of no usable type")
        if len(str(label)) > MAX_LABEL_LENGTH:
            return BadRecordError("too_large", f"the label {quoted(label)} is over {MAX_LABEL_LENGTH} characters")
        rivals = self._rival_classes(label)
        if not len(rivals) or stalest_class(self._class_dictionary, rivals) is not None:
            return None
        self._class_dictionary[COUNTERS, CLOCK] += 1  # The known classes go stale even if only new ones come.
        if len(rivals) < self._spec.max_classes:
            detail = (
                f"the target looks continuous: {label} is one of over {MAX_FRACTIONAL_CLASSES} different "
                "fractions, and classification needs a few recurring labels; is the task regression?"
            )
            return BadRecordError("continuous_target", detail)
        detail = f"the label {quoted(label)} would pass the limit of {len(self.classes)} classes (max_classes)"
        return BadRecordError("too_many_classes", f"{detail}; is the target continuous, or an id?")

    def admit(self, batch: Batch, row: int, flags: int) -> int | None:
        """Take in what is new in that row. If a stale class has given way to its label, returns that class's code."""
        cells = self._flagged_cells(batch, row, flags)
        new = {
            name: flag == NEW_CATEGORICAL or name in batch.categorical
            for name, _, flag, _ in cells
            if flag in (NEW_NUMERIC, NEW_CATEGORICAL)
        }
        if new:
            self._add_features(new)
        for name, value, flag, cell in cells:
            if flag == NEW_CATEGORY or new.get(name):
                code = enter(self._dictionaries[self._dictionary_of[name]], key_of(cell))
                self.categories[name][code : code + 1] = [_category_name(value, cell)]
        if not flags & NEW_CLASS:
            return None
        label, key = _storable(batch.label_of(row)), key_of(batch.labels[row])
        rivals = self._rival_classes(label)
        stale = stalest_class(self._class_dictionary, rivals) if len(rivals) else None
        if stale is None:
            enter(self._class_dictionary, key)
            self.classes.append(label)
        else:
            replace_class(self._class_dictionary, stale, key)
            self.classes = [*self.classes[:stale], label, *self.classes[stale + 1 :]]  # Others may hold the old list.
        return stale

    def warnings(self) -> list[str]:
        """Fields that one stray word at the start has made categorical."""
        return [
            f"{quoted(name)} is read as categories because it began with {quoted(values[0])}, but nearly all its "
            "values are numbers; list it under `numeric` or `categorical`"
            for name, values in self.categories.items()
            if name not in self._spec.categorical
            and len(values) >= 20
            and sum(spelled_number(value) is not None for value in values) >= 0.9 * len(values)
        ]

    def state(self) -> tuple[dict[str, Any], Arrays]:
        words = {
            "features": self.features,
            "categories": list(self.categories.items()),
            "classes": self.classes,
        }
        return words, {"categories": self._dictionaries, "classes": self._class_dictionary}

    def restore(self, words: dict[str, Any], arrays: Arrays) -> None:
        self.features, self.categories = words["features"], dict(words["categories"])
        self.classes = words["classes"]
        self._dictionaries, self._class_dictionary = arrays["categories"], arrays["classes"]
        self._add_features({})

    def _flagged_cells(self, batch: Batch, row: int, flags: int) -> list[tuple[str, Any, int, float]]:
        """(name, value, flag, cell) of each cell with a flag, by name: key order never matters."""
        if not flags & ~(NEW_CLASS | BAD_TARGET):
            return []
        values = list(batch.features_of(row).items())
        start = batch.starts[row] if len(batch.starts) else row * len(values)
        notes = self._notes[FLAGS, : len(values)]
        judged = [(*values[j], int(notes[j]), batch.cells[start + j]) for j in np.flatnonzero(notes)]
        return sorted(judged, key=lambda cell: cell[0])

    def _rival_classes(self, label: Any) -> Ints:
        """The codes of the classes of which one must give way to a new label. There are none while there is room."""
        fractions = np.flatnonzero(list(map(_is_fractional, self.classes)) if _is_fractional(label) else [])
        if len(fractions) >= MAX_FRACTIONAL_CLASSES:
            return fractions
        return np.arange(len(self.classes) if len(self.classes) >= self._spec.max_classes else 0)

    def _add_features(self, is_categorical: dict[str, bool]) -> None:
        names = sorted(is_categorical, key=lambda name: (name.lower(), name))
        self.features += names
        self.categories |= {name: [] for name in names if is_categorical[name]}
        added = new_dictionaries(len(self.categories) - len(self._dictionaries), self._spec.max_categories)
        self._dictionaries = np.concatenate([self._dictionaries, added])
        self._dictionary_of = {name: index for index, name in enumerate(self.categories)}
        dictionaries = [self._dictionary_of.get(name, ABSENT) for name in self.features]
        fields = np.array([name_keys(self.features), range(len(self.features)), dictionaries], np.int64)
        self._fields = np.ascontiguousarray(fields[:, np.argsort(fields[NAME_KEY])])
        n_rows = max(16, _CELLS_PER_STEP // max(8, len(self.features)))
        self._rows, self._labels = np.empty((n_rows, len(self.features))), np.empty(n_rows, np.int64)
        self._targets = np.empty(n_rows)
        self._one_row = Rows(self._rows[:1], self._labels[:1], self._targets[:1], None)


def _doubt_about(value: Any) -> str:
    is_doubtful = isinstance(value, str) and is_in_doubt(plain_text(value))
    return ', which could be a whole number or a fraction; set `decimal` to "." or ","' * is_doubtful


def _is_fractional(label: Any) -> bool:
    number = spelled_number(str(label))
    return number is not None and not number.is_integer()


def _category_name(value: Any, cell: float) -> str:
    """The same however the value came: 7, 7.0 and "7" are one category."""
    return _category_text(float(cell) if abs(cell) < LARGEST_EXACT else value)[:_SHOWN_LENGTH]


def _category_text(value: Any) -> str:
    value = _storable(value)
    return f"{value + 0.0:.17g}" if type(value) is float and value.is_integer() else str(value).strip()


def _storable(value: Any) -> Any:
    """The value as JSON can hold it."""
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    value = value if isinstance(value, str | float) else as_json_value(value)
    return value if type(value) is int else str(value).encode(errors="replace").decode()
