"""A sum of one broken line per numeric feature: the cheapest way to bend a linear fit."""

from typing import Any

import numpy as np

from tideturn.learners.base import Arrays, Floats, Ints, Names, RegressionLearner, Settings, Shape, resized
from tideturn.learners.compiling import entry_kernel
from tideturn.learners.scaling import is_wild, new_scales, observe, resized_scales, standardised

_KNOTS, _KNOTS_PER_DEVIATION = 9, 1.6
_HEIGHT, _VISITS = range(2)
# Every line takes a step at each row, so the more lines there are, the smaller their steps must be.
_FIRST_VISITS_PER_LINE, _MOST_VISITS_PER_LINE = 1.0, 10.0


@entry_kernel
def _run(
    numeric: Ints,
    lines: Floats,
    scales: Floats,
    target_scales: Floats,
    positions: Floats,
    rows: Floats,
    targets: Floats,
    predictions: Floats,
) -> None:
    for i in range(len(rows)):
        total = 0.0
        for f in numeric:
            position = standardised(scales, f, rows[i, f]) * _KNOTS_PER_DEVIATION + _KNOTS // 2
            positions[f] = min(max(position, 0.0), _KNOTS - 1.000001)
            knot = int(positions[f])
            left, right = lines[f, _HEIGHT, knot], lines[f, _HEIGHT, knot + 1]
            total += left + (positions[f] - knot) * (right - left)
        predictions[i, 0] = total
        if targets[i] != targets[i]:
            continue
        if observe(target_scales, 0, targets[i]) or is_wild(target_scales, 0, total):
            # Heights in a unit that is gone would take thousands of rows to wear down.
            lines.fill(0.0)
            total = 0.0
        error, n_lines = targets[i] - total, len(numeric) + 2
        for f in numeric:
            for knot in (int(positions[f]), int(positions[f]) + 1):
                part = 1.0 - abs(positions[f] - knot)
                visits = min(lines[f, _VISITS, knot] + part, _MOST_VISITS_PER_LINE * n_lines)
                lines[f, _HEIGHT, knot] += part * error / (visits + _FIRST_VISITS_PER_LINE * n_lines)
                lines[f, _VISITS, knot] = visits
            observe(scales, f, rows[i, f])


class Curves(RegressionLearner):
    """For targets around 0 with no wild ones among them, such as another model's screened errors."""

    settings_type = Settings

    def __init__(self) -> None:
        super().__init__(Settings())
        self.lines, self.scales, self.target_scales = np.zeros((0, 2, _KNOTS)), new_scales(), new_scales(1)
        self.reshape(self.shape)

    def reshape(self, shape: Shape) -> None:
        self.shape, n_features = shape, len(shape.n_values)
        self.lines, self.scales = resized(self.lines, n_features), resized_scales(self.scales, n_features)
        self._numeric, self._positions = np.flatnonzero(np.equal(shape.n_values, 0)), np.zeros(n_features)

    def run(self, rows: Floats, targets: Floats, predictions: Floats) -> None:
        _run(self._numeric, self.lines, self.scales, self.target_scales, self._positions, rows, targets, predictions)

    def describe(self, names: Names) -> dict[str, Any]:
        return {names.features[f]: self.lines[f, _HEIGHT].tolist() for f in self._numeric.tolist()}

    def state(self) -> Arrays:
        return {"lines": self.lines, "scales": self.scales, "target_scales": self.target_scales}

    def restore(self, arrays: Arrays) -> None:
        for name, array in self.state().items():
            array[...] = arrays[name]
