"""A classifier's counts by class and by threshold, as metrics."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from tideturn.learners.base import Ints
from tideturn.pipeline.tasks.base import Sample, short_name

MAX_CLASSES_SHOWN = 32
OCTAVES = (-14, -12, -10, *range(-8, 7), 8, 10)  # Of the odds, at which the thresholds lie.

_OTHERS = "(others)"
_THRESHOLDS = ["0", *(f"{1 / (1 + 2.0**-octave):.4g}" for octave in OCTAVES)]


def class_samples(classes: list[Any], by_class: Ints, by_odds: Ints) -> Iterator[Sample]:
    """The first classes seen keep their names, so that no counter ever falls."""
    totals: Any = Counter()
    names = [
        short_name(label) if c < MAX_CLASSES_SHOWN else _OTHERS for c, label in enumerate(classes[: len(by_class)])
    ]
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
