"""Rows that have been predicted and wait for their truth: a label some rows back, a target ahead, or a late label.

A row's *ticket* is its key in the store: a prefix, its position in its series, and its group if it has one.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import msgspec
import numpy as np

from tideturn.learners.base import Floats, Ints
from tideturn.pipeline.features.rows import some_of
from tideturn.pipeline.migration.waiting_rows import take_format_1_row
from tideturn.pipeline.store import Store

TICKET_PREFIX = b"p"
# The columns of `Held.notes`: what the two baselines said, the row's number, and its own label, target and weight,
# and the class that a budget flagged it as.
BASELINES, ROW_NUMBER, LABEL, TARGET, WEIGHT, FLAG = slice(2), 2, 3, 4, 5, 6
N_NOTES = 7
# With groups, a memo begins with what the shared and the group's own model said, and whether the own one answered.
# The two learners' memos follow, interleaved so that both can grow at the end.
SHARED_SAID, OWN_SAID, OWN_ANSWERED, FIRST_MEMO = range(4)

_TICKET = np.dtype([("prefix", "S1"), ("position", ">i8")])
_HEADER_CELLS = 3  # Room for a 32-bit width for each part.
_header_of, _fixed_part = itemgetter(slice(8 * _HEADER_CELLS)), itemgetter(slice(_TICKET.itemsize))


class Held(NamedTuple):
    """All that is needed to score and learn rows later. Each part is [row, column], and may grow wider meanwhile."""

    features: Floats
    own_features: Floats  # As the row's group encodes them.
    outputs: Floats  # What was said at the time.
    memos: Floats
    notes: Floats
    texts: list[dict[str, str]] | None = None
    terms: Ints | None = None

    @property
    def parts(self) -> tuple[Floats, ...]:
        return self[:5]

    def take(self, rows: slice | Ints) -> "Held":
        return Held(*(some_of(part, rows) for part in self))


def tickets_for(positions: Ints, groups: Sequence[str] | None) -> list[bytes]:
    fixed = np.empty(len(positions), _TICKET)
    fixed["prefix"], fixed["position"] = TICKET_PREFIX, positions
    tickets: list[bytes] = fixed.view(f"V{_TICKET.itemsize}").tolist()
    return tickets if groups is None else list(map(bytes.__add__, tickets, map(str.encode, groups)))


def claims_of(positions: Ints) -> Ints:
    """Where a forecast waits for the late label of the row at each position. No row has such a position of its own."""
    return -2 - positions


def positions_in(tickets: Sequence[bytes]) -> Ints:
    return np.frombuffer(b"".join(map(_fixed_part, tickets)), _TICKET)["position"].astype(np.int64)


def group_in(ticket: bytes) -> str:
    return ticket[_TICKET.itemsize :].decode()


class Pending:
    """A stored row is the widths of its parts, their numbers, and then its texts or its terms if it has any."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def put(self, tickets: Sequence[bytes], held: Held) -> None:
        parts = held.parts
        header = np.empty((len(tickets), 2 * _HEADER_CELLS), np.uint32)
        header[:] = *(part.shape[1] for part in parts), 0
        table = np.concatenate([header.view(np.float64), *parts], axis=1)
        rows = table.view(f"V{8 * table.shape[1]}").ravel().tolist()
        if held.texts:
            rows = map(bytes.__add__, rows, map(msgspec.msgpack.encode, held.texts))
        elif held.terms is not None and held.terms.size:
            # Without the padding, whose width depends on the other rows of the batch.
            padded = np.ascontiguousarray(held.terms).view(f"S{8 * held.terms.shape[1]}")
            rows = map(bytes.__add__, rows, padded.ravel().tolist())
        self._store.put_many(dict(zip(tickets, rows, strict=True)))

    def move(self, tickets: Sequence[bytes], new_tickets: Sequence[bytes]) -> None:
        """Those of the rows that are waiting go on waiting under new tickets."""
        rows = self._store.take_many(tickets)
        self._store.put_many({ticket: row for ticket, row in zip(new_tickets, rows, strict=True) if row})

    def drop(self, tickets: Sequence[bytes]) -> None:
        self._store.take_many(tickets)

    def take(self, tickets: Sequence[bytes], into: Held) -> tuple[list[int], Ints | None]:
        """Remove the rows, and return which of them there were, and their terms. They fill `into` from its start."""
        rows = self._store.take_many(tickets)
        if None in rows:
            rows = [row or take_format_1_row(self._store, ticket) for row, ticket in zip(rows, tickets, strict=True)]
        first, tails = 0, list[bytes]()
        for header, alike in groupby(filter(None, rows), key=_header_of):
            widths, stored = np.frombuffer(header, np.uint32)[:-1].tolist(), list(alike)
            size = 8 * (_HEADER_CELLS + sum(widths))
            if into.texts is not None:
                into.texts.extend(msgspec.msgpack.decode(row[size:]) if row[size:] else {} for row in stored)
            elif max(map(len, stored)) > size:
                tails += [b""] * (first - len(tails)) + [row[size:] for row in stored]
            if into.texts is not None or tails:
                stored = [row[:size] for row in stored]
            table, column = np.frombuffer(b"".join(stored)).reshape(len(stored), -1), _HEADER_CELLS
            for part, width in zip(into.parts, widths, strict=True):
                # A part is narrower than it was only after a rollback, to a learner that knew fewer classes.
                part[first : first + len(table), :width] = table[:, column : column + min(width, part.shape[1])]
                column += width
            first += len(table)
        found = [position for position, row in enumerate(rows) if row]
        if not tails:
            return found, None
        width = -(-max(map(len, tails)) // 8)
        padded = np.array(tails + [b""] * (len(tickets) - len(tails)), f"S{8 * width}")
        return found, padded.view(np.int64).reshape(len(tickets), width)
