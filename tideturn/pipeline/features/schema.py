"""The fields, categories and classes met so far, and the admission of new ones."""

from collections.abc import Collection
from typing import Any

import numpy as np

from tideturn.errors import BadRecordError, quoted
from tideturn.learners.base import Arrays, Floats, Ints, Names, Shape
from tideturn.learners.hashing import side_by_side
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
    MAX_TERMS_OF_CELLS,
    NAME_KEY,
    NEW_CATEGORICAL,
    NEW_CATEGORY,
    NEW_CLASS,
    NEW_NUMERIC,
    NOT_A_NUMBER,
    OUT_OF_RANGE,
    TERMS_PER_CELL,
    encode_rows,
    key_of,
    new_waiting_room,
)
from tideturn.pipeline.features.fields import (
    LAG,
    RETIRED,
    category_name,
    category_text,
    column_name,
    field_of_column,
    shape_of,
    storable,
    with_lagged_classes,
    with_lags_of,
)
from tideturn.pipeline.features.retiring import retired_names, unread_columns
from tideturn.pipeline.features.rows import LEARN, QUERY, Rows, Use
from tideturn.pipeline.features.words import as_texts, has_words, word_terms
from tideturn.pipeline.input.batch import Batch, name_keys
from tideturn.pipeline.input.labels import doubt_about, label_fault, missing_numbers
from tideturn.pipeline.input.spellings import spelled_number
from tideturn.pipeline.spec import Spec

MAX_FRACTIONAL_CLASSES = 20  # Enough for half-star ratings; more means a continuous target.
_MAX_CLASSES_OF_ALL_GROUPS = 4096
_PROSE_TO_INFER_TEXT = 40  # Different values with words in them: more than a list of job titles or countries has.
# Once there are this many columns, a new key must recur to get one, so that ever-new keys cannot use them all up.
_COLUMNS_FOR_ANY_KEY = 128
_CELLS_PER_STEP = 1 << 15  # Few enough to stay in the CPU's cache between kernels.


