"""The floor and the ceiling of a target, which hold a linear answer back once extrapolation has proved wrong.

A sum of effects knows nothing of a floor, so on prices or counts it gives negative answers for the smallest cases. But
it must also be free to leave the range of the targets, since a trend does. What tells the two apart is the outcome: a
sound answer beyond the range is followed by a target beyond it about half of the time, or more often.

`bounds` is a [side, statistic] array from `new_bounds`. The floor is kept negated, so that both sides work alike.
"""

import numpy as np

from tideturn.learners.base import Floats
from tideturn.learners.compiling import inline_kernel
from tideturn.learners.scaling import deviation, is_wild, present

# _EXTREME is the furthest target on its side. _EVIDENCE counts the answers beyond it that no target bore out.
# It is negative for a short while after a new extreme, which may be a trend's.
_EXTREME, _EVIDENCE = range(2)
_SIGNS = (-1.0, 1.0)

_EVIDENCE_TO_HOLD, _MOST_EVIDENCE = 3.0, 16.0
_NEW_EXTREME = 2.0  # The evidence that one takes away. A sound model thus loses more than it gains.
_EVIDENCE_KEPT = 1.0 - 1.0 / 5000  # Per row.
_CREDIT_KEPT = 0.9  # Per row, of negative evidence.
_TREND, _MOST_CREDIT = -2.5, -6.0  # One new extreme is chance, but two in quick succession may be a trend.
_USUAL_REACHES = 1.1
_LEAST_OVERSHOOT = 0.02  # In standard deviations. An exact fit passes the extreme by its rounding errors.


def new_bounds() -> Floats:
    bounds = np.zeros((len(_SIGNS), 2))
    bounds[:, _EXTREME], bounds[:, _EVIDENCE] = np.finfo(float).min, _MOST_CREDIT
    return bounds


@inline_kernel
def bounded(bounds: Floats, target_scales: Floats, answer: float, furthest: float) -> float:
    """The answer; or the extreme target that it passes, if such answers have proved wrong.

    `furthest` is how far out the row's furthest number lies, in reaches.
    """
    if present(target_scales, 0):  # The targets have just moved to another level, where the bounds mean nothing.
        return answer
    for side, sign in enumerate(_SIGNS):
        extreme, evidence = bounds[side, _EXTREME], bounds[side, _EVIDENCE]
        # Zero is the commonest bound, so a new sign needs a trend or an unusual number to call for it.
        has_new_sign = extreme <= 0 < sign * answer and furthest <= _USUAL_REACHES
        if sign * answer > extreme and (evidence >= _EVIDENCE_TO_HOLD or (has_new_sign and evidence > _TREND)):
            return float(sign * extreme)
    return answer


@inline_kernel
def judge_bounds(bounds: Floats, target_scales: Floats, answer: float, target: float) -> None:
    """Compare a target with the answer from before `bounded`. The scales have already counted the target."""
    if is_wild(target_scales, 0, target):
        return
    for side, sign in enumerate(_SIGNS):
        extreme, evidence = bounds[side, _EXTREME], bounds[side, _EVIDENCE]
        evidence *= _EVIDENCE_KEPT if evidence > 0 else _CREDIT_KEPT
        if is_wild(target_scales, 0, sign * extreme):
            # It came too early to be known for wild, or belongs to a former level or unit.
            extreme, evidence = sign * target, _MOST_CREDIT
        elif sign * target > extreme:
            extreme, evidence = sign * target, evidence - _NEW_EXTREME
        elif sign * answer > extreme + _LEAST_OVERSHOOT * deviation(target_scales, 0):
            evidence += 1.0
        bounds[side, _EXTREME] = extreme
        bounds[side, _EVIDENCE] = min(max(evidence, _MOST_CREDIT), _MOST_EVIDENCE) if abs(evidence) > 0.1 else 0.0
