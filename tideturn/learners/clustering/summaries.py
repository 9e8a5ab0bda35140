"""The cluster feature that every clusterer shares: weight, mean and squared deviations.

Unlike the papers' sums and sums of squares, this keeps its precision far from the origin.
"""

from typing import Any, NamedTuple

import numpy as np

from tideturn.learners.base import Arrays, Floats, Ints, resized
from tideturn.learners.compiling import inline_kernel, kernel


class Summaries(NamedTuple):
    """Dimensions come first, so that a search over all summaries vectorises."""

    weights: Floats  # [summary]
    means: Floats  # [dimension, summary]
    squares: Floats  # [dimension, summary]: the weighted sum of squared deviations from the mean.


def new_summaries(n_dimensions: int, capacity: int) -> Summaries:
    return Summaries(np.zeros(capacity), np.zeros((n_dimensions, capacity)), np.zeros((n_dimensions, capacity)))


def resized_summaries(old: Summaries, n_dimensions: int, capacity: int) -> Summaries:
    means, squares = (resized(array, n_dimensions, capacity) for array in old[1:])
    return Summaries(resized(old.weights, capacity), means, squares)


def selected(summaries: Summaries, which: Any) -> Summaries:
    """A copy of those chosen by a slice, a mask or positions."""
    return Summaries(*(np.array(array[..., which], order="C") for array in summaries))


def restored(arrays: Arrays, prefix: str = "") -> Summaries:
    return Summaries(*(arrays[prefix + name].copy() for name in Summaries._fields))


def joined(first: Summaries, second: Summaries) -> Summaries:
    return Summaries(*map(np.hstack, zip(first, second, strict=True)))


def faded(summaries: Summaries, factors: Floats) -> Summaries:
    return Summaries(summaries.weights * factors, summaries.means, summaries.squares * factors)


def nearest_centres(points: Floats, centres: Floats) -> Ints:
    """In blocks, since a table of all the distances could take gigabytes."""
    from scipy.spatial.distance import cdist

    blocks = np.array_split(points, 1 + len(points) * len(centres) // 1_000_000)
    return np.concatenate([cdist(block, centres, "sqeuclidean").argmin(axis=1) for block in blocks])


def pooled(summaries: Summaries, groups: Any, n_groups: int) -> Summaries:
    """One summary for each group. A negative group is left out."""
    result = new_summaries(len(summaries.means), n_groups)
    _pool(summaries, np.asarray(groups, np.int64), result)
    return result


def of_points(points: Floats) -> Summaries:
    """A summary for each row of [point, dimension]."""
    return Summaries(np.ones(len(points)), np.array(points.T, order="C"), np.zeros(points.T.shape))


@kernel
def _pool(summaries: Summaries, groups: Any, result: Summaries) -> None:
    for i in range(len(groups)):
        if groups[i] >= 0:
            merge(result, groups[i], summaries, i, 1.0)


@inline_kernel
def absorb(summaries: Summaries, i: int, point: Floats, weight: float) -> None:
    """Add a point. A summary of weight 0 is empty, whatever else it holds."""
    before = summaries.weights[i]
    summaries.weights[i] = before + weight
    share = weight / (before + weight)
    for d in range(len(point)):
        gap = point[d] - summaries.means[d, i]
        summaries.means[d, i] = summaries.means[d, i] + gap * share if before > 0 else point[d]
        summaries.squares[d, i] = summaries.squares[d, i] + gap * gap * share * before if before > 0 else 0.0


@kernel
def merge(summaries: Summaries, i: int, other: Summaries, j: int, sign: float) -> None:
    """Add `other`'s summary j to summary i or, with a sign of -1, take it out again."""
    before, added = summaries.weights[i], sign * other.weights[j]
    total = summaries.weights[i] = max(before + added, 0.0)
    if total == 0:
        return
    for d in range(len(summaries.means)):
        mean, squares = other.means[d, j], other.squares[d, j]
        if before > 0:
            gap = mean - summaries.means[d, i]
            mean = summaries.means[d, i] + gap * added / total
            squares = max(summaries.squares[d, i] + sign * squares + gap * gap * before * added / total, 0.0)
        summaries.means[d, i], summaries.squares[d, i] = mean, squares


@inline_kernel
def fade(summaries: Summaries, i: int, factor: float) -> None:
    summaries.weights[i] *= factor
    for d in range(len(summaries.squares)):
        summaries.squares[d, i] *= factor


@inline_kernel
def total_squares(summaries: Summaries, i: int) -> float:
    """The squared radius times the weight."""
    total = 0.0
    for d in range(len(summaries.squares)):
        total += summaries.squares[d, i]
    return total


@inline_kernel
def squared_distances(means: Floats, point: Floats, out: Floats) -> None:
    """From a point to the first len(out) of the means, [dimension, summary]."""
    for i in range(len(out)):
        out[i] = 0.0
    for d in range(len(point)):
        along, value = means[d], point[d]
        for i in range(len(out)):
            out[i] += (along[i] - value) * (along[i] - value)


@inline_kernel
def least(distances: Floats) -> int:
    """The first position of the least of some non-negative numbers; 0 if there are none."""
    # Such floats order as their bits do, and a minimum over integers vectorises.
    lowest = np.int64(0x7FFFFFFFFFFFFFFF)
    for i in range(len(distances)):
        lowest = min(lowest, np.float64(distances[i]).view(np.int64))
    for i in range(len(distances)):
        if np.float64(distances[i]).view(np.int64) == lowest:
            return i
    return 0