class Schema:
    # Working memory, which is made anew as the features grow.
    _n_notes: int
    _rows: Floats
    _targets: Floats
    _keys: Ints
    _labels: Ints

    def __init__(self, spec: Spec) -> None:
        self._spec, self.has_numeric_target = spec, spec.task == "regression"
        # `max_classes` holds for each model, and the groups' classes may all differ.
        self._max_classes = _MAX_CLASSES_OF_ALL_GROUPS if spec.group_by else spec.max_classes
        self.features: list[str] = []
        self.categories: dict[str, list[str]] = {}  # By categorical feature, in feature order, then by code.
        self.classes: list[Any] = []
        self.with_terms = False  # The task sets this if its learner reads them.
        self._found_text: list[str] = []  # The fields whose values have shown them to be free text.
        self._only_names: list[str] = []  # The fields that the data itself has declared to be categorical.
        self._waiting_keys = new_waiting_room(False)
        self.newly_unread: list[int] = []  # The features that `restore` found the policy to have retired or ignored.
        self._dictionaries = new_dictionaries(0, spec.max_categories)
        self._class_dictionary = new_dictionaries(1, self._max_classes)[0]
        self._missing_numbers, self._makers = missing_numbers(spec), spec.cell_makers()
        self._notes, self._terms, self._n_terms = np.zeros((FLAGS + 1, 0), np.int64), np.zeros((0, 0), np.int64), 0
        self._add_features(spec.declared_fields)

    @property
    def shape(self) -> Shape:
        return shape_of(self.features, self.categories, self.classes)

    @property
    def names(self) -> Names:
        values = with_lagged_classes(self.categories, self.classes)
        categories = [["(other)", *values[name]] if name in values else [] for name in self.features]
        return Names(self.features, categories, self.classes)

    @property
    def n_replaced_classes(self) -> int:
        return int(self._class_dictionary[COUNTERS, N_REPLACED])

    def warnings(self) -> list[str]:
        if self.with_terms or len(self.features) < self._spec.max_features:
            return []
        return [f"max_features ({self._spec.max_features}) is reached, and this learner reads no further fields"]

    def texts_of(self, batch: Batch, row: int) -> dict[str, Any]:
        """A row's values in the categorical fields, whether or not they have a code.

        Text in a field that began with numbers is only flagged, as 1, since it would stop a River model of numbers.
        """
        values = batch.features_of(row)
        given = {name: field for name in self.categories if (field := field_of_column(name)) in values}
        return {name: 1.0 if name in self._stray_text else category_text(values[f]) for name, f in given.items()}

    def name_of_category(self, feature: int, key: int) -> str | None:
        """None if the value has no code."""
        name = self.features[feature]
        if LAG.search(name) and not self.categories[name]:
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
        part = slice(first, first + n_rows)
        times, weights = (None if column is None else column[part] for column in (batch.times, batch.weights))
        encoded = self._rows[:n_rows], self._labels[:n_rows], self._targets[:n_rows]
        return Rows(*encoded, times, terms=self._terms_of(batch, part), weights=weights), flags

    def encode_one(self, batch: Batch, use: Use) -> Rows | None:
        """The first row, unless it has a flag."""
        if self._encode(batch, 0, 1, use)[1]:
            return None
        if self.with_terms and (self._n_terms or self.text_fields):
            return self._one_row._replace(terms=self._terms_of(batch, slice(0, 1)))
        return self._one_row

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
            self._terms = np.empty((len(self._rows), min(TERMS_PER_CELL * self._n_notes, MAX_TERMS_OF_CELLS)), np.int64)
        n_rows, flags, self._n_terms = encode_rows(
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
            self._spec.max_features,
            self._waiting_keys,
            self._categorical,
            self._terms,
        )
        return n_rows, flags

    def _terms_of(self, batch: Batch, part: slice) -> Ints | None:
        """For the rows that have just been encoded."""
        if not self.with_terms or part.start == part.stop or not len(batch.columns):
            return None
        blocks = [self._terms[: part.stop - part.start, : self._n_terms]] * bool(self._n_terms)
        for name, key in self.text_fields.items():
            blocks.append(word_terms(key, as_texts(batch.column(name)[part], self._makers)))
        return side_by_side(blocks) if blocks else None

    def fault(self, batch: Batch, row: int, flags: int) -> BadRecordError | None:
        """Why the features of the row at which `encode` has just stopped are refused, if they are."""
        cells = self._flagged_cells(batch, row, flags)
        for name, value, flag, _ in cells:
            if flag == NOT_A_NUMBER and (doubt := doubt_about(value)):
                return BadRecordError("not_a_number", f"{quoted(name)} holds {quoted(value)}{doubt}")
            if flag == NOT_A_NUMBER:
                return BadRecordError("not_a_number", f"{quoted(name)} is numeric, but holds {quoted(value)}")
            if flag == OUT_OF_RANGE:
                detail = f"{quoted(name)} is infinite, or larger than {MAX_MAGNITUDE:g}"
                return BadRecordError("out_of_range", detail)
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
        self._add_columns(cells, batch.categorical)
        for name, value, flag, cell in cells:
            column = self._categories_of.get(name)
            if column and (flag in (NEW_CATEGORY, NEW_CATEGORICAL) or name not in self._numbers):
                code = enter(self._dictionaries[self._dictionary_of[column]], key_of(cell))
                self.categories[column][code : code + 1] = [category_name(value, cell)]
                self._look_for_text(name, self.categories[column], code)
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

    def state(self) -> tuple[dict[str, Any], Arrays]:
        words = {
            "features": self.features,
            "categories": list(self.categories.items()),
            "classes": self.classes,
            "text": self._found_text,
            "only_names": self._only_names,
        }
        return words, {"categories": self._dictionaries, "classes": self._class_dictionary, "keys": self._waiting_keys}

    def restore(self, words: dict[str, Any], arrays: Arrays, stored: Spec) -> None:
        """`stored` is the spec that the state was saved under, whose policy may differ."""
        spec, declared = self._spec, self._spec.declared_fields
        words = with_lags_of(spec.target or "y", words, stored.target or "y")
        categories = dict(words["categories"])
        renamed = retired_names(words["features"], categories, stored, spec)
        self.newly_unread = unread_columns(words["features"], renamed, stored, spec)
        self.features = [renamed.get(name, name) for name in words["features"]]
        self.categories = {renamed.get(name, name): list(values) for name, values in categories.items()}
        self.classes = list(words["classes"])
        self._found_text = list(words.get("text", ()))
        self._only_names = [name for name in words.get("only_names", ()) if declared.get(name, True)]
        self._waiting_keys = arrays.get("keys", self._waiting_keys)
        self._dictionaries = with_capacity(arrays["categories"], spec.max_categories)
        self._dictionaries[:, COUNTERS, HAND] %= self._dictionaries.shape[2]
        self._class_dictionary = with_capacity(arrays["classes"][None], self._max_classes)[0]
        self._add_features({name: declared[name] for name in declared.keys() - self.features})

    def add_numbers(self, names: list[str]) -> None:
        """Give each a column that a transform will fill, unless it has one. `max_features` does not limit these."""
        if new := set(names).difference(self.features):
            self._add_features(dict.fromkeys(new, False))

    def is_read(self, name: str) -> bool:
        """Whether a feature can still get values."""
        return self._spec.is_feature(field_of_column(name)) and not RETIRED.search(name)

    def roll_back(self, earlier: "Schema") -> list[int]:
        """Give each code the meaning that it had. Returns the codes of the classes that have thereby changed."""
        for position, (name, then) in enumerate(zip(self.categories, earlier.categories.values(), strict=False)):
            if self.categories[name][: len(then)] != then:
                dictionary = with_capacity(earlier._dictionaries[position][None], self._dictionaries.shape[2])[0]
                if dictionary.shape == self._dictionaries.shape[1:]:
                    self._dictionaries[position] = dictionary
                    self.categories[name][: len(then)] = then
        cell = self._makers.cell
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

    def _add_columns(self, cells: list[tuple[str, Any, int, float]], declared: Collection[str]) -> None:
        """Past `max_features`, a field stays without one, and its values go into the terms."""
        asked = {name: flag for name, _, flag, _ in cells if flag in (NEW_NUMERIC, NEW_CATEGORICAL)}
        new = {}
        for name, flag in list(asked.items())[: max(0, self._spec.max_features - len(self.features))]:
            if name in declared and name not in self._numbers:
                self._only_names.append(name)
            is_categorical = flag == NEW_CATEGORICAL or name in self._only_names
            if name not in (self._categories_of if is_categorical else self._numbers):
                is_known = name in self._categories_of or name in self._numbers
                new[column_name(name, is_categorical, is_second=is_known)] = is_categorical
        if asked:
            self._add_features(new)

    def _look_for_text(self, field: str, values: list[str], newest: int) -> None:
        may_be_text = field not in self._found_text and has_words(values[newest])
        if may_be_text and sum(map(has_words, values)) >= min(_PROSE_TO_INFER_TEXT, self._spec.max_categories):
            self._found_text.append(field)
            self._list_text_fields()

    def _list_text_fields(self) -> None:
        spec = self._spec
        names = sorted(filter(spec.is_feature, spec.text | (set(self._found_text) - spec.categorical - spec.numeric)))
        self.text_fields = dict(zip(names, name_keys(names).tolist(), strict=True))

    def _list_fields(self) -> None:
        """Make the kernel's table of fields."""
        declared = self._spec.declared_fields
        place_of: dict[str | None, int] = {name: place for place, name in enumerate(self.features)}
        self._dictionary_of: dict[str | None, int] = {name: index for index, name in enumerate(self.categories)}
        self._categories_of = {field_of_column(name): name for name in self.categories}
        self._numbers = {field_of_column(name): name for name in self.features if name not in self.categories}
        both = [
            (name, self._categories_of[field]) for field, name in self._numbers.items() if field in self._categories_of
        ]
        self._stray_text = {text for number, text in both if place_of[number] < place_of[text]}
        names = list(self._numbers | self._categories_of)
        lines = (
            name_keys(names),
            [place_of.get(self._numbers.get(name), ABSENT) for name in names],
            [place_of.get(self._categories_of.get(name), ABSENT) for name in names],
            [self._dictionary_of.get(self._categories_of.get(name), ABSENT) for name in names],
            [name in declared or name in self._only_names for name in names],
        )
        fields = np.array(lines, np.int64)
        self._fields = np.ascontiguousarray(fields[:, np.argsort(fields[NAME_KEY])])
        self._categorical = np.array([place_of[name] for name in self.categories], np.int64)
        self._list_text_fields()

    def _add_features(self, is_categorical: dict[str, bool]) -> None:
        names = sorted(is_categorical, key=lambda name: (name.lower(), name))
        self.features += names
        self.categories |= {name: [] for name in names if is_categorical[name]}
        added = new_dictionaries(len(self.categories) - len(self._dictionaries), self._dictionaries.shape[2])
        self._dictionaries = np.concatenate([self._dictionaries, added])
        self._list_fields()
        if not self._waiting_keys.size:
            self._waiting_keys = new_waiting_room(len(self.features) >= _COLUMNS_FOR_ANY_KEY)
        self._n_notes = -1  # The next batch then makes room for its terms.
        n_rows = max(16, _CELLS_PER_STEP // max(8, len(self.features)))
        self._rows, self._labels = np.empty((n_rows, len(self.features))), np.empty(n_rows, np.int64)
        self._keys, self._targets = np.empty(self._rows.shape, np.int64), np.empty(n_rows)
        self._one_row = Rows(self._rows[:1], self._labels[:1], self._targets[:1])


def _is_fractional(label: Any) -> bool:
    number = spelled_number(str(label))
    return number is not None and not number.is_integer()
