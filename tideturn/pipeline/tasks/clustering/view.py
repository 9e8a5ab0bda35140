"""The clusters as of one offline step, and how a point is placed among them."""

from typing import Any, NamedTuple

import numpy as np

from tideturn.learners.arithmetic import exp_of_negative, log_of_positive
from tideturn.learners.base import Floats, Ints, resized
from tideturn.learners.clustering.base import NOISE, Grouping
from tideturn.learners.clustering.summaries import Summaries, least, pooled, selected, squared_distances
from tideturn.learners.compiling import entry_kernel, vector_kernel

Places = tuple[Ints, Floats, Floats]
REACH, USUAL_SURPRISE = range(2)
_USUAL_SHARE = 0.98  # Of recent rows, which get an outlier score under 0.5.


class View(NamedTuple):
    """Only summaries that belong to a cluster are here."""

    means: Floats  # [dimension, summary]
    counted: Floats  # [dimension, summary]: each dimension's part in a distance; or empty, if all count alike.
    sharpness: Floats  # [summary]: 1 / (2 * bandwidth**2) of its density kernel.
    rarity: Floats  # [summary]: -log of its share of the weight.
    owners: Ints  # [summary]: its cluster's position.
    centres: Floats  # [cluster, dimension]
    ids: Ints  # [cluster]
    limits: Floats  # REACH, squared, and USUAL_SURPRISE.


def empty_view() -> View:
    none, flat, whole = np.zeros((0, 0)), np.zeros(0), np.zeros(0, np.int64)
    return View(none, none, flat, flat, whole, none, whole, np.array([np.inf, 1.0]))


def widened(view: View, n_dimensions: int) -> View:
    return view._replace(
        means=resized(view.means, n_dimensions),
        counted=resized(view.counted, n_dimensions) if view.counted.size else view.counted,
        centres=resized(view.centres, len(view.centres), n_dimensions),
    )


def new_view(summaries: Summaries, grouping: Grouping, recent_points: Floats) -> tuple[View, Summaries]:
    """The view, with positions for ids, and each cluster's own summary."""
    kept = grouping.labels != NOISE
    summaries, owners = selected(summaries, kept), np.unique(grouping.labels[kept], return_inverse=True)[1]
    weights = summaries.weights
    clusters = pooled(summaries, owners, len(set(owners.tolist())))
    if not len(weights):
        return widened(empty_view(), len(summaries.means)), clusters
    counted, squares = np.zeros((0, 0)), summaries.squares
    if grouping.dimensions is not None:
        chosen = grouping.dimensions[:, kept]
        counted = np.ascontiguousarray(chosen / np.maximum(chosen.sum(axis=0), 1))
        squares = squares * counted
    # A lone point has no radius, so each kernel is widened by the typical one.
    radii = squares.sum(axis=0) / weights
    typical = float(squares.sum() / weights.sum()) or float(summaries.means.var(axis=1).sum() / len(weights)) or 1.0
    view = View(
        summaries.means,
        counted,
        1 / np.maximum(radii + typical, 1e-90),
        -np.log(weights / weights.sum()),
        owners,
        np.ascontiguousarray(clusters.means.T),
        np.arange(len(clusters.weights)),
        np.array([grouping.reach**2, 1.0]),
    )
    scores = place(view, recent_points)[2]
    usual = np.sort(scores)[int(_USUAL_SHARE * (len(scores) - 1))] if len(scores) else 0.5
    view.limits[USUAL_SURPRISE] = max(1.0, usual / max(1 - usual, 1e-12))
    return view, clusters


def new_places(n_points: int) -> Places:
    return np.empty(n_points, np.int64), np.empty(n_points), np.empty(n_points)


def place(view: View, points: Floats, into: Places | None = None) -> Places:
    """Each point's cluster id or NOISE, its distance from the nearest cluster's centre, and its outlier score."""
    places = into or new_places(len(points))
    _place(view, points, np.empty(len(view.owners)), *places)
    return places


@entry_kernel
def _place(view: View, points: Floats, squared: Floats, ids: Ints, distances: Floats, scores: Floats) -> None:
    for i in range(len(points)):
        if not len(squared):
            ids[i], distances[i], scores[i] = NOISE, np.nan, np.nan
            continue
        _distances_to_summaries(view, points[i], squared)
        nearest = least(squared)
        owner, total = view.owners[nearest], 0.0
        ids[i] = view.ids[owner] if squared[nearest] <= view.limits[REACH] else NOISE
        for d in range(points.shape[1]):
            gap = points[i, d] - view.centres[owner, d]
            total += gap * gap * (view.counted[d, nearest] if view.counted.size else 1.0)
        distances[i] = np.sqrt(total)
        surprise = _surprise(view, squared)
        scores[i] = surprise / (surprise + view.limits[USUAL_SURPRISE])


@vector_kernel
def _distances_to_summaries(view: Any, point: Floats, out: Floats) -> None:
    if not view.counted.size:
        squared_distances(view.means, point, out)
        return
    out.fill(0.0)
    for d in range(len(point)):
        for s in range(len(out)):
            out[s] += view.counted[d, s] * (view.means[d, s] - point[d]) ** 2


@vector_kernel
def _surprise(view: Any, squared: Floats) -> float:
    """-log of the kernel density, scaled so that it is never over 1. Overwrites `squared`."""
    for s in range(len(squared)):
        squared[s] = abs(min(squared[s] * view.sharpness[s], 1e300) + view.rarity[s])
    lowest, total = squared[least(squared)], 0.0
    for s in range(len(squared)):
        total += exp_of_negative(min(lowest - squared[s], 0.0))
    return float(max(lowest - log_of_positive(total), 0.0))
