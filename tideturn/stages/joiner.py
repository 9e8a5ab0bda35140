"""One partition of the join: it matches late labels to the rows with their ids, and ends the waits that it is told to.

A joiner is a pure function of its log. It never sees a row's features, only a reference that its model wants back.
"""

import math
from itertools import compress, repeat
from typing import Any

import msgspec
import numpy as np

from tideturn.pipeline.state import FORMAT_VERSION, State
from tideturn.pipeline.store import Store
from tideturn.stages.clock import Clock
from tideturn.stages.messages import JoinRecord, Label, LabelNotes, Lessons, Routing, RowNotes, Sweep
from tideturn.stages.waits import WaitQueue

OUTCOMES = ("joined", "defaulted", "expired", "evicted", "duplicate_rows", "duplicate_labels", "orphan_labels")
WAITS_PER_SWEEP = 10_000

_NO_OWNER = -1
_ALL_TIME = [(-math.inf, math.inf)]


class _Known(msgspec.Struct, array_like=True, gc=False):
    """What is known under one id: a row, if it has an owner, and a label, if one has come."""

    label: Label | None
    owner: int = _NO_OWNER
    epoch: int = 0
    reference: bytes = b""  # Empty once its model has had its lesson.
    since: int = 0  # Roughly when the row came, for the metric of ages.


class _Tallies(msgspec.Struct):
    epoch: int = 0  # The models have forgotten the rows of earlier epochs.
    since: int = 0  # The sum over the waiting rows.
    early_labels: int = 0  # Those that came when no row had their id. They count as joined too, once one does.
    has_labels_on_input: bool = False
    # Labels up to this time have been evicted, so no row from before it can be said to have had none.
    blind_until: float | None = None


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Known).decode


class _Outbox(dict[tuple[int, int], Lessons]):
    """By owner and epoch."""

    def __missing__(self, key: tuple[int, int]) -> Lessons:
        return self.setdefault(key, Lessons(key[1], [], []))

    def teach(self, known: _Known, label: Label | None) -> None:
        lessons = self[known.owner, known.epoch]
        lessons.references.append(known.reference)
        lessons.labels.append(label)
        known.reference = b""


