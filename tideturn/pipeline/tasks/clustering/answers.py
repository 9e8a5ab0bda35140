"""What a clusterer says about rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from tideturn.learners.base import Floats, Ints
from tideturn.learners.clustering.base import NOISE
from tideturn.pipeline.tasks.base import Answers
from tideturn.pipeline.tasks.clustering.view import Places


class ClusterPrediction(msgspec.Struct, gc=False, omit_defaults=True):
    id: Any
    partition: int
    offset: int
    prediction: int | None
    distance: float  # NaN, which is written as null, until there are clusters.
    outlier_score: float
    group: str | None = None


@dataclass(slots=True)
class ClusterAnswers(Answers):
    ids: Ints
    distances: Floats
    outlier_scores: Floats

    def __len__(self) -> int:
        return len(self.ids)

    def part(self, rows: slice) -> Places:
        return self.ids[rows], self.distances[rows], self.outlier_scores[rows]

    def messages(self, ids: Iterable[Any], partition: int, offsets: Iterable[int], groups: Any) -> Iterable[Any]:
        clusters = np.where(self.ids == NOISE, None, self.ids).tolist()  # type: ignore[call-overload]
        figures = self.distances.tolist(), self.outlier_scores.tolist()
        return map(ClusterPrediction, ids, repeat(partition), offsets, clusters, *figures, *[groups] * bool(groups))

    def columns(self) -> dict[str, Any]:
        clusters = np.ma.masked_equal(self.ids, NOISE)
        return {"prediction": clusters, "distance": self.distances, "outlier_score": self.outlier_scores}
