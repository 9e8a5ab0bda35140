"""How the compact regressor predicts and learns a row."""

import math
from typing import NamedTuple

import numpy as np

from tideturn.learners import scaling
from tideturn.learners.base import Floats, Ints, Records
from tideturn.learners.compact.effects import KEPT_IN_CHANGE, apply_effects, learn_effects
from tideturn.learners.compact.ranges import (
    DEVIATIONS_PER_REACH,
    MEAN,
    REACH,
    is_out_of_range,
    note_value,
    within_range,
)
from tideturn.learners.compiling import inline_kernel, kernel
from tideturn.learners.linear.bounds import bounded, judge_bounds
from tideturn.learners.linear.fitting import is_explained
from tideturn.learners.linear.least_squares import (
    COEFFICIENTS,
    COUNTS,
    COVARIANCES,
    MEANS,
    TARGET,
    blend_in,
    forget,
    predict,
    solve,
)
from tideturn.learners.scaling import CLIP, believe, deviation, is_wild, learning_limit, observe, present, tamed

# Places in the summary. The errors are those of the steady answer, which leaves out the carried part of the last one.
_RECENT_ERROR, _USUAL_ERROR, _LAST_ERROR, _PERSISTENCE, _FIT_WEIGHT = range(5)
SUMMARY_SIZE = _FIT_WEIGHT + 1
_POINT, _GAPS, _USUAL_VARIANCES, SYSTEM = range(4)  # Lines of the workspace.
_STEADY_THEN, _LAST_ERROR_THEN = range(2)  # Places in a memo.
MEMO_WIDTH = 2

MEMORY = 300.0  # Of the fit, in rows.
_RECENT_ROWS, _USUAL_ROWS = 10.0, 100.0
_YOUNG = 20  # In rows.
_YOUNG_REACHES, _SUPPORTED_REACHES = 1.5, 2.5
_NEARLY_EXACT = 0.01  # The share of the target's variance that is left unexplained.
_RIDGE = 10.0  # In rows, if the fit explains nothing.
_CHANGE = 2.0  # The recent error over the usual one.
_GREATEST_ERROR = 6.0  # Times the usual one.
_LEAST_FACTOR = 0.5
_FADING = 2.0  # While effects settle, a row's weight grows as this power of its number.
_CHANCE_PERSISTENCE = 4.0  # Over the square root of the number of rows.
_ROWS_PER_SOLVE = 4


class Layout(NamedTuple):
    """What all models of one shape share, scratch space included."""

    header: Records  # For `solve`.
    numbers: Ints  # The numeric features. Least squares takes the first ones.
    others: Ints  # The feature of each term after the intercept.
    places: Ints  # For each of those, its place among the numbers, if it is one.
    terms: Records
    levers: Floats
    work: Floats


class Model(NamedTuple):
    """All that one model has learned."""

    target_scales: Floats
    ranges: Floats
    fit: Floats
    effects: Floats
    fields: Floats
    bounds: Floats
    summary: Floats


@inline_kernel
def _unexplained(fit: Floats) -> float:
    """The share of the target's variance that the coefficients leave, in the rows that they were fitted to."""
    variance, explained = fit[COVARIANCES + TARGET, TARGET], 0.0
    for slot in range(1, fit.shape[1]):
        explained += fit[COEFFICIENTS, slot] * fit[COVARIANCES + slot, TARGET]
    return float(1.0 - explained / variance) if variance > 0 else 1.0


@inline_kernel
def _encode(layout: Layout, ranges: Floats, row: Floats, n_rows: float) -> float:
    """Fill the point and the terms' inputs. Gives how far out the furthest number lies, in reaches, and at least 1."""
    furthest = 1.0
    for place in range(len(ranges)):
        stats = ranges[place]
        value = within_range(stats, row[layout.numbers[place]], n_rows)
        if abs(value - stats[MEAN]) > furthest * stats[REACH] > 0:
            furthest = abs(value - stats[MEAN]) / stats[REACH]
        if place + 1 < layout.work.shape[1]:
            layout.work[_POINT, place + 1] = value
    for field in range(len(layout.others)):
        term, value = layout.terms[field + 1], row[layout.others[field]]
        if term["n_codes"] == 0:
            stats = ranges[layout.places[field]]
            gap = within_range(stats, value, n_rows) - stats[MEAN]
            value = DEVIATIONS_PER_REACH * gap / stats[REACH] if stats[REACH] > 1e-100 else 0.0
        term["input"] = value
    return furthest


