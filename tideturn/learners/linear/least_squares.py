"""Recursive least squares in information form: moments are updated by each row, and solved now and then.

Unlike the form that updates an inverse, this cannot wind up on a constant or repeated input, and it
admits exact penalties. Everything is in the user's units. A point has a value for each slot, and
holds the target in the place of the intercept.
"""

import math

import numpy as np

from tideturn.learners.base import Floats, Records
from tideturn.learners.compiling import kernel, vector_kernel
from tideturn.learners.linear.descent import soft_threshold
from tideturn.learners.linear.inputs import INTERCEPT

TARGET = INTERCEPT
# A fit is one [line, slot] array: these lines, then the lower triangle of the covariances. The target's count is that
# of the rows; the other counts are the caller's.
COEFFICIENTS, MEANS, COUNTS, COVARIANCES = range(4)

_MAX_SWEEPS = 100
_LEAST_RIDGE = 1e-10  # Relative to a variance: enough to settle inputs that repeat each other.
_FADED_RIDGE = 0.01  # In rows.


def new_fits(n_fits: int, n_slots: int) -> Floats:
    return np.zeros((n_fits, COVARIANCES + n_slots, n_slots))


@vector_kernel
def predict(fit: Floats, point: Floats, centred: bool) -> float:
    total = fit[MEANS, TARGET] if centred else 0.0
    for slot in range(1, len(point)):
        total += fit[COEFFICIENTS, slot] * (point[slot] - (fit[MEANS, slot] if centred else 0.0))
    return float(total)


@vector_kernel
def add(fit: Floats, point: Floats, memory: float, gaps: Floats) -> None:
    fit[COUNTS, TARGET] += 1.0
    blend_in(fit, point, 1.0 / min(fit[COUNTS, TARGET], memory), gaps)


@vector_kernel
def blend_in(fit: Floats, point: Floats, share: float, gaps: Floats) -> None:
    """Give a point this share of the moments. The caller counts the row."""
    for a in range(len(point)):
        gaps[a] = point[a] - fit[MEANS, a]
        fit[MEANS, a] = fit[MEANS, a] + share * gaps[a] if share < 1 else point[a]
        for b in range(a + 1):
            fit[COVARIANCES + a, b] = (1.0 - share) * (fit[COVARIANCES + a, b] + share * gaps[a] * gaps[b])


@kernel
def forget(fit: Floats, slot: int, value: float) -> None:
    """Make it as if an input had always had this value."""
    fit[COEFFICIENTS, slot], fit[MEANS, slot] = 0.0, value
    for other in range(fit.shape[1]):
        fit[COVARIANCES + max(slot, other), min(slot, other)] = 0.0


@kernel
def solve(
    headers: Records, fit: Floats, memory: float, usual_variances: Floats, system: Floats, least_ridge: float = 0.0
) -> None:
    """Renew the coefficients. `system` is [slot, slot] scratch, whose first column is the right-hand side."""
    header, n_slots, n_varying = headers[0], fit.shape[1], 0
    for a in range(n_slots):
        # What has faded away becomes zero before it can become a slow subnormal.
        fit[MEANS, a] = fit[MEANS, a] if abs(fit[MEANS, a]) > 1e-100 else 0.0
        for b in range(a + 1):
            covariance = fit[COVARIANCES + a, b] if abs(fit[COVARIANCES + a, b]) > 1e-200 else 0.0
            fit[COVARIANCES + a, b] = covariance
            system[a, b] = covariance if header["centred"] else covariance + fit[MEANS, a] * fit[MEANS, b]
        n_varying += a != TARGET and system[a, a] > 0
    n_rows = fit[COUNTS, TARGET]
    # With hardly more rows than inputs, an exact fit would be wild.
    ridge = 1.0 / n_rows if n_rows < 2 * n_varying - 1 else _FADED_RIDGE / memory if n_rows > memory else _LEAST_RIDGE
    for a in range(1, n_slots):
        # A fading memory leaves an input that has stopped varying with a variance of rounding errors alone. A ridge
        # in proportion to that would allow any coefficient.
        variance = max(system[a, a], usual_variances[a]) if n_rows > memory else system[a, a]
        system[a, a] += max(ridge, least_ridge) * variance + header["l2"]
    if header["l1"] > 0:
        _descend_coordinates(system, header["l1"], fit[COEFFICIENTS])
    else:
        _solve_by_cholesky(system, fit[COEFFICIENTS])


@kernel
def _solve_by_cholesky(system: Floats, solution: Floats) -> None:
    """The diagonal is left holding the factor's reciprocals, and 0 for an input that says nothing."""
    for a in range(1, len(solution)):
        for b in range(1, a + 1):
            rest = system[a, b]
            for k in range(1, b):
                rest -= system[a, k] * system[b, k]
            system[a, b] = rest * system[b, b] if b < a else 1.0 / math.sqrt(rest) if rest > 0 else 0.0
        rest = system[a, TARGET]
        for k in range(1, a):
            rest -= system[a, k] * solution[k]
        solution[a] = rest * system[a, a]
    for a in range(len(solution) - 1, 0, -1):
        solution[a] *= system[a, a]
        for k in range(1, a):
            solution[k] -= system[a, k] * solution[a]


@kernel
def _descend_coordinates(system: Floats, l1: float, solution: Floats) -> None:
    """Starts from the last solution, so work that is cut short goes on next time."""
    for _ in range(_MAX_SWEEPS):
        moved = 0.0
        for a in range(1, len(solution)):
            rest = system[a, TARGET]
            for b in range(1, len(solution)):
                rest -= system[max(a, b), min(a, b)] * solution[b] if b != a else 0.0
            best = soft_threshold(rest, l1) / system[a, a] if system[a, a] > 0 else 0.0
            moved += (best - solution[a]) ** 2 * system[a, a]
            solution[a] = best
        if moved <= 1e-14 * system[TARGET, TARGET]:
            break
