"""What categories, and the numbers that least squares has no room for, add to its answer.

Each has one effect, learned by a diagonal Kalman filter. A category's effect shifts the answer so far, scales it, or
does some of each, as its field has learned. Each field also learns how large its effects tend to be, and shrinks them
to suit (D. MacKay, "Bayesian interpolation", 1992). Evidence and priors are inverse variances, in the target's units.

`terms` are those of `linear.inputs`, except that the intercept has no slot. The other arrays start as zeros.
"""

import math
from typing import Any

import numpy as np

from tideturn.learners.base import OTHER, Floats, Records, Shape
from tideturn.learners.compiling import inline_kernel, kernel
from tideturn.learners.linear.inputs import new_terms
from tideturn.learners.scaling import REACH, deviation

# Lines of the [line, slot] effects. The last is where `linear.fitting.is_explained` keeps its streaks.
EFFECT, _EVIDENCE, _STREAK = range(3)
N_EFFECT_LINES = _STREAK + 1
# Columns of the [term - 1, column] fields. SCALING is added to FIRST_SCALING, and the sum is from 0 to 1.
_PRIOR, SCALING, _SCALING_EVIDENCE = range(3)
N_FIELD_COLUMNS = _SCALING_EVIDENCE + 1

KEPT_IN_CHANGE = 0.7  # Of what has been learned, for each row that belies it.
FIRST_SCALING = 0.75
_SCALING_PRIOR = 2.0
_FIRST_SIZE = 0.15  # An effect's variance, as a share of the target's, until its field knows better.
_FIRST_SIZE_WEIGHT = 0.3  # In categories.
_MEMORY = 50.0  # In rows of one category.
_LEAST_INPUT, _GREATEST_EXCESS = 0.05, 20.0
_GREATEST_EFFECT = 3.0  # In reaches of the target.
_ROWS_TO_KNOW_THE_NOISE = 8
_GREATEST_GROWTH = 10.0
_SURPRISE = 3.0  # In standard deviations.
_BLAMED_INPUT = 0.5  # In standard deviations. A number nearer to its mean takes less of the blame for a surprise.
_YOUNG = 16  # The priors are renewed after each of this many rows.


def new_effect_terms(n_values: tuple[int, ...], max_slots: int) -> Records:
    terms = new_terms(Shape(n_values), max_slots + 1)
    terms["first"] = terms["slot"] = terms["first"] - 1
    return terms


@inline_kernel
def apply_effects(
    terms: Records, effects: Floats, fields: Floats, levers: Floats, answer: float, centre: float, spread: float
) -> tuple[float, float]:
    """The answer with the row's effects, and the factor by which they have scaled it.

    Each term's input is given as a z-score or a category's code, and becomes the answer's slope against its effect.
    `levers` is filled with the slope against each field's scaling.
    """
    # A target whose mean is near zero has no proportions, so its categories only shift it.
    unit, factor = centre / max(centre * centre, 0.25 * spread * spread) if spread > 0 else 0.0, 1.0
    for field in range(len(fields)):
        term, levers[field] = terms[field + 1], 0.0
        code = term["input"]
        if term["n_codes"] and code != code:
            term["slot"], term["input"] = term["first"], 0.0
        elif term["n_codes"]:
            term["slot"] = term["first"] + (int(code) if code < term["n_codes"] else OTHER)
            effect, scaling = effects[EFFECT, term["slot"]], FIRST_SCALING + fields[field, SCALING]
            excess = min(max((answer - centre) * unit, -_GREATEST_EXCESS), _GREATEST_EXCESS)
            term["input"], levers[field] = max(1.0 + scaling * excess, _LEAST_INPUT), effect * excess
            factor *= max(1.0 + scaling * effect * unit, 0.0)
        answer += effects[EFFECT, term["slot"]] * term["input"]
    return answer, factor


@inline_kernel
def _has_varied(term: Any, effects: Floats, noise: float) -> bool:
    """Whether a field that has shown one category at most now shows another.

    Until then it has no effect, for that could not be told from the intercept, and would keep the errors of the
    first rows until the category came back. The first category is marked by one row's evidence.
    """
    if term["n_codes"] == 0:
        return True
    if term["input"] == 0 or effects[_EVIDENCE, term["slot"]] > 0:
        return False
    for slot in range(term["first"], term["first"] + term["n_codes"]):
        if effects[_EVIDENCE, slot] > 0:
            return True
    effects[_EVIDENCE, term["slot"]] = 1.0 / noise
    return False


