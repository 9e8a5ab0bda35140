"""Online k-means (MacQueen, 1967) with a k-means++ start and a fading memory."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Shape
from tideturn.learners.clustering.base import ClusterLearner, ClusterSettings, Grouping
from tideturn.learners.clustering.macro import group_summaries, kmeans
from tideturn.learners.clustering.summaries import (
    Summaries,
    absorb,
    fade,
    least,
    new_summaries,
    of_points,
    pooled,
    resized_summaries,
    restored,
    selected,
    squared_distances,
)
from tideturn.learners.compiling import entry_kernel

_RESTARTS = 10
_CELLS_TO_CHOOSE_K, _ROWS_TO_CHOOSE_K = 5000, 250
_FADE_PERIOD = 64
_STARVED_SHARE = 0.01  # Of an even share of the weight.


class KMeansSettings(ClusterSettings, frozen=True):
    half_life: Annotated[float, Meta(gt=0, description="Rows after which a row counts half")] = 2000.0


@entry_kernel
def _learn(centres: Summaries, clock: Floats, points: Floats, factor: float, distances: Floats) -> None:
    for row in range(len(points)):
        squared_distances(centres.means, points[row], distances)
        absorb(centres, least(distances), points[row], 1.0)
        clock[0] += 1
        if clock[0] == _FADE_PERIOD:
            clock[0] = 0
            for i in range(len(distances)):
                fade(centres, i, factor)
            lightest = least(centres.weights)
            if centres.weights[lightest] * len(distances) < _STARVED_SHARE * sum(centres.weights):
                centres.weights[lightest] = 0.0  # The stream has left it behind: start again where the rows are.
                absorb(centres, lightest, points[row], 2 * _STARVED_SHARE * sum(centres.weights) / len(distances) + 1)


def _thinned(sample: Floats) -> Floats:
    """Choosing k costs the square of the rows, times the dimensions."""
    n_rows = max(_ROWS_TO_CHOOSE_K, _CELLS_TO_CHOOSE_K // max(sample.shape[1], 1))
    return sample[np.sort(np.random.default_rng(0).permutation(len(sample))[:n_rows])]


class KMeans(ClusterLearner):
    """Online k-means. The fastest; for a known number of round clusters."""

    settings_type = KMeansSettings

    def __init__(self, settings: KMeansSettings) -> None:
        super().__init__(settings)
        self._adopt(new_summaries(0, 0))
        self._clock = np.zeros(1)
        self._factor = 0.5 ** (_FADE_PERIOD / max(settings.half_life, 1.0))  # It must not underflow.

    def reshape(self, shape: Shape) -> None:
        self.shape = shape
        self._adopt(resized_summaries(self._centres, len(shape.n_values), len(self._distances)))

    def start(self, sample: Floats) -> None:
        points = of_points(sample)
        k = self.settings.k or int(group_summaries(of_points(_thinned(sample)), "kmeans", 0).max()) + 1
        groups = (
            kmeans(sample, points.weights, k, restarts=_RESTARTS) if sample.size and k > 1 else np.zeros(len(sample))
        )
        self._adopt(pooled(points, groups, k))

    def learn(self, points: Floats) -> None:
        _learn(self._centres, self._clock, points, self._factor, self._distances)

    def summaries(self) -> Summaries:
        return selected(self._centres, self._centres.weights > 0)

    def group(self, summaries: Summaries, previous_k: int) -> Grouping:
        return Grouping(np.arange(len(summaries.weights)))

    def state(self) -> Arrays:
        return self._centres._asdict() | {"clock": self._clock}

    def restore(self, arrays: Arrays) -> None:
        self._adopt(restored(arrays))
        self._clock = arrays["clock"].copy()

    def _adopt(self, centres: Summaries) -> None:
        self._centres, self._distances = centres, np.zeros(len(centres.weights))
