"""The kernel that turns cells into feature rows, as far as the next row that needs attention."""

import numpy as np

from tideturn.learners.base import OTHER, UNLABELLED, Floats, Ints
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
from tideturn.learners.hashing import loose_term, mixed, value_term
from tideturn.pipeline.features.dictionaries import (
    ABSENT,
    CODES,
    COUNTERS,
    KEYS,
    SIZE,
    count_label,
    count_value,
    deserves_entry,
    find,
)
from tideturn.pipeline.input.cells import DOUBT_BITS, DOUBT_MASK, FALSE_BITS, MARKER_TAG, TAG_SHIFT, TEXT_TAG, TRUE_BITS

MAX_MAGNITUDE = 1e100  # Squares, and sums of them, stay finite.
MAX_TERMS_OF_CELLS = 512
TERMS_PER_CELL = 3  # Its category and, while it lacks a column of its type, its key and its value.
_SEATS, _SIGHTINGS_FOR_A_COLUMN = 4096, 8
_NAN_BITS = int(np.float64(np.nan).view(np.int64))

# Rows of the field table, which is sorted by name key. A field has a feature for its numbers, one for its categories,
# or both; what it lacks is ABSENT. One whose type is declared never gets the other.
NAME_KEY, NUMBER, CATEGORY, DICTIONARY, IS_DECLARED = range(5)
# Rows of the notes, which have a column for each cell of the latest row.
SEEN_KEY, FIELD, NUMERIC_FEATURE, POSITION, FLAGS = range(5)
# Flags on a cell, as bits.
NEW_NUMERIC, NEW_CATEGORICAL, NEW_CATEGORY, NOT_A_NUMBER, OUT_OF_RANGE, NEW_CLASS = 1, 2, 4, 8, 16, 32
BAD_TARGET = 64
_NO_COLUMN = 128  # The value goes into the terms. It is no reason to stop.
_NEW_FEATURES = NEW_NUMERIC | NEW_CATEGORICAL | NEW_CATEGORY
# What `check_labels` finds a label to be.
USABLE, MISSING, UNUSABLE = range(3)


@inline_kernel
def _bits(cell: float) -> int:
    return int(np.float64(cell + 0.0 if cell == cell else cell).view(np.int64))  # -0.0 becomes 0.0.


@inline_kernel
def _unboolean(cell: float) -> float:
    bits = np.float64(cell).view(np.int64)
    return 1.0 if bits == TRUE_BITS else 0.0 if bits == FALSE_BITS else cell


@kernel
def key_of(cell: float) -> int:
    """What identifies a class or a category."""
    return _bits(_unboolean(cell))


@inline_kernel
def _is_missing(cell: float, missing_numbers: Floats) -> bool:
    if cell != cell:
        tag = _bits(cell) >> TAG_SHIFT
        return tag != TEXT_TAG and tag != MARKER_TAG
    for i in range(len(missing_numbers)):
        if cell == missing_numbers[i]:
            return True
    return False


@inline_kernel
def _flag_for_number(cell: float) -> int:
    if cell == cell:
        return 0 if abs(cell) <= MAX_MAGNITUDE else OUT_OF_RANGE
    return NOT_A_NUMBER if _bits(cell) >> TAG_SHIFT == TEXT_TAG else 0


@inline_kernel
def _flag_for_new_column(cell: float, has_room: bool) -> int:
    if cell == cell:
        return _flag_for_number(cell) or (NEW_NUMERIC if has_room else _NO_COLUMN)
    if _bits(cell) >> TAG_SHIFT != TEXT_TAG:
        return 0
    return NOT_A_NUMBER if _bits(cell) & DOUBT_MASK == DOUBT_BITS else NEW_CATEGORICAL if has_room else _NO_COLUMN


def new_waiting_room(is_needed: bool) -> Ints:
    """For keys that have no column: [seat, the name key and its count]."""
    return np.zeros((_SEATS if is_needed else 0, 2), np.int64)


@inline_kernel
def _has_waited(waiting: Ints, name: int) -> bool:
    if not len(waiting):
        return True
    return bool(waiting[name % _SEATS, 0] == name and waiting[name % _SEATS, 1] >= _SIGHTINGS_FOR_A_COLUMN)


