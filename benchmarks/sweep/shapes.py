"""The shapes of data. Each has a noisy linear concept, which changes once, halfway."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

_CATEGORIES = np.array([f"v{number}" for number in range(20)], object)


@dataclass(unsafe_hash=True)
class Shape:
    n_rows: int
    n_features: int = 10
    n_classes: int = 2
    categorical: bool = False
    missing: float = 0.0

    @cached_property
    def data(self):
        """The features, and the target of each task."""
        rng, size = np.random.default_rng(20270102), (self.n_rows, self.n_features)
        codes = rng.integers(len(_CATEGORIES), size=size) if self.categorical else None
        values = rng.normal(size=len(_CATEGORIES))[codes] if self.categorical else rng.normal(size=size).round(4)
        halves = np.array_split(values, 2)
        scores = np.vstack([half @ rng.normal(size=(self.n_features, self.n_classes)) for half in halves])
        scores += rng.normal(size=scores.shape) * 0.2 * scores.std()
        frame = pd.DataFrame(_CATEGORIES[codes] if self.categorical else values).add_prefix("x")
        frame = frame.mask(rng.random(size) < self.missing) if self.missing else frame
        labels = scores.argmax(axis=1)
        return frame, {"classification": labels, "regression": scores[:, 0].round(4), "clustering": labels}

    def part(self, task, n_rows=None):
        frame, targets = self.data
        return frame[:n_rows], targets[task][:n_rows]

    def pairs(self, task, n_rows):
        frame, targets = self.part(task, n_rows)
        rows = [{name: value for name, value in row.items() if value == value} for row in frame.to_dict("records")]
        return list(zip(rows, targets.tolist(), strict=True))


SHAPES = {
    "1,000 rows": Shape(1000),
    "5M rows": Shape(5_000_000),
    "3 features": Shape(200_000, n_features=3),
    "500 features": Shape(10_000, n_features=500),
    "100 classes": Shape(30_000, n_classes=100),
    "Categorical": Shape(100_000, categorical=True),
    "Half missing": Shape(100_000, missing=0.5),
}
