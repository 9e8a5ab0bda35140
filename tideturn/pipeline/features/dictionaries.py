"""Bounded dictionaries from cells to codes, for categories and classes.

A full dictionary keeps a small waiting room of the values that it turned away. One that proves
more frequent than a resident takes over that resident's code.

A dictionary of classes has no waiting room, since a rare class may be the one that matters. A class gives way only
when it has been absent for far longer than its count so far would explain.
"""

import numpy as np

from tideturn.learners.base import Ints, resized
from tideturn.learners.compiling import inline_kernel, kernel

ABSENT = -1

# A dictionary is an int64 array of these rows. KEYS is sorted; CODES and HITS run alongside it.
KEYS, CODES, HITS, WAITING_KEYS, WAITING_HITS, COUNTERS = range(6)
SIZE, HAND, CLOCK = range(3)  # In the COUNTERS row.
# A dictionary of classes keeps these instead, by code. Its CLOCK counts labels.
TIMES_SEEN, LAST_SEEN, N_REPLACED = WAITING_KEYS, WAITING_HITS, HAND

# A class is stale after this many labels without it for each time that it was seen, up to some 100,000 labels.
_PATIENCE_PER_LABEL, _MAX_PATIENCE = 255, 400
_MIN_HITS_TO_ENTER = 4
_FADE_PERIOD = 32  # Hits are halved after this many values per entry.


def new_dictionaries(count: int, capacity: int) -> Ints:
    return np.zeros((count, COUNTERS + 1, max(capacity, CLOCK + 1)), np.int64)


def with_capacity(dictionaries: Ints, capacity: int) -> Ints:
    """The same entries with other room. None is ever dropped, since learners know it by its code."""
    capacity = max(capacity, CLOCK + 1, int(dictionaries[:, COUNTERS, SIZE].max(initial=0)))
    if capacity == dictionaries.shape[2]:
        return dictionaries
    return resized(dictionaries, len(dictionaries), COUNTERS + 1, capacity)


@inline_kernel
def find(keys: Ints, size: int, key: int) -> int:
    """The position of a key among the first `size` sorted keys, or ABSENT."""
    low, remaining = 0, size
    while remaining > 1:
        half = remaining >> 1
        low += half if keys[np.uint64(low + half)] <= key else 0
        remaining -= half
    return low if size > 0 and keys[low] == key else ABSENT


@inline_kernel
def _seat(dictionary: Ints, key: int) -> int:
    # Numbers differ mostly in their high bits, so mix before taking the remainder.
    mixed = np.uint64(key ^ key >> 32) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return int(mixed % np.uint64(dictionary.shape[1]))


@kernel
def deserves_entry(dictionary: Ints, key: int) -> bool:
    if dictionary[COUNTERS, SIZE] < dictionary.shape[1]:
        return True
    seat = _seat(dictionary, key)
    needed = _MIN_HITS_TO_ENTER + 2 * dictionary[HITS, dictionary[COUNTERS, HAND]]
    return bool(dictionary[WAITING_KEYS, seat] == key and dictionary[WAITING_HITS, seat] >= needed)


@inline_kernel
def count_value(dictionary: Ints, key: int, position: int) -> None:
    """Note one occurrence of a key that `find` placed at `position`."""
    counters, capacity = dictionary[COUNTERS], dictionary.shape[1]
    if position != ABSENT:
        dictionary[HITS, position] += 1
    else:
        seat = _seat(dictionary, key)
        if dictionary[WAITING_HITS, seat] == 0:
            dictionary[WAITING_KEYS, seat] = key
        dictionary[WAITING_HITS, seat] += 1 if dictionary[WAITING_KEYS, seat] == key else -1
        counters[HAND] = (counters[HAND] + 1) % capacity
    counters[CLOCK] += 1
    if counters[CLOCK] >= _FADE_PERIOD * capacity:
        counters[CLOCK] = 0
        for i in range(capacity):
            dictionary[HITS, i] >>= 1
            dictionary[WAITING_HITS, i] >>= 1


@inline_kernel
def count_label(classes: Ints, code: int) -> None:
    classes[TIMES_SEEN, code] += 1
    classes[LAST_SEEN, code] = classes[COUNTERS, CLOCK]
    classes[COUNTERS, CLOCK] += 1


def stalest_class(classes: Ints, candidates: Ints) -> int | None:
    """The code, among the candidates, that is furthest past its time; None if none is stale."""
    patience = _PATIENCE_PER_LABEL * classes[TIMES_SEEN, candidates].clip(1, _MAX_PATIENCE)
    overdue = (classes[COUNTERS, CLOCK] - classes[LAST_SEEN, candidates]) / patience
    return int(candidates[overdue.argmax()]) if overdue.max() >= 1 else None


def replace_class(classes: Ints, code: int, key: int) -> None:
    size = classes[COUNTERS, SIZE]
    classes[KEYS, np.flatnonzero(classes[CODES, :size] == code)] = key
    classes[TIMES_SEEN, code] = 0
    classes[COUNTERS, N_REPLACED] += 1
    sort_entries(classes)


def sort_entries(dictionary: Ints) -> None:
    entries = dictionary[: HITS + 1, : dictionary[COUNTERS, SIZE]]
    entries[:] = entries[:, np.argsort(entries[KEYS])]


def enter(dictionary: Ints, key: int) -> int:
    """Add a key and return its code, counted from 0. If full, it replaces the entry at the hand."""
    size = int(dictionary[COUNTERS, SIZE])
    entries = dictionary[: HITS + 1]
    if size < dictionary.shape[1]:
        entries[:, size] = key, size, 0
        code, dictionary[COUNTERS, SIZE] = size, size + 1
    else:
        hand, waited = dictionary[COUNTERS, HAND], dictionary[WAITING_KEYS] == key
        code = int(entries[CODES, hand])
        entries[:, hand] = key, code, dictionary[WAITING_HITS, waited].sum()
        dictionary[WAITING_HITS, waited] = 0
    sort_entries(dictionary)
    return code
