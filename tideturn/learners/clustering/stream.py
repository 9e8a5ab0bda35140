"""STREAM (Guha, O'Callaghan and others, 2000 to 2003): chunks are reduced to weighted centres, level by level."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Ints, Names, Shape, resized
from tideturn.learners.clustering.base import ClusterLearner, ClusterSettings, Grouping
from tideturn.learners.clustering.lsearch import lsearch
from tideturn.learners.clustering.summaries import (
    Summaries,
    joined,
    new_summaries,
    of_points,
    pooled,
    resized_summaries,
    restored,
    selected,
)

_USUAL_CENTRES = 20
_FINAL_TRIES = 5


class StreamSettings(ClusterSettings, frozen=True):
    chunk: Annotated[int, Meta(ge=10, le=20_000, description="Rows that are clustered at a time")] = 1000
    centres: Annotated[int, Meta(ge=0, le=1000, description="Kept of each chunk; 0 chooses from k")] = 0
    fan_in: Annotated[int, Meta(ge=2, le=100, description="Sets of centres that become one at the next level")] = 5
    distance: Annotated[
        Literal["squared", "plain"], Meta(description="What is summed; plain gives k-median, with rows as centres")
    ] = "squared"
    seed: Annotated[int, Meta(ge=0, description="Of the local search")] = 0


class StreamKMedian(ClusterLearner):
    """STREAM with LSEARCH. Never forgets; for a low squared error, or k-median, over a whole stream."""

    settings_type = StreamSettings

    def __init__(self, settings: StreamSettings) -> None:
        super().__init__(settings)
        self._plain = settings.distance == "plain"
        # Spare centres keep a small cluster that one chunk alone would merge away, but their mean is no median.
        usual = settings.k if self._plain and settings.k else max(settings.k, _USUAL_CENTRES)
        self._n_centres = settings.centres or usual
        self._chunk, self._n_rows = np.zeros((settings.chunk, 0)), 0
        self._stored, self._levels = new_summaries(0, 0), np.zeros(0, np.int64)

    def reshape(self, shape: Shape) -> None:
        self.shape = shape
        self._chunk = resized(self._chunk, len(self._chunk), len(shape.n_values))
        self._stored = resized_summaries(self._stored, len(shape.n_values), len(self._levels))

    def start(self, sample: Floats) -> None:
        self.learn(sample)

    def learn(self, points: Floats) -> None:
        size = len(self._chunk)
        while len(points):
            filled = self._n_rows % size
            taken = min(len(points), size - filled)
            self._chunk[filled : filled + taken], points = points[:taken], points[taken:]
            self._n_rows += taken
            if filled + taken == size:
                self._store_chunk()

    def summaries(self) -> Summaries:
        waiting = self._waiting()
        if not len(waiting):
            return selected(self._stored, slice(None))
        return joined(self._stored, self._reduced(of_points(waiting), 0))

    def group(self, summaries: Summaries, previous_k: int) -> Grouping:
        k = self.settings.k or len(np.unique(super().group(summaries, previous_k).labels))
        rng = np.random.default_rng(self.settings.seed)

        def cost(solution: tuple[Ints, Ints]) -> float:
            groups, centres = solution
            if not self._plain:
                return float(pooled(summaries, groups, len(centres)).squares.sum())
            gaps = summaries.means - summaries.means[:, centres[groups]]
            return float((np.linalg.norm(gaps, axis=0) * summaries.weights).sum())

        return Grouping(min((lsearch(summaries, k, self._plain, rng) for _ in range(_FINAL_TRIES)), key=cost)[0])

    def describe(self, names: Names) -> dict[str, Any]:
        return {"centres_by_level": np.bincount(self._levels).tolist(), "rows_waiting": len(self._waiting())}

    def state(self) -> Arrays:
        own = {"levels": self._levels, "waiting": self._waiting(), "n_rows": np.array([self._n_rows])}
        return self._stored._asdict() | own

    def restore(self, arrays: Arrays) -> None:
        self._stored = restored(arrays)
        self._levels, self._n_rows = arrays["levels"].copy(), int(arrays["n_rows"][0])
        self._waiting()[:] = arrays["waiting"]

    def _waiting(self) -> Floats:
        return self._chunk[: self._n_rows % len(self._chunk)]

    def _store_chunk(self) -> None:
        """The levels carry as the digits of the chunk count do, in base `fan_in`."""
        level, count = 0, self._n_rows // len(self._chunk)
        centres = self._reduced(of_points(self._chunk), level)
        while count % self.settings.fan_in == 0:
            full = self._levels == level
            level, count = level + 1, count // self.settings.fan_in
            centres = self._reduced(joined(selected(self._stored, full), centres), level)
            self._stored, self._levels = selected(self._stored, ~full), self._levels[~full]
        self._stored = joined(self._stored, centres)
        self._levels = np.append(self._levels, np.full(len(centres.weights), level))

    def _reduced(self, points: Summaries, level: int) -> Summaries:
        # Seeded by the place in the stream, so a query draws nothing that learning would have drawn.
        rng = np.random.default_rng([self.settings.seed, self._n_rows, level])
        groups, centres = lsearch(points, self._n_centres, self._plain, rng)
        result = pooled(points, groups, len(centres))
        if not self._plain:
            return result
        medians = np.ascontiguousarray(points.means[:, centres])
        return Summaries(result.weights, medians, result.squares + result.weights * (result.means - medians) ** 2)
