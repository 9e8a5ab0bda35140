"""When, in a backtest, each row and each late label comes."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from tideturn.errors import TideturnError
from tideturn.formats.decoder import Decoded, Records
from tideturn.learners.base import Floats
from tideturn.stages.labels import LabelRouter
from tideturn.stages.messages import LabelNotes, Rejection

if TYPE_CHECKING:
    from tideturn.backtesting.runner import Source

_YEAR_SECONDS = 365 * 86_400
_FIRST_ROWS = 5


class Timeline:
    """A file is in order of time, so a record came no later than any that follows it, whatever its own time says."""

    def __init__(self) -> None:
        self._reached = -np.inf

    def settled(self, times: Floats) -> Floats:
        """For the next records, times that never fall. A wild time takes its neighbour's."""
        known = times[times == times]
        if self._reached == -np.inf and len(known):
            start = float(np.median(known[:_FIRST_ROWS]))
            self._reached = float(known[:_FIRST_ROWS][known[:_FIRST_ROWS] > start - _YEAR_SECONDS].min())
        limit = max(time.time(), self._reached) + _YEAR_SECONDS
        if len(known) and np.median(known) > limit:  # The whole file lies in the future.
            limit = np.inf
        settled = np.minimum.accumulate(np.where((times >= self._reached) & (times <= limit), times, np.inf)[::-1])[
            ::-1
        ]
        sound = settled[settled < np.inf]
        latest = sound[-1] if len(sound) else self._reached
        # The batch's last times have had no later ones to confirm them.
        self._reached = float(sound[-min(len(sound), _FIRST_ROWS)]) if len(sound) else self._reached
        return np.where(settled < np.inf, settled, latest)


class LabelFeed:
    def __init__(self, router: LabelRouter, source: "Source") -> None:
        if time_format := source.survey(router.spec):
            router = LabelRouter(msgspec.structs.replace(router.spec, time_format=time_format), router.routing)
        self._chunks = self._read(router, source)
        self._notes, self._times, self._first = LabelNotes([], [], []), np.zeros(0), 0

    @property
    def next_time(self) -> float:
        """That of the next label, after a call to `take_until`."""
        return float(self._times[self._first]) if self._first < len(self._times) else np.inf

    def take_until(self, until: float) -> Iterator[tuple[LabelNotes, list[Rejection]]]:
        """The labels that came before this time. One that came at the same time as a row comes after it."""
        while True:
            notes, part = self._notes, slice(self._first, max(self._first, int(self._times.searchsorted(until))))
            if part.stop > part.start:
                self._first = part.stop
                yield LabelNotes(notes.ids[part], notes.times[part], notes.labels[part]), []
            if self._first < len(self._times) or not (chunk := next(self._chunks, None)):
                return
            (self._notes, self._times, rejections), self._first = chunk, 0
            yield LabelNotes([], [], []), rejections

    @staticmethod
    def _read(router: LabelRouter, source: "Source") -> Iterator[tuple[LabelNotes, Floats, list[Rejection]]]:
        timeline, done = Timeline(), 0
        for batch in source.batches(router.spec):
            notes, rejections = router.read(Decoded(batch, Records(0, list(range(done, done + len(batch))))))
            times, done = np.array(notes.times), done + len(batch)
            if len(times) and np.isnan(times).all():
                raise TideturnError(f"the labels have no {router.spec.time!r}, so it is not known when they came")
            yield notes, timeline.settled(times), rejections
