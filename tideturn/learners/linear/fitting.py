"""What stands between a row and least squares: which values it may see, and when it must forget."""

import numpy as np

from tideturn.learners.base import Floats, Records
from tideturn.learners.compiling import inline_kernel, kernel
from tideturn.learners.linear.least_squares import COUNTS, COVARIANCES, MEANS, TARGET, add, forget, solve
from tideturn.learners.scaling import (
    CLIP,
    COUNT,
    MEAN,
    REACH,
    VALUES_TO_TRUST,
    VARIANCE,
    believe,
    count_far_values,
    is_conceivable,
    is_wild,
    learning_limit,
    observe,
    tamed,
)

MEMORIES = (np.inf, 300.0)  # Of the fits, in rows.
POINT, _GAPS, _USUAL_VARIANCES, _SYSTEM = range(4)  # Lines of the workspace.

_YOUNG = 80  # A fit is solved after each of this many rows.
_ROWS_PER_SOLVE = 16
_STANDING_OUT = 3.0  # In standard deviations.
_ROWS_TO_EXPLAIN, _ROWS_TO_EXPLAIN_ANYTHING = 3, 5


def new_workspace(n_slots: int) -> Floats:
    return np.zeros((_SYSTEM + n_slots, n_slots))


@inline_kernel
def fill_point(terms: Records, scales: Floats, row: Floats, n_rows: int, point: Floats) -> float:
    """Fill the point to be predicted. Gives how far out its furthest number lies, in reaches, and at least 1."""
    point.fill(0.0)
    furthest = 1.0
    for feature in range(len(row)):
        term, value = terms[feature + 1], row[feature]
        if term["n_codes"]:
            point[term["slot"]] = term["input"]
            continue
        mean, reach, count = scales[MEAN, feature], scales[REACH, feature], scales[COUNT, feature]
        value = tamed(scales, feature, value) if value == value else mean
        if n_rows < 2 * len(row) - 1 or (count < VALUES_TO_TRUST and 2 * count < n_rows):
            # With hardly more rows than fields, or a field that has only just appeared, a slope is mostly chance.
            value = min(max(value, mean - reach), mean + reach)
        if abs(value - mean) > furthest * reach > 0:
            furthest = abs(value - mean) / reach
        point[term["slot"]] = value
    return furthest


@inline_kernel
def has_wild_value(scales: Floats, row: Floats) -> bool:
    wild = False
    for feature in range(len(row)):
        wild |= is_wild(scales, feature, row[feature])
    return wild


@inline_kernel
def is_explained(terms: Records, target_scales: Floats, fit: Floats, target: float) -> bool:
    """Whether a target is wild, but so were the last few of one of its row's categories or unusual numbers.

    Each slot's streak is kept among the fit's counts. A burst of wild targets counts once, as it singles out no input.
    """
    wild, longest = is_wild(target_scales, 0, target), 0.0
    if wild and count_far_values(target_scales, 0):
        return False
    for t in range(1, len(terms)):
        term = terms[t]
        if abs(term["input"]) > (0.0 if term["n_codes"] else _STANDING_OUT):
            fit[COUNTS, term["slot"]] = fit[COUNTS, term["slot"]] + 1.0 if wild else 0.0
            longest = max(longest, fit[COUNTS, term["slot"]])
    return longest >= (_ROWS_TO_EXPLAIN if is_conceivable(target_scales, 0, target) else _ROWS_TO_EXPLAIN_ANYTHING)


@kernel
def _is_new_state(
    scales: Floats, target_scales: Floats, fit: Floats, point: Floats, row: Floats, target: float
) -> bool:
    """Whether a second wild target in turn comes with an input unlike any before, such as a switch that is now on."""
    if count_far_values(target_scales, 0) != 1 or not is_conceivable(target_scales, 0, target):
        return False
    is_new = False
    for slot in range(1, len(point)):
        is_new |= (point[slot] - fit[MEANS, slot]) ** 2 > CLIP**2 * fit[COVARIANCES + slot, slot]
    return is_new and not has_wild_value(scales, row)


