"""The rows that the trees are grown on, and their bins.

The first half of the window has the latest rows. One that leaves it may go on to the second half, a sample of a much
longer past. The greater its error, the likelier that is, and its weight makes up for it.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.base import Floats, Ints, resized
from tideturn.learners.compiling import inline_kernel, kernel
from tideturn.learners.hashing import mixed

Singles = NDArray[np.float32]
Bytes = NDArray[np.uint8]

# A row's notes. Its offsets follow: the scores that the trees add to.
TRUTH, WEIGHT, ERROR, OFFSETS = range(4)
N_ROWS, N_ADDED = range(2)  # In `counts`.
MISSING_BIN, MAX_BINS, N_KNOTS = 0, 256, 15
_LARGEST = 1e38
_SAMPLE = 768
_USUAL_CHANCE, _LEAST_CHANCE = 1 / 8, 1 / 32  # Of going on to the second half.


class Window(NamedTuple):
    counts: Ints
    values: Singles  # [row, column], less the column's origin. NaN is missing.
    notes: Singles  # [row, note]
    origins: Floats  # [column]: so that single precision tells large, close values apart.
    edges: Singles  # [column, bin]: a value is in the first bin whose edge it does not pass.
    n_bins: Ints  # [column]; 0 until it has had values, and then 2 or more.
    knots: Singles  # [column, N_KNOTS]: quantiles.
    bins: Bytes  # [column, row], for the columns that have bins. They follow from the rest.
    sample: Singles  # Scratch.


COLUMN_STATE = ("origins", "edges", "n_bins", "knots")


def new_window(n_rows: int = 0, n_columns: int = 0, width: int = 0) -> Window:
    return Window(
        np.zeros(2, np.int64),
        np.empty((n_rows, n_columns), np.float32),
        np.empty((n_rows, OFFSETS + width), np.float32),
        np.zeros(n_columns),
        np.zeros((n_columns, MAX_BINS), np.float32),
        np.zeros(n_columns, np.int64),
        np.zeros((n_columns, N_KNOTS), np.float32),
        # Columns that lay a power of two apart would all compete for one place in the CPU's cache.
        np.empty((n_columns, n_rows + 64), np.uint8),
        np.zeros(2 * _SAMPLE, np.float32),
    )


def resized_window(old: Window, n_rows: int, n_columns: int, width: int, new_offset: float) -> Window:
    """Old rows lack the new columns, and have `new_offset` for the new classes."""
    window, n_kept, n_known = new_window(n_rows, n_columns, width), min(old.counts[N_ROWS], n_rows), len(old.origins)
    window.counts[:] = n_kept, old.counts[N_ADDED] if n_rows == len(old.values) else n_kept
    window.notes[:n_kept] = new_offset
    window.notes[:n_kept, : old.notes.shape[1]] = old.notes[:n_kept]
    if window.values.shape == old.values.shape:
        return old._replace(notes=window.notes)
    window.values[:n_kept] = math.nan
    window.values[:n_kept, :n_known], window.bins[:n_known, :n_kept] = old.values[:n_kept], old.bins[:, :n_kept]
    return window._replace(**{name: resized(getattr(old, name), n_columns) for name in COLUMN_STATE})


@inline_kernel
def shifted(window: Window, column: int, value: float) -> float:
    return min(max(value - window.origins[column], -_LARGEST), _LARGEST) if value == value else math.nan


@inline_kernel
def rank_of(window: Window, column: int, value: float) -> int:
    """How many knots lie under a shifted value; -1 if it is missing or there are none."""
    rank = 0
    for knot in range(N_KNOTS):
        rank += value > window.knots[column, knot]
    return rank if value == value and window.n_bins[column] else -1


@inline_kernel
def _bin_of(edges: Singles, n_bins: int, value: float) -> int:
    low, remaining = 0, n_bins
    while remaining > 1:
        half = remaining >> 1
        low += half if value > edges[np.uint64(low + half - 1)] else 0
        remaining -= half
    return low


@kernel
def bin_column(window: Window, column: int) -> None:
    edges, n_bins, bins = window.edges[column], window.n_bins[column], window.bins[column]
    for row in range(window.counts[N_ROWS]):
        bins[row] = _bin_of(edges, n_bins, window.values[row, column])


@inline_kernel
def put_row(window: Window, row: int, values: Singles) -> None:
    for column in range(len(values)):
        window.values[row, column] = values[column]
        if window.n_bins[column]:
            window.bins[column, row] = _bin_of(window.edges[column], window.n_bins[column], values[column])


@inline_kernel
def next_places(window: Window, usual_error: float) -> tuple[int, int, float]:
    """Where a new row goes; where the row that is there moves to, or -1; and what its weight is then multiplied by."""
    counts, half = window.counts, len(window.values) // 2
    n_added, n_rows = counts[N_ADDED], counts[N_ROWS]
    counts[N_ADDED], counts[N_ROWS] = n_added + 1, min(n_rows + 1, len(window.values))
    place, draw = n_added % half, mixed(0, n_added)
    if n_rows < len(window.values):
        return place, n_rows if n_rows >= half else -1, 1.0
    chance = min(max(_USUAL_CHANCE * window.notes[place, ERROR] / usual_error, _LEAST_CHANCE), 1.0)
    is_kept = (draw & 0xFFFF) < chance * 0x10000
    return place, half + (draw >> 16 & 0xFFFFFFF) % half if is_kept else -1, _USUAL_CHANCE / chance


@kernel
def _sort(values: Singles, spare: Singles) -> None:
    """A merge sort, since Numba's own sort allocates."""
    n, run = len(values), 1
    while run < n:
        for start in range(0, n, 2 * run):
            left, right, middle, end = start, min(start + run, n), min(start + run, n), min(start + 2 * run, n)
            for out in range(start, end):
                takes_left = right >= end or (left < middle and values[left] <= values[right])
                spare[out] = values[left if takes_left else right]
                left, right = left + takes_left, right + (not takes_left)
        for i in range(n):
            values[i] = spare[i]
        run *= 2


