"""Naive Bayes in which a class forgets only as its own rows arrive, so that the order of classes does not matter.

It is one leaf of a Hoeffding tree that never splits.
"""

from tideturn.learners.arithmetic import normalise
from tideturn.learners.base import Floats
from tideturn.learners.compiling import inline_kernel, kernel
from tideturn.learners.trees.leaves import (
    REFRESH_AT,
    SEEN,
    SQUARES,
    WEIGHT,
    Leaves,
    add_row,
    drop_spoiled,
    naive_bayes,
    refresh_slot,
    widen_fences,
)

_SLOT = 0
_CLASS_MEMORY = 1024.0  # At this weight, a class's statistics are halved.
_REFRESH_PERIOD = 256


@inline_kernel
def match_profiles(profiles: Leaves, row: Floats, shares: Floats, priors: Floats, out: Floats) -> None:
    """Fill `out` with probabilities, after `load_row`. shares: the classes' in the long run. priors: scratch."""
    for c in range(len(out)):
        priors[c] = shares[c] if profiles.classes[_SLOT, SEEN, c] > 0 else 0.0
    naive_bayes(profiles, _SLOT, row, priors, out)
    normalise(out)


@inline_kernel
def learn_profile(profiles: Leaves, row: Floats, label: int, n_learned: int) -> None:
    """After `load_row`."""
    add_row(profiles, _SLOT, row, label, 1.0)
    widen_fences(profiles, row, label)
    if profiles.classes[_SLOT, SEEN, label] >= _CLASS_MEMORY:
        _halve(profiles, label)
    if n_learned % _REFRESH_PERIOD == 0 or n_learned & (n_learned - 1) == 0:
        drop_spoiled(profiles, _SLOT)
        refresh_slot(profiles, _SLOT)


@kernel
def _halve(profiles: Leaves, label: int) -> None:
    stats, counts = profiles.numeric[_SLOT, label], profiles.categorical[_SLOT]
    for f in range(stats.shape[1]):
        if stats[WEIGHT, f] > 2.0:  # A feature that has gone missing keeps its last estimate.
            stats[WEIGHT, f] *= 0.5
            stats[SQUARES, f] *= 0.5
    for value in range(len(counts)):
        counts[value, label] = 0.5 * counts[value, label] if counts[value, label] > 1e-6 else 0.0
    profiles.classes[_SLOT, SEEN, label] *= 0.5
    profiles.classes[_SLOT, REFRESH_AT, label] *= 0.5
