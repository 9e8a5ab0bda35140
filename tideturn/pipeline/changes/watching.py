"""The one pass over scored rows that feeds the memory, the input statistics and the error detectors."""

import numpy as np

from tideturn.learners.base import UNLABELLED, Floats, Ints, Records
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
from tideturn.learners.detector import observe
from tideturn.pipeline.changes.inputs import ROWS_PER_BLOCK, SAMPLES_PER_BLOCK, STRIDE, add_pairs, add_sample, end_block
from tideturn.pipeline.changes.memory import LATEST, RING, SAMPLED, keep

# Detectors: one for all rows; one per slice, by predicted class and confidence; one per class, fed while it is rare.
OVERALL, SLICES, CLASSES = 0, 1, 5
NO_ALARM = -1
LOSS, COUNT = range(2)  # The columns of the history,
HISTORY_STEP, HISTORY_LENGTH = 16, 1024  # which is a ring with an entry for so many rows.

_SAMPLE_EVERY = 16
_RARE = 0.2  # Of an equal share.
_PAIR_DISCOUNT = 2.0  # Pairs have fewer statistics, and their alarms need confirming.
_SCALE_ROWS = 256
_SCALE_FALL = 0.65

WATCH = np.dtype(
    [
        ("rows", "i8"),
        ("labelled", "i8"),
        ("rings", RING, (2,)),
        ("regression", "i8"),
        ("input_threshold", "f8"),
        ("confidence", "f8", (2,)),  # Running means, by the parity of the predicted class.
        ("scale", "f8"),  # Of residuals; 0 while it is being measured.
        ("scale_total", "f8"),
        ("scale_rows", "i8"),
        ("alarm", "i8"),  # This and the next two say why the kernel stopped.
        ("inputs_due", "i8"),
        ("rescaled", "i8"),
        ("baseline_began", "i8"),
        ("concept_unfolding_until", "i8"),
        ("inputs_unfolding_until", "i8"),
    ]
)


@inline_kernel
def _large_error(watch: Records, size: float, target: float) -> float:
    """From 0 for a usual residual to 1 for a large one; NaN while there is no scale.

    The scale stands still between restarts: one that followed a falling error would make it seem to rise.
    """
    scale = watch["scale"]
    watch["scale_total"] += max(size, 1e-9 * abs(target), 1e-150)
    watch["scale_rows"] += 1
    if watch["scale_rows"] == _SCALE_ROWS:
        mean = watch["scale_total"] / _SCALE_ROWS
        watch["scale_total"], watch["scale_rows"] = 0.0, 0
        if scale == 0 or mean < _SCALE_FALL * scale:
            watch["scale"], watch["rescaled"] = mean, 1
    return float(min(1.0, max(0.0, size / scale - 1.25))) if scale > 0 else np.nan


@kernel
def _end_blocks(watch: Records, fields: Records, pairs: Records, kept: Floats, scratch: Floats) -> bool:
    attention = end_block(fields, float(watch["input_threshold"]), float(SAMPLES_PER_BLOCK))
    ring = watch["rings"][LATEST]
    first = ring["next"] - ROWS_PER_BLOCK
    add_pairs(pairs, fields, kept, ring["stop"] + min(first, 0), ring["stop"], scratch)
    add_pairs(pairs, fields, kept, max(first, 0), ring["next"], scratch)
    return end_block(pairs, float(watch["input_threshold"]) - _PAIR_DISCOUNT, float(ROWS_PER_BLOCK)) or attention


@entry_kernel
def watch_rows(
    watches: Records,
    detectors: Records,
    class_rows: Ints,
    fields: Records,
    pairs: Records,
    kept: Floats,
    history: Floats,
    scratch: Floats,
    features: Floats,
    labels: Ints,
    targets: Floats,
    outputs: Floats,
    predictions: Ints,
    first: int,
    stop: int,
) -> int:
    """The first row after which something needs attention, or -1."""
    watch, n_classes = watches[0], len(class_rows)
    for i in range(first, stop):
        seen, label = watch["rows"], labels[i]
        entry = np.uint64(seen // HISTORY_STEP % HISTORY_LENGTH)
        if seen % HISTORY_STEP == 0:
            history[entry, LOSS] = history[entry, COUNT] = 0.0
        truth, miss, rare, alarm = np.nan, np.nan, False, NO_ALARM
        if label != UNLABELLED and watch["regression"]:
            truth, miss = targets[i], targets[i] - outputs[i, 0]
            if miss == miss and observe(detectors[OVERALL], _large_error(watch, abs(miss), truth)):
                alarm = OVERALL
        elif label != UNLABELLED and predictions[i] >= 0:
            predicted = predictions[i]
            truth, miss = float(label), 0.0 if predicted == label else 1.0
            class_rows[label] += 1
            rare = class_rows[label] * n_classes < _RARE * watch["labelled"]
            side, confidence = predicted & 1, outputs[i, predicted]
            surplus = confidence - watch["confidence"][side]
            watch["confidence"][side] += surplus * (1 / 256)
            part = SLICES + 2 * side + (surplus > 0)
            if observe(detectors[part], miss):
                alarm = part
            if rare and observe(detectors[CLASSES + label], miss):
                alarm = CLASSES + label
            if observe(detectors[OVERALL], miss):
                alarm = OVERALL
        if miss == miss:
            watch["labelled"] += 1
            history[entry, LOSS] += abs(miss)
            history[entry, COUNT] += 1
        watch["rows"] = seen + 1
        keep(kept, watch["rings"][LATEST], seen + 1, truth, miss, features, i)
        if miss == miss and (rare or watch["labelled"] % _SAMPLE_EVERY == 0):
            keep(kept, watch["rings"][SAMPLED], seen + 1, truth, miss, features, i)
        # One row of each stride, at a place that moves about so as not to keep step with a cycle.
        if seen % STRIDE == (seen // STRIDE * 0x9E3779B1 >> 30) % STRIDE:
            add_sample(fields, features, i)
        inputs_due = (seen + 1) % ROWS_PER_BLOCK == 0 and _end_blocks(watch, fields, pairs, kept, scratch)
        if inputs_due or alarm != NO_ALARM or watch["rescaled"]:
            watch["alarm"], watch["inputs_due"] = alarm, inputs_due
            return i
    return -1
