"""Telling a duration in rows."""

import numpy as np

from tideturn.errors import ConfigError
from tideturn.learners.base import Arrays, Floats
from tideturn.pipeline.input.times import seconds_in

_MARK_EVERY, _MAX_MARKS = 16, 2048


class Timeline:
    """The times of some rows, ever sparser into the past, so that a duration can be told in rows."""

    def __init__(self) -> None:
        self._marks: list[tuple[float, float]] = []  # (row, time)

    def add(self, times: Floats | None, first_row: int) -> None:
        if times is None:
            return
        for position in range(-first_row % _MARK_EVERY, len(times), _MARK_EVERY):
            if times[position] == times[position]:
                self._marks.append((first_row + position, float(times[position])))
                if len(self._marks) == _MAX_MARKS:
                    self._thin()

    def rows_within(self, horizon: int | str, n_rows: int) -> int:
        """A horizon in rows. A duration counts back from the latest time, and one wild time does not move that."""
        if isinstance(horizon, int) or horizon.isdigit():
            return int(horizon)
        seconds = seconds_in(horizon)
        if not self._marks:
            raise ConfigError("a horizon can be a duration only if the pipeline has a `time` field")
        rows, times = np.array(self._marks).T
        if len(times) >= 3:
            smoothed = np.median([times[:-2], times[1:-1], times[2:]], axis=0)
            plausible = smoothed[-1] + 10 * (smoothed[-1] - smoothed[max(-3, -len(smoothed))])
            latest = times[-1] if times[-1] <= plausible else smoothed[-1]
            times = np.maximum.accumulate([min(times[0], smoothed[0]), *smoothed, latest])
        return max(1, n_rows - int(np.interp(times[-1] - seconds, times, rows, left=0)))

    def state(self) -> Arrays:
        return {"timeline": np.array(self._marks, np.float64)}

    def restore(self, arrays: Arrays) -> None:
        self._marks = list(map(tuple, arrays["timeline"].tolist()))

    def _thin(self) -> None:
        """Keep marks about 3% of their age apart."""
        now, kept = self._marks[-1][0], self._marks[:1]
        for mark in self._marks[1:]:
            if mark[0] - kept[-1][0] >= 0.03 * (now - mark[0]):
                kept.append(mark)
        self._marks = kept