class Joiner:
    """A row stays known, even once it has its label, until its wait is over, so that repeats can be told."""

    def __init__(self, store: Store, routing: Routing, n_joiners: int = 1, state: State | None = None) -> None:
        """With a `state`, it goes by the routing that is stored there until `routing` is set."""
        metadata, arrays = state or ({}, {})
        self._store, self._n_joiners = store, n_joiners
        self.routing = msgspec.convert(metadata["routing"], Routing) if state else routing
        self.counts: dict[str, int] = dict(metadata.get("counts", dict.fromkeys(("waiting", *OUTCOMES), 0)))
        self.tallies = msgspec.convert(metadata.get("tallies", {}), _Tallies)
        self.clock = Clock(arrays.get("clock", {}))
        self._rows, self._early = (WaitQueue(store, name.encode(), arrays.get(name, {})) for name in ("rows", "early"))

    @property
    def waited_seconds(self) -> float:
        """The waiting rows' ages, summed."""
        now = max(until for _, until in self.clock.spans()) if self.clock.now == -math.inf else self.clock.now
        return max(0.0, now * self.counts["waiting"] - self.tallies.since) if self.counts["waiting"] else 0.0

    def state(self) -> State:
        metadata = {"routing": self.routing, "counts": self.counts, "tallies": self.tallies}
        arrays = {"clock": self.clock.state(), "rows": self._rows.state(), "early": self._early.state()}
        return State(metadata | {"format_version": FORMAT_VERSION}, arrays)

    def join(self, record: JoinRecord, wall_time: float) -> list[tuple[int, Lessons]]:
        """Lessons, each with the partition of its model. `wall_time` is when the record was written."""
        outbox = _Outbox()
        if isinstance(record, RowNotes):
            self._take_rows(record, wall_time, outbox)
        elif isinstance(record, LabelNotes):
            self._take_labels(record, wall_time, outbox)
        elif record.of_labels:
            self._drop_labels(self._early.pop(record.spans, record.n_arrived, WAITS_PER_SWEEP)[0], "orphan_labels")
        else:
            self._end_waits(*self._rows.pop(record.spans, record.n_arrived, WAITS_PER_SWEEP), True, outbox)
        self._evict(outbox)
        return [(owner, lessons) for (owner, _), lessons in outbox.items()]

    def due(self, of_labels: bool, idle_seconds: float = 0.0) -> tuple[Sweep, int]:
        """The sweep that would end all the waits that have run out, and about how many those are."""
        queue, wait = self._early if of_labels else self._rows, self.routing.wait_seconds
        spans = tuple(
            (since, math.nextafter(until + idle_seconds - wait, -math.inf)) for since, until in self.clock.spans()
        )
        return Sweep(of_labels, spans, queue.n_arrived), queue.count_within(spans)

    def eviction_warning(self) -> str | None:
        most = self.routing.max_waiting
        if max(len(self._rows), len(self._early)) < most // self._n_joiners or not self.counts["evicted"]:
            return None
        return f"over {most:,} rows or labels came within `label_wait`, so the oldest are evicted; raise `max_waiting`"

    def forget_rows(self, epoch: int) -> None:
        """The models have been reset, and know no row from before this epoch."""
        self.counts["evicted"] += self.counts["waiting"]
        self.counts["waiting"], self.tallies.since, self.tallies.epoch = 0, 0, epoch

    def _take_rows(self, notes: RowNotes, wall_time: float, outbox: _Outbox) -> None:
        owner, epoch, counts = notes.owner, notes.epoch, self.counts
        if epoch < self.tallies.epoch:
            counts["evicted"] += len(notes.ids)
            return
        starts = self.clock.advance(owner, notes.partition, notes.times, wall_time, self.routing.wait_seconds)
        since = int(np.partition(starts, len(starts) // 2)[len(starts) // 2]) if len(starts) else 0
        ids: list[Any] = notes.ids
        found = self._store.get_many([key or b"=" for key in ids] if None in ids else ids)
        entries: dict[bytes, bytes] = {}
        queued, n_waiting, teaches_at_once = [], 0, self.routing.default_label is None
        for row, (key, reference, label, stored) in enumerate(
            zip(ids, notes.references, notes.labels or repeat(None), found, strict=False)
        ):
            new, is_queued = _Known(label, owner, epoch, reference, since), False
            if stored := entries.get(key, stored):
                known = _decode(stored)
                is_queued = known.owner != _NO_OWNER
                if is_queued and known.epoch >= self.tallies.epoch:
                    counts["duplicate_rows"] += 1
                    if known.label is not None:
                        outbox.teach(new, None)
                        continue
                    outbox.teach(known, None)  # The new row may be this one, put right.
                    n_waiting, self.tallies.since = n_waiting - 1, self.tallies.since + since - known.since
                elif not is_queued and label is None:
                    new.label = known.label
            if new.label is None:
                n_waiting += 1
            else:
                counts["joined"] += 1
                if teaches_at_once or not key:
                    outbox.teach(new, new.label)
            if key:
                entries[key] = _encode(new)
                if not is_queued:
                    queued.append(row)
        counts["waiting"] += n_waiting
        self.tallies.since += since * n_waiting
        self._store.put_many(entries, list(compress(ids, found)))
        self._rows.push(list(map(ids.__getitem__, queued)), starts[queued])

    def _take_labels(self, notes: LabelNotes, wall_time: float, outbox: _Outbox) -> None:
        found, tallies, counts = self._store.get_many(notes.ids), self.tallies, self.counts
        entries: dict[bytes, bytes] = {}
        early, n_joined, teaches_at_once = [], 0, self.routing.default_label is None
        for row, (key, label, stored) in enumerate(zip(notes.ids, notes.labels, found, strict=True)):
            if not (stored := entries.get(key, stored)):
                entries[key] = _encode(_Known(label))
                early.append(row)
            elif (known := _decode(stored)).label is not None:
                counts["duplicate_labels"] += 1
            elif known.epoch < tallies.epoch:
                counts["orphan_labels"] += 1
            else:
                known.label, n_joined, tallies.since = label, n_joined + 1, tallies.since - known.since
                if teaches_at_once:  # Otherwise all rows are learned at the end of their waits, in order.
                    outbox.teach(known, label)
                entries[key] = _encode(known)
        counts["joined"], counts["waiting"] = counts["joined"] + n_joined, counts["waiting"] - n_joined
        tallies.early_labels += len(early)
        tallies.has_labels_on_input |= notes.from_input
        self._store.put_many(entries, list(compress(notes.ids, found)))
        if early:
            starts = np.maximum(np.nan_to_num(np.array(notes.times)[early], nan=wall_time), self.clock.now)
            self._early.push(list(map(notes.ids.__getitem__, early)), starts)

    def _end_waits(self, ids: list[bytes], starts: Any, are_over: bool, outbox: _Outbox) -> None:
        """If the waits are cut short, nothing is taught: to teach only the rows that had a label would be a bias."""
        default, tallies = self.routing.default_label, self.tallies
        blind_until = -math.inf if tallies.blind_until is None or default is None else tallies.blind_until
        for stored, start in zip(self._store.take_many(ids), starts.tolist(), strict=True):
            known, is_whole = _decode(stored or b""), are_over and start > blind_until
            if not known.reference or known.epoch < tallies.epoch:
                continue
            if known.label is None:
                self.counts["waiting"], tallies.since = self.counts["waiting"] - 1, tallies.since - known.since
                self.counts["evicted" if not is_whole else "expired" if default is None else "defaulted"] += 1
            elif not is_whole:
                self.counts["evicted"] += 1
            outbox.teach(known, None if not is_whole else default if known.label is None else known.label)

    def _drop_labels(self, ids: list[bytes], outcome: str) -> list[bool]:
        """Those of them that have not found their rows meanwhile. Returns which those were."""
        is_unmet = [bool(stored) and _decode(stored or b"").owner == _NO_OWNER for stored in self._store.get_many(ids)]
        self.counts[outcome] += sum(map(bool, self._store.take_many(list(compress(ids, is_unmet)))))
        return is_unmet

    def _evict(self, outbox: _Outbox) -> None:
        most, tallies = -(-self.routing.max_waiting // self._n_joiners), self.tallies
        if (excess := min(len(self._rows) - most, WAITS_PER_SWEEP)) > 0:
            self._end_waits(*self._rows.pop(_ALL_TIME, self._rows.n_arrived, excess), False, outbox)
        if (excess := min(len(self._early) - most, WAITS_PER_SWEEP)) > 0:
            ids, starts = self._early.pop(_ALL_TIME, self._early.n_arrived, excess)
            if len(lost := starts[self._drop_labels(ids, "evicted")]):
                tallies.blind_until = max(float(lost.max()), tallies.blind_until or -math.inf)
