"""CluStream (Aggarwal, Han, Wang and Yu, 2003). docs/learners/clustream.md lists our departures."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from tideturn.learners.base import Arrays, Floats, Names, Shape
from tideturn.learners.clustering.base import ClusterLearner, ClusterSettings
from tideturn.learners.clustering.micro_clusters import (
    GAP,
    N_USED,
    NOW,
    WIDEST,
    Limits,
    Slots,
    learn_points,
    measure_gaps,
    new_slots,
    relevance_stamp,
)
from tideturn.learners.clustering.pyramid import Pyramid
from tideturn.learners.clustering.summaries import (
    Summaries,
    new_summaries,
    resized_summaries,
    restored,
)

_SLOTS_PER_CLUSTER = 2  # At least, whatever `micro_clusters` says.


class CluStreamSettings(ClusterSettings, frozen=True):
    micro_clusters: Annotated[int, Meta(ge=2, le=10_000, description="Summaries kept; at least twice k")] = 100
    horizon: Annotated[int, Meta(ge=0, description="Rows that the live clusters cover; 0 is all")] = 2000
    radius_factor: Annotated[float, Meta(gt=0, le=100, description="A micro-cluster's boundary, in radii")] = 2.0
    recent_points: Annotated[int, Meta(ge=1, le=10**9, description="Points that a relevance stamp dates")] = 10
    max_age: Annotated[
        int, Meta(ge=0, le=10**15, description="Rows after which an idle micro-cluster may be deleted; 0 is never")
    ] = 5000
    frame_rows: Annotated[int, Meta(ge=1, description="Rows between snapshots")] = 200
    alpha: Annotated[int, Meta(ge=2, le=16, description="Ratio between the spacings of the snapshots' orders")] = 2
    level: Annotated[int, Meta(ge=1, le=10, description="Each order keeps alpha ** level + 1 snapshots")] = 3
    max_megabytes: Annotated[float, Meta(gt=0, le=1e12, description="Cap on the snapshots' memory")] = 16.0


class CluStream(ClusterLearner):
    """Micro-clusters with snapshots. Round clusters, as of now or over any past horizon."""

    settings_type = CluStreamSettings

    def __init__(self, settings: CluStreamSettings) -> None:
        super().__init__(settings)
        capacity = max(settings.micro_clusters, _SLOTS_PER_CLUSTER * settings.k)
        self._clusters, self._times = new_summaries(0, capacity), new_summaries(1, capacity)
        self._slots, self._scratch = new_slots(capacity), np.zeros(capacity)
        self._pyramid = Pyramid(settings.alpha, settings.level, settings.max_megabytes * 1e6, capacity)
        self._limits = Limits(*map(float, (settings.radius_factor, settings.recent_points, settings.max_age or np.inf)))
        self._n_rows = 0

    def reshape(self, shape: Shape) -> None:
        self.shape = shape
        self._clusters = resized_summaries(self._clusters, len(shape.n_values), len(self._scratch))

    def start(self, sample: Floats) -> None:
        self.learn(sample)

    def learn(self, points: Floats) -> None:
        period = self.settings.frame_rows
        while len(points):
            room = period - self._n_rows % period
            part, points = points[:room], points[room:]
            learn_points(
                self._clusters, self._times, self._slots, self._pyramid.heirs, self._limits, part, self._scratch
            )
            self._n_rows += len(part)
            if len(part) == room:
                self._pyramid.add(self._n_rows // period, self._slots.ids, self._clusters)
                self._cap_boundaries()

    def summaries(self) -> Summaries:
        return self.recent_summaries(self.settings.horizon or self._n_rows)[0]

    def recent_summaries(self, horizon: int) -> tuple[Summaries, int]:
        period = self.settings.frame_rows
        summaries, tick = self._pyramid.since((self._n_rows - horizon) // period, self._clusters)
        return summaries, self._n_rows - tick * period

    def describe(self, names: Names) -> dict[str, Any]:
        id_lists, weights = self._pyramid.id_lists(self._slots.ids), self._clusters.weights
        radii = np.sqrt(self._clusters.squares.sum(axis=0) / np.maximum(weights, 1))
        return super().describe(names) | {
            "snapshot_rows": [frame.tick * self.settings.frame_rows for frame in self._pyramid.frames],
            "micro_clusters": [
                {
                    "ids": id_lists[slot],
                    "weight": float(weights[slot]),
                    "radius": float(radii[slot]),
                    "relevance_stamp": relevance_stamp(self._times, slot, self._limits.recent_points),
                }
                for slot in range(self._slots.counters[N_USED])
            ],
        }

    def state(self) -> Arrays:
        times = {f"time_{name}": array for name, array in self._times._asdict().items()}
        return self._clusters._asdict() | times | self._slots._asdict() | self._pyramid.state()

    def restore(self, arrays: Arrays) -> None:
        self._clusters = restored(arrays)
        self._times = restored(arrays, "time_")
        self._slots = Slots(*(arrays[name].copy() for name in Slots._fields))
        self._pyramid.restore(arrays)
        self._n_rows = int(self._slots.gauges[NOW])

    def _cap_boundaries(self) -> None:
        """Uncapped, the first micro-cluster in a far region takes in all of that region's clusters for good."""
        if self._slots.counters[N_USED] == len(self._scratch):
            measure_gaps(self._clusters.means, self._slots.notes[GAP], self._scratch)
            typical = np.sort(self._slots.notes[GAP])[len(self._scratch) // 2]
            self._slots.gauges[WIDEST] = self._limits.radius_factor**2 * typical
