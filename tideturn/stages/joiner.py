"""Matching late labels to their rows, and deciding when a wait is over."""

import math
from typing import Any

import msgspec

from tideturn.pipeline.input.times import seconds_in
from tideturn.pipeline.store import Store
from tideturn.stages.messages import Arrival, Entry, Label, Lesson, Parcel, Routing

DEFAULT_WAIT = "30d"
COUNTS = ("joined", "defaulted", "expired", "evicted", "duplicate_rows", "duplicate_labels", "orphan_labels")

_PAGE = 512
_PREFIX = b"="  # Of an id's key in the store.
_NEVER = 1e18  # Finite, for JSON's sake.
_Place = tuple[str, float]  # An id, and the time at which its wait began.


class _Waiter(msgspec.Struct, array_like=True, gc=False):
    """What is known under one id: a row, if it has a ticket, and a label, if one has come."""

    ticket: int | None
    label: Label | None
    owner: int = 0
    partition: int = 0
    offset: int = 0
    since: int | None = None  # The joiner's time when the row came, if it had one.


_encode = msgspec.msgpack.Encoder().encode
_decode_waiter = msgspec.msgpack.Decoder(_Waiter).decode
_decode_page = msgspec.msgpack.Decoder(list[_Place]).decode


class _Queue:
    """Ids in order of arrival. Only the first and last pages are in memory."""

    def __init__(self, store: Store, name: bytes, metadata: dict[str, Any]) -> None:
        self._store, self._name = store, name
        pages: tuple[int, int] = metadata.get("pages", (0, 0))
        self._first, self._end = pages
        self._head: list[_Place] = metadata.get("head", [])  # Reversed.
        self._tail: list[_Place] = metadata.get("tail", [])

    def __len__(self) -> int:
        return len(self._head) + (self._end - self._first) * _PAGE + len(self._tail)

    def push(self, place: _Place) -> None:
        self._tail.append(place)
        if len(self._tail) == _PAGE:
            self._store.put(b"%b%d" % (self._name, self._end), _encode(self._tail), is_new=True)
            self._end, self._tail = self._end + 1, []

    def oldest_time(self) -> float:
        """When the first one's wait began."""
        if not self._head:
            if self._first < self._end:
                key = b"%b%d" % (self._name, self._first)
                page = _decode_page(self._store.get(key) or b"")
                self._store.delete(key)
                self._first += 1
            else:
                page, self._tail = self._tail, []
            self._head = page[::-1]
        return self._head[-1][1] if self._head else math.inf

    def requeue_wild(self, limit: float, time: float) -> None:
        """A first one that began after `limit`, as no later one confirms, would block the rest. It begins anew."""
        for _ in range(len(self) - 2):
            if self.oldest_time() <= limit:
                return
            self.push((self.pop(), time))

    def pop(self) -> str:
        return self._head.pop()[0]

    def metadata(self) -> dict[str, Any]:
        return {"pages": (self._first, self._end), "head": self._head, "tail": self._tail}


class _Clock(msgspec.Struct):
    """One source partition's time. It takes two records to move it, so a wild one cannot."""

    time: float = -_NEVER
    previous: float = -_NEVER
    behind: bool = True


class _Tallies(msgspec.Struct):
    n_timed: int = 0  # Waiting rows with a `since`,
    since: int = 0  # and the sum of those.
    early_labels: int = 0


