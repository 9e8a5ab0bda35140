"""Row weights, for any learner.

A learner that cannot weigh a row is given its label with a chance in proportion to the weight, which has the same
expected effect. Repeating heavy rows instead would look like a run of labels, and reward whatever echoes the last one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tideturn.errors import BadRecordError, quoted
from tideturn.learners.base import UNLABELLED, Arrays, Floats, Ints
from tideturn.learners.compiling import entry_kernel
from tideturn.learners.hashing import mixed
from tideturn.pipeline.features.encoding import MAX_MAGNITUDE
from tideturn.pipeline.features.rows import Rows
from tideturn.pipeline.input.cells import FALSE_BITS, TAG_SHIFT, TEXT_TAG, TRUE_BITS, CellMakers
from tideturn.pipeline.input.labels import missing_numbers
from tideturn.pipeline.spec import Spec

WEIGHER_STATE = "weights"

_COUNT, _MEAN, _TOP = range(3)
_MEMORY = 10_000.0  # In labels.
_HEAVIEST = 100.0  # Times the mean, so that one wild weight cannot silence all other rows.


def read_weights(values: Sequence[Any], spec: Spec, makers: CellMakers, faults: dict[int, BadRecordError]) -> Floats:
    """A missing weight is 1."""
    weights = np.array(list(map(makers.label_cell, values)), np.float64)
    for marker in missing_numbers(spec):
        weights[weights == marker] = np.nan
    bits = weights.view(np.int64)
    weights[bits == TRUE_BITS], weights[bits == FALSE_BITS] = 1, 0
    for row in np.flatnonzero((bits >> TAG_SHIFT == TEXT_TAG) | (weights < 0) | (weights > MAX_MAGNITUDE)).tolist():
        faults.setdefault(row, BadRecordError("bad_weight", f"the weight {quoted(values[row])} is no number from 0 up"))
    return np.nan_to_num(weights, nan=1.0)


@entry_kernel
def _weigh(seen: Floats, thinning: bool, weights: Floats, labels: Ints, targets: Floats) -> None:
    for i in range(len(labels)):
        has_none = weights[i] != weights[i]
        if has_none:
            weights[i] = 1
        # Rows from before the first weight are not counted, whether or not they share a batch with it.
        if labels[i] == UNLABELLED or (has_none and not seen[_COUNT]):
            continue
        is_kept = weights[i] > 0
        if is_kept:
            weight = min(weights[i], _HEAVIEST * seen[_MEAN]) if seen[_COUNT] else weights[i]
            seen[_COUNT] += 1
            seen[_MEAN] += (weight - seen[_MEAN]) / min(seen[_COUNT], _MEMORY)
            seen[_TOP] = min(max(weight, seen[_TOP] * (1 - 1 / _MEMORY)), _HEAVIEST * seen[_MEAN])
            draw = (mixed(0, int(seen[_COUNT])) >> 11 & (1 << 53) - 1) / (1 << 53)
            is_kept, weights[i] = not thinning or draw * seen[_TOP] < weight, weight / seen[_MEAN]
        if not is_kept:
            labels[i], targets[i] = UNLABELLED, np.nan


class Weigher:
    """Only the ratios of weights count. Once any row has had one, a row with none weighs 1."""

    def __init__(self) -> None:
        self._seen, self.is_in_use = np.zeros(_TOP + 1), False

    def apply(self, rows: Rows, thinning: bool) -> Rows:
        """With no label on a row that is not to be learned and, unless `thinning`, with weights whose mean is 1."""
        weights = np.full(len(rows.labels), np.nan) if rows.weights is None else rows.weights.copy()
        labels, targets = rows.labels.copy(), rows.targets.copy()
        _weigh(self._seen, thinning, weights, labels, targets)
        self.is_in_use = bool(self._seen[_COUNT])
        return rows._replace(labels=labels, targets=targets, weights=None if thinning else weights)

    def state(self) -> Arrays:
        return {WEIGHER_STATE: self._seen} if self.is_in_use else {}

    def restore(self, arrays: Arrays) -> None:
        self._seen, self.is_in_use = arrays.get(WEIGHER_STATE, self._seen), WEIGHER_STATE in arrays
