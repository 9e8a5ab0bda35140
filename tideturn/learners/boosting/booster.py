"""The trees as rows come: when a row is kept, a column is binned anew, and a tree is regrown.

All of it happens at labels that are fixed in advance, and in small pieces, so that no row waits long for its answer.
"""

from typing import Any, NamedTuple

import numpy as np

from tideturn.learners.base import Arrays, Floats, Records, resized
from tideturn.learners.boosting.growing import new_workshop, regrow
from tideturn.learners.boosting.tiles import EARLY_LABELS
from tideturn.learners.boosting.trees import (
    N_LEAVES,
    TREE_STATE,
    Trees,
    new_trees,
    note_walk,
    resized_trees,
    walk_window,
)
from tideturn.learners.boosting.window import (
    COLUMN_STATE,
    ERROR,
    MAX_BINS,
    N_ADDED,
    N_ROWS,
    OFFSETS,
    TRUTH,
    WEIGHT,
    Singles,
    Window,
    bin_column,
    fit_column,
    new_window,
    next_places,
    put_row,
    resized_window,
)
from tideturn.learners.compiling import entry_kernel, inline_kernel, inner_kernel

_MOST_ROWS, _FEWEST_ROWS = 1 << 15, 16
_UNSEEN_CLASS = -14.0  # The offset of a class in the rows from before it was known.
_SHORTEST_INTERVAL = 32
_IDLE_INTERVALS, _CLASSES_TO_DOUBLE_THE_COST = 8, 8
# The columns before the features are smooth, and need few bins. The features share a number of them.
_FEWEST_BINS, _USUAL_BINS, _BINS_OF_A_ROW = 24, 64, 512

_SCHEDULE = np.dtype(
    [
        ("n_grown", "i8"),
        ("wait", "i8"),  # Labels until the next tree.
        ("is_idle", "i8"),
        ("n_cleared", "i8"),  # Columns whose rows have lost their values since the leaves were found.
        ("n_fitted", "i8"),  # Columns take turns to be binned anew.
        ("fits_due", "f8"),
        ("usual_error", "f8"),
    ]
)


class Booster(NamedTuple):
    schedule: Records
    window: Window
    trees: Trees
    work: Any  # A `Workshop`; or None, for the kernels that grow no tree and so need not unpack one.


def new_booster(n_trees: int) -> Booster:
    schedule = np.zeros(1, _SCHEDULE)
    schedule["wait"] = _FEWEST_ROWS
    return Booster(schedule, new_window(), new_trees(n_trees), new_workshop(np.zeros(0), 0))