@inline_kernel
def _is_spoiled(fit: Floats, memory: float, slot: int, scales: Floats, column: int) -> bool:
    """Whether a wild value got into a fit before it could be known for one."""
    # Among a column's first values, one wild one is enough. Later, a long memory may rightly span more than the scale.
    n_rows = min(fit[COUNTS, TARGET], memory) if scales[COUNT, column] <= 2 * VALUES_TO_TRUST else 1.0
    return bool(fit[COVARIANCES + slot, slot] * n_rows > learning_limit(scales, column) ** 2)


@kernel
def _renew(
    header: Records, terms: Records, scales: Floats, target_scales: Floats, fit: Floats, memory: float, work: Floats
) -> None:
    """Rid a fit of what has spoiled it, and solve it."""
    if _is_spoiled(fit, memory, TARGET, target_scales, 0):
        _restart(fit, target_scales)
    usual = work[_USUAL_VARIANCES]
    usual.fill(1.0)
    for feature in range(scales.shape[1]):
        if terms[feature + 1]["n_codes"] == 0:
            slot = terms[feature + 1]["first"]
            # Rounding errors are in proportion to the mean, and a variance in a former unit must not count.
            usual[slot] = min(scales[VARIANCE, feature], fit[MEANS, slot] ** 2)
            if _is_spoiled(fit, memory, slot, scales, feature):
                forget(fit, slot, scales[MEAN, feature])
    if fit[COUNTS, TARGET]:
        solve(header, fit, memory, usual, work[_SYSTEM:])


@inline_kernel
def _restart(fit: Floats, target_scales: Floats) -> None:
    fit.fill(0.0)
    fit[MEANS, TARGET] = target_scales[MEAN, 0]


@kernel
def fit_row(
    header: Records,
    terms: Records,
    scales: Floats,
    target_scales: Floats,
    fits: Floats,
    work: Floats,
    row: Floats,
    target: float,
    wild: bool,
) -> bool:
    """Count a row in the scales and, unless it is wild, in the fits. True if a scale has started again.

    The workspace holds the row's point, from `fill_point`.
    """
    point, restarted, young = work[POINT], False, False
    # Starting again at the new level would forget the former one, to which the target may well return.
    believed = wild and len(fits) > 0 and _is_new_state(scales, target_scales, fits[0], point, row, target)
    if believed:
        believe(target_scales, 0, target)
        wild = False
    for feature in range(len(row)):
        slot, value = terms[feature + 1]["first"], row[feature]
        if terms[feature + 1]["n_codes"] or value != value:
            continue
        moved = observe(scales, feature, value)
        restarted |= moved
        young |= scales[COUNT, feature] <= 2 * VALUES_TO_TRUST
        if len(fits):
            point[slot] = value
        # The rows that lacked this feature count as having had its first value, rather than 0.
        if moved or scales[COUNT, feature] == 1:
            for f in range(len(fits)):
                forget(fits[f], slot, scales[MEAN, feature])
    if observe(target_scales, 0, target):
        restarted = True
        for f in range(len(fits)):
            _restart(fits[f], target_scales)
    for f in range(len(fits)):
        if not wild:
            point[TARGET] = target
            add(fits[f], point, MEMORIES[f], work[_GAPS])
        n_rows = int(fits[f, COUNTS, TARGET])
        # The longer a fit's memory, the less one row moves it.
        interval = min(1 + int(min(n_rows, MEMORIES[f])) // _ROWS_PER_SOLVE, 8 * _ROWS_PER_SOLVE)
        if young or believed or n_rows <= _YOUNG or (n_rows % interval == 0 and not wild):
            _renew(header, terms, scales, target_scales, fits[f], MEMORIES[f], work)
    return restarted
