"""DenStream's two pools of micro-clusters, and its per-row kernels."""

import math
from typing import Any, NamedTuple

from tideturn.learners.arithmetic import exp_of_negative
from tideturn.learners.base import Floats, Ints
from tideturn.learners.clustering.summaries import (
    Summaries,
    absorb,
    fade,
    least,
    merge,
    squared_distances,
    total_squares,
)
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel

REACH = 3.0  # In epsilons.

# Times are in rows. RATE is the natural log of the fading per row.
NOW, NEXT_PRUNING, EPSILON, BANDWIDTH, RATE, PERIOD, POTENTIAL_WEIGHT = range(7)
TOUCHED, BORN = range(2)


class Pool(NamedTuple):
    """Micro-clusters of one kind. Each is faded only up to when it was last TOUCHED."""

    summaries: Summaries
    times: Floats  # [TOUCHED or BORN, micro-cluster]
    size: Ints  # [1]


@inline_kernel
def outlier_limit(age: float, period: float, rate: float) -> float:
    """Xi: the weight of one point in every period since an outlier micro-cluster was born."""
    return math.expm1(rate * (age + period)) / math.expm1(rate * period)


@inline_kernel
def _try_nearest(pool: Pool, point: Floats, facts: Floats, scratch: Floats) -> int:
    """The micro-cluster that took the point, or -1."""
    distances, summaries = scratch[: pool.size[0]], pool.summaries
    if not len(distances):
        return -1
    squared_distances(summaries.means, point, distances)
    i, limit = least(distances), facts[EPSILON] ** 2
    factor = exp_of_negative(facts[RATE] * (facts[NOW] - pool.times[TOUCHED, i]))
    weight = summaries.weights[i] * factor
    squares = total_squares(summaries, i) * factor + distances[i] * weight / (weight + 1)
    if squares > limit * (weight + 1) or distances[i] > REACH**2 * limit:
        return -1
    fade(summaries, i, factor)
    absorb(summaries, i, point, 1.0)
    pool.times[TOUCHED, i] = facts[NOW]
    return i


@kernel
def _claim(pool: Pool, now: float) -> int:
    """An empty micro-cluster. At the cap, it replaces the one that has gone longest without a point."""
    i: int = pool.size[0]
    if i < len(pool.summaries.weights):
        pool.size[0] += 1
    else:
        i = least(pool.times[TOUCHED])
    pool.summaries.weights[i], pool.times[TOUCHED, i], pool.times[BORN, i] = 0.0, now, now
    return i


@kernel
def _remove(pool: Pool, i: int) -> None:
    pool.size[0] -= 1
    last = pool.size[0]
    if i != last:
        pool.summaries.weights[i] = 0.0
        merge(pool.summaries, i, pool.summaries, last, 1.0)
        pool.times[TOUCHED, i], pool.times[BORN, i] = pool.times[TOUCHED, last], pool.times[BORN, last]


@kernel
def _prune(potential: Pool, outliers: Pool, facts: Floats) -> None:
    for kind, pool in enumerate((potential, outliers)):
        for i in range(pool.size[0] - 1, -1, -1):
            weight = pool.summaries.weights[i] * math.exp(facts[RATE] * (facts[NOW] - pool.times[TOUCHED, i]))
            age = facts[NOW] - pool.times[BORN, i]
            if weight < (outlier_limit(age, facts[PERIOD], facts[RATE]) if kind else facts[POTENTIAL_WEIGHT]):
                _remove(pool, i)


@entry_kernel
def learn_points(potential: Pool, outliers: Pool, facts: Floats, points: Floats, scratch: Floats) -> None:
    for row in range(len(points)):
        facts[NOW] += 1
        if _try_nearest(potential, points[row], facts, scratch) < 0:
            i = _try_nearest(outliers, points[row], facts, scratch)
            if i < 0:
                absorb(outliers.summaries, _claim(outliers, facts[NOW]), points[row], 1.0)
            elif outliers.summaries.weights[i] > facts[POTENTIAL_WEIGHT]:
                merge(potential.summaries, _claim(potential, facts[NOW]), outliers.summaries, i, 1.0)
                _remove(outliers, i)
        if facts[NOW] >= facts[NEXT_PRUNING]:
            facts[NEXT_PRUNING] = facts[NOW] + facts[PERIOD]
            _prune(potential, outliers, facts)


@entry_kernel
def seed_pool(
    potential: Pool, facts: Floats, points: Floats, columns: Floats, uncovered: Any, distances: Floats
) -> None:
    """Each uncovered point with enough uncovered ones within epsilon forms a micro-cluster with them."""
    for row in range(len(points)):
        if uncovered[row] and potential.size[0] < len(potential.summaries.weights):
            squared_distances(columns, points[row], distances)
            n_near = 0
            for other in range(len(points)):
                n_near += uncovered[other] and distances[other] <= facts[EPSILON] ** 2
            if n_near >= facts[POTENTIAL_WEIGHT]:
                i = _claim(potential, facts[NOW])
                for other in range(len(points)):
                    if uncovered[other] and distances[other] <= facts[EPSILON] ** 2:
                        uncovered[other] = False
                        absorb(potential.summaries, i, points[other], 1.0)
