"""Format 1 of the running scales, wherever they are embedded, and of the transforms, which had none."""

import numpy as np

from tideturn.learners.base import Floats
from tideturn.learners.scaling import CLIP, COUNT, INVERSE, LIMIT, MEAN, VARIANCE, new_scales, set_spread
from tideturn.pipeline.state import State

_N_STATISTICS = 8
_LOW, _HIGH = 4, 5


def migrate(state: State) -> None:
    learner = state.arrays["learner"]
    is_built_in = ":" not in _learner_name(state)
    for name, array in learner.items():
        is_scales = name.rpartition(".")[2] in ("scales", "target_scales") or name.startswith("screen.")
        if is_built_in and is_scales and array.ndim == 2 and len(array) == _N_STATISTICS:
            learner[name] = _extended(array)
    fields = state.arrays["transforms"]["scalings"]
    old = np.zeros((_N_STATISTICS, len(fields)))
    old[MEAN], old[VARIANCE], old[COUNT] = fields["mean"], fields["squares"] / np.maximum(fields["n"], 1), fields["n"]
    old[_LOW], old[_HIGH] = fields["low"], fields["high"]
    state.arrays["transforms"]["scales"] = _extended(old)


def _learner_name(state: State) -> str:
    spec = state.metadata["spec"]
    return str(spec["learner"] if isinstance(spec, dict) else spec.learner)


def _extended(old: Floats) -> Floats:
    scales = new_scales(old.shape[1])
    scales[:_N_STATISTICS] = old
    for column, (mean, variance, inverse, low, high) in enumerate(old[[MEAN, VARIANCE, INVERSE, _LOW, _HIGH]].T):
        if variance > 0 or inverse > 0:
            # The extremes include any wild values, so they are believed only so far.
            squared = variance or inverse**-2
            set_spread(scales, column, squared, min(max(high - mean, mean - low), 2 * CLIP * squared**0.5))
            scales[VARIANCE, column] = variance
        else:
            scales[LIMIT, column] = abs(mean) or 1.0  # It holds only until the column's next value.
    return scales
