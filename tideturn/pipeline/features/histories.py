"""The histories of all the values of one entity field, and the kernel that describes each row by its entity's."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.base import Arrays, Floats, Ints, Records, resized
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
from tideturn.pipeline.features.entity_slots import (
    ENTITY,
    NO_KEY,
    NO_SLOT,
    enter,
    find,
    index_of,
    link_as_freshest,
    remove,
    unlink,
)
from tideturn.pipeline.features.windows import (
    COUNT,
    END,
    MAX_BUCKETS,
    N_LINES,
    add_event,
    has_free_bucket,
    new_pool,
    read_windows,
    release,
    trim,
)

FADE = 0.98  # What an entity's usual value keeps of its weight at each new one.
MAX_ZSCORE = 10.0
MAX_EVENTS = 100  # The count of all events stops here. One that rose for ever would look like drift.
VALUES_REMEMBERED = 32  # Of each category, for each entity.
_WEIGHT_FOR_ZSCORE = 2.5  # That of three values.
_BUCKETS_PER_ENTITY = 16  # On average. Past that, the stalest entities give up theirs.

_WEIGHT, _MEAN, _SQUARES = range(3)
_N_SLOTS, _FREE_SLOT, _N_CUT_SHORT = range(3)
_EVENTS, _SINCE, _FIRST_TOTAL = range(3)  # The columns of a description. `column_names` has them all.

HISTORY_COLUMN = re.compile(r":(log_events|log_(seconds|rows)_since|log_(count|sum)_[\w.]+|vs_usual|zscore|is_new)$")

Prints = NDArray[np.uint16]


def column_names(
    entity: str, unit: str, windows: Sequence[str], numbers: Sequence[str], categories: Sequence[str]
) -> list[str]:
    """In the order of a description's columns. `unit` is that of the times."""
    names = ["log_events", f"log_{unit}_since"]
    names += [f"{total}_{window}" for total in ("log_count", *(f"{n}:log_sum" for n in numbers)) for window in windows]
    names += [f"{number}:{part}" for number in numbers for part in ("vs_usual", "zscore")]
    return [f"{entity}:{name}" for name in (*names, *(f"{category}:is_new" for category in categories))]


@inline_kernel
def _log(value: float) -> float:
    """Counts, sums and gaps span many orders of magnitude, which would swamp a linear model or a distance."""
    return math.copysign(math.log1p(abs(value)), value)


@inline_kernel
def _compare(usual: Floats, value: float) -> tuple[float, float]:
    """The difference from the usual value, and the same in deviations."""
    gap = value - usual[_MEAN] if usual[_WEIGHT] > 0 else np.nan
    if gap != gap or usual[_WEIGHT] < _WEIGHT_FOR_ZSCORE:
        return gap, np.nan
    zscore = gap / math.sqrt(usual[_SQUARES] / usual[_WEIGHT]) if gap else 0.0
    return gap, min(max(zscore, -MAX_ZSCORE), MAX_ZSCORE)


@inline_kernel
def _observe(usual: Floats, value: float) -> None:
    gap, usual[_WEIGHT] = value - usual[_MEAN], FADE * usual[_WEIGHT] + 1
    usual[_MEAN] += gap / usual[_WEIGHT]
    usual[_SQUARES] = FADE * usual[_SQUARES] + gap * gap * (1 - 1 / usual[_WEIGHT])


@inline_kernel
def _is_new(prints: Prints, key: int, advance: bool) -> float:
    """`prints` has 16-bit hashes of the latest different values, the latest first, and then zeros."""
    mixed = np.uint64(key ^ key >> 32) * np.uint64(0x9E3779B97F4A7C15)
    own, place = max(np.uint16(mixed >> np.uint64(48)), np.uint16(1)), 0
    while place < len(prints) - 1 and prints[place] != own and prints[place] != 0:
        place += 1
    is_new = np.nan if prints[0] == 0 else 1.0 if prints[place] != own else 0.0
    if advance:
        for later in range(place, 0, -1):
            prints[later] = prints[later - 1]
        prints[0] = own
    return is_new


