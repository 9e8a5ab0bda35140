"""Scores of a clustering."""

from typing import Any

import numpy as np

from tideturn.learners.base import UNLABELLED, Floats, Ints
from tideturn.learners.clustering.base import NOISE


def quality(ids: Ints, distances: Floats, labels: Ints, centres: Floats) -> dict[str, Any]:
    """Over some rows. Against the labels, noise counts as one more cluster, and clusters weigh as their size."""
    gaps = [np.linalg.norm(centres[:i] - centres[i], axis=1).min() for i in range(1, len(centres))]
    scores = {
        "scored_rows": len(ids),
        "noise": float((ids == NOISE).mean()) if len(ids) else None,
        "sse": float(np.square(distances[ids != NOISE]).sum()),
        "separation": float(min(gaps)) if gaps else None,
    }
    known = labels != UNLABELLED
    if not known.any():
        return scores
    clusters = np.unique(ids[known], return_inverse=True)[1]
    counts = np.zeros((clusters.max() + 1, labels.max() + 1))
    np.add.at(counts, (clusters, labels[known]), 1)
    sizes, n_rows = counts.sum(axis=1), counts.sum()
    pairs, same_cluster, same_class, every = (
        float(np.sum(n * (n - 1))) for n in (counts, sizes, counts.sum(axis=0), n_rows)
    )
    by_chance = same_cluster * same_class / max(every, 1)
    most = (same_cluster + same_class) / 2
    return scores | {
        "purity": float(counts.max(axis=1).sum() / n_rows),
        "entropy": float((counts * np.log2(sizes[:, None] / np.maximum(counts, 1))).sum() / n_rows),
        "adjusted_rand": (pairs - by_chance) / (most - by_chance) if most > by_chance else 1.0,
    }
