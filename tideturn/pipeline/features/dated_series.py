"""The targets of a series by their times, for lags and horizons that are durations.

A series is a list of entries in order of time. It is stored as bytes, since its length depends on how often rows come.
A batch's series are laid end to end in one table, each with room for its new rows.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tideturn.learners.base import Floats, Ints
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel

NO_ROW = -1
MAX_ENTRIES = 50_000  # Rows so close together that more would lie within the longest lag are thinned out.
_SPARE_ENTRIES = 32  # These are kept past the longest lag, for rows that come late.
# More than a row adds, but so few that a wild time costs only spare entries.
_DROPS_PER_ROW = 2
_GAPS_FOR_STEP = 15

_TIME, _POSITION, _TARGET = range(3)
_START, _STOP = range(2)
_ENTRY_BYTES = 24


class Holder(Protocol):
    dated_series: bytes


class Durations(NamedTuple):
    """In seconds. A `horizon` of 0 is none."""

    features: Ints  # Each lag's feature,
    lags: Floats  # and how long before the predicted time it looks.
    horizon: float
    label_delay: int  # The targets of so many of the latest rows count as unknown.


@inline_kernel
def _place_of(series: Floats, time: float) -> int:
    """How many entries are not after the time."""
    low, high = 0, len(series)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if series[middle, _TIME] <= time else (low, middle)
    return low


@kernel
def _nearest(series: Floats, time: float, tolerance: float) -> int:
    """The entry that is nearest to the time, if it is nearer than the tolerance. Of two, it is the earlier."""
    place, best, least = _place_of(series, time), NO_ROW, tolerance
    for entry in range(max(place - 1, 0), min(place + 1, len(series))):
        distance = abs(series[entry, _TIME] - time)
        if distance < least:
            best, least = entry, distance
    return best


@inline_kernel
def _usual_step(series: Floats, time: float, gaps: Floats) -> float:
    """The lower median of the latest gaps between entries, up to this time; 0 if there are none."""
    place = _place_of(series, time)
    n_gaps = max(0, min(len(gaps), place - 1))
    for n in range(n_gaps):
        gap, at = series[place - 1 - n, _TIME] - series[place - 2 - n, _TIME], n
        while at and gaps[at - 1] > gap:
            gaps[at], at = gaps[at - 1], at - 1
        gaps[at] = gap
    return float(gaps[(n_gaps - 1) // 2]) if n_gaps else 0.0


@inline_kernel
def _insert(table: Floats, span: Ints, time: float, position: int, target: float) -> None:
    place = span[_START] + _place_of(table[span[_START] : span[_STOP]], time)
    for entry in range(span[_STOP], place, -1):
        for column in range(table.shape[1]):
            table[entry, column] = table[entry - 1, column]
    table[place, _TIME], table[place, _POSITION], table[place, _TARGET] = time, position, target
    span[_STOP] += 1


@inline_kernel
def _drop_one(table: Floats, span: Ints, time: float, reach: float) -> int:
    """The position of the row whose entry has been dropped, if one was out of reach or the series was too long."""
    start, last = span[_START], span[_STOP] - 1
    is_stale = last - start > _SPARE_ENTRIES and table[start + _SPARE_ENTRIES, _TIME] < time - reach
    if not is_stale and last - start <= MAX_ENTRIES + 2 * _SPARE_ENTRIES:
        return NO_ROW
    if is_stale or table[last, _TIME] <= time:
        span[_START] += 1
        return int(table[start, _POSITION])
    span[_STOP] -= 1  # Only times in the future can have made it too long.
    return int(table[last, _POSITION])


@entry_kernel
def _look_back(
    table: Floats,
    spans: Ints,
    slots: Ints,
    features: Ints,
    lags: Floats,
    horizon: float,
    label_delay: int,
    times: Floats,
    positions: Ints,
    targets: Floats,
    advance: bool,
    gaps: Floats,
    rows: Floats,
    origins: Ints,
    expired: Ints,
) -> None:
    shortest, reach = horizon or np.inf, horizon
    for lag in lags:
        shortest, reach = min(shortest, lag), max(reach, lag - horizon)
    resolution = min(reach / MAX_ENTRIES, shortest / 2)
    for i in range(len(slots)):
        span, time = spans[slots[i]], times[i]
        series = table[span[_START] : span[_STOP]]
        # A third of a step allows for clocks that jitter. It keeps a missing row's neighbours from standing in for it,
        # even where so many rows are missing that the usual step has doubled.
        tolerance = max(min(_usual_step(series, time, gaps), shortest) / 3, resolution)
        for j in range(len(lags)):
            entry = _nearest(series, time + horizon - lags[j], tolerance)
            is_known = entry != NO_ROW and positions[i] - series[entry, _POSITION] > label_delay
            value = series[entry, _TARGET] if is_known else np.nan
            rows[i, features[j]] = targets[i] if lags[j] == horizon else value
        entry = _nearest(series, time - horizon, tolerance) if horizon else NO_ROW
        if entry != NO_ROW:
            origins[i] = series[entry, _POSITION]
        if not advance:
            continue
        if time != time or _nearest(series, time, resolution) != NO_ROW:
            expired[i, 0] = positions[i]
        else:
            _insert(table, span, time, positions[i], targets[i])
            for n in range(_DROPS_PER_ROW):
                expired[i, n] = _drop_one(table, span, time, reach)


@entry_kernel
def _fill_in(table: Floats, spans: Ints, slots: Ints, positions: Ints, targets: Floats) -> None:
    for i in range(len(slots)):
        for entry in range(spans[slots[i], _STOP] - 1, spans[slots[i], _START] - 1, -1):
            if table[entry, _POSITION] == positions[i]:
                table[entry, _TARGET] = targets[i] if targets[i] == targets[i] else table[entry, _TARGET]
                break


def fill_dated_lags(
    holders: Sequence[Holder],
    slots: Ints,
    durations: Durations,
    times: Floats,
    positions: Ints,
    targets: Floats,
    advance: bool,
    rows: Floats,
) -> tuple[Ints, Ints]:
    """Row i belongs to the series of `holders[slots[i]]`, and joins it if `advance`.

    Returns positions, with NO_ROW for none: for each row, that of the row a horizon before it; and, as [row, 2], those
    of the rows that no later one can find any more.
    """
    table, spans = _laid_out(holders, np.bincount(slots, minlength=len(holders)).tolist())
    origins, expired = np.full(len(slots), NO_ROW), np.full((len(slots), _DROPS_PER_ROW), NO_ROW)
    gaps = np.empty(_GAPS_FOR_STEP)
    _look_back(table, spans, slots, *durations, times, positions, targets, advance, gaps, rows, origins, expired)
    if advance:
        _put_back(holders, table, spans)
    return origins, expired


def fill_in_dated_targets(holders: Sequence[Holder], slots: Ints, positions: Ints, targets: Floats) -> None:
    """A target that comes late takes its place in its row's entry, if that is still there."""
    table, spans = _laid_out(holders, [0] * len(holders))
    _fill_in(table, spans, slots, positions, targets)
    _put_back(holders, table, spans)


def _laid_out(holders: Sequence[Holder], rooms: list[int]) -> tuple[Floats, Ints]:
    lines = [holder.dated_series for holder in holders]
    parts = (part for line, room in zip(lines, rooms, strict=True) for part in (line, bytes(room * _ENTRY_BYTES)))
    lengths = np.array(list(map(len, lines)), np.int64) // _ENTRY_BYTES
    stops = np.cumsum(lengths + rooms) - rooms
    return np.frombuffer(bytearray().join(parts)).reshape(-1, 3), np.column_stack([stops - lengths, stops])


def _put_back(holders: Sequence[Holder], table: Floats, spans: Ints) -> None:
    for holder, (start, stop) in zip(holders, spans.tolist(), strict=True):
        holder.dated_series = table[start:stop].tobytes()
