"""A table of fixed size with an entry for each term: statistics of the target, and weights of linear models.

A term is looked for among a few neighbouring places. If they are all taken, a new term replaces the one that has been
seen least for its age, so that ever-new ids wear out each other and not the values that recur.

Each linear model, or *head*, keeps a variance with each weight: a Kalman filter with no covariances. A rare term then
takes a long step and a common one a short step, however many terms a row has.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tideturn.learners.base import Arrays, Floats, Ints
from tideturn.learners.compiling import entry_kernel, inner_kernel

ABSENT = -1
# The first head learns slowly and the second quickly. The third learns what the first stage gets wrong.
N_HEADS, CORRECTING = 3, 2
# An entry. MEAN and RECENT are of the target, or of the label's being the second class. SEEN_AT is a count of labels.
COUNT, MEAN, RECENT, SEEN_AT, _VARIANCES = range(5)
_WEIGHTS = _VARIANCES + N_HEADS  # Then [class or 1, head].

_PRIOR_VARIANCES = (0.4, 0.1, 0.05)  # In squared log-odds.
_TARGET_PRIOR = 0.4  # Times those, in squared typical errors.
_LOOSE_PRIOR = 1.5  # Times those, since a word says more than a field's value.
_RENEWALS = (2e-7, 7e-5, 1e-7)  # The variance that a weight gets back each time that it is used.
_RECENT_RATE, _LONGEST_MEAN = 0.3, 1024.0
# All weights of a view, such as one field's values, are multiplied by a gain that is learned with them. A view that
# predicts well so comes to take long steps, and one that only fits noise takes short ones.
GAIN, GAIN_VARIANCE = range(2)
GAIN_PRIOR, _GAIN_RENEWAL, _LEAST_GAIN, _MOST_GAIN = 0.5, 1e-5, 0.2, 20.0
# What `learn_weights` is told of each head. FELT is how many times a weight's variance counts. DOUBT is scratch.
MISS, CURVATURE, UNIT, FELT, DOUBT = range(5)
_WIDEST_CONTRAST = 1e3  # A gain is left alone where its weight dwarfs the error, or rounding would spoil the filter.
_PLACES_TRIED = 8
_CLOCK_MASK = (1 << 24) - 1  # What a float32 holds exactly.


class Table(NamedTuple):
    keys: Ints  # [place]; 0 if it is free.
    entries: NDArray[np.float32]  # [place, column]; anything, where the place is free.


def new_table(n_columns: int, max_bytes: float) -> Table:
    size = max(int(max_bytes / (12 + 4 * n_columns)) // _PLACES_TRIED, 2) * _PLACES_TRIED
    return Table(np.zeros(size, np.int64), np.empty((size, n_columns), np.float32))


def resized_table(old: Table, width: int, max_bytes: float) -> Table:
    """Room for classes doubles. That leaves room for fewer entries, and the commonest stay."""
    n_columns = _WEIGHTS + N_HEADS * (1 << max(int(width) - 1, 0).bit_length())
    if n_columns == old.entries.shape[1]:
        return old
    table, places = new_table(n_columns, max_bytes), np.flatnonzero(old.keys)
    _move(old, places[np.argsort(-old.entries[places, COUNT], kind="stable")], table)
    return table


def table_state(table: Table) -> Arrays:
    places = np.flatnonzero(table.keys).astype(np.int32)
    return {"places": places, "keys": table.keys[places], "entries": table.entries[places]}


def restore_table(table: Table, arrays: Arrays) -> None:
    table.keys[arrays["places"]], table.entries[arrays["places"]] = arrays["keys"], arrays["entries"]


@inner_kernel
def _home(table: Table, key: int) -> int:
    return ((key >> 24 & 0xFFFFFFFF) * (len(table.keys) // _PLACES_TRIED) >> 32) * _PLACES_TRIED


@entry_kernel
def _move(old: Table, places: Ints, table: Table) -> None:
    for place in places:
        home = _home(table, old.keys[place])
        for new in range(home, home + _PLACES_TRIED):
            if table.keys[new] == 0:
                table.keys[new], table.entries[new] = old.keys[place], 0.0
                for column in range(old.entries.shape[1]):
                    table.entries[new, column] = old.entries[place, column]
                break


@inner_kernel
def look_up(table: Table, keys: Ints, places: Ints) -> None:
    for t in range(len(keys)):
        home, found = _home(table, keys[t]), ABSENT
        for step in range(_PLACES_TRIED):
            found = home + step if table.keys[np.uint64(home + step)] == keys[t] else found
        places[t] = found


@inner_kernel
def _age_of(table: Table, place: int, clock: int) -> int:
    return clock - int(table.entries[place, SEEN_AT]) & _CLOCK_MASK


@inner_kernel
def make_entries(table: Table, keys: Ints, places: Ints, first_loose: int, is_regression: int, clock: int) -> None:
    """For the terms that have none."""
    for t in range(len(keys)):
        if places[t] != ABSENT:
            continue
        home, weakest, least = _home(table, keys[t]), 0, np.inf
        for place in range(home, home + _PLACES_TRIED):
            if table.keys[place] == 0 or table.keys[place] == keys[t]:
                weakest = place
                break
            claim = (table.entries[place, COUNT] + 0.5) ** 2 / (1.0 + _age_of(table, place, clock))
            weakest, least = place if claim < least else weakest, min(claim, least)
        places[t], entry = weakest, table.entries[weakest]
        table.keys[weakest] = keys[t]
        entry.fill(0.0)
        entry[SEEN_AT] = clock & _CLOCK_MASK
        prior = (_LOOSE_PRIOR if t >= first_loose else 1.0) * (_TARGET_PRIOR if is_regression else 1.0)
        for head in range(N_HEADS):
            entry[_VARIANCES + head] = prior * _PRIOR_VARIANCES[head]


@inner_kernel
def sum_weights(table: Table, places: Ints, views: Ints, gains: Floats, sums: Floats) -> None:
    """views: each term's line of `gains`. sums: [class or 1, head], flat."""
    sums.fill(0.0)
    for t in range(len(places)):
        if places[t] != ABSENT:
            weights, gain = table.entries[np.uint64(places[t]), _WEIGHTS:], gains[np.uint64(views[t]), GAIN]
            for k in range(0, len(sums), N_HEADS):
                for head in range(N_HEADS):
                    sums[np.uint64(k + head)] += gain[head] * weights[np.uint64(k + head)]


