"""LSEARCH (O'Callaghan and others, 2002): k-median by local search, with a price on each open centre."""

import math
from typing import Any, NamedTuple

import numpy as np

from tideturn.learners.base import Floats, Ints
from tideturn.learners.clustering.summaries import Summaries, pooled, squared_distances
from tideturn.learners.compiling import entry_kernel, kernel

_ROUGH, _FINE = 0.1, 0.001  # Sweeps stop when one saves less than this share of the cost.
_NEAR_K = 0.1
_SETTLED = 0.999
_ROUNDING = 1e-9
_ORDERS = 4

_MOST_OFFERS = 4_000_000  # Points times candidates. Each takes 24 bytes.


class Search(NamedTuple):
    """Centres are points. `saved` and `extra` are kept up to date, so that a gain takes one step per centre."""

    weights: Floats  # [point]
    candidates: Ints  # Points that may be opened.
    offers: Floats  # [point, candidate]: the weighted distance.
    owners: Ints  # [point]: its centre.
    costs: Floats  # [point]: the weighted distance to its centre.
    centres: Ints  # The first n_open[0] are open.
    n_open: Ints
    saved: Floats  # [centre's point, candidate]: what those of its members save that are closer to the candidate.
    extra: Floats  # [centre's point, candidate]: what it costs to move the other members there too.
    stale: Any  # [centre's point] of bool: its members have changed since they were tallied.


