"""Format 1 of the classifiers, and of the k-NN wherever it is a part."""

import numpy as np

from tideturn.learners.base import Arrays
from tideturn.learners.fallback import fallback_state, new_fallback
from tideturn.learners.fences import fences_around
from tideturn.learners.recency import new_recency, recency_state
from tideturn.learners.trees.leaves import HIGH, LOW, WEIGHT
from tideturn.pipeline.state import State

_WITH_FALLBACK = ("auto", "forest", "cvfdt", "sea", "wce", "repro", "rules")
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
    task, learner, arrays = state.facts["spec"]["task"], state.facts["spec"]["learner"], state.arrays["learner"]
    for prefix in _NEIGHBOURS.get((task, learner), []):
        _add_to_neighbours(arrays, prefix)
    if task != "classification":
        return
    for prefix in _TREES.get(learner, []):
        _add_to_trees(arrays, prefix)
    if learner in _WITH_FALLBACK:
        # An empty fallback is all zeros, and one zero fills an array of any shape.
        arrays |= {name: np.zeros(1, array.dtype) for name, array in fallback_state(new_fallback(1)).items()}


def _add_to_neighbours(arrays: Arrays, prefix: str) -> None:
    added = recency_state(new_recency()) | {"fences": fences_around(arrays[f"{prefix}truths"].reshape(-1, 1))}
    arrays |= {prefix + name: array for name, array in added.items()}


def _add_to_trees(arrays: Arrays, prefix: str) -> None:
    """The fences take in the leaves' ranges, or the leaves would lose their statistics for lying outside them."""
    stats = arrays[f"{prefix}numeric"]  # [slot, class, statistic, feature]
    ends = np.where(stats[:, :, [WEIGHT]] > 0, stats[:, :, [LOW, HIGH]], np.nan)
    ends = ends.reshape(2 * stats.shape[0] * stats.shape[1], stats.shape[3])
    arrays[f"{prefix}fences"] = fences_around(np.repeat(ends, 2, axis=0))  # A value is trusted when it comes twice.