@kernel
def fit_column(window: Window, column: int, most_bins: int, seed: int) -> float:
    """Choose a column's bins anew. Returns how far its origin has moved, which is seldom other than 0."""
    n_rows, n_values, sample = window.counts[N_ROWS], 0, window.sample
    stride = -(-n_rows // _SAMPLE)
    for start in range(0, n_rows, stride):
        value = window.values[min(start + (mixed(seed, start) & 0xFFFF) % stride, n_rows - 1), column]
        sample[n_values], n_values = value, n_values + (value == value)
    if not n_values:
        return 0.0
    _sort(sample[:n_values], sample[_SAMPLE:])
    median = sample[n_values // 2]
    shift = median if abs(median) > 1e3 * (sample[n_values * 7 // 8] - sample[n_values // 8]) else np.float32(0)
    if shift:
        window.origins[column] += shift
        for row in range(n_rows):
            window.values[row, column] -= shift
        for i in range(n_values):
            sample[i] -= shift
    for knot in range(N_KNOTS):
        window.knots[column, knot] = sample[(knot + 1) * n_values // (N_KNOTS + 1)]
    edges, n_bins, last = window.edges[column], 1, -1
    edges.fill(0.0)
    edges[MISSING_BIN] = -np.inf
    for i in range(n_values - 1):
        # What a common value leaves of the bins is shared among the others.
        if sample[i + 1] > sample[i] and (i - last) * (most_bins - 1 - n_bins) >= n_values - 1 - i:
            edges[n_bins], n_bins, last = sample[i] + 0.5 * (sample[i + 1] - sample[i]), n_bins + 1, i
    if n_bins == 1:  # A value that is too rare for the sample still gets a bin.
        edges[n_bins], n_bins = sample[0], 2
    window.n_bins[column] = n_bins + 1
    bin_column(window, column)
    return float(shift)
