"""Carrying cluster ids from one offline step to the next, and telling what became of each."""

from typing import Any

import numpy as np

from tideturn.learners.base import Floats, Ints
from tideturn.learners.clustering.base import NOISE
from tideturn.pipeline.tasks.clustering.view import View, place

_FOREIGN_SCORE = 0.7  # A summary with a higher outlier score is not part of the cluster nearest to it.


def carry_ids(old: View, new: View, next_id: int) -> tuple[Ints, list[dict[str, Any]]]:
    """The new clusters' ids, with fresh ones from `next_id`, and a change event for each that came or went."""
    came_from, went_to = _shares(new, old), _shares(old, new)
    overlap = came_from * (came_from > 0.1) + (went_to * (went_to > 0.1)).T
    ids = np.full(len(new.ids), NOISE)
    sizes = np.bincount(new.owners, np.exp(-new.rarity), len(new.ids))
    heirs = overlap * (1 + sizes[:, None])  # In a split, the larger part keeps the id.
    while heirs.size and heirs.max() > 0:
        heir, source = np.unravel_index(heirs.argmax(), heirs.shape)
        ids[heir], heirs[heir], heirs[:, source] = old.ids[source], 0, 0
    events = []
    for position in np.flatnonzero(ids == NOISE):
        ids[position], next_id = next_id, next_id + 1
        events.append(_event(ids[position], came_from[position], old.ids, "split", "from", "appeared"))
    for position in np.flatnonzero(~np.isin(old.ids, ids)):
        events.append(_event(old.ids[position], went_to[position], ids, "merged", "into", "vanished"))
    return ids, events


def _shares(view: View, other: View) -> Floats:
    """[cluster of `view`, cluster of `other`]: the share of the first that lies in the second."""
    numbered = other._replace(ids=np.arange(len(other.ids)))
    positions, _, scores = place(numbered, np.ascontiguousarray(view.means.T))
    inside, weights = (positions != NOISE) & (scores < _FOREIGN_SCORE), np.exp(-view.rarity)
    shares = np.zeros((len(view.ids), len(other.ids)))
    np.add.at(shares, (view.owners[inside], positions[inside]), weights[inside])
    return shares / np.bincount(view.owners, weights, len(view.ids))[:, None]


def _event(cluster: int, shares: Floats, others: Ints, related: str, link: str, unrelated: str) -> dict[str, Any]:
    event: dict[str, Any] = {"kind": "clusters", "event": unrelated, "cluster": int(cluster)}
    return event | {"event": related, link: int(others[shares.argmax()])} if shares.sum() > 0.5 else event
