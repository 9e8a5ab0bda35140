"""When, in a backtest, each row and each late label comes."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tideturn.errors import TideturnError
from tideturn.formats.decoder import Decoded, Records
from tideturn.learners.base import Floats
from tideturn.stages.labels import LabelRouter, picked
from tideturn.stages.messages import LabelNotes, Rejection

if TYPE_CHECKING:
    from tideturn.backtesting.runner import Source

_YEAR_SECONDS = 365 * 86_400
_NEIGHBOURS = 15
_READ_AHEAD, _LABELS_AT_ONCE = 2_000_000, 10_000


class Timeline:
    """Rows are in order of time, so one came no later than any that follows it, whatever its own time says."""

    def __init__(self) -> None:
        self._reached = -np.inf

    def settled(self, times: Floats) -> Floats:
        """For the next rows, times that never fall. A wild time takes its neighbour's."""
        limit = max(time.time(), self._reached) + _YEAR_SECONDS
        if (times > limit).mean() > 0.5:  # The whole file lies in the future.
            limit = np.inf
        is_sound = (times >= self._reached) & (times <= limit)
        if not len(sound := times[is_sound]):
            return np.full(len(times), self._reached)
        # A row that is dated too early came no earlier than most of those just before it.
        before = sliding_window_view(np.pad(sound, (_NEIGHBOURS, 0), mode="edge")[:-1], _NEIGHBOURS)
        sound = np.minimum.accumulate(np.maximum(sound, np.median(before, axis=1))[::-1])[::-1]
        # The last times have had no later ones to confirm them.
        self._reached = float(sound[-min(len(sound), _NEIGHBOURS)])
        return _spread(sound, is_sound)


class LabelFeed:
    """Labels in order of their times. It reads far ahead, so that they need not be in that order in their file."""

    def __init__(self, router: LabelRouter, source: "Source") -> None:
        if time_format := source.survey(router.spec):
            router = LabelRouter(msgspec.structs.replace(router.spec, time_format=time_format), router.routing)
        self._router, self._batches = router, source.batches(router.spec)
        self._notes, self._first, self.n_read, self._has_more = LabelNotes([], [], []), 0, 0, True
        self._times: Floats = np.zeros(0)
        self.until = -np.inf  # All the labels before this time have been taken.

    @property
    def next_time(self) -> float:
        """That of the next label, after a call to `take_until`."""
        return float(self._times[self._first]) if self._first < len(self._times) else np.inf

    def take_until(self, until: float) -> Iterator[tuple[LabelNotes, list[Rejection]]]:
        """The labels that came before this time. One that came at the same time as a row comes after it."""
        while True:
            if self._has_more and len(self._times) - self._first < _READ_AHEAD // 2:
                yield LabelNotes([], [], []), self._read_ahead()
            stop = min(int(self._times.searchsorted(until)), self._first + _LABELS_AT_ONCE)
            if stop <= self._first:
                self.until = until
                return
            notes, part, self._first = self._notes, slice(self._first, stop), stop
            yield LabelNotes(notes.ids[part], self._times[part].tolist(), notes.labels[part]), []

    def _read_ahead(self) -> list[Rejection]:
        rest = slice(self._first, None)
        ids, labels, times, rejections = self._notes.ids[rest], self._notes.labels[rest], [self._times[rest]], []
        while len(ids) < _READ_AHEAD and self._has_more:
            if (batch := next(self._batches, None)) is None:
                self._has_more = False
                continue
            offsets, self.n_read = list(range(self.n_read, self.n_read + len(batch))), self.n_read + len(batch)
            notes, rejected = self._router.read(Decoded(batch, Records(0, offsets)))
            ids += notes.ids
            labels += notes.labels
            rejections += rejected
            times.append(self._filled(np.array(notes.times, np.float64)))
        order = (joined := np.concatenate(times)).argsort(kind="stable")
        self._times, self._first = joined[order], 0
        self._notes = LabelNotes(picked(ids, order.tolist()), [], picked(labels, order.tolist()))
        return rejections

    def _filled(self, times: Floats) -> Floats:
        """A label with no time is taken to have come with the one before it."""
        if len(times) and np.isnan(times).all():
            raise TideturnError(f"the labels have no {self._router.spec.time!r}, so it is not known when they came")
        return _spread(times[times == times], times == times)


def _spread(values: Floats, has_value: NDArray[np.bool_]) -> Floats:
    """Each place that has no value gets the one before it, or the first."""
    return np.asarray(values[np.maximum(has_value.cumsum() - 1, 0)])
