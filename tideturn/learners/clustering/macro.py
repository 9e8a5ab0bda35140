"""The offline step: grouping weighted summaries through scikit-learn and SciPy."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tideturn.learners.base import Floats, Ints
from tideturn.learners.clustering.summaries import Summaries, nearest_centres, pooled, selected
from tideturn.learners.clustering.ward import ward_cut

_MAX_SUMMARIES = 1000  # The heaviest are grouped, and the others join their nearest.
_RESAMPLED = 500  # For the methods that take no weights.
_LINKAGES = ("single", "complete", "average", "centroid")


@functools.cache
def _thread_pools() -> Any:
    import sklearn.cluster  # noqa: F401  The controller sees only the libraries that are loaded.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def repeatably() -> Iterator[None]:
    """Around scikit-learn: one thread, since sums depend on their order, and no warnings about small samples."""
    import sklearn

    with _thread_pools().limit(limits=1), warnings.catch_warnings(action="ignore"):  # noqa: SIM117
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            yield


def kmeans(points: Floats, weights: Floats, k: int, start: Floats | None = None, restarts: int = 1) -> Ints:
    """Each point's group under weighted k-means, from the given centres or from k-means++."""
    from sklearn.cluster import KMeans

    with repeatably():
        model = KMeans(
            min(k, len(points)), init="k-means++" if start is None else start, n_init=restarts, random_state=0
        )
        return np.asarray(model.fit(points, sample_weight=weights).labels_, np.int64)


def group_summaries(summaries: Summaries, method: str, k: int, previous_k: int = 0) -> Ints:
    """Each summary's cluster, or -1 for noise. With a k of 0, the number of clusters is chosen."""
    if len(summaries.weights) > _MAX_SUMMARIES:
        heaviest = selected(summaries, np.sort(np.argsort(-summaries.weights, kind="stable")[:_MAX_SUMMARIES]))
        labels = group_summaries(heaviest, method, k, previous_k)
        return np.asarray(labels[nearest_centres(summaries.means.T, heaviest.means.T)])
    points, weights = summaries.means.T, summaries.weights
    if not np.any(points != points[0]):
        return np.zeros(len(points), np.int64)
    with repeatably():
        if method in ("dbscan", "meanshift"):
            return np.asarray(_by_density(summaries, method), np.int64)
        cut = ward_cut(summaries, k, previous_k)
        n_groups = int(cut.max()) + 1
        if n_groups == 1:
            return cut
        if method == "kmeans":
            starts = [pooled(summaries, cut, n_groups).means.T] + [None] * bool(k)
            tries = [kmeans(points, weights, n_groups, start) for start in starts]
            return min(tries, key=lambda labels: pooled(summaries, labels, n_groups).squares.sum())
        return np.asarray(_into_groups(summaries, method, n_groups), np.int64)


def _into_groups(summaries: Summaries, method: str, k: int) -> Any:
    from scipy.cluster.hierarchy import cut_tree, linkage
    from scipy.spatial.distance import cdist
    from sklearn import cluster, mixture

    points, weights = summaries.means.T, summaries.weights
    if k == len(points):
        return np.arange(k)
    if method in _LINKAGES:
        # Linkage takes no weights, so strays, which would each be a cluster, join their nearest afterwards.
        solid = points[weights >= min(0.2 * weights.mean(), np.sort(weights)[-k])]
        tree = linkage(solid, method)
        tree[:, 2] = np.maximum.accumulate(tree[:, 2])  # Centroid linkage can invert heights.
        return (
            cut_tree(tree, k)[:, 0][cdist(points, solid).argmin(axis=1)]
            if len(solid) > k
            else cdist(points, solid).argmin(axis=1)
        )
    if method == "divisive":
        return cluster.BisectingKMeans(k, random_state=0).fit(points, sample_weight=weights).labels_
    if method == "spectral":
        affinity = np.exp(-cdist(points, points, "sqeuclidean") / _neighbourhood(summaries) ** 2)
        affinity = (affinity + 1e-12) * np.sqrt(np.outer(weights, weights))
        return cluster.spectral_clustering(affinity, n_clusters=k, random_state=0, assign_labels="cluster_qr")
    return mixture.GaussianMixture(k, random_state=0, reg_covar=1e-4).fit(_resampled(summaries, k)).predict(points)


def _by_density(summaries: Summaries, method: str) -> Any:
    from sklearn import cluster

    points, weights = summaries.means.T, summaries.weights
    if method == "dbscan":
        model = cluster.DBSCAN(1.5 * _neighbourhood(summaries), min_samples=2)
        return model.fit(points, sample_weight=2 * weights / weights.mean()).labels_
    sample = _resampled(summaries, 1)
    bandwidth = cluster.estimate_bandwidth(sample, quantile=0.2) or _neighbourhood(summaries)
    seeds = points[np.argsort(-weights, kind="stable")[:40]]
    return cluster.MeanShift(bandwidth=bandwidth, seeds=np.vstack([seeds, sample[:1]])).fit(sample).predict(points)


def _neighbourhood(summaries: Summaries) -> float:
    """The larger of a typical summary's diameter and its distance to the second nearest."""
    from scipy.spatial.distance import cdist

    points, weights = summaries.means.T, summaries.weights
    distances = np.sort(cdist(points, points), axis=1)
    reaches = np.maximum(distances[:, min(2, len(points) - 1)], 2 * np.sqrt(summaries.squares.sum(axis=0) / weights))
    return float(np.quantile(reaches, 0.5, weights=weights, method="inverted_cdf") or distances.max())


def _resampled(summaries: Summaries, k: int) -> Floats:
    """Points drawn from the summaries, each taken to be normal."""
    rng, weights = np.random.default_rng(0), summaries.weights
    drawn = rng.choice(len(weights), max(_RESAMPLED, 10 * k), p=weights / weights.sum())
    deviations = np.sqrt(summaries.squares / weights).T[drawn]
    return np.asarray(summaries.means.T[drawn] + deviations * rng.normal(size=deviations.shape))