@kernel
def _count_waiting(waiting: Ints, names: Ints, flags: Ints) -> None:
    """A key that finds its seat taken wears down the one that holds it, until the seat is free.

    Of the keys of one row that find a seat free, the least gets it, so that their order does not matter.
    """
    for step in range(3):
        for j in range(len(flags)):
            seat, name = waiting[names[j] % _SEATS], names[j]
            if flags[j] != _NO_COLUMN:
                continue
            if step == 0 and seat[0] != name and seat[1] > 0:
                seat[1] -= 1
            elif step == 1 and seat[1] <= 0:
                seat[0], seat[1] = min(seat[0], name) if seat[1] else name, -1
            elif step == 2 and seat[0] == name:
                seat[1] = min(max(seat[1], 0) + 1, 2 * _SIGHTINGS_FOR_A_COLUMN)


@kernel
def _insert(terms: Ints, first: int, n_terms: int, term: int) -> int:
    """The terms from `first` on stay sorted, so that the order of keys does not matter. Returns their new number."""
    place = n_terms
    while place > first and terms[place - 1] > term:
        if place < len(terms):
            terms[place] = terms[place - 1]
        place -= 1
    if place < len(terms):
        terms[place] = term
    return min(n_terms + 1, len(terms))


@kernel
def _add_loose_terms(cells: Floats, names: Ints, flags: Ints, terms: Ints, n_terms: int) -> int:
    """For each cell with no column: that its key is present, and its value. Of a fraction, only its size counts."""
    first = n_terms
    for j in range(len(flags)):
        if flags[j] & (_NO_COLUMN | NEW_NUMERIC | NEW_CATEGORICAL):
            cell = _unboolean(cells[j])
            n_terms = _insert(terms, first, n_terms, loose_term(names[j]))
            if cell != 1:
                key = _bits(cell) >> 51 if cell == cell and cell != np.floor(cell) else _bits(cell)
                n_terms = _insert(terms, first, n_terms, loose_term(mixed(names[j], key)))
    return n_terms


@entry_kernel
def check_labels(label_cells: Floats, numeric_target: bool, missing_numbers: Floats, found: Ints) -> None:
    """As `encode_rows` would take them, for stages that pass labels on and have no schema."""
    for i in range(len(label_cells)):
        target = _unboolean(label_cells[i])
        if _is_missing(target, missing_numbers):
            found[i] = MISSING
        elif numeric_target:
            found[i] = UNUSABLE if _flag_for_number(target) else USABLE if target == target else MISSING
        else:
            found[i] = UNUSABLE if abs(target) == np.inf else USABLE


