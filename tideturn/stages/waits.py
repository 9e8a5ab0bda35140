"""Ids in order of the time at which their waits began, however many there are and in whatever order they came."""

from collections.abc import Sequence
from itertools import compress

import msgspec
import numpy as np
from numpy.typing import NDArray

from tideturn.learners.base import Arrays, Floats, Records
from tideturn.pipeline.store import Store

_PAGE_SIZE = 512
_ENTRY = np.dtype([("start", "f8"), ("arrival", "i8")])
_PAGE = np.dtype([("earliest", "f8"), ("latest", "f8"), ("size", "i8"), ("number", "i8")])
_Page = tuple[list[bytes], Records]
Spans = Sequence[tuple[float, float]]

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[list[bytes], bytes]).decode


class WaitQueue:
    """Full pages are in the store. Only their spans of time, and the page that is being filled, are in memory."""

    def __init__(self, store: Store, name: bytes, arrays: Arrays) -> None:
        self._store, self._name = store, name
        self._pages = arrays.get("pages", np.zeros(0, _PAGE))
        self._open: _Page = _page_in(arrays["open"].tobytes()) if arrays else ([], np.zeros(0, _ENTRY))
        self.n_arrived, self._size = map(int, arrays.get("counts", (0, 0)))

    def __len__(self) -> int:
        return self._size

    def push(self, ids: list[bytes], starts: Floats) -> None:
        entries = np.empty(len(ids), _ENTRY)
        entries["start"], entries["arrival"] = starts, np.arange(self.n_arrived, self.n_arrived + len(ids))
        self.n_arrived, self._size = self.n_arrived + len(ids), self._size + len(ids)
        ids, entries = self._open[0] + ids, np.concatenate([self._open[1], entries])
        full, added = len(ids) - len(ids) % _PAGE_SIZE, []
        for first in range(0, full, _PAGE_SIZE):
            part = slice(first, first + _PAGE_SIZE)
            added.append(self._write(int(entries["arrival"][first]), (ids[part], entries[part]), is_new=True))
        if added:
            self._pages = np.concatenate([self._pages, np.array(added, _PAGE)])
        self._open = ids[full:], entries[full:]

    def count_within(self, spans: Spans) -> int:
        """At least as many as began within the spans, and 0 if it is plain that none did."""
        return int(self._pages["size"][self._overlapping(spans)].sum() + _within(self._open[1]["start"], spans).sum())

    def pop(self, spans: Spans, n_arrived: int, most: int) -> tuple[list[bytes], Floats]:
        """Remove those that began within the spans and were among the first `n_arrived`: their ids and starts."""
        chosen = np.flatnonzero(self._overlapping(spans))
        ids: list[bytes] = []
        popped = [np.zeros(0, _ENTRY)]
        for place in [*chosen[np.argsort(self._pages["earliest"][chosen], kind="stable")].tolist(), None]:
            if len(ids) == most:
                break
            number = None if place is None else int(self._pages["number"][place])
            page_ids, entries = self._open if number is None else _page_in(self._store.get(self._key(number)) or b"")
            due = _within(entries["start"], spans) & (entries["arrival"] < n_arrived)
            due &= due.cumsum() <= most - len(ids)
            if not due.any():
                continue
            ids += compress(page_ids, due.tolist())
            popped.append(entries[due])
            rest = list(compress(page_ids, (~due).tolist())), entries[~due]
            if number is None:
                self._open = rest
            else:
                self._pages[place] = self._write(number, rest, is_new=False)
        if len(chosen):
            self._pages = self._pages[self._pages["size"] > 0]
        self._size -= len(ids)
        entries = np.concatenate(popped)
        order = np.lexsort((entries["arrival"], entries["start"]))
        return list(map(ids.__getitem__, order.tolist())), entries["start"][order]

    def state(self) -> Arrays:
        counts, page = np.array([self.n_arrived, self._size]), np.frombuffer(_page_bytes(self._open), np.uint8)
        return {"pages": self._pages, "open": page, "counts": counts}

    def _overlapping(self, spans: Spans) -> NDArray[np.bool_]:
        found = np.zeros(len(self._pages), bool)
        for since, until in spans:
            found |= (self._pages["earliest"] <= until) & (self._pages["latest"] >= since)
        return found

    def _key(self, number: int) -> bytes:
        return b"%b%d" % (self._name, number)

    def _write(self, number: int, page: _Page, is_new: bool) -> tuple[float, float, int, int]:
        key, starts = self._key(number), page[1]["start"]
        if not page[0]:
            self._store.take(key)
            return 0.0, 0.0, 0, number
        self._store.put_many({key: _page_bytes(page)}, [] if is_new else [key])
        return starts.min(), starts.max(), len(starts), number


def _within(starts: Floats, spans: Spans) -> NDArray[np.bool_]:
    found = np.zeros(len(starts), bool)
    for since, until in spans:
        found |= (starts >= since) & (starts <= until)
    return found


def _page_bytes(page: _Page) -> bytes:
    return _encode((page[0], page[1].tobytes()))


def _page_in(content: bytes) -> _Page:
    ids, entries = _decode(content)
    return ids, np.frombuffer(entries, _ENTRY)
