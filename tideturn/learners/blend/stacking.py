"""From the experts' numbers to one.

The anchor is their average, weighted by recent absolute error; it finds a good expert within a few
rows. A Kalman filter then learns how far to move from it towards or away from each expert, which
can beat them all.
"""

from typing import NamedTuple

import numpy as np

from tideturn.learners.arithmetic import exp_of_negative, normalise
from tideturn.learners.base import Arrays, Floats, Ints
from tideturn.learners.compiling import entry_kernel, kernel
from tideturn.learners.linear.bounds import bounded, judge_bounds, new_bounds
from tideturn.learners.recency import GUESS, Recency, freshness, new_recency, note_gain, note_label, recency_state
from tideturn.learners.scaling import (
    CLIP,
    COUNT,
    LIMIT,
    MEAN,
    VALUES_TO_TRUST,
    believe,
    count_far_values,
    deviation,
    is_conceivable,
    is_wild,
    new_scales,
    observe,
    present,
    standardised,
    tamed,
)

ORDER_EXPERTS = ("last value", "recent level", "curves + last error", "curves + recent error")

_LAST_VALUE, _LEVEL, _LAST_ERROR, _RECENT_ERROR = range(4)
_SMOOTHING = 0.15
_JUDGED_ROWS = 100.0
_SHARPNESS = 0.2  # Per judged row, for an error twice the best one.
_PRIOR_VARIANCE, _RENEWAL = 0.02, 3e-4
_WIDEST_TERM = 20.0  # In typical errors.
_LEAST_NOISE = 0.3
_LONGEST_JUMP = 4.0  # Times the distance at which a target is wild.


class Stack(NamedTuple):
    history: Floats  # What the `ORDER_EXPERTS` remember.
    scales: Floats  # Of the target.
    errors: Floats  # [expert]
    shares: Floats  # [expert], in the anchor.
    pulls: Floats  # [expert], on its gap from the anchor.
    covariance: Floats  # [expert, expert]: the doubt about the pulls.
    residual_scales: Floats  # Of the errors of the linear model's steady expert.
    swing: Floats  # [1]: the z-score of the next such error, if their signs alternate.
    bounds: Floats
    recency: Recency
    said: Floats  # Scratch, [expert].
    gaps: Floats  # Scratch, [expert].
    gain: Floats  # Scratch, [expert].


def new_stack(n_experts: int) -> Stack:
    errors, pulls, said, gaps, gain = np.zeros((5, n_experts))
    shares, covariance = np.full(n_experts, 1 / n_experts), _PRIOR_VARIANCE * np.eye(n_experts)
    history = np.zeros(len(ORDER_EXPERTS))
    order = new_scales(1), np.zeros(1), new_bounds(), new_recency(1)
    return Stack(history, new_scales(1), errors, shares, pulls, covariance, *order, said, gaps, gain)


def stack_state(stack: Stack) -> Arrays:
    learned = Stack._fields[: Stack._fields.index("recency")]
    return {name: getattr(stack, name) for name in learned} | recency_state(stack.recency)


def expert_weights(stack: Stack) -> Floats:
    """They sum to 1, and some may be negative."""
    weights: Floats = stack.shares * (1 - stack.pulls.sum()) + stack.pulls
    return weights


@kernel
def _hear(stack: Stack, opinions: Floats, corrected: int, scales: Floats) -> None:
    """Fill `said`. A learner with no opinion yet repeats the last value."""
    said, history, n_learners = stack.said, stack.history, len(opinions)
    for e in range(n_learners):
        opinion = opinions[e, 0] if opinions[e, 0] == opinions[e, 0] else history[_LAST_VALUE]
        said[e] = tamed(scales, 0, opinion)
    for j in range(len(history)):
        said[n_learners + j] = history[j] + (said[corrected] if j >= _LAST_ERROR else 0.0)


@kernel
def _weighted_median(values: Floats, shares: Floats) -> float:
    median = -np.inf
    for value in values:
        under = 0.0
        for e in range(len(values)):
            under += shares[e] if values[e] < value else 0.0
        median = max(median, value) if under <= 0.5 else median
    return median


