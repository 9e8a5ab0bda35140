"""The kernel that turns cells into feature rows, as far as the next row that needs attention."""

import numpy as np

from tideturn.learners.base import OTHER, UNLABELLED, Floats, Ints
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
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
from tideturn.pipeline.input.cells import FALSE_BITS, MARKER_TAG, TAG_SHIFT, TEXT_TAG, TRUE_BITS

MAX_MAGNITUDE = 1e100  # Squares, and sums of them, stay finite.
_NAN_BITS = int(np.float64(np.nan).view(np.int64))

# Rows of the field table, which is sorted by name key. A numeric field's dictionary is ABSENT.
NAME_KEY, FEATURE, DICTIONARY = range(3)
# Rows of the notes, which have a column for each cell of the latest row.
SEEN_KEY, FIELD, NUMERIC_FEATURE, POSITION, FLAGS = range(5)
# Flags on a cell, as bits.
NEW_NUMERIC, NEW_CATEGORICAL, NEW_CATEGORY, NOT_A_NUMBER, OUT_OF_RANGE, NEW_CLASS = 1, 2, 4, 8, 16, 32
BAD_TARGET = 64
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
def _flag_for_new_field(cell: float) -> int:
    if cell == cell:
        return _flag_for_number(cell) or NEW_NUMERIC
    return NEW_CATEGORICAL if _bits(cell) >> TAG_SHIFT == TEXT_TAG else 0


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
) -> tuple[int, int]:
    """Encode a batch's rows from `first`, and return how many were done and why it stopped early.

    It stops at a faulty row and, when learning, at one that brings a new field, category or class.
    That row has then changed nothing, and its cells' flags are in `notes`. When not learning,
    a new field is missing and a new category is OTHER. Labels are read, and stop it if they are new, only `in_stream`.
    `keys` gets what identifies each category, whether or not it has a code.
    """
    same_columns = len(starts) == 0
    n_noted = 0
    for i in range(stop - first):
        start = (first + i) * len(columns) if same_columns else starts[first + i]
        width = len(columns) if same_columns else starts[first + i + 1] - start
        row, row_cells = rows[i], cells[start : start + width]
        if i == 0 or not same_columns:
            names = columns[0 if same_columns else start :]
            for j in range(width):
                if j >= n_noted or notes[SEEN_KEY, j] != names[j]:
                    notes[SEEN_KEY, j] = names[j]
                    field = notes[FIELD, j] = find(fields[NAME_KEY], fields.shape[1], names[j])
                    is_plain = field != ABSENT and fields[DICTIONARY, field] == ABSENT and not len(missing_numbers)
                    notes[NUMERIC_FEATURE, j] = fields[FEATURE, field] if is_plain else ABSENT
            n_noted = max(n_noted, width)
        for f in range(len(row)):
            row[f] = np.nan
        flags = 0
        for j in range(width):
            flag, feature, cell = 0, notes[NUMERIC_FEATURE, j], row_cells[j]
            # One test for a number and for a gap alike, since no CPU can predict where the gaps are.
            if (feature >= 0) & ((abs(cell) <= MAX_MAGNITUDE) | (np.float64(cell).view(np.int64) == _NAN_BITS)):
                row[np.uint64(feature)] = cell
            else:
                flag = _encode_cell(cell, j, fields, dictionaries, missing_numbers, notes, row, keys[i])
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
        flags &= -1 if learning else ~_NEW_FEATURES
        if flags:
            return i, flags
        if labels[i] != UNLABELLED and not numeric_target:
            count_label(classes, labels[i])
        if learning and len(dictionaries):
            for j in range(width):
                field = notes[FIELD, j]
                if field != ABSENT and fields[DICTIONARY, field] != ABSENT and row[fields[FEATURE, field]] >= 0:
                    count_value(dictionaries[fields[DICTIONARY, field]], key_of(row_cells[j]), notes[POSITION, j])
    return stop - first, 0


@inline_kernel
def _encode_cell(
    cell: float, j: int, fields: Ints, dictionaries: Ints, missing_numbers: Floats, notes: Ints, row: Floats, keys: Ints
) -> int:
    if _is_missing(cell, missing_numbers):
        return 0
    if notes[FIELD, j] == ABSENT:
        return _flag_for_new_field(cell)
    field, cell = np.uint64(notes[FIELD, j]), _unboolean(cell)
    feature = np.uint64(fields[FEATURE, field])
    if fields[DICTIONARY, field] == ABSENT:
        row[feature] = cell if cell == cell else np.nan
        return _flag_for_number(cell)
    dictionary = dictionaries[fields[DICTIONARY, field]]
    keys[feature] = _bits(cell)
    position = notes[POSITION, j] = find(dictionary[KEYS], dictionary[COUNTERS, SIZE], _bits(cell))
    if position != ABSENT:
        row[feature] = OTHER + 1 + dictionary[CODES, position]
        return 0
    row[feature] = OTHER
    return NEW_CATEGORY if deserves_entry(dictionary, _bits(cell)) else 0