@inner_kernel
def learn_weights(
    table: Table, places: Ints, views: Ints, gains: Floats, pulls: Floats, per_head: Floats, contrasts: Floats
) -> None:
    """pulls: the downhill slopes, [class or 1, head], flat, each over its head's MISS.

    contrasts: scratch, [term, head]. Only the last terms of a row, the loose ones, may share a view.
    """
    doubts, unit = per_head[DOUBT], per_head[UNIT]
    doubts.fill(0.0)
    n_views = 0
    for t in range(len(places)):
        entry, gain = table.entries[np.uint64(places[t])], gains[np.uint64(views[t]), GAIN]
        if t == 0 or views[t] != views[t - 1]:
            contrasts[n_views], n_views = 0.0, n_views + 1
        for head in range(N_HEADS):
            doubts[head] += gain[head] * gain[head] * entry[_VARIANCES + head]
        for k in range(0, len(pulls), N_HEADS):
            for head in range(N_HEADS):
                contrasts[n_views - 1, head] += entry[np.uint64(_WEIGHTS + k + head)] * pulls[np.uint64(k + head)]
    for head in range(N_HEADS):
        doubt, inverse = doubts[head] * per_head[FELT, head], 1.0 / unit[head]
        for t in range(n_views):
            contrast = contrasts[t, head] * inverse
            contrasts[t, head] = contrast if abs(contrast) < _WIDEST_CONTRAST else 0.0
            doubt += gains[np.uint64(views[t]), GAIN_VARIANCE, head] * contrasts[t, head] ** 2
        damping = 1.0 / (1.0 + per_head[CURVATURE, head] * doubt)
        step, shrink = per_head[MISS, head] * damping, per_head[CURVATURE, head] * damping
        for t in range(len(places)):
            entry, gain = table.entries[np.uint64(places[t])], gains[np.uint64(views[t]), GAIN, head]
            variance = entry[_VARIANCES + head]
            moved = variance * gain
            for k in range(head, len(pulls), N_HEADS):
                entry[np.uint64(_WEIGHTS + k)] += moved * step * unit[head] * pulls[np.uint64(k)]
            entry[_VARIANCES + head] = variance - moved * moved * shrink * per_head[FELT, head] + _RENEWALS[head]
        for t in range(n_views):
            own = gains[np.uint64(views[t])]
            moved = own[GAIN_VARIANCE, head] * contrasts[t, head]
            own[GAIN, head] = min(max(own[GAIN, head] + moved * step, _LEAST_GAIN), _MOST_GAIN)
            own[GAIN_VARIANCE, head] += _GAIN_RENEWAL * (GAIN_PRIOR - own[GAIN_VARIANCE, head]) - moved * moved * shrink


@inner_kernel
def count_terms(table: Table, places: Ints, value: float, clock: int) -> None:
    for place in places:
        entry = table.entries[np.uint64(place)]
        count = entry[COUNT] = min(entry[COUNT] + 1.0, _CLOCK_MASK)
        rate = 1.0 / min(count, _LONGEST_MEAN)
        entry[MEAN] += rate * (value + 1e-20 - entry[MEAN])  # Never a slow subnormal.
        entry[RECENT] += max(rate, _RECENT_RATE) * (value + 1e-20 - entry[RECENT])
        entry[SEEN_AT] = clock & _CLOCK_MASK
