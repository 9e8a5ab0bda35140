"""The fields, categories and classes met so far, and the admission of new ones."""

import math
import re
from typing import Any

import numpy as np

from tideturn.errors import BadRecordError, quoted
from tideturn.learners.base import Arrays, Floats, Ints, Names, Shape
from tideturn.pipeline.features.dictionaries import (
    ABSENT,
    CLOCK,
    CODES,
    COUNTERS,
    HAND,
    KEYS,
    N_REPLACED,
    SIZE,
    enter,
    new_dictionaries,
    replace_class,
    stalest_class,
    with_capacity,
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
from tideturn.pipeline.features.rows import LEARN, QUERY, Rows, Use
from tideturn.pipeline.input.batch import Batch, name_keys
from tideturn.pipeline.input.cells import LARGEST_EXACT, as_json_value
from tideturn.pipeline.input.labels import doubt_about, label_fault, missing_numbers
from tideturn.pipeline.input.spellings import spelled_number
from tideturn.pipeline.spec import Spec

MAX_FRACTIONAL_CLASSES = 20  # Enough for half-star ratings; more means a continuous target.
_MAX_CLASSES_OF_ALL_GROUPS = 4096
_RETIRED, _LAG = re.compile(r" \(retired, column \d+\)$"), re.compile(r":lag\d+$")
_SHOWN_LENGTH = 100  # Of a category. Its identity is the hash of the whole text.
_CELLS_PER_STEP = 1 << 15  # Few enough to stay in the CPU's cache between kernels.


class Schema:
    def __init__(self, spec: Spec) -> None:
        self._spec, self.has_numeric_target = spec, spec.task == "regression"
        # `max_classes` holds for each model, and the groups' classes may all differ.
        self._max_classes = _MAX_CLASSES_OF_ALL_GROUPS if spec.group_by else spec.max_classes
        self.features: list[str] = []
        self.categories: dict[str, list[str]] = {}  # By categorical feature, in feature order, then by code.
        self.classes: list[Any] = []
        self.newly_unread: list[int] = []  # The features that `restore` found the policy to have retired or ignored.
        self._dictionaries = new_dictionaries(0, spec.max_categories)
        self._class_dictionary = new_dictionaries(1, self._max_classes)[0]
        self._missing_numbers = missing_numbers(spec)
        self._notes, self._n_notes = np.zeros((FLAGS + 1, 0), np.int64), 0
        self._add_features(spec.declared_fields)

    @property
    def shape(self) -> Shape:
        return _shape(self.features, self.categories, self.classes)

    @property
    def names(self) -> Names:
        values = _with_lagged_classes(self.categories, self.classes)
        categories = [["(other)", *values[name]] if name in values else [] for name in self.features]
        return Names(self.features, categories, self.classes)

    @property
    def n_replaced_classes(self) -> int:
        return int(self._class_dictionary[COUNTERS, N_REPLACED])

    def texts_of(self, batch: Batch, row: int) -> dict[str, str]:
        """A row's values in the categorical fields, whether or not they have a code."""
        values = batch.features_of(row)
        return {name: _category_text(values[name]) for name in self.categories if name in values}

    def name_of_category(self, feature: int, key: int) -> str | None:
        """None if the value has no code."""
        name = self.features[feature]
        if _LAG.search(name) and not self.categories[name]:
            return str(self.classes[key - 1])
        dictionary = self._dictionaries[self._dictionary_of[name]]
        found = np.flatnonzero(dictionary[KEYS, : dictionary[COUNTERS, SIZE]] == key)
        return self.categories[name][dictionary[CODES, found[0]]] if len(found) else None

    def category_keys(self, n_rows: int) -> Ints:
        """[row, feature], for the rows that `encode` has just given: what identifies each category that they have."""
        return self._keys[:n_rows]

    def encode(self, batch: Batch, first: int, stop: int, use: Use) -> tuple[Rows, int]:
        """Rows from `first` on, valid until the next call, and the next row's flags."""
        n_rows, flags = self._encode(batch, first, min(stop, first + len(self._rows)), use)
        times = None if batch.times is None else batch.times[first : first + n_rows]
        return Rows(self._rows[:n_rows], self._labels[:n_rows], self._targets[:n_rows], times), flags

    def encode_one(self, batch: Batch, use: Use) -> Rows | None:
        """The first row, unless it has a flag."""
        return None if self._encode(batch, 0, 1, use)[1] else self._one_row

    def features_of(self, batch: Batch) -> Floats:
        """Every row's features, as a query sees them. A bad cell is missing."""
        features, row = np.empty((len(batch), len(self.features))), 0
        while row < len(batch):
            n_rows, flags = self._encode(batch, row, min(len(batch), row + len(self._rows)), Use.QUERY)
            n_rows += bool(flags)
            features[row : row + n_rows] = self._rows[:n_rows]
            row += n_rows
        return features

    def _encode(self, batch: Batch, first: int, stop: int, use: Use) -> tuple[int, int]:
        if self._n_notes < len(batch.columns):
            self._notes, self._n_notes = np.zeros((FLAGS + 1, len(batch.columns)), np.int64), len(batch.columns)
        return encode_rows(
            batch.cells,
            batch.columns,
            batch.starts,
            batch.labels,
            first,
            stop,
            use is not QUERY,
            use is LEARN,
            self.has_numeric_target,
            self._fields,
            self._dictionaries,
            self._class_dictionary,
            self._missing_numbers,
            self._notes,
            self._rows,
            self._keys,
            self._labels,
            self._targets,
        )

    def fault(self, batch: Batch, row: int, flags: int) -> BadRecordError | None:
        """Why the features of the row at which `encode` has just stopped are refused, if they are."""
        cells = self._flagged_cells(batch, row, flags)
        for name, value, flag, _ in cells:
            if flag in (NOT_A_NUMBER, NEW_CATEGORICAL) and (doubt := doubt_about(value)):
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

    def refuse_label(self, batch: Batch, row: int, flags: int, use: Use) -> BadRecordError | None:
        """Why that row's label cannot be learned, if it cannot."""
        if not flags & (BAD_TARGET | NEW_CLASS):
            return None
        label = batch.label_of(row)
        if fault := label_fault(label, batch.labels[row], bool(flags & BAD_TARGET)):
            return fault
        rivals = self._rival_classes(label)
        if not len(rivals) or (use is Use.LEARN and stalest_class(self._class_dictionary, rivals) is not None):
            return None
        self._class_dictionary[COUNTERS, CLOCK] += 1  # The known classes go stale even if only new ones come.
        if len(rivals) < self._max_classes:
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
        label, key = storable(batch.label_of(row)), key_of(batch.labels[row])
        rivals = self._rival_classes(label)
        stale = stalest_class(self._class_dictionary, rivals) if len(rivals) else None
        if stale is None:
            enter(self._class_dictionary, key)
            self.classes.append(label)
        else:
            self._replace_class(stale, label, key)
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

    def restore(self, words: dict[str, Any], arrays: Arrays, stored: Spec) -> None:
        """`stored` is the spec that the state was saved under, whose policy may differ.

        A field whose type or rule has changed is *retired*: what was learned of it no longer applies, so its column
        stays empty from now on, and the field gets a new one.
        """
        spec, declared = self._spec, self._spec.declared_fields
        words = _with_lags_of(spec.target or "y", words, stored.target or "y")
        categories = dict(words["categories"])
        renamed = {
            name: f"{name} (retired, column {column})"
            for column, name in enumerate(words["features"])
            if declared.get(name, name in categories) != (name in categories)
            or _number_rule(spec, name) != _number_rule(stored, name)
        }
        self.newly_unread = [
            column
            for column, name in enumerate(words["features"])
            if name in renamed or (stored.is_feature(name) and not spec.is_feature(name))
        ]
        self.features = [renamed.get(name, name) for name in words["features"]]
        self.categories = {renamed.get(name, name): list(values) for name, values in categories.items()}
        self.classes = list(words["classes"])
        self._dictionaries = with_capacity(arrays["categories"], spec.max_categories)
        self._dictionaries[:, COUNTERS, HAND] %= self._dictionaries.shape[2]
        self._class_dictionary = with_capacity(arrays["classes"][None], self._max_classes)[0]
        self._add_features({name: declared[name] for name in declared.keys() - self.features})

    def is_read(self, name: str) -> bool:
        """Whether a feature can still get values."""
        return self._spec.is_feature(name) and not _RETIRED.search(name)

    def roll_back(self, earlier: "Schema") -> list[int]:
        """Give each code the meaning that it had. Returns the codes of the classes that have thereby changed."""
        for position, (name, then) in enumerate(zip(self.categories, earlier.categories.values(), strict=False)):
            if self.categories[name][: len(then)] != then:
                dictionary = with_capacity(earlier._dictionaries[position][None], self._dictionaries.shape[2])[0]
                if dictionary.shape == self._dictionaries.shape[1:]:
                    self._dictionaries[position] = dictionary
                    self.categories[name][: len(then)] = then
        cell = self._spec.cell_makers().cell
        replaced = [code for code, label in enumerate(earlier.classes) if label not in self.classes]
        for code in replaced:
            self._replace_class(code, earlier.classes[code], key_of(cell(earlier.classes[code])))
        return replaced

    def _replace_class(self, code: int, label: Any, key: int) -> None:
        replace_class(self._class_dictionary, code, key)
        self.classes = [*self.classes[:code], label, *self.classes[code + 1 :]]  # Others may hold the old list.

    def _flagged_cells(self, batch: Batch, row: int, flags: int) -> list[tuple[str, Any, int, float]]:
        """(name, value, flag, cell) of each cell with a flag, by name: key order never matters."""
        if not flags & ~(NEW_CLASS | BAD_TARGET):
            return []
        values = list(batch.features_of(row).items())
        start = batch.starts[row] if len(batch.starts) else row * len(values)
        notes = self._notes[FLAGS, : len(values)] & flags
        judged = [(*values[j], int(notes[j]), batch.cells[start + j]) for j in np.flatnonzero(notes)]
        return sorted(judged, key=lambda cell: cell[0])

    def _rival_classes(self, label: Any) -> Ints:
        """The codes of the classes of which one must give way to a new label. There are none while there is room."""
        fractions = np.flatnonzero(list(map(_is_fractional, self.classes)) if _is_fractional(label) else [])
        if len(fractions) >= MAX_FRACTIONAL_CLASSES:
            return fractions
        return np.arange(len(self.classes) if len(self.classes) >= self._max_classes else 0)

    def _add_features(self, is_categorical: dict[str, bool]) -> None:
        names = sorted(is_categorical, key=lambda name: (name.lower(), name))
        self.features += names
        self.categories |= {name: [] for name in names if is_categorical[name]}
        added = new_dictionaries(len(self.categories) - len(self._dictionaries), self._dictionaries.shape[2])
        self._dictionaries = np.concatenate([self._dictionaries, added])
        self._dictionary_of = {name: index for index, name in enumerate(self.categories)}
        dictionaries = [self._dictionary_of.get(name, ABSENT) for name in self.features]
        fields = np.array([name_keys(self.features), range(len(self.features)), dictionaries], np.int64)
        self._fields = np.ascontiguousarray(fields[:, np.argsort(fields[NAME_KEY])])
        n_rows = max(16, _CELLS_PER_STEP // max(8, len(self.features)))
        self._rows, self._labels = np.empty((n_rows, len(self.features))), np.empty(n_rows, np.int64)
        self._keys, self._targets = np.empty(self._rows.shape, np.int64), np.empty(n_rows)
        self._one_row = Rows(self._rows[:1], self._labels[:1], self._targets[:1])


def describe_fields(names: Names) -> list[dict[str, Any]]:
    return [
        {"name": name} | ({"type": "categorical", "values": len(values) - 1} if values else {"type": "numeric"})
        for name, values in zip(names.features, names.categories, strict=True)
    ]


def room_for(n_categories: int) -> int:
    """A bound on their codes. It doubles, so that learners are seldom reshaped."""
    return max(4, 1 << n_categories.bit_length())


def stored_shape(words: dict[str, Any]) -> Shape:
    """That of the schema whose `state` these words are."""
    return _shape(words["features"], dict(words["categories"]), words["classes"])


def _shape(features: list[str], categories: dict[str, list[str]], classes: list[Any]) -> Shape:
    bounds = {name: room_for(len(values)) for name, values in _with_lagged_classes(categories, classes).items()}
    return Shape(tuple(bounds.get(name, 0) for name in features), len(classes))


def _with_lagged_classes(categories: dict[str, list[str]], classes: list[Any]) -> dict[str, list[Any]]:
    """A lag of the label has the classes for its categories, even once it is no longer filled."""
    return categories | {name: classes for name, values in categories.items() if not values and _LAG.search(name)}


def _with_lags_of(target: str, words: dict[str, Any], stored_target: str) -> dict[str, Any]:
    """A model from a file may have known its target by another name, and a lag is named after the target."""

    def renamed(name: str) -> str:
        return target + lag[0] if (lag := _LAG.search(name)) and name[: lag.start()] == stored_target else name

    categories = [(renamed(name), values) for name, values in words["categories"]]
    return words | {"features": list(map(renamed, words["features"])), "categories": categories}


def _number_rule(spec: Spec, name: str) -> Any:
    """The rule under `features` that changes the field's own values, if there is one."""
    return None if (rule := spec.features.get(name)) == "ip" else rule


def _is_fractional(label: Any) -> bool:
    number = spelled_number(str(label))
    return number is not None and not number.is_integer()


def _category_name(value: Any, cell: float) -> str:
    """The same however the value came: 7, 7.0 and "7" are one category."""
    return _category_text(float(cell) if abs(cell) < LARGEST_EXACT else value)[:_SHOWN_LENGTH]


def _category_text(value: Any) -> str:
    value = storable(value)
    return f"{value + 0.0:.17g}" if type(value) is float and value.is_integer() else str(value).strip()


def storable(value: Any) -> Any:
    """The value as JSON can hold it."""
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    value = value if isinstance(value, str | float) else as_json_value(value)
    return value if type(value) is int else str(value).encode(errors="replace").decode()