def lsearch(points: Summaries, k: int, plain: bool, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Each point's group, and the point at each group's centre. There are k groups, or one per distinct point."""
    order = rng.permutation(len(points.weights))
    means, weights = np.ascontiguousarray(points.means[:, order]), points.weights[order]
    highest = float(_weighted_distances(means, weights, 0, plain).sum())
    # Each of k centres must save its price, so the first is near where the search will end.
    price = highest / (2 * k)
    search = start_search(means, weights, k, price, plain, rng)
    orders = rng.random((_ORDERS, len(search.candidates))).argsort(axis=1)
    _find_price(search, orders, k, price, highest)

    owners, costs = search.owners, search.costs
    for _ in range(k - search.n_open[0]):
        if not costs.any():
            break
        worst = int(costs.argmax())
        offers = _weighted_distances(means, weights, worst, plain)
        owners[offers < costs] = worst
        np.minimum(costs, offers, out=costs)
    for _ in range(search.n_open[0] - k):
        _merge_cheapest(Summaries(weights, means, np.zeros_like(means)), owners, plain)
    centres, groups = np.unique(owners, return_inverse=True)
    return groups[order.argsort()], order[centres]


def start_search(means: Floats, weights: Floats, k: int, price: float, plain: bool, rng: np.random.Generator) -> Search:
    """Draws the candidates and the first solution, for points that are already shuffled."""
    n = len(weights)
    wanted = min(max(math.ceil(3 * k * math.log(k)), 5 * k, 20), max(_MOST_OFFERS // n, 2 * k))
    # The earliest in a race of exponential clocks are a weighted sample without replacement.
    candidates = np.argsort(rng.exponential(size=n) / weights)[:wanted].copy()
    offers, saved, extra = np.empty((3, n, len(candidates)))
    owners, centres, n_open = (np.zeros(length, np.int64) for length in (n, n, 1))
    costs, stale = np.full(n, np.inf), np.zeros(n, bool)
    search = Search(weights, candidates, offers, owners, costs, centres, n_open, saved, extra, stale)
    _begin(search, means, np.ascontiguousarray(means[:, candidates]), price * rng.random(n), plain, np.empty(n))
    return search


def _weighted_distances(means: Floats, weights: Floats, point: int, plain: bool) -> Floats:
    squared = ((means - means[:, [point]]) ** 2).sum(axis=0)
    return np.asarray(weights * (np.sqrt(squared) if plain else squared))


def _merge_cheapest(points: Summaries, owners: Ints, plain: bool) -> None:
    """Hand the members of one centre to another, where the distance times their weight is least."""
    centres, groups = np.unique(owners, return_inverse=True)
    weights, means = pooled(points, groups, len(centres)).weights, points.means[:, centres]
    costs = np.array([_weighted_distances(means, weights, c, plain) for c in range(len(centres))])
    np.fill_diagonal(costs, np.inf)
    kept, closed = divmod(int(costs.argmin()), len(centres))
    owners[groups == closed] = centres[kept]


@entry_kernel
def _begin(search: Search, means: Floats, candidate_means: Floats, bars: Floats, plain: bool, scratch: Floats) -> None:
    for i in range(len(bars)):
        offers, weight = search.offers[i], search.weights[i]
        squared_distances(candidate_means, means[:, i], offers)
        if plain:
            for c in range(len(offers)):
                offers[c] = np.sqrt(offers[c])
        for c in range(len(offers)):
            offers[c] *= weight
        if search.costs[i] > bars[i]:
            _add_centre(search, i)
            squared_distances(means, means[:, i], scratch)
            for j in range(len(bars)):
                cost = search.weights[j] * (np.sqrt(scratch[j]) if plain else scratch[j])
                if cost < search.costs[j]:
                    search.owners[j], search.costs[j] = i, cost
    _tally(search)


@entry_kernel
def _find_price(search: Search, orders: Ints, k: int, price: float, highest: float) -> None:
    lowest, sweeps = 0.0, 0
    while True:
        while True:
            cost, gained = price * search.n_open[0] + search.costs.sum(), 0.0
            for candidate in orders[sweeps % len(orders)]:
                gained += try_opening(search, candidate, price)
            sweeps += 1
            if gained <= cost * (_FINE if abs(search.n_open[0] - k) <= _NEAR_K * k else _ROUGH):
                break
        if search.n_open[0] > k:
            lowest = price
        elif search.n_open[0] == k or _candidates_exhausted(search):
            return
        else:
            highest = price
        if lowest >= _SETTLED * highest or highest < 1e-300:
            return
        # Until some price has proved too high, doubling keeps more of the solution than a leap to the midpoint.
        price = min((lowest + highest) / 2, 2 * price)


@kernel
def _candidates_exhausted(search: Search) -> bool:
    """Whether every candidate lies on a centre, so that no lower price can open another."""
    for point in search.candidates:
        if search.costs[point] > 0:
            return False
    return True


@kernel
def try_opening(search: Search, candidate: int, price: float) -> float:
    """Open a candidate and close the centres that it makes needless, if that pays. Returns the gain, or 0."""
    point = search.candidates[candidate]
    was_open = search.owners[point] == point
    gain = 0.0 if was_open else -price
    for centre in search.centres[: search.n_open[0]]:
        if centre != point:
            gain += search.saved[centre, candidate] + max(price - search.extra[centre, candidate], 0.0)
    if gain <= _ROUNDING * price:
        return 0.0
    for i in range(len(search.owners)):
        owner, offer = search.owners[i], search.offers[i, candidate]
        if owner != point and (offer < search.costs[i] or search.extra[owner, candidate] < price or i == point):
            search.owners[i], search.costs[i] = point, offer
            search.stale[owner] = search.stale[point] = True
    n_before, search.n_open[0] = search.n_open[0], 0
    for centre in search.centres[:n_before]:
        if search.owners[centre] == centre:
            search.centres[search.n_open[0]] = centre
            search.n_open[0] += 1
    if not was_open:
        _add_centre(search, point)
    _tally(search)
    return gain


@kernel
def _add_centre(search: Search, point: int) -> None:
    search.centres[search.n_open[0]], search.stale[point] = point, True
    search.n_open[0] += 1


@kernel
def _tally(search: Search) -> None:
    """Sums are made anew, since taking a far point's share out again would leave only rounding."""
    for centre in search.centres[: search.n_open[0]]:
        if search.stale[centre]:
            search.saved[centre].fill(0.0)
            search.extra[centre].fill(0.0)
    for i in range(len(search.owners)):
        owner, cost, offers = search.owners[i], search.costs[i], search.offers[i]
        if search.stale[owner]:
            saved, extra = search.saved[owner], search.extra[owner]
            for c in range(len(offers)):
                change = offers[c] - cost
                saved[c] -= change if change < 0 else 0.0
                extra[c] += change if change > 0 else 0.0
    search.stale.fill(False)
