"""The views of a row that the table learns from: each value as a name, each number by its rank, pairs and tiles.

Pairs, and the statistics that the trees see, are too costly to have for every field. They go to the fields that are
most like ids: those with many values, which recur and bear on the target.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.arithmetic import log_of_positive
from tideturn.learners.base import Floats, Ints, Shape, resized
from tideturn.learners.boosting.table import (
    ABSENT,
    COUNT,
    GAIN,
    GAIN_PRIOR,
    GAIN_VARIANCE,
    MEAN,
    N_HEADS,
    RECENT,
    Table,
)
from tideturn.learners.boosting.tiles import N_GRIDS, SPAN, find_cells
from tideturn.learners.compiling import inner_kernel
from tideturn.learners.hashing import LOOSE, feature_of, mixed

_N_CHOSEN, _N_PAIRED, _N_PAIRED_FOR_TREES = 8, 6, 4
_N_PAIRS = _N_PAIRED * (_N_PAIRED - 1) // 2
N_SOURCES = _N_CHOSEN + _N_PAIRED_FOR_TREES * (_N_PAIRED_FOR_TREES - 1) // 2
STATISTICS = ("mean", "recent mean")
N_STATISTICS = N_SOURCES * len(STATISTICS)
_FIRST_REVIEW, _LABELS_PER_REVIEW = 128, 1 << 15
_INCUMBENCY = 1.5  # A field must be this much more like an id to take another's place.
_LEAST_LIKENESS = 0.1
_LIKENESS_MEMORY = 512.0
_LABELS_PER_LOOK = 4
_BIAS_KEY = 0x5EED5EED5EED5EED
_NONE = -1
_BIAS_VIEW, _LOOSE_VIEW, _GRIDS_VIEW = range(3)
_PAIRS_VIEW = _GRIDS_VIEW + N_GRIDS
_FEATURES_VIEW = _PAIRS_VIEW + _N_PAIRS


class Views(NamedTuple):
    is_numeric: Ints  # [feature]
    likeness: Floats  # [feature]: how much its value says, in nats, counting 0 for one that is new, and more if of use.
    chosen: Ints  # [_N_CHOSEN]: features, or _NONE. The first few are paired.
    gains: Floats  # [view, GAIN or GAIN_VARIANCE, head]
    grids: Floats  # As `tiles.py` has them.
    # Scratch, for one row.
    names: Ints  # [feature]: the key of its value as a name, or 0.
    term_of: Ints  # [feature, and then pair]: where that key is among the row's keys, or _NONE.
    keys: Ints
    places: Ints
    views: Ints  # Each key's line of `gains`.
    contrasts: Floats


VIEW_STATE = ("likeness", "chosen", "gains", "grids")


def new_views() -> Views:
    nothing = np.zeros(0, np.int64)
    return Views(
        nothing,
        np.zeros(0),
        np.full(_N_CHOSEN, _NONE),
        _new_gains(0),
        np.zeros((0, SPAN + 1)),
        nothing,
        nothing,
        nothing,
        nothing,
        nothing,
        np.zeros((0, 0)),
    )


def _new_gains(n_features: int) -> Floats:
    return np.tile([[1.0], [GAIN_PRIOR]], (_FEATURES_VIEW + 2 * n_features, 1, N_HEADS))


def resized_views(old: Views, shape: Shape, n_terms: int) -> Views:
    """With room for rows that bring this many terms."""
    n_features = len(shape.n_values)
    keys, places, views = np.zeros((3, 1 + 2 * n_features + _N_PAIRS + N_GRIDS + n_terms), np.int64)
    scratch = (
        np.zeros(n_features, np.int64),
        np.zeros(n_features + _N_PAIRS, np.int64),
        keys,
        places,
        views,
        np.zeros((len(keys), N_HEADS)),
    )
    gains = _new_gains(n_features)
    gains[: len(old.gains)] = old.gains
    return Views(
        np.equal(shape.n_values, 0).astype(np.int64),
        resized(old.likeness, n_features),
        old.chosen,
        gains,
        resized(old.grids, n_features),
        *scratch,
    )


def source_features(views: Views, source: int) -> list[int]:
    """The one or two features that a source of statistics stands for."""
    pairs = [[one, other] for other in range(_N_PAIRED) for one in range(other)]
    return [views.chosen.item(slot) for slot in ([source] if source < _N_CHOSEN else pairs[source - _N_CHOSEN])]


@inner_kernel
def list_keys(views: Views, row: Floats, terms: Ints, ranks: Ints) -> tuple[int, int]:
    """Fill `keys`. Returns their number, and where the loose terms begin. A rank is _NONE if it is unknown."""
    names, keys, n_keys = views.names, views.keys, 1
    keys[0], lines = _BIAS_KEY, views.views
    lines[0] = _BIAS_VIEW
    for f in range(len(row)):
        names[f] = mixed(f, int(np.float64(row[f] + 0.0).view(np.int64))) | 1 if row[f] == np.floor(row[f]) else 0
    for term in terms:
        if term and feature_of(term) != LOOSE:
            names[feature_of(term)] = mixed(_BIAS_KEY, term) | 1
    for f in range(len(row)):
        views.term_of[f] = n_keys if names[f] else _NONE
        if names[f]:
            keys[n_keys], lines[n_keys], n_keys = names[f], _FEATURES_VIEW + 2 * f, n_keys + 1
        if views.is_numeric[f] and ranks[f] != _NONE:
            keys[n_keys], lines[n_keys], n_keys = mixed(~f, ranks[f]) | 1, _FEATURES_VIEW + 2 * f + 1, n_keys + 1
    pair = len(row)
    for other in range(_N_PAIRED):
        for one in range(other):
            first, second = views.chosen[one], views.chosen[other]
            views.term_of[pair] = _NONE
            if first != _NONE and second != _NONE and names[first] and names[second]:
                views.term_of[pair], keys[n_keys] = n_keys, mixed(0, names[first] + names[second]) | 1
                lines[n_keys], n_keys = _PAIRS_VIEW + pair - len(row), n_keys + 1
            pair += 1
    for grid in range(find_cells(views.grids, row, keys[n_keys:])):
        lines[n_keys], n_keys = _GRIDS_VIEW + grid, n_keys + 1
    first_loose = n_keys
    for term in terms:
        if term and feature_of(term) == LOOSE:
            keys[n_keys], lines[n_keys], n_keys = term, _LOOSE_VIEW, n_keys + 1
    return n_keys, first_loose


@inner_kernel
def _place_of(views: Views, view: int) -> int:
    return int(views.places[views.term_of[view]]) if view != _NONE and views.term_of[view] != _NONE else ABSENT


@inner_kernel
def fill_statistics(views: Views, table: Table, origin: float, unit: float, columns: NDArray[np.float32]) -> None:
    """The means are measured from `origin`, in `unit`s. For classes, the unit is 0 and the mean is smoothed."""
    usual = table.entries[views.places[0], MEAN] if views.places[0] != ABSENT else 0.0
    for source in range(N_SOURCES):
        view = views.chosen[source] if source < _N_CHOSEN else len(views.names) + source - _N_CHOSEN
        place, own = _place_of(views, view), columns[source * len(STATISTICS) :]
        if place == ABSENT:
            own[0] = own[1] = math.nan
            continue
        count, mean, recent = table.entries[place, COUNT], table.entries[place, MEAN], table.entries[place, RECENT]
        own[0] = (mean - origin) / unit if unit else usual + (mean - usual) * count / (count + 4.0)
        own[1] = (recent - origin) / unit if unit else recent


@inner_kernel
def note_names(views: Views, table: Table, clock: int) -> int:
    """Judge the fields by a row that is about to be learned. Returns a bit for each source that has changed."""
    if clock % _LABELS_PER_LOOK == 0:
        rate = 1.0 / min(clock // _LABELS_PER_LOOK, _LIKENESS_MEMORY)
        for f in range(len(views.names)):
            place = _place_of(views, f)
            count = table.entries[place, COUNT] if place != ABSENT else 0.0
            says = log_of_positive(clock / count) * count / (count + 1.0) if count else 1e-9
            gains = views.gains[_FEATURES_VIEW + 2 * f, GAIN]
            says *= math.sqrt(max(gains[0], gains[1]))
            views.likeness[f] += rate * (says - views.likeness[f])
    return _review(views) if is_review_due(clock) else 0


@inner_kernel
def is_review_due(clock: int) -> bool:
    return clock % _LABELS_PER_REVIEW == 0 or (clock >= _FIRST_REVIEW and clock & clock - 1 == 0)


@inner_kernel
def _review(views: Views) -> int:
    """Each slot in turn goes to the best field that no earlier slot has."""
    chosen, changed = views.chosen, 0
    for slot in range(_N_CHOSEN):
        best = chosen[slot]
        top = _LEAST_LIKENESS if best == _NONE else _INCUMBENCY * views.likeness[best]
        # The order within a tier means nothing, so only a field of a later tier is a rival.
        end = _N_PAIRED_FOR_TREES if slot < _N_PAIRED_FOR_TREES else _N_PAIRED if slot < _N_PAIRED else _N_CHOSEN
        for f in range(len(views.likeness)):
            is_free = True
            for earlier in range(end):
                is_free &= chosen[earlier] != f
            if is_free and views.likeness[f] > top:
                best, top = f, views.likeness[f]
        if best != chosen[slot]:
            for later in range(end, _N_CHOSEN):
                if chosen[later] == best:
                    chosen[later], changed = chosen[slot], changed | 1 << later
            chosen[slot], changed = best, changed | 1 << slot
    source = _N_CHOSEN
    for other in range(_N_PAIRED_FOR_TREES):
        for one in range(other):
            changed, source = changed | ((changed >> one | changed >> other) & 1) << source, source + 1
    view = _PAIRS_VIEW
    for other in range(_N_PAIRED):
        for one in range(other):
            if (changed >> one | changed >> other) & 1:
                views.gains[view, GAIN], views.gains[view, GAIN_VARIANCE] = 1.0, GAIN_PRIOR
            view += 1
    return changed