@kernel
def _combine(stack: Stack) -> tuple[float, float]:
    """The prediction and the typical error. Fills `gaps`, in typical errors."""
    said, offset, typical, move = stack.said, 0.0, 0.0, 0.0
    median, limit = _weighted_median(said, stack.shares), CLIP * deviation(stack.scales, 0)
    for e in range(len(said)):
        offset += stack.shares[e] * min(max(said[e] - median, -limit), limit)
        typical += stack.shares[e] * stack.errors[e]
    anchor = median + offset
    for e in range(len(said)):
        stack.gaps[e] = min(max((said[e] - anchor) / typical, -_WIDEST_TERM), _WIDEST_TERM) if typical > 0 else 0.0
        move += stack.pulls[e] * stack.gaps[e]
    return anchor + move * typical, typical


@kernel
def _steady_answer(stack: Stack, opinions: Floats, n_stages: int, shift: float) -> float:
    """The blend of those experts that do not lean on the latest targets: the stages and the longest memory.

    The stages come first, and `shift` moves them from the linear model's answer to that of its steady expert.
    """
    longest, least = len(opinions) - 1, stack.errors[len(opinions) - 1]
    for e in range(n_stages):
        least = min(least, stack.errors[e])
    total = weights = 0.0
    for e in range(len(opinions)):
        if e < n_stages or e == longest:
            weight = exp_of_negative(_SHARPNESS * _JUDGED_ROWS * (least - stack.errors[e]) / (least + 1e-200))
            opinion = opinions[e, 0] + (shift if e < n_stages else 0.0)
            total += weight * (tamed(stack.scales, 0, opinion) if opinion == opinion else stack.said[e])
            weights += weight
    return total / weights


@kernel
def _is_credible(scales: Floats, target: float, foreseen: float, fitted: float) -> bool:
    """Whether a wild target was foreseen by the linear model, or is a jump that is modest beside the level itself.

    foreseen: the linear model's answer. fitted: that of its steady expert.
    """
    if scales[COUNT, 0] <= VALUES_TO_TRUST:
        return False
    distance = abs(target - scales[MEAN, 0])
    if count_far_values(scales, 0):
        # The linear model's answer follows any run of far targets, so only a fit that explains them is evidence.
        return bool(abs(target - fitted) < 0.5 * distance and is_conceivable(scales, 0, target))
    is_modest = distance < min(0.9 * abs(scales[MEAN, 0]), _LONGEST_JUMP * scales[LIMIT, 0])
    return bool(is_modest or abs(target - foreseen) < 0.5 * distance)


@kernel
def _learn_pulls(stack: Stack, miss: float) -> None:
    """Noise in proportion to the miss makes this a fit of absolute errors, which no one row can throw."""
    gaps, gain, covariance = stack.gaps, stack.gain, stack.covariance
    doubt = max(abs(miss), _LEAST_NOISE)
    for a in range(len(gaps)):
        total = 0.0
        for b in range(len(gaps)):
            total += covariance[a, b] * gaps[b]
        gain[a] = total
        doubt += total * gaps[a]
    damping = 1.0 / doubt
    for a in range(len(gaps)):
        stack.pulls[a] += gain[a] * miss * damping
        for b in range(len(gaps)):
            covariance[a, b] = (covariance[a, b] - gain[a] * gain[b] * damping) * (1.0 - _RENEWAL)
        covariance[a, a] += _RENEWAL * _PRIOR_VARIANCE


@kernel
def _judge(stack: Stack, target: float) -> None:
    # The count falls back when the scale starts again, so the experts are then judged afresh.
    n_rows = min(max(stack.scales[COUNT, 0] - 1.0, 1.0), _JUDGED_ROWS)
    limit = CLIP * deviation(stack.scales, 0) + 1e-200
    errors, least = stack.errors, np.inf
    for e in range(len(errors)):
        error = min(abs(stack.said[e] - target) + 1e-200, limit)
        errors[e] = min(errors[e] + (error - errors[e]) / n_rows, limit)
        least = min(least, errors[e])
    for e in range(len(errors)):
        stack.shares[e] = exp_of_negative(_SHARPNESS * n_rows * (least - errors[e]) / least)
    normalise(stack.shares)


