"""Which line of a table each entity has: a hash index, and a list in order of use, which shows the stalest."""

import numpy as np

from tideturn.learners.base import Ints, Records
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel

NO_KEY = -1  # Of a row that names no entity, and of a line that holds none.
# Line 0 is no entity. It closes the circular list, so its `newer` is the stalest entity, and its `older` the freshest.
NO_SLOT = 0
ENTITY = np.dtype(
    [
        ("key", "i8"),
        ("older", "i4"),
        ("newer", "i4"),
        ("events", "i8"),
        ("bucket", "i8"),  # The head of its list of events.
        ("times", "f8", (2,)),  # Of its two latest rows, in order of arrival.
    ]
)
# The index has these rows, and a power of two of columns. It is not stored, since the keys are enough to rebuild it.
_HEADS, _CHAINS = range(2)


def index_of(entities: Records, n_lines: int) -> Ints:
    """For a table of which so many lines are in use."""
    index = np.zeros((2, 1 << len(entities).bit_length()), np.int64)
    _fill_index(entities, n_lines, index)
    return index


@entry_kernel
def _fill_index(entities: Records, n_lines: int, index: Ints) -> None:
    for slot in range(1, n_lines):
        if entities[slot]["key"] != NO_KEY:
            enter(entities, index, slot, entities[slot]["key"])


@inline_kernel
def _place(index: Ints, key: int) -> int:
    # Rows are routed by the low bits of the same hash, so within a partition those are all alike.
    return int(key >> 24 & index.shape[1] - 1)


@kernel
def find(entities: Records, index: Ints, key: int) -> int:
    slot = index[_HEADS, _place(index, key)]
    while slot != NO_SLOT and entities[slot]["key"] != key:
        slot = index[_CHAINS, slot]
    return int(slot)


@kernel
def enter(entities: Records, index: Ints, slot: int, key: int) -> None:
    place = _place(index, key)
    entities[slot]["key"], index[_CHAINS, slot], index[_HEADS, place] = key, index[_HEADS, place], slot


@kernel
def remove(entities: Records, index: Ints, slot: int) -> None:
    row, column = _HEADS, _place(index, entities[slot]["key"])
    while index[row, column] != slot:
        row, column = _CHAINS, index[row, column]
    index[row, column], entities[slot]["key"] = index[_CHAINS, slot], NO_KEY


@inline_kernel
def unlink(entities: Records, slot: int) -> None:
    older, newer = entities[slot]["older"], entities[slot]["newer"]
    entities[older]["newer"], entities[newer]["older"] = newer, older


@inline_kernel
def link_as_freshest(entities: Records, slot: int) -> None:
    freshest = entities[NO_SLOT]["older"]
    entities[slot]["older"], entities[slot]["newer"] = freshest, NO_SLOT
    entities[freshest]["newer"] = entities[NO_SLOT]["older"] = slot
