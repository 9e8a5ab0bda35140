"""Whom each learner is timed against: River's nearest model and, where MOA has one, MOA's."""

from typing import NamedTuple


class Rivals(NamedTuple):
    river: str
    moa: str | None = None


_ADAPTIVE = Rivals("adaptive tree", "classifiers.trees.HoeffdingAdaptiveTree")
_CHUNKS = Rivals("forest", "classifiers.meta.AccuracyWeightedEnsemble")
_CLUSTREAM = Rivals("CluStream", "clusterers.clustream.Clustream")

RIVALS = {
    ("classification", "auto"): Rivals("forest"),
    ("classification", "vfdt"): Rivals("tree", "classifiers.trees.HoeffdingTree"),
    ("classification", "cvfdt"): _ADAPTIVE,
    ("classification", "sea"): _CHUNKS,
    ("classification", "wce"): _CHUNKS,
    ("classification", "repro"): _ADAPTIVE,
    ("classification", "rules"): _CHUNKS,
    ("classification", "forest"): Rivals("forest"),
    ("classification", "knn"): Rivals("k-NN"),
    ("classification", "linear"): Rivals("softmax"),
    ("regression", "auto"): Rivals("regression forest"),
    ("regression", "linear"): Rivals("linear regression"),
    ("regression", "knn"): Rivals("regression k-NN"),
    ("clustering", "clustream"): _CLUSTREAM,
    ("clustering", "hpstream"): _CLUSTREAM,
    ("clustering", "denstream"): Rivals("DenStream"),
    ("clustering", "dstream"): Rivals("DBSTREAM"),
    ("clustering", "birch"): _CLUSTREAM,
    ("clustering", "stream"): Rivals("STREAMKMeans"),
    ("clustering", "kmeans"): Rivals("KMeans"),
    ("clustering", "som"): _CLUSTREAM,
}