@kernel
def _note_recency(stack: Stack, residual: float, age: int, late: bool) -> None:
    """Only what the features leave unexplained can be echoed, so that stands for the label."""
    score, swing = standardised(stack.residual_scales, 0, residual), stack.swing
    note_gain(stack.recency, GUESS, swing, 0, score)
    note_label(stack.recency, 0, score, age, late)
    observe(stack.residual_scales, 0, residual)
    # Residuals may also depend on their order by swinging to and fro, which no mean of them would show.
    swing[0] = -0.5 * score


@kernel
def _note(stack: Stack, target: float, error: float) -> None:
    history, limit = stack.history, CLIP * deviation(stack.scales, 0)
    history[_LAST_VALUE], history[_LAST_ERROR] = target, error
    for smooth, latest in ((_LEVEL, target), (_RECENT_ERROR, error)):
        # Measured from the latest value, so that a wild one is forgotten at the next row.
        history[smooth] = latest + min(max((1.0 - _SMOOTHING) * (history[smooth] - latest), -limit), limit)


@entry_kernel
def stack_rows(
    stack: Stack,
    opinions: Floats,
    corrected: int,
    n_stages: int,
    shifts: Floats,
    ages: Ints,
    targets: Floats,
    out: Floats,
    memos: Floats,
    memo_start: int,
) -> None:
    """Blend each row, then learn its target.

    opinions: the learners', [row, expert, 1]. corrected: the one whose errors are carried forward.
    n_stages, shifts: for `_steady_answer`. ages: of the latest label at each row; or none, if labels are all fresh.
    memos: from `memo_start`, what the experts said; or no rows, if targets come at once.
    """
    said = stack.said
    for i in range(len(targets)):
        target, started = targets[i], stack.scales[COUNT, 0] > 0
        scales = stack.scales[present(stack.scales, 0) :]
        _hear(stack, opinions[i], corrected, scales)
        answered = started
        if len(memos) and target == target:
            answered = memos[i, memo_start] != 0
            for e in range(len(said)):
                said[e] = memos[i, memo_start + 1 + e]
        elif len(memos):
            memos[i, memo_start] = started
            for e in range(len(said)):
                memos[i, memo_start + 1 + e] = said[e]
        prediction, typical = _combine(stack)
        age = ages[i] if len(ages) else 0
        answer, fresh = prediction, freshness(stack.recency, age, False)
        if fresh < 1:
            steady = _steady_answer(stack, opinions[i], n_stages, shifts[i])
            answer = steady + fresh * (prediction - steady)
        answer = tamed(scales, 0, answer)
        # The linear model knows how far out the row's numbers lie, so a new sign needs its agreement.
        furthest = np.inf if opinions[i, 0, 0] * answer > 0 else 1.0
        out[i, 0] = bounded(stack.bounds, stack.scales, answer, furthest) if started else np.nan
        if target != target:
            continue
        wild, fitted = is_wild(scales, 0, target), opinions[i, 0, 0] + shifts[i]
        if is_wild(stack.scales, 0, target) and _is_credible(stack.scales, target, opinions[i, 0, 0], fitted):
            believe(stack.scales, 0, target)
            wild = False
        observe(stack.scales, 0, target)
        if wild:
            continue
        if answered and started:
            judge_bounds(stack.bounds, stack.scales, answer, target)
            if typical > 0:
                _learn_pulls(stack, min(max((target - prediction) / typical, -_WIDEST_TERM), _WIDEST_TERM))
            _judge(stack, target)
        _note_recency(stack, target - fitted, age, len(memos) > 0)
        _note(stack, target, target - said[corrected] if answered else 0.0)
