"""DenStream (Cao, Ester, Qian and Zhou, 2006): fading micro-clusters of a bounded radius, grouped by density."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Ints, Names, Shape
from tideturn.learners.clustering.base import NOISE, ClusterSettings, Grouping
from tideturn.learners.clustering.dense_pools import (
    BANDWIDTH,
    EPSILON,
    NOW,
    RATE,
    REACH,
    TOUCHED,
    Pool,
    learn_points,
    seed_pool,
)
from tideturn.learners.clustering.resolution import Recalibrating, is_out_of_scale, typical_neighbourhood
from tideturn.learners.clustering.summaries import (
    Summaries,
    faded,
    new_summaries,
    resized_summaries,
    selected,
)
from tideturn.learners.clustering.valleys import group_by_valleys

_EPSILON_PER_RADIUS = 1.15  # Room to spare: in many dimensions, any few points are as wide as their whole cloud.
_YOUTH_EXPONENT = 0.18  # The best bandwidth shrinks as the 5th root of the count on a line, the 6th in a plane.
_MAX_FILLED_DIMENSIONS = 4.0  # From here on, micro-clusters are adjacent up to about the paper's 2 epsilons.


class DenStreamSettings(ClusterSettings, frozen=True):
    epsilon: Annotated[float, Meta(ge=0, le=1e100, description="Largest micro-cluster radius; 0 measures it")] = 0.0
    mu: Annotated[float, Meta(gt=1, le=1e9, description="Weight of a core")] = 10.0
    beta: Annotated[float, Meta(gt=0, le=1, description="Share of mu that a potential micro-cluster needs")] = 0.2
    decay: Annotated[float, Meta(ge=1e-9, le=100, description="Lambda: halvings of weight per time unit")] = 0.25
    speed: Annotated[float, Meta(ge=1, le=1e9, description="Rows per time unit")] = 1000.0
    max_micro_clusters: Annotated[int, Meta(ge=1, le=2000, description="Potential ones; as many outliers")] = 300
    adjacency: Annotated[
        Literal["valleys", "epsilon", "radii"], Meta(description="What links micro-clusters; radii is the paper's")
    ] = "valleys"

    def __post_init__(self) -> None:
        if self.beta * self.mu <= 1:
            raise ValueError(f"beta * mu must be over 1, not {self.beta * self.mu:g}")

    @property
    def pruning_period(self) -> int:
        """Tp: the time units in which a potential micro-cluster can fade by one point."""
        return math.ceil(math.log2(self.beta * self.mu / (self.beta * self.mu - 1)) / self.decay)


class DenStream(Recalibrating):
    """DenStream. Clusters of any shape and number, with noise left out."""

    settings_type = DenStreamSettings
    merging_macro = "dbscan"
    _potential: Pool
    _outliers: Pool

    def __init__(self, settings: DenStreamSettings) -> None:
        super().__init__(settings)
        self._scratch = np.zeros(settings.max_micro_clusters)
        self._clear(0.0, 0.0)

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        self._potential, self._outliers = (
            pool._replace(summaries=resized_summaries(pool.summaries, len(shape.n_values), len(self._scratch)))
            for pool in (self._potential, self._outliers)
        )

    def summaries(self) -> Summaries:
        """The potential micro-clusters, faded to now."""
        live = slice(self._potential.size[0])
        factors = np.exp(self._facts[RATE] * (self._facts[NOW] - self._potential.times[TOUCHED, live]))
        return selected(faded(selected(self._potential.summaries, live), factors), factors > 1e-100)

    def group(self, summaries: Summaries, previous_k: int) -> Grouping:
        settings, epsilon = self.settings, float(self._facts[EPSILON])
        if settings.adjacency != "valleys":
            return Grouping(self._linked_cores(summaries, epsilon), 2 * epsilon)
        built_up = min(1.0, -self._facts[RATE] * summaries.weights.sum())  # Of the weight of an old stream.
        bandwidth = self._facts[BANDWIDTH]
        if bandwidth > epsilon / math.sqrt(_MAX_FILLED_DIMENSIONS):
            # Few points leave chance gaps in a thin shape, so a young stream is smoothed more.
            bandwidth /= max(built_up, 0.1) ** _YOUTH_EXPONENT
        labels = group_by_valleys(summaries, summaries.means.T, bandwidth, settings.mu * built_up, settings.k)
        return Grouping(labels, REACH * epsilon)

    def describe(self, names: Names) -> dict[str, Any]:
        own = {"outlier_micro_clusters": int(self._outliers.size[0]), "epsilon": float(self._facts[EPSILON])}
        return super().describe(names) | own

    def state(self) -> Arrays:
        return super().state() | self._arrays()

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        for name, array in self._arrays().items():
            array[...] = arrays[name]

    def _arrays(self) -> Arrays:
        arrays = {"facts": self._facts}
        for kind, pool in (("potential", self._potential), ("outlier", self._outliers)):
            fields = pool.summaries._asdict() | {"times": pool.times, "size": pool.size}
            arrays |= {f"{kind}_{name}": array for name, array in fields.items()}
        return arrays

    def _clear(self, epsilon: float, bandwidth: float) -> None:
        settings, capacity = self.settings, len(self._scratch)
        self._potential, self._outliers = (
            Pool(new_summaries(len(self.shape.n_values), capacity), np.zeros((2, capacity)), np.zeros(1, np.int64))
            for _ in range(2)
        )
        rate, period = -math.log(2) * settings.decay / settings.speed, settings.pruning_period * settings.speed
        self._facts = np.array([0, period, epsilon, bandwidth, rate, period, settings.beta * settings.mu], float)

    def _begin(self, sample: Floats) -> None:
        radius, n_dimensions = typical_neighbourhood(sample)
        epsilon = max(self.settings.epsilon or _EPSILON_PER_RADIUS * radius, 1e-50)
        self._clear(epsilon, epsilon / math.sqrt(min(n_dimensions, _MAX_FILLED_DIMENSIONS)))
        uncovered = np.ones(len(sample), bool)
        seed_pool(self._potential, self._facts, sample, np.array(sample.T, order="C"), uncovered, np.empty(len(sample)))
        self._absorb(sample[uncovered])

    def _absorb(self, points: Floats) -> None:
        learn_points(self._potential, self._outliers, self._facts, points, self._scratch)

    def _has_outgrown(self, sample: Floats) -> bool:
        return not self.settings.epsilon and is_out_of_scale(self._facts[EPSILON] / _EPSILON_PER_RADIUS, sample)

    def _linked_cores(self, summaries: Summaries, epsilon: float) -> Ints:
        from scipy.sparse.csgraph import connected_components
        from scipy.spatial.distance import cdist

        cores = summaries.weights >= self.settings.mu
        if not cores.any():
            return np.full(len(cores), NOISE)
        distances = cdist(summaries.means.T, summaries.means.T[cores])
        adjacent = distances <= 2 * epsilon
        if self.settings.adjacency == "radii":
            radii = np.sqrt(summaries.squares.sum(axis=0) / summaries.weights)
            adjacent &= distances <= np.add.outer(radii, radii[cores])
        clusters = connected_components(adjacent[cores], directed=False)[1].astype(np.int64)
        return np.where(adjacent.any(axis=1), clusters[np.where(adjacent, distances, np.inf).argmin(axis=1)], NOISE)
