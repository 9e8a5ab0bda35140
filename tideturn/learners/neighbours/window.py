"""The latest labelled rows: raw in a ring, and scaled, newest first, for scanning.

Scales and weights hold still between refreshes, so that a row is scaled once and not at each query.
"""

import math
from typing import NamedTuple

import numpy as np

from tideturn.learners.base import Floats, Ints, Records
from tideturn.learners.compiling import inline_kernel, kernel
from tideturn.learners.neighbours.distances import CHEBYSHEV, JACCARD, NO_CATEGORY, WEIGHTED, Singles
from tideturn.learners.neighbours.relevance import LOG_WEIGHT, reweigh
from tideturn.learners.scaling import INVERSE, MEAN, observe

HEADER = np.dtype(
    [
        ("metric", "i8"),
        ("scaled", "?"),
        ("classifying", "?"),
        ("equal_votes", "?"),
        ("window", "i8"),
        ("max_work", "i8"),
        ("n_learned", "i8"),
        ("refreshed_at", "i8"),
    ],
)
CENTRE, FACTOR = range(2)
FIRST, REACH = range(2)

_LONGEST_PERIOD = 256
_NEGLIGIBLE_WEIGHT = 0.005
_LARGEST = 1e15  # Its square can be summed over every feature in float32.


class Window(NamedTuple):
    header: Records
    rows: Floats  # [place, feature]
    truths: Floats  # [place]
    scales: Floats  # Running, of each feature and then of the target.
    frame: Floats  # [CENTRE or FACTOR, feature], as of the last refresh.
    relevance: Floats
    # The rest follows from the above.
    categorical: Ints  # 1 for a categorical feature, else 0.
    weights: Singles
    points: Singles  # [feature, spare places and then age]
    span: Ints  # The newest point's place, and how many rows a scan may reach.


def spare_places(capacity: int) -> int:
    """Room for the points that arrive between refreshes."""
    return min(_LONGEST_PERIOD, capacity // 4 + 1)


@inline_kernel
def n_held(window: Window) -> int:
    return int(min(window.header[0]["n_learned"], window.header[0]["window"]))


@inline_kernel
def place_of(window: Window, age: int) -> int:
    size = window.header[0]["window"]
    place = (window.header[0]["n_learned"] - 1) % size - age
    return int(place + size if place < 0 else place)


@inline_kernel
def coordinate(window: Window, feature: int, value: float) -> float:
    """NaN stays NaN."""
    if value != value or window.categorical[feature]:
        return value
    if window.header[0]["metric"] == JACCARD:
        return 1.0 if value != 0 else 0.0
    return float(min(max((value - window.frame[CENTRE, feature]) * window.frame[FACTOR, feature], -_LARGEST), _LARGEST))


@inline_kernel
def _stored(window: Window, feature: int, value: float) -> float:
    if value != value:
        return NO_CATEGORY if window.categorical[feature] else 0.0
    return coordinate(window, feature, value)


@kernel
def remember(window: Window, row: Floats, truth: float) -> None:
    header, place = window.header[0], window.header[0]["n_learned"] % window.header[0]["window"]
    header["n_learned"] += 1
    window.truths[place] = truth
    window.span[FIRST] -= 1
    observe(window.scales, len(row), truth)
    for f in range(len(row)):
        window.rows[place, f] = row[f]
        window.points[f, window.span[FIRST]] = _stored(window, f, row[f])
        observe(window.scales, f, row[f])
    elapsed = header["n_learned"] - header["refreshed_at"]
    if elapsed >= min(_LONGEST_PERIOD, n_held(window) // 4):
        header["refreshed_at"] = header["n_learned"]
        reweigh(window.relevance, elapsed)
        for f in range(len(row)):
            if not window.categorical[f] and header["metric"] <= CHEBYSHEV:
                window.frame[CENTRE, f] = window.scales[MEAN, f]
            if not window.categorical[f] and header["scaled"]:
                window.frame[FACTOR, f] = window.scales[INVERSE, f]
        lay_out(window)


@kernel
def lay_out(window: Window) -> None:
    """Work out the weights, the reach and the points."""
    header, n_scanned = window.header[0], 0
    for f in range(len(window.weights)):
        weight = math.exp(window.relevance[LOG_WEIGHT, f]) if header["metric"] == WEIGHTED else 1.0
        window.weights[f] = weight if weight > _NEGLIGIBLE_WEIGHT else 0.0
        n_scanned += weight > _NEGLIGIBLE_WEIGHT
    first = window.points.shape[1] - len(window.rows)
    window.span[FIRST], window.span[REACH] = first, max(1, header["max_work"] // max(n_scanned, 1))
    n, newest = min(n_held(window), window.span[REACH]), place_of(window, 0)
    for f in range(len(window.weights)):
        if window.weights[f] > 0:
            for age in range(n):
                place = newest - age if age <= newest else newest - age + header["window"]
                window.points[f, first + age] = _stored(window, f, window.rows[place, f])
