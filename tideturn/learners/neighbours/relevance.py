"""Feature weights, learned from the neighbours that have been found anyway.

A feature matters if, among a row's neighbours, those further away along it disagree more with the
row's truth. The evidence is summed over many rows and then moves the weights' logarithms.
"""

import math

from tideturn.learners.base import Floats, Ints
from tideturn.learners.compiling import kernel

LOG_WEIGHT, _EVIDENCE, _SQUARES = range(3)
N_STATISTICS = 3

_WIDEST_GAP = 3.0  # In standard deviations.
_USUAL_GAP = 0.8  # Stands for a gap that a missing value hides.
_ROWS_PER_STEP = 256
_STEP, _RETURN = 0.15, 0.02  # Per step: for each standard error of evidence, and towards equal weights.
_LEAST_LOG_WEIGHT = -7.0


@kernel
def gather_evidence(
    relevance: Floats,
    row: Floats,
    rows: Floats,
    neighbours: Ints,
    disagreements: Floats,
    inverses: Floats,
    categorical: Ints,
    scratch: Floats,
) -> None:
    """`neighbours` are places in `rows`, and `inverses` turn gaps into standard deviations."""
    mean = sum(disagreements) / len(disagreements)
    if mean == 0:
        return
    scratch.fill(0)
    for i in range(len(neighbours)):
        other, surprise = rows[neighbours[i]], disagreements[i] - mean
        for f in range(len(row)):
            inverse = inverses[f]
            gap, widest = (
                abs(row[f] - other[f]) * (1.0 if categorical[f] else inverse),
                1.0 if categorical[f] else _WIDEST_GAP,
            )
            scratch[f] += surprise * (widest if gap > widest else gap if gap == gap else _USUAL_GAP)
    for f in range(len(row)):
        # Rounding leaves a trace where every gap is the same, which must not pass for evidence.
        evidence = scratch[f] if abs(scratch[f]) > 1e-9 * mean else 0.0
        relevance[_EVIDENCE, f] += evidence
        relevance[_SQUARES, f] += evidence * evidence


@kernel
def reweigh(relevance: Floats, n_rows: int) -> None:
    """Use up the evidence of `n_rows`. The greatest log weight becomes 0."""
    logs, steps, top = relevance[LOG_WEIGHT], n_rows / _ROWS_PER_STEP, -math.inf
    for f in range(len(logs)):
        logs[f] *= 1.0 - _RETURN * steps
        if relevance[_SQUARES, f] > 0:
            logs[f] += _STEP * relevance[_EVIDENCE, f] * math.sqrt(steps / relevance[_SQUARES, f])
        relevance[_EVIDENCE, f] = relevance[_SQUARES, f] = 0.0
        top = max(top, logs[f])
    for f in range(len(logs)):
        logs[f] = max(logs[f] - top, _LEAST_LOG_WEIGHT)
