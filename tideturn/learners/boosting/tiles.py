"""Tile coding: a row's cell in each of several grids over its continuous features, from coarse to fine.

The table keeps a cell for as long as it has room. So where the inputs wander and come back, fine boundaries are still
known long after the rows have left every window. Grids are of use only in a few dimensions, so more get none.
"""

import math

import numpy as np

from tideturn.learners.base import Floats, Ints
from tideturn.learners.boosting.window import Singles
from tideturn.learners.compiling import inner_kernel
from tideturn.learners.hashing import mixed

_LOG_CELLS = (
    5.0,
    7.0,
    8.0,
    9.0,
    10.0,
    11.0,
    12.0,
)  # For each grid, the binary logarithm of its cells within the usual values.
N_GRIDS = len(_LOG_CELLS)
_FEWEST_FEATURES, _MOST_FEATURES = 2, 6
# A feature's span is kept until it is wrong by some factor, since a new one loses all cells. Early on that is no loss.
_OUTGROWN, _OUTGROWN_EARLY, EARLY_LABELS = 3.0, 1.5, 4096
SPAN = N_GRIDS  # `grids` is [feature, grid or SPAN]: cells per unit, or all 0 for a feature that is left out.


@inner_kernel
def fit_grids(grids: Floats, knots: Singles, is_numeric: Ints, n_labels: int) -> None:
    """knots: [feature, quantile]."""
    n_continuous, factor = 0, _OUTGROWN_EARLY if n_labels <= EARLY_LABELS else _OUTGROWN
    for f in range(len(grids)):
        n_steps, span = 0, float(knots[f, -1]) - knots[f, 0]
        for k in range(1, knots.shape[1]):
            n_steps += knots[f, k] > knots[f, k - 1]
        if not is_numeric[f] or n_steps < knots.shape[1] - (5 if grids[f, SPAN] else 2):
            grids[f, SPAN] = 0.0
        elif not grids[f, SPAN] / factor < span < grids[f, SPAN] * factor:
            grids[f, SPAN] = span
        n_continuous += grids[f, SPAN] > 0
    for f in range(len(grids)):
        is_used = grids[f, SPAN] > 0 and _FEWEST_FEATURES <= n_continuous <= _MOST_FEATURES
        for grid in range(N_GRIDS):
            grids[f, grid] = 2.0 ** (_LOG_CELLS[grid] / n_continuous) / grids[f, SPAN] if is_used else 0.0


@inner_kernel
def find_cells(grids: Floats, row: Floats, keys: Ints) -> int:
    """Fill the first keys, and return how many: N_GRIDS, or 0 if there are no grids."""
    n_keys = 0
    for f in range(len(row)):
        if grids[f, 0]:
            for grid in range(N_GRIDS):
                # Each grid is shifted by its own share of a cell, so that their borders differ.
                cell = math.floor(min(max(row[f] * grids[f, grid] + 0.618 * (grid + 1) * (f + 1), -1e18), 1e18))
                place = cell + int(np.float64(grids[f, grid]).view(np.int64)) if row[f] == row[f] else 0
                keys[grid] = mixed(keys[grid] if n_keys else grid, place) | 1
            n_keys = N_GRIDS
    return n_keys