@inline_kernel
def _answer(layout: Layout, model: Model, row: Floats) -> tuple[float, float, float, float]:
    """The answer of least squares; the steady answer, which has the effects too; and their factor on the first.

    Last comes the result of `_encode`.
    """
    scales, fit = model.target_scales, model.fit
    n_rows, mean = scales[scaling.COUNT, 0], scales[scaling.MEAN, 0]
    # Slopes that rest on a few rows are not extended, unless they fit more rows than they need almost exactly.
    is_proven = n_rows >= _YOUNG or (fit[COUNTS, TARGET] > fit.shape[1] + 1 and _unexplained(fit) < _NEARLY_EXACT)
    furthest = _encode(layout, model.ranges, row, n_rows if is_proven else np.inf)
    # An answer may lie outside the targets only as a number lies outside its own values.
    supported = (_SUPPORTED_REACHES * furthest if is_proven else _YOUNG_REACHES) * scales[scaling.REACH, 0]
    fitted = min(max(predict(fit, layout.work[_POINT], True), mean - supported), mean + supported)
    steady, factor = apply_effects(
        layout.terms, model.effects, model.fields, layout.levers, fitted, fit[MEANS, TARGET], deviation(scales, 0)
    )
    return fitted, min(max(steady, mean - supported), mean + supported), factor, furthest


@inline_kernel
def carried_share(summary: Floats, n_rows: float) -> float:
    """How much of the last error is expected to last. None is, unless errors have persisted more than by chance."""
    if n_rows < _YOUNG or summary[_USUAL_ERROR] == 0:  # A young fit has already made up for its last error.
        return 0.0
    share = summary[_PERSISTENCE] / summary[_USUAL_ERROR]
    chance = _CHANCE_PERSISTENCE**2 * (1.0 - share) / min(n_rows + 1.0, 2 * _USUAL_ROWS)
    return float(min(max(share - chance / share, 0.0), 1.0)) if share > 0 else 0.0


@inline_kernel
def _note_error(model: Model, error: float, error_then: float, last_error_then: float) -> bool:
    """True while the concept seems to have changed. "Then" is when the row was predicted, if its label came late."""
    summary, n_rows = model.summary, model.target_scales[scaling.COUNT, 0]
    usual, size = summary[_USUAL_ERROR], abs(error) + 1e-150  # Nothing may fade into a slow subnormal.
    if n_rows > _YOUNG and usual > 0:
        size = min(size, max(_GREATEST_ERROR * usual, 0.01 * deviation(model.target_scales, 0), 1e-150))
    summary[_RECENT_ERROR] += (size - summary[_RECENT_ERROR]) / _RECENT_ROWS
    memory = min(max(0.5 * n_rows, 1.0), _USUAL_ROWS)
    summary[_USUAL_ERROR] = usual = usual + (size - usual) / memory
    agreement = min(max(error_then, -CLIP * usual), CLIP * usual) * np.sign(last_error_then) + 1e-200
    summary[_PERSISTENCE] += (agreement - summary[_PERSISTENCE]) / memory
    summary[_LAST_ERROR] = min(max(error, -CLIP * usual), CLIP * usual)
    return bool(n_rows > _YOUNG and summary[_RECENT_ERROR] > _CHANGE * usual)


@kernel
def _start_again(model: Model) -> None:
    model.fit.fill(0.0)
    model.effects.fill(0.0)
    model.fields.fill(0.0)
    model.summary.fill(0.0)
    model.fit[MEANS, TARGET] = model.target_scales[scaling.MEAN, 0]


@inline_kernel
def _observe_row(layout: Layout, model: Model, row: Floats, target: float) -> bool:
    """Count a row in the ranges and the target's scale, and fill the point. True if the row is fit to learn."""
    if is_explained(layout.terms, model.target_scales, model.effects, target):
        believe(model.target_scales, 0, target)
    wild = is_wild(model.target_scales, 0, target)
    if observe(model.target_scales, 0, target):
        _start_again(model)
        wild = True
    for place in range(len(model.ranges)):
        stats, value = model.ranges[place], row[layout.numbers[place]]
        if value != value:
            continue
        wild |= is_out_of_range(stats, value)
        is_new = note_value(stats, value)
        if place + 1 < model.fit.shape[1]:
            layout.work[_POINT, place + 1] = value
            if is_new:
                forget(model.fit, place + 1, value)
        elif is_new:
            for field in range(len(layout.others)):
                if layout.others[field] == layout.numbers[place]:
                    model.effects[:, layout.terms[field + 1]["first"]] = 0.0
    return not wild