def resized_booster(old: Booster, n_columns: int, width: int, max_bytes: float) -> Booster:
    """The window is as long as the cap allows."""
    fixed = 4 * (len(old.trees.columns) * N_LEAVES * (2 + width) + n_columns * (MAX_BINS + 24))
    n_rows = min(max(int((max_bytes - fixed) / (4 * (n_columns + OFFSETS + width))), _FEWEST_ROWS), _MOST_ROWS)
    # Its length changes in steps, since each change loses track of which rows are the latest.
    step = 1 << n_rows.bit_length() - 3
    window = resized_window(old.window, n_rows // step * step, n_columns, width, _UNSEEN_CLASS)
    work = new_workshop(resized(old.work.merits, n_columns), width)
    return Booster(old.schedule, window, resized_trees(old.trees, window, width), work)


def booster_state(booster: Booster) -> Arrays:
    window, n_rows = booster.window, booster.window.counts[N_ROWS]
    return (
        {"schedule": booster.schedule, "merits": booster.work.merits, "counts": window.counts}
        | {"rows": window.values[:n_rows], "notes": window.notes[:n_rows]}
        | {name: getattr(window, name) for name in COLUMN_STATE}
        | {"edges": window.edges[:, : window.n_bins.max(initial=0)]}
        | {name: getattr(booster.trees, name) for name in TREE_STATE}
    )


def restore_booster(booster: Booster, arrays: Arrays) -> None:
    booster.window.counts[:], booster.window.n_bins[:] = arrays["counts"], arrays["n_bins"]
    for name, array in booster_state(booster).items():
        array[...] = arrays[name]
    for column in np.flatnonzero(booster.window.n_bins).tolist():
        bin_column(booster.window, column)
    walk_window(booster.trees, booster.window, booster.work.scores[0])


@inner_kernel
def clear_columns(booster: Booster, first: int, stop: int) -> None:
    """Their meaning has changed, so the rows so far lack them, and the trees so far must not read them."""
    window, trees = booster.window, booster.trees
    for tree in range(len(trees.columns)):
        for node in range(1, N_LEAVES):
            if first <= trees.columns[tree, node] < stop:
                trees.thresholds[tree, node] = np.inf
    booster.schedule[0]["n_cleared"] += stop - first
    for column in range(first, stop):
        window.values[: window.counts[N_ROWS], column] = np.nan
        window.n_bins[column], window.edges[column] = 0, 0.0


@entry_kernel
def _refit_columns(schedules: Records, window: Window, trees: Trees, first_feature: int) -> bool:
    """Bin anew those whose turn has come. True if the rows' leaves must be found again."""
    schedule, n_columns = schedules[0], len(window.origins)
    n_due, is_disturbed = min(int(schedule["fits_due"]), n_columns), schedule["n_cleared"] > 0
    latest = window.values[(window.counts[N_ADDED] - 1) % (len(window.values) // 2)]
    feature_bins = max(min(_BINS_OF_A_ROW // max(n_columns - first_feature, 1), MAX_BINS), _USUAL_BINS)
    for column in range(n_columns):
        # A column that has only just got values should not have to wait for its turn.
        is_new = not window.n_bins[column] and latest[column] == latest[column]
        if not is_new and (column - schedule["n_fitted"]) % n_columns >= n_due:
            continue
        most_bins = min(feature_bins if column >= first_feature else _FEWEST_BINS, 8 + window.counts[N_ROWS] // 64)
        shift = fit_column(window, column, most_bins, schedule["n_fitted"] + column)
        for tree in range(len(trees.columns) if shift else 0):
            for node in range(1, N_LEAVES):
                if trees.columns[tree, node] == column and abs(trees.thresholds[tree, node]) < np.inf:
                    trees.thresholds[tree, node], is_disturbed = trees.thresholds[tree, node] - shift, True
    schedule["n_fitted"], schedule["fits_due"] = schedule["n_fitted"] + n_due, schedule["fits_due"] % 1.0
    schedule["n_cleared"] = 0
    return bool(is_disturbed)


@inline_kernel
def add_row(
    booster: Booster, values: Singles, offsets: Floats, truth: float, weight: float, error: float, total: Floats
) -> None:
    """The latest walk was of these values, and gave this total."""
    window, trees, schedule = booster.window, booster.trees, booster.schedule[0]
    schedule["usual_error"] += (error + 1e-9 - schedule["usual_error"]) / min(window.counts[N_ADDED] + 1, 4096)
    row, moved, factor = next_places(window, schedule["usual_error"])
    if moved >= 0:
        put_row(window, moved, window.values[row])
        for note in range(window.notes.shape[1]):
            window.notes[moved, note] = window.notes[row, note] * (factor if note == WEIGHT else 1.0)
        for tree in range(len(trees.leaves)):
            trees.leaves[tree, moved] = trees.leaves[tree, row]
        for c in range(len(total)):
            trees.totals[moved, c] = trees.totals[row, c]
    put_row(window, row, values)
    note_walk(trees, row, total)
    notes = window.notes[row]
    notes[TRUTH], notes[WEIGHT], notes[ERROR] = truth, weight, error
    for c in range(len(offsets)):
        notes[OFFSETS + c] = offsets[c]


@inner_kernel
def advance(booster: Booster, is_idle: bool) -> None:
    """Count the row just added."""
    window, schedule = booster.window, booster.schedule[0]
    # Each column is binned anew while as many rows come as the window has.
    # Idle trees can wait for that, but the grids cannot while they are being settled.
    pace = 0.25 if is_idle and window.counts[N_ROWS] > EARLY_LABELS else 1.0
    schedule["fits_due"] += pace * len(window.origins) / max(window.counts[N_ROWS], 8)
    schedule["wait"], schedule["is_idle"] = schedule["wait"] - 1, is_idle


@inner_kernel
def has_work(booster: Booster) -> bool:
    return bool(booster.schedule[0]["wait"] <= 0 or booster.schedule[0]["n_cleared"] > 0)


def catch_up(booster: Booster, first_feature: int, is_regression: bool) -> None:
    """To be called as soon as there is work. From Python, since nesting these kernels doubles the time to compile."""
    schedule, window, trees, work = booster.schedule[0], *booster[1:]
    if _refit_columns(booster.schedule, window, trees, first_feature):
        walk_window(trees, window, work.scores[0])
    if schedule["wait"] <= 0:
        n_grown, n_trees = int(schedule["n_grown"]), len(trees.columns)
        regrow(work, window, trees, n_grown % n_trees, is_regression, n_grown)
        # All trees are regrown while as many rows come as the window has, so the cost of a row is level.
        interval = max(window.counts[N_ROWS] // n_trees, _SHORTEST_INTERVAL)
        interval *= 1 + trees.totals.shape[1] // _CLASSES_TO_DOUBLE_THE_COST
        schedule["n_grown"], schedule["wait"] = n_grown + 1, interval * (_IDLE_INTERVALS if schedule["is_idle"] else 1)
