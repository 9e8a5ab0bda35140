"""A processor's counts as samples. They are copied at a commit, and spelled out only when scraped."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tideturn.agents.monitoring.progress import short_name
from tideturn.agents.monitoring.status import Reading, Sample
from tideturn.learners.base import Floats, Ints
from tideturn.learners.clustering.base import NOISE
from tideturn.pipeline.tasks.classification import Classification
from tideturn.pipeline.tasks.clustering.task import Clustering
from tideturn.pipeline.tasks.regression import Regression
from tideturn.pipeline.tasks.supervised import Supervised
from tideturn.stages.joiner import COUNTS, Joiner
from tideturn.stages.model import Server

# Limits on the series that users' values can make, for each partition.
MAX_CLASSES, MAX_FEATURES, MAX_CLUSTERS = 32, 20, 12
_OTHERS = "(others)"
_OCTAVES = (-14, -12, -10, *range(-8, 7), 8, 10)
_THRESHOLDS = ["0", *(f"{1 / (1 + 2.0**-octave):.4g}" for octave in _OCTAVES)]
_PLACED_ROWS = 200


def no_samples() -> Iterator[Sample]:
    return iter(())


def read_joiner(joiner: Joiner) -> Reading:
    samples: list[Sample] = [
        ("waiting_rows", (), joiner.counts["waiting"]),
        ("waiting_age_seconds", (), joiner.waited_seconds),
        ("early_labels", (), joiner.early_labels),
        *(("join_outcomes", (outcome,), joiner.counts[outcome]) for outcome in COUNTS),
    ]
    return samples.__iter__


def read_model(server: Server) -> Reading:
    pipeline, task = server.pipeline, server.pipeline.task
    samples: list[Sample] = [("frozen", (), pipeline.frozen)]
    if server.fleet:
        samples.append(("groups", (), server.fleet.counts["groups"]))
    elif isinstance(task, Regression):
        samples.append(("squared_error", (), task.squared_error))
    if isinstance(task, Clustering):
        samples += _cluster_samples(task)
    if not isinstance(task, Supervised):
        return samples.__iter__
    # Both lists are only ever appended to.
    features, classes, evidence = pipeline.schema.features, pipeline.schema.classes, task.monitor.evidence()
    scores = (task.scores.by_class(), task.scores.by_odds(_OCTAVES)) if isinstance(task, Classification) else None

    def spell_out() -> Iterator[Sample]:
        yield from samples
        yield from _drift_samples(features, evidence)
        if scores:
            yield from _class_samples(classes, *scores)

    return spell_out


def _cluster_samples(task: Clustering) -> Iterator[Sample]:
    shares, placed = sorted(task.shares().values(), reverse=True), task.placed(_PLACED_ROWS)[1]
    yield "clusters", (), len(shares)
    yield from (("cluster_weight_ratio", (str(rank),), share) for rank, share in enumerate(shares[:MAX_CLUSTERS], 1))
    if shares:
        yield "sampled_rows", (), len(placed)
        yield "sampled_noise_rows", (), int((placed.ids == NOISE).sum())
        yield "sampled_outlier_rows", (), int((placed.outlier_scores > 0.5).sum())
        yield "sampled_distance", (), float(placed.distances.sum())


def _drift_samples(features: list[str], evidence: Floats) -> Iterator[Sample]:
    for feature in np.argsort(-evidence, kind="stable")[:MAX_FEATURES]:
        yield "feature_drift_ratio", (short_name(features[feature]),), evidence[feature]


def _class_samples(classes: list[Any], by_class: Ints, by_odds: Ints) -> Iterator[Sample]:
    """The first classes seen keep their names, so that no counter ever falls."""
    totals: Any = Counter()
    names = [short_name(label) if c < MAX_CLASSES else _OTHERS for c, label in enumerate(classes[: len(by_class)])]
    for name, counts in zip(names, by_class.tolist(), strict=True):
        for metric, count in zip(("class_rows", "class_predictions", "class_correct_rows"), counts, strict=True):
            totals[metric, (name,)] += count
    for name, bands in zip(names, by_odds, strict=False):
        above = bands[::-1].cumsum(axis=0)[::-1].tolist()
        for threshold, (wrong, right), in_band in zip(_THRESHOLDS, above, bands[:, 1].tolist(), strict=True):
            totals["threshold_flagged_rows", (name, threshold)] += wrong + right
            totals["threshold_correct_rows", (name, threshold)] += right
            totals["threshold_band_rows", (name, threshold)] += in_band
    return ((metric, labels, count) for (metric, labels), count in totals.items())
