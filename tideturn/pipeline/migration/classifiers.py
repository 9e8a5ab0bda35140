"""Format 1 of the classifiers, and of the k-NN wherever it is a part."""

import numpy as np

from tideturn.learners.base import Arrays
from tideturn.learners.fallback import fallback_state, new_fallback
from tideturn.learners.recency import new_recency, recency_state
from tideturn.learners.trees.fences import fences_around
from tideturn.learners.trees.leaves import HIGH, LOW, WEIGHT
from tideturn.pipeline.state import State

_WITH_FALLBACK = ("auto", "knn", "forest", "cvfdt", "sea", "wce", "repro", "rules", "linear")
# For each task and learner, how the names of its parts' arrays begin.
_TREES = {"vfdt": [""], "forest": [""], "auto": ["forest.", "vfdt."]}
_NEIGHBOURS = {
    ("classification", "knn"): [""],
    ("classification", "auto"): ["knn."],
    ("regression", "knn"): [""],
    ("regression", "auto"): ["knn.", "curves + knn."],
}


def migrate(state: State) -> None:
    """Add or replace entries of the state's dicts."""
    task, learner, arrays = state.metadata["spec"]["task"], state.metadata["spec"]["learner"], state.arrays["learner"]
    for prefix in _NEIGHBOURS.get((task, learner), []):
        arrays |= {prefix + name: array for name, array in recency_state(new_recency()).items()}
    if task != "classification":
        return
    for prefix in _TREES.get(learner, []):
        _add_fences(arrays, prefix)
    if learner == "auto":
        arrays["memory_share"] = np.ones(1)
    if learner in _WITH_FALLBACK:
        # An empty fallback is all zeros, and one zero fills an array of any shape.
        arrays |= {name: np.zeros(1, array.dtype) for name, array in fallback_state(new_fallback(1)).items()}


def _add_fences(arrays: Arrays, prefix: str) -> None:
    """They take in the leaves' ranges, or the leaves would lose their statistics for lying outside them."""
    stats = arrays[f"{prefix}numeric"]  # [slot, class, statistic, feature]
    known = stats[:, :, WEIGHT] > 0
    lows = stats[:, :, LOW].min(axis=(0, 1), initial=np.inf, where=known)
    highs = stats[:, :, HIGH].max(axis=(0, 1), initial=-np.inf, where=known)
    arrays[f"{prefix}fences"] = fences_around(lows, highs)