class Joiner:
    """A pure function of its arrivals. A row stays known, even once labelled, until its wait is over."""

    def __init__(self, store: Store, metadata: dict[str, Any] | None = None) -> None:
        metadata = metadata or {}
        self._store = store
        self._rows, self._early = (_Queue(store, name.encode(), metadata.get(name, {})) for name in ("rows", "early"))
        self._clocks = msgspec.convert(
            metadata.get("clocks", [[], []]), list[list[_Clock]]
        )  # Of the input, and of labels.
        self._next_ticket: int = metadata.get("next_ticket", 0)
        self.counts: dict[str, int] = metadata.get("counts", dict.fromkeys(("waiting", *COUNTS), 0))
        self._tallies = msgspec.convert(metadata.get("tallies", {}), _Tallies)
        self._since: int | None = None

    @property
    def early_labels(self) -> int:
        """Those that came when no row had their id. They count as joined too, once it does."""
        return self._tallies.early_labels

    @property
    def waited_seconds(self) -> float:
        """The waiting rows' ages, summed, by the latest source's time."""
        return max(0.0, self._latest_time() * self._tallies.n_timed - self._tallies.since)

    def metadata(self) -> dict[str, Any]:
        queues = {"rows": self._rows.metadata(), "early": self._early.metadata()}
        counts = {"next_ticket": self._next_ticket, "counts": self.counts, "tallies": self._tallies}
        return queues | counts | {"clocks": self._clocks}

    def join(self, arrival: Arrival) -> dict[int, Parcel]:
        """What to send to each model partition."""
        clocks, routing = self._clocks[arrival.from_labels], arrival.routing
        clocks += [_Clock() for _ in range(len(clocks), max(arrival.n_partitions, arrival.partition + 1))]
        clock, parcels = clocks[arrival.partition], _Parcels(arrival.partition)
        clock.behind = arrival.behind
        now, previous, rows, tickets = clock.time, clock.previous, [], []
        # For ages. One time may be wild, so it takes two here as well.
        began = max([self._latest_time(), *sorted(e.time for e in arrival.entries[:2] if e.is_timed)[-2:-1]])
        self._since = int(began) if began > -_NEVER else None
        # Comparisons, since `min` and `max` would take a fifth of the time.
        for entry in arrival.entries:
            time = entry.time
            if entry.is_timed:
                confirmed, previous = time if time < previous else previous, time
                now = confirmed if confirmed > now else now
            elif not arrival.from_labels:
                time = now if now > -_NEVER else _NEVER
            if entry.value is None:
                self._take_label(entry, time if time > now else now, routing, parcels)
            else:
                rows.append(entry)
                tickets.append(self._take_row(entry, time if time > now else now, arrival, parcels))
        clock.time, clock.previous = now, previous
        if rows:
            parcel = parcels[arrival.owner]
            parcel.offsets, parcel.keys = [row.offset for row in rows], [row.key for row in rows]
            parcel.values, parcel.tickets = [row.value for row in rows], tickets
        self._end_waits(routing, parcels)
        return parcels

    def _take_row(self, entry: Entry, time: float, arrival: Arrival, parcels: "_Parcels") -> int | None:
        """Returns its ticket, if it will be learned."""
        key = entry.id and _PREFIX + entry.id.encode()
        known = _decode_waiter(stored) if key and (stored := self._store.get(key)) else None
        if known and known.ticket is not None:
            self.counts["duplicate_rows"] += 1
            if known.label is None and known.owner == arrival.owner:  # It may be a rejected row, put right.
                parcels[arrival.owner].resent.append(known.ticket)
                return known.ticket
        elif key or entry.label is not None:
            ticket, self._next_ticket = self._next_ticket, self._next_ticket + 1
            label = known.label if known and entry.label is None else entry.label
            waiter = _Waiter(ticket, label, arrival.owner, arrival.partition, entry.offset)
            if label is None and self._since is not None:
                waiter.since = self._since
                self._tallies.n_timed += 1
                self._tallies.since += self._since
            if label is not None and (arrival.routing.default_label is None or not key):
                parcels.teach(waiter, label)
            self.counts["waiting" if label is None else "joined"] += 1
            if key:
                self._store.put(key, _encode(waiter), not known)
                self._rows.push((entry.id or "", time))
            return ticket
        return None

    def _take_label(self, entry: Entry, time: float, routing: Routing, parcels: "_Parcels") -> None:
        key = _PREFIX + (entry.id or "").encode()
        if not (stored := self._store.get(key)):
            self._store.put(key, _encode(_Waiter(None, entry.label)), is_new=True)
            self._early.push((entry.id or "", time))
            self._tallies.early_labels += 1
        elif (waiter := _decode_waiter(stored)).label is not None:
            self.counts["duplicate_labels"] += 1
        else:
            waiter.label = entry.label
            self._store.put(key, _encode(waiter))
            self._end_wait(waiter, "joined")
            if routing.default_label is None:  # Otherwise all rows are learned at the end of their wait, in order.
                parcels.teach(waiter, entry.label)

    def _end_waits(self, routing: Routing, parcels: "_Parcels") -> None:
        sources, wait = (
            self._clocks if routing.labels else self._clocks[:1],
            seconds_in(routing.label_wait or DEFAULT_WAIT),
        )
        now = min(map(_time_of_source, sources))
        latest = max(clock.time for clocks in sources for clock in clocks)

        def is_due(queue: _Queue) -> bool:
            if queue.oldest_time() > latest + wait and now > -_NEVER:
                queue.requeue_wild(latest + wait, latest)
            return queue.oldest_time() < now - wait

        while (is_over := is_due(self._rows)) or len(self._rows) > routing.max_waiting:
            key = _PREFIX + self._rows.pop().encode()
            waiter = self._waiter(key)
            assert waiter
            self._store.delete(key)
            if waiter.label is None:
                label = routing.default_label if is_over else None
                self._end_wait(waiter, "evicted" if not is_over else "expired" if label is None else "defaulted")
                parcels.teach(waiter, label)
            elif routing.default_label is not None:
                parcels.teach(waiter, waiter.label)
        while (is_over := is_due(self._early)) or len(self._early) > routing.max_waiting:
            key = _PREFIX + self._early.pop().encode()
            if (waiter := self._waiter(key)) and waiter.ticket is None:
                self._store.delete(key)
                self.counts["orphan_labels" if is_over else "evicted"] += 1

    def _end_wait(self, waiter: _Waiter, outcome: str) -> None:
        self.counts[outcome] += 1
        self.counts["waiting"] -= 1
        if waiter.since is not None:
            self._tallies.n_timed -= 1
            self._tallies.since -= waiter.since

    def _latest_time(self) -> float:
        return max((clock.time for clocks in self._clocks for clock in clocks), default=-_NEVER)

    def _waiter(self, key: bytes) -> _Waiter | None:
        value = self._store.get(key)
        return _decode_waiter(value) if value else None


class _Parcels(dict[int, Parcel]):
    def __init__(self, partition: int) -> None:
        self._partition = partition

    def __missing__(self, owner: int) -> Parcel:
        parcel = self[owner] = Parcel(self._partition)
        return parcel

    def teach(self, waiter: _Waiter, label: Label | None) -> None:
        assert waiter.ticket is not None
        self[waiter.owner].lessons.append(Lesson(waiter.ticket, label, waiter.partition, waiter.offset))


def _time_of_source(clocks: list[_Clock]) -> float:
    """That of its slowest partition with a backlog or, if none has one, the latest."""
    backlogs = [clock.time for clock in clocks if clock.behind]
    return min(backlogs) if backlogs else max((clock.time for clock in clocks), default=-_NEVER)