@kernel
def _forget_stalest(entities: Records, index: Ints, pool: Floats, counters: Ints, recent: float) -> None:
    slot = int(entities[NO_SLOT]["newer"])
    entity = entities[slot]
    counters[_N_CUT_SHORT] += entity["times"][1] > recent
    while entity["bucket"] != END:
        entity["bucket"] = release(pool, entity["bucket"])
    remove(entities, index, slot)
    unlink(entities, slot)
    entity["newer"], counters[_FREE_SLOT] = counters[_FREE_SLOT], slot


@inline_kernel
def _new_slot(entities: Records, usuals: Floats, prints: Prints, counters: Ints) -> int:
    slot = int(counters[_FREE_SLOT])
    if slot == NO_SLOT:
        slot, counters[_N_SLOTS] = counters[_N_SLOTS], counters[_N_SLOTS] + 1
    else:
        counters[_FREE_SLOT] = entities[slot]["newer"]
    entity = entities[slot]
    entity["events"], entity["times"][0], entity["times"][1] = 0, np.nan, np.nan
    for j in range(usuals.shape[1]):
        usuals[slot, j, _WEIGHT] = usuals[slot, j, _MEAN] = usuals[slot, j, _SQUARES] = 0.0
    for j in range(prints.shape[1]):
        for place in range(prints.shape[2]):
            prints[slot, j, place] = 0
    return slot


@inline_kernel
def _note_time(times: Floats, time: float) -> float:
    """Returns the entity's present: the median of its three latest times, which one wild time cannot move."""
    before, previous = times[0], times[1]
    times[0], times[1] = previous, time
    return float(time if before != before else max(min(before, previous), min(max(before, previous), time)))


@entry_kernel
def _describe_rows(
    entities: Records,
    index: Ints,
    usuals: Floats,
    prints: Prints,
    pool: Floats,
    counters: Ints,
    most_slots: int,
    most_buckets: int,
    windows: Floats,
    keys: Ints,
    times: Floats,
    numbers: Floats,
    categories: Ints,
    advance: bool,
    totals: Floats,
    described: Floats,
) -> None:
    """`described` comes full of NaN. An entity with no history reads line 0 of the tables, which stays blank."""
    for i in range(len(keys)):
        key, time, row = keys[i], times[i], described[i]
        if key == NO_KEY:
            continue
        slot, recent = find(entities, index, key), time - windows[len(windows) - 1]
        row[_EVENTS] = _log(float(min(entities[slot]["events"], MAX_EVENTS)))
        if time == time:
            for part in range(len(totals)):
                for w in range(len(windows)):
                    totals[part, w] = 0.0
            row[_SINCE] = _log(read_windows(pool, entities[slot]["bucket"], time, windows, totals))
            for part in range(len(totals)):
                for w in range(len(windows)):
                    row[_FIRST_TOTAL + part * len(windows) + w] = _log(totals[part, w])
        if advance:
            if slot == NO_SLOT:
                if counters[_FREE_SLOT] == NO_SLOT and counters[_N_SLOTS] >= most_slots:
                    _forget_stalest(entities, index, pool, counters, recent)
                slot = _new_slot(entities, usuals, prints, counters)
                enter(entities, index, slot, key)
            else:
                unlink(entities, slot)
            link_as_freshest(entities, slot)
            entity = entities[slot]
            entity["events"] += 1
            if time == time:
                while not has_free_bucket(pool, most_buckets):
                    _forget_stalest(entities, index, pool, counters, recent)
                head = add_event(pool, entity["bucket"], time, numbers[i])
                entity["bucket"] = trim(pool, head, _note_time(entity["times"], time), windows)
        column = _FIRST_TOTAL + totals.size
        for j in range(numbers.shape[1]):
            value = _log(numbers[i, j])
            row[column], row[column + 1] = _compare(usuals[slot, j], value)
            if advance and value == value:
                _observe(usuals[slot, j], value)
            column += 2
        for j in range(categories.shape[1]):
            if categories[i, j] != NO_KEY:
                row[column + j] = _is_new(prints[slot, j], categories[i, j], advance)