@inline_kernel
def _share_with_effects(
    layout: Layout, model: Model, error: float, factor: float, has_changed: bool
) -> tuple[float, float]:
    """Teach the effects. Gives the error as least squares should see it, and the share of the fit that it deserves."""
    summary, n_rows, scales = model.summary, model.fit[COUNTS, TARGET], model.target_scales
    noise, factor = max(summary[_USUAL_ERROR], 1e-4 * deviation(scales, 0)) ** 2, max(factor, _LEAST_FACTOR)
    error, variance = learn_effects(
        layout.terms, model.effects, model.fields, layout.levers, error, noise, scales, int(n_rows), has_changed
    )
    # A row counts for less while its effects are unknown, and so do the rows from when they were.
    weight = factor * factor / variance
    earlier = summary[_FIT_WEIGHT] * (1.0 - _FADING / (n_rows + 10.0)) if summary[_FIT_WEIGHT] else n_rows * weight
    summary[_FIT_WEIGHT] = min(earlier, (n_rows if has_changed else MEMORY) / noise) + weight
    return error / factor, weight / summary[_FIT_WEIGHT]


@kernel
def _renew(layout: Layout, model: Model) -> None:
    """Solve the fit, with a ridge in proportion to what it cannot explain. An exact concept then gets none."""
    fit, usual, system = model.fit, layout.work[_USUAL_VARIANCES], layout.work[SYSTEM:]
    for slot in range(1, fit.shape[1]):
        # Rounding errors are in proportion to the mean, and a variance in a former unit must not count.
        usual[slot] = min((model.ranges[slot - 1, REACH] / DEVIATIONS_PER_REACH) ** 2, fit[MEANS, slot] ** 2)
    solve(layout.header, fit, MEMORY, usual, system, 0.0)
    solve(layout.header, fit, MEMORY, usual, system, _RIDGE * _unexplained(fit) / min(fit[COUNTS, TARGET], MEMORY))


@kernel
def run_row(layout: Layout, model: Model, row: Floats, target: float, memos: Floats, i: int) -> float:
    """Predict a row, then learn it unless its target is NaN. Its memo is `memos[i]`, if there are any."""
    scales, fit, summary = model.target_scales, model.fit, model.summary
    n_targets, last_error = scales[scaling.COUNT, 0], summary[_LAST_ERROR]
    fitted, steady, factor, furthest = _answer(layout, model, row)
    answer = tamed(scales[present(scales, 0) :], 0, steady + carried_share(summary, n_targets) * last_error)
    prediction = bounded(model.bounds, scales, answer, furthest) if n_targets else math.nan
    if target != target:
        if len(memos):
            memos[i, _STEADY_THEN], memos[i, _LAST_ERROR_THEN] = steady, last_error
        return prediction
    is_sound = _observe_row(layout, model, row, target)
    judge_bounds(model.bounds, scales, answer, target)
    if not is_sound:
        return prediction
    has_changed = False
    if fit[COUNTS, TARGET] and len(memos):
        has_changed = _note_error(model, target - steady, target - memos[i, _STEADY_THEN], memos[i, _LAST_ERROR_THEN])
    elif fit[COUNTS, TARGET]:
        has_changed = _note_error(model, target - steady, target - steady, last_error)
    if has_changed:
        fewest = min(fit[COUNTS, TARGET], 2.0 * fit.shape[1] + 2.0)
        fit[COUNTS, TARGET] = max(np.floor(KEPT_IN_CHANGE * min(fit[COUNTS, TARGET], MEMORY)), fewest)
    point, n_rows = layout.work[_POINT], fit[COUNTS, TARGET] + 1.0
    point[TARGET], share = target, 1.0 / min(n_rows, MEMORY)
    if len(model.fields) and n_rows > 1 and deviation(scales, 0) > 0:
        error, share = _share_with_effects(layout, model, target - steady, factor, has_changed)
        point[TARGET] = fitted + error
    fit[COUNTS, TARGET] = n_rows
    blend_in(fit, point, share, layout.work[_GAPS])
    # A wild target may have got in before it could be known for one. Among the first rows, one is enough.
    if fit[COVARIANCES + TARGET, TARGET] * (n_rows if n_targets < _YOUNG else 1.0) > learning_limit(scales, 0) ** 2:
        _start_again(model)
    elif n_rows <= 4 * _YOUNG or int(n_rows) % _ROWS_PER_SOLVE == 0:
        _renew(layout, model)
    return prediction