@entry_kernel
def encode_rows(
    cells: Floats,
    columns: Ints,
    starts: Ints,
    label_cells: Floats,
    first: int,
    stop: int,
    in_stream: bool,
    learning: bool,
    numeric_target: bool,
    fields: Ints,
    dictionaries: Ints,
    classes: Ints,
    missing_numbers: Floats,
    notes: Ints,
    rows: Floats,
    keys: Ints,
    labels: Ints,
    targets: Floats,
    max_features: int,
    waiting: Ints,
    categorical: Ints,
    terms: Ints,
) -> tuple[int, int, int]:
    """Encode a batch's rows from `first`, and return how many were done, why it stopped early, and their most terms.

    It stops at a faulty row and, when learning, at one that brings a new field, category or class.
    That row has then changed nothing, and its cells' flags are in `notes`. When not learning,
    a new field is missing and a new category is OTHER. Labels are read, and stop it if they are new, only `in_stream`.
    `keys` gets what identifies each category, whether or not it has a code.
    """
    same_columns = len(starts) == 0
    n_noted = widest = 0
    has_room = rows.shape[1] < max_features
    for i in range(stop - first):
        start = (first + i) * len(columns) if same_columns else starts[first + i]
        width = len(columns) if same_columns else starts[first + i + 1] - start
        row, row_cells = rows[i], cells[start : start + width]
        names = columns[0 if same_columns else start :]
        if i == 0 or not same_columns:
            for j in range(width):
                if j >= n_noted or notes[SEEN_KEY, j] != names[j]:
                    notes[SEEN_KEY, j] = names[j]
                    field = notes[FIELD, j] = find(fields[NAME_KEY], fields.shape[1], names[j])
                    is_plain = field != ABSENT and fields[DICTIONARY, field] == ABSENT and not len(missing_numbers)
                    notes[NUMERIC_FEATURE, j] = fields[NUMBER, field] if is_plain else ABSENT
            n_noted = max(n_noted, width)
        for f in range(len(row)):
            row[f] = np.nan
        flags = 0
        for j in range(width):
            flag, feature, cell = 0, notes[NUMERIC_FEATURE, j], row_cells[j]
            # One test for a number and for a gap alike, since no CPU can predict where the gaps are.
            if (feature >= 0) & ((abs(cell) <= MAX_MAGNITUDE) | (np.float64(cell).view(np.int64) == _NAN_BITS)):
                row[np.uint64(feature)] = cell
            elif not _is_missing(cell, missing_numbers):
                if notes[FIELD, j] == ABSENT:
                    flag = _flag_for_new_column(cell, has_room and _has_waited(waiting, names[j]))
                else:
                    flag = _encode_cell(_unboolean(cell), j, fields, dictionaries, has_room, notes, row, keys[i])
            notes[FLAGS, j] = flag
            flags |= flag
        labels[i], targets[i], target = UNLABELLED, np.nan, _unboolean(label_cells[first + i])
        if in_stream and not _is_missing(target, missing_numbers):
            if not numeric_target:
                position = find(classes[KEYS], classes[COUNTERS, SIZE], _bits(target))
                labels[i] = classes[CODES, position]
                flags |= NEW_CLASS if position == ABSENT else 0
            elif _flag_for_number(target):
                flags |= BAD_TARGET
            elif target == target:
                labels[i], targets[i] = 0, target
        stopping = flags & ~(_NO_COLUMN if learning else _NO_COLUMN | _NEW_FEATURES)
        if stopping:
            return i, stopping, widest
        n_terms = 0
        for feature in categorical:
            if row[feature] == row[feature] and n_terms < terms.shape[1]:
                terms[i, n_terms], n_terms = value_term(feature, keys[i, feature]), n_terms + 1
        if flags:
            n_terms = _add_loose_terms(row_cells, names, notes[FLAGS, :width], terms[i], n_terms)
            if learning and len(waiting):
                _count_waiting(waiting, names, notes[FLAGS, :width])
        if n_terms > widest:
            terms[:i, widest:n_terms], widest = 0, n_terms
        for t in range(n_terms, widest):
            terms[i, t] = 0
        if labels[i] != UNLABELLED and not numeric_target:
            count_label(classes, labels[i])
        if learning and len(dictionaries):
            for j in range(width):
                field = notes[FIELD, j]
                if field != ABSENT and fields[DICTIONARY, field] != ABSENT and row[fields[CATEGORY, field]] >= 0:
                    count_value(dictionaries[fields[DICTIONARY, field]], key_of(row_cells[j]), notes[POSITION, j])
    return stop - first, 0, widest


@inline_kernel
def _encode_cell(
    cell: float, j: int, fields: Ints, dictionaries: Ints, has_room: bool, notes: Ints, row: Floats, keys: Ints
) -> int:
    """For a value of a known field. A number is also a category if it is in the field's dictionary."""
    field = np.uint64(notes[FIELD, j])
    number, category, is_declared = fields[NUMBER, field], fields[CATEGORY, field], fields[IS_DECLARED, field]
    flag, is_number = 0, cell == cell
    # In a field that began with names, "Infinity", the hex id "12e345" and "1,234" are names too, and no bad numbers.
    began_with_names = category != ABSENT and (number == ABSENT or category < number)
    if began_with_names and abs(cell) > MAX_MAGNITUDE:
        is_number = False
    if number != ABSENT:
        row[number], flag = cell if is_number else np.nan, _flag_for_number(cell)
    if category == ABSENT:
        return flag if is_number or is_declared else _flag_for_new_column(cell, has_room)
    dictionary = dictionaries[fields[DICTIONARY, field]]
    keys[category] = _bits(cell)
    position = notes[POSITION, j] = find(dictionary[KEYS], dictionary[COUNTERS, SIZE], _bits(cell))
    if position != ABSENT:
        row[category] = OTHER + 1 + dictionary[CODES, position]
        return flag if is_number else 0
    if number != ABSENT and (
        is_number or not flag or (_bits(cell) & DOUBT_MASK == DOUBT_BITS and not began_with_names)
    ):
        return flag
    row[category] = OTHER
    # Among names, 0 and 1 are more likely to be false and true than quantities.
    if is_number and has_room and not is_declared and cell != 0 and cell != 1:
        return _flag_for_new_column(cell, True)
    return NEW_CATEGORY if deserves_entry(dictionary, _bits(cell)) else 0