class Histories:
    """The tables grow with use. Only their used lines are state, so how rows were batched leaves no trace in it."""

    def __init__(self, max_entities: int, windows: Sequence[float], arrays: Arrays | None = None) -> None:
        """`windows` are sorted. Under a limit that has been lowered, the stored `arrays` lose nothing."""
        arrays = arrays or {
            "entities": np.zeros(1, ENTITY),
            "usuals": np.zeros((1, 0, 3)),
            "prints": np.zeros((1, 0, VALUES_REMEMBERED), np.uint16),
            "pool": new_pool(),
            "counters": np.array([1, NO_SLOT, 0], np.int64),
        }
        self._entities, self._usuals, self._prints, self._pool, self._counters = (
            arrays[name].copy() for name in ("entities", "usuals", "prints", "pool", "counters")
        )
        self._index, self._windows = index_of(self._entities, len(self._entities)), np.array(windows, np.float64)
        self._most_slots = max(1 + max_entities, len(self._entities))
        # One entity always fits, so the row's own is never the stalest.
        self._most_buckets = max(2 + MAX_BUCKETS + _BUCKETS_PER_ENTITY * max_entities, len(self._pool))

    @property
    def is_empty(self) -> bool:
        return bool(self._counters[_N_SLOTS] == 1)

    @property
    def n_cut_short(self) -> int:
        """How many entities were forgotten while their latest event was still in a window."""
        return int(self._counters[_N_CUT_SHORT])

    def widen(self, n_numbers: int, n_categories: int) -> None:
        if (n_numbers, n_categories) != (self._usuals.shape[1], self._prints.shape[1]):
            self._usuals = resized(self._usuals, len(self._usuals), n_numbers, 3)
            self._prints = resized(self._prints, len(self._prints), n_categories, VALUES_REMEMBERED)
            self._pool = resized(self._pool, len(self._pool), COUNT + 1 + n_numbers)

    def describe(self, keys: Ints, times: Floats, numbers: Floats, categories: Ints, advance: bool) -> Floats:
        """[row, column], each from the rows before it. Only with `advance` do the rows join their histories.

        `numbers` is [row, number], with NaN for a gap. `categories` has keys in the same way, with NO_KEY for a gap.
        """
        if advance:
            self._make_room(len(keys))
        totals = np.empty((1 + numbers.shape[1], len(self._windows)))
        n_columns = _FIRST_TOTAL + totals.size + 2 * numbers.shape[1] + categories.shape[1]
        described = np.full((len(keys), n_columns), np.nan)
        _describe_rows(
            self._entities,
            self._index,
            self._usuals,
            self._prints,
            self._pool,
            self._counters,
            self._most_slots,
            self._most_buckets,
            self._windows,
            np.ascontiguousarray(keys),
            times,
            np.ascontiguousarray(numbers),
            np.ascontiguousarray(categories),
            advance,
            totals,
            described,
        )
        return described

    def state(self) -> Arrays:
        used = slice(self._counters[_N_SLOTS])
        lines = {"entities": self._entities[used], "usuals": self._usuals[used], "prints": self._prints[used]}
        return lines | {"pool": self._pool[: int(self._pool[END, N_LINES])], "counters": self._counters}

    def _make_room(self, n_rows: int) -> None:
        n_slots, n_buckets = int(self._counters[_N_SLOTS]), int(self._pool[END, N_LINES])
        if len(self._entities) < min(n_slots + n_rows, self._most_slots):
            size = min(2 * n_slots + n_rows, self._most_slots)
            self._entities = resized(self._entities, size)
            self._usuals = resized(self._usuals, size, *self._usuals.shape[1:])
            self._prints = resized(self._prints, size, *self._prints.shape[1:])
            self._index = index_of(self._entities, n_slots)
        if len(self._pool) < min(n_buckets + n_rows, self._most_buckets):
            self._pool = resized(self._pool, min(2 * n_buckets + n_rows, self._most_buckets), self._pool.shape[1])