@kernel
def _renew_prior(effects: Floats, field: Floats, first: int, end: int, spread: float, greatest: float) -> None:
    """Estimate how large a field's effects are, and shrink them as if that had always been known."""
    old, squares, n_known = field[_PRIOR], _FIRST_SIZE_WEIGHT * _FIRST_SIZE * spread * spread, _FIRST_SIZE_WEIGHT
    for slot in range(first, end):
        if effects[_EVIDENCE, slot] > 0:
            squares += effects[EFFECT, slot] ** 2
            n_known += effects[_EVIDENCE, slot] / (effects[_EVIDENCE, slot] + old)
    field[_PRIOR] = new = n_known / squares
    for slot in range(first, end):
        if effects[_EVIDENCE, slot] > 0:
            # The target's scale may have leapt, and undoing all of the old shrinkage would then magnify noise.
            growth = min((effects[_EVIDENCE, slot] + old) / (effects[_EVIDENCE, slot] + new), _GREATEST_GROWTH)
            effects[EFFECT, slot] = min(max(effects[EFFECT, slot] * growth, -greatest), greatest)


@inline_kernel
def learn_effects(
    terms: Records,
    effects: Floats,
    fields: Floats,
    levers: Floats,
    error: float,
    noise: float,
    target_scales: Floats,
    n_rows: int,
    has_changed: bool,
) -> tuple[float, float]:
    """Learn the row that was last applied. Gives as much of the error as is believed, and its expected variance.

    `noise` is the variance of the errors, and is above 0. The target must have varied.
    """
    variance, spread, greatest = noise, deviation(target_scales, 0), _GREATEST_EFFECT * target_scales[REACH, 0]
    for f in range(len(fields)):
        term, field = terms[f + 1], fields[f]
        first, width, slot = term["first"], max(term["n_codes"], 1), term["slot"]
        if field[_PRIOR] == 0 and not _has_varied(term, effects, noise):
            continue
        if field[_PRIOR] == 0 or n_rows < _YOUNG or (n_rows + f) % max(width // 4, 8) == 0:
            _renew_prior(effects, field, first, first + width, spread, greatest)
        effects[_EVIDENCE, slot] = min(effects[_EVIDENCE, slot], _MEMORY / noise)
        field[_SCALING_EVIDENCE] = min(field[_SCALING_EVIDENCE], _MEMORY * spread * spread / noise)
        variance += term["input"] ** 2 / (field[_PRIOR] + effects[_EVIDENCE, slot])
        variance += levers[f] ** 2 / (_SCALING_PRIOR + field[_SCALING_EVIDENCE])
    limit = _SURPRISE * math.sqrt(variance) if n_rows >= _ROWS_TO_KNOW_THE_NOISE else np.inf
    is_surprise = abs(error) > limit
    error = error if has_changed else min(max(error, -limit), limit)
    step = error / variance
    for f in range(len(fields)):
        field, slot, x = fields[f], terms[f + 1]["slot"], terms[f + 1]["input"]
        if field[_PRIOR] == 0:
            continue
        gain = x / (field[_PRIOR] + effects[_EVIDENCE, slot])
        # While an answer is being cut, its error does not shrink, and so an effect could grow without end.
        effects[EFFECT, slot] = min(max(effects[EFFECT, slot] + gain * step, -greatest), greatest)
        effects[_EVIDENCE, slot] += x * x / max(variance - gain * x, noise)
        # One surprise may be an outlier, and so moves an effect little. Each makes the next move it further.
        if x and (is_surprise or has_changed):
            # A number at its mean, such as a rare flag that is off, cannot belie its slope and adds no evidence. If it
            # still lost some, `_renew_prior` would undo shrinkage that was never applied, and the slope would run away.
            blame = 1.0 if terms[f + 1]["n_codes"] else min((x / _BLAMED_INPUT) ** 2, 1.0)
            effects[_EVIDENCE, slot] *= KEPT_IN_CHANGE**blame
        gain = levers[f] / (_SCALING_PRIOR + field[_SCALING_EVIDENCE])
        field[SCALING] = min(max(field[SCALING] + gain * step, -FIRST_SCALING), 1.0 - FIRST_SCALING)
        field[_SCALING_EVIDENCE] += levers[f] ** 2 / max(variance - gain * levers[f], noise)
    return error, variance
