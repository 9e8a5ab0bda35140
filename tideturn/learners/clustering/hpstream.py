"""HPStream (Aggarwal, Han, Wang and Yu, 2004): fading clusters, each in its own set of dimensions."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Names, Shape, resized
from tideturn.learners.clustering.base import NOISE, ClusterLearner, ClusterSettings, Grouping
from tideturn.learners.clustering.projected import (
    AVERAGE_DIMENSIONS,
    DECAY,
    NOW,
    YOUNG_LIMIT,
    Clusters,
    Scratch,
    learn_points,
    new_clusters,
)
from tideturn.learners.clustering.subspaces import (
    MAX_CHOSEN_K,
    chosen_dimensions,
    first_clusters,
    gains_of,
    natural_dimensions,
    squared_radii,
)
from tideturn.learners.clustering.summaries import (
    Summaries,
    faded,
    joined,
    new_summaries,
    pooled,
    resized_summaries,
    restored,
    selected,
)

_REVIEW_PERIOD = 500
_ADMITTED_SHARE, _DROPPED_SHARE = 0.02, 0.002  # Of all the weight.
_FRINGE = 1.5  # A candidate within this many limits of a cluster is only its edge.


class HPStreamSettings(ClusterSettings, frozen=True):
    dimensions: Annotated[float, Meta(ge=0, le=1e9, description="Per cluster on average, the paper's l; 0 chooses")] = (
        0.0
    )
    half_life: Annotated[float, Meta(ge=1, description="Rows after which a row counts half")] = 1000.0
    spread: Annotated[float, Meta(gt=0, description="A cluster takes rows within this many radii")] = 2.0
    evict: Annotated[Literal["stalest", "lightest"], Meta(description="The cluster that makes room")] = "stalest"
    candidates: Annotated[
        int, Meta(ge=0, le=1000, description="New clusters on trial; with 0, each one displaces a cluster at once")
    ] = 10


class HPStream(ClusterLearner):
    """HPStream. For many features, where each cluster is tight in only some; it reports which."""

    settings_type = HPStreamSettings

    def __init__(self, settings: HPStreamSettings) -> None:
        super().__init__(settings)
        self._capacity = settings.k or MAX_CHOSEN_K
        self.clusters = new_clusters(new_summaries(0, 0), np.zeros(0), self._capacity)
        self.candidates = new_clusters(new_summaries(0, 0), np.zeros(0), settings.candidates)
        decay = math.log(2) / settings.half_life
        self._figures = np.array([0, decay, settings.spread, 0, 0, settings.evict == "lightest"], float)
        self._gains = np.zeros(0)
        self.reshape(self.shape)

    def reshape(self, shape: Shape) -> None:
        self.shape, width = shape, len(shape.n_values)
        self.clusters, self.candidates = (
            tier._replace(summaries=resized_summaries(tier.summaries, width, len(tier.updated)))
            for tier in (self.clusters, self.candidates)
        )
        self._gains, most = resized(self._gains, width), max(self._capacity, self.settings.candidates)
        self._scratch = Scratch(np.zeros(most * width), np.zeros(most * width), np.zeros(most))

    def start(self, sample: Floats) -> None:
        self._figures[NOW] = len(sample)
        clusters = first_clusters(sample, self.settings.k, self.settings.dimensions)
        self._settle(clusters, np.full(len(clusters.weights), self._figures[NOW]))

    def learn(self, points: Floats) -> None:
        while len(points):
            due = _REVIEW_PERIOD - int(self._figures[NOW]) % _REVIEW_PERIOD
            learn_points(self.clusters, self.candidates, points[:due], self._gains, self._figures, self._scratch)
            if len(points) < due:
                return
            self._review()
            points = points[due:]

    def summaries(self) -> Summaries:
        return self._faded(self.clusters)[0]

    def group(self, summaries: Summaries, previous_k: int) -> Grouping:
        chosen, labels = self._chosen(summaries), np.arange(len(summaries.weights))
        if not chosen.any():  # Nothing has varied yet.
            return Grouping(labels)
        return Grouping(np.where(chosen.any(axis=1), labels, NOISE), dimensions=chosen.T)

    def describe(self, names: Names) -> dict[str, Any]:
        own = {"candidates": int(self.candidates.n_used[0]), "dimensions": float(self._figures[AVERAGE_DIMENSIONS])}
        return super().describe(names) | own

    def state(self) -> Arrays:
        arrays = {"figures": self._figures, "gains": self._gains}
        for prefix, tier in (("cluster", self.clusters), ("candidate", self.candidates)):
            parts = tier.summaries._asdict() | {"updated": tier.updated}
            arrays |= {f"{prefix}_{name}": array[..., : tier.n_used[0]].copy() for name, array in parts.items()}
        return arrays

    def restore(self, arrays: Arrays) -> None:
        def tier(prefix: str, capacity: int) -> Clusters:
            return new_clusters(restored(arrays, f"{prefix}_"), arrays[f"{prefix}_updated"], capacity)

        self.clusters, self.candidates = tier("cluster", self._capacity), tier("candidate", self.settings.candidates)
        self._figures, self._gains = arrays["figures"].copy(), arrays["gains"].copy()

    def _review(self) -> None:
        """Admit the candidates that have proved themselves, and drop the clusters that have faded away."""
        now = self._figures[NOW]
        clusters, updated = self._faded(self.clusters)
        candidates, tried = self._faded(self.candidates)
        total = clusters.weights.sum() + candidates.weights.sum()
        ripe = candidates.weights >= _ADMITTED_SHARE * total
        if ripe.any():
            waiting = selected(self.candidates.summaries, np.flatnonzero(~ripe))
            self.candidates = new_clusters(waiting, tried[~ripe], self.settings.candidates)
            clusters, updated = self._admitted(clusters, updated, selected(candidates, ripe), tried[ripe])
        kept = np.flatnonzero(clusters.weights >= min(_DROPPED_SHARE * total, clusters.weights.max()))
        if len(kept) > self._capacity:
            # All that are in use were updated a moment ago, so among those, weight decides.
            idle = np.where(now - updated > _REVIEW_PERIOD / 2, now - updated, 0) * (self.settings.evict == "stalest")
            kept = np.sort(kept[np.lexsort((-clusters.weights[kept], idle[kept]))[: self._capacity]])
        self._settle(selected(clusters, kept), updated[kept])

    def _admitted(
        self, clusters: Summaries, updated: Floats, new: Summaries, tried: Floats
    ) -> tuple[Summaries, Floats]:
        chosen, n_old = self._chosen(clusters), len(updated)
        gaps = (new.means.T[:, None] - clusters.means.T) * self._gains
        apart = np.where(chosen, gaps**2 + squared_radii(new, self._gains)[:, None], 0).sum(axis=2)
        apart = np.where(chosen.any(axis=1), np.sqrt(apart / np.maximum(chosen.sum(axis=1), 1)), np.inf)
        nearest = apart.argmin(axis=1)
        fringe = apart.min(axis=1) <= _FRINGE * self._limits(clusters, chosen)[nearest]
        groups = np.concatenate([np.arange(n_old), np.where(fringe, nearest, n_old - 1 + np.cumsum(~fringe))])
        latest = np.zeros(groups.max() + 1)
        np.maximum.at(latest, groups, np.concatenate([updated, tried]))
        return pooled(joined(clusters, new), groups, len(latest)), latest

    def _settle(self, clusters: Summaries, updated: Floats) -> None:
        """Take clusters as of now, and from them the scales, the number of dimensions and a young cluster's limit."""
        figures = self._figures
        self._gains = gains_of(clusters)
        figures[AVERAGE_DIMENSIONS] = self.settings.dimensions or natural_dimensions(clusters, self._gains)
        chosen = self._chosen(clusters)
        if chosen.any() and not (kept := chosen.any(axis=1)).all():
            clusters, updated, chosen = selected(clusters, kept), updated[kept], chosen[kept]
            figures[AVERAGE_DIMENSIONS] = self.settings.dimensions or chosen.sum() / len(chosen)
        figures[YOUNG_LIMIT] = np.sort(self._limits(clusters, chosen))[len(chosen) // 2]
        regrowth = 1 / self._factors(updated)
        stored = Summaries(clusters.weights * regrowth, clusters.means, clusters.squares * regrowth)
        self.clusters = new_clusters(stored, updated, self._capacity)

    def _chosen(self, clusters: Summaries) -> Any:
        return chosen_dimensions(clusters, self._gains, self._figures[AVERAGE_DIMENSIONS])

    def _limits(self, clusters: Summaries, chosen: Any) -> Floats:
        squared = np.where(chosen, squared_radii(clusters, self._gains), 0).sum(axis=1)
        return np.asarray(self.settings.spread * np.sqrt(squared / np.maximum(chosen.sum(axis=1), 1)))

    def _faded(self, tier: Clusters) -> tuple[Summaries, Floats]:
        """Copies of those in use, as of now, and the times of their last updates."""
        updated = tier.updated[: tier.n_used[0]].copy()
        return faded(selected(tier.summaries, slice(len(updated))), self._factors(updated)), updated

    def _factors(self, updated: Floats) -> Floats:
        """The fading since then, held above 0 so that it can be undone."""
        return np.asarray(np.exp(np.maximum((updated - self._figures[NOW]) * self._figures[DECAY], -100)))
