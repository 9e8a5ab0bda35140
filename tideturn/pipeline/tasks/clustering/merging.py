"""Clusters over all of a pipeline's partitions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tideturn.learners.clustering.macro import group_summaries
from tideturn.learners.clustering.summaries import of_points, pooled
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.records import RecordReader
from tideturn.pipeline.tasks.clustering.task import Clustering


def merged_clusters(pipelines: Sequence[Pipeline], horizon: int | str | None) -> list[dict[str, Any]]:
    """Each partition scales in its own way, so summaries meet as rows in the user's units, in the largest's space."""
    tasks = [pipeline.task.up_to_date() for pipeline in pipelines if isinstance(pipeline.task, Clustering)]
    records, weights = [], []
    for task in tasks:
        summaries, _ = task.summaries(horizon)
        records += [centre for centre, _ in task.centres(summaries.means)]
        weights += summaries.weights.tolist()
    if not records:
        return []
    largest = tasks[int(np.argmax([pipeline.rows for pipeline in pipelines]))]
    points = largest.space.embed(largest.schema.features_of(RecordReader(largest.spec).read(records)))
    summaries, settings = of_points(points)._replace(weights=np.array(weights)), largest.learner.settings
    method = largest.learner.merging_macro if settings.macro == "auto" else settings.macro
    groups = group_summaries(summaries, method, settings.k)
    clusters = pooled(summaries, groups, int(groups.max()) + 1)
    centres = largest.centres(clusters.means)
    return [
        {"weight": w, "center": centre} for w, (centre, _) in zip(clusters.weights.tolist(), centres, strict=True) if w
    ]
