"""Scores: the scale on which the parts of the second stage add up, and their loss.

For classes, scores are the logarithms of unnormalised probabilities. For a target there is one score, the target after
a *warp* that is logarithmic where targets have one sign, so that effects multiply, and nearly straight where they have
both. A `truth` is a class's code, or a warped target.
"""

import math

import numpy as np

from tideturn.learners.arithmetic import exp_of_negative, log_of_positive, normalise
from tideturn.learners.base import Floats
from tideturn.learners.compiling import inline_kernel, kernel

# The entries of a warp. EPOCH counts its changes, since scores under different warps cannot be compared.
WIDTH, CENTRE, EPOCH, LOWEST, HIGHEST, _COUNT, _POSITIVE, _NEGATIVE = range(8)
_MEMORY = 4096.0
_SETTLED = 64  # Until this many targets, the warp is fitted anew whenever their number has doubled.
_OUTGROWN = 16.0  # Later, only if it is wrong by this factor.
_KNEE, _STRAIGHTENING = 0.02, 30.0
_LEAST_CHANCE = 1e-6


def new_warp() -> Floats:
    warp = np.zeros(_NEGATIVE + 1)
    warp[WIDTH] = 1.0
    return warp


@inline_kernel
def warped(warp: Floats, target: float) -> float:
    return float(math.asinh(target / warp[WIDTH]) - warp[CENTRE])


@inline_kernel
def unwarped(warp: Floats, score: float) -> float:
    return float(warp[WIDTH] * math.sinh(min(max(score + warp[CENTRE], -600.0), 600.0)))


@kernel
def fit_warp(warp: Floats, target: float, afresh: bool) -> bool:
    """Count a target. True if the warp has changed."""
    count = warp[_COUNT] = 1.0 if afresh else warp[_COUNT] + 1.0
    warp[LOWEST] = min(warp[LOWEST], target) if count > 1 else target
    warp[HIGHEST] = max(warp[HIGHEST], target) if count > 1 else target
    rate = 1.0 / min(count, _MEMORY)
    warp[_POSITIVE] = (1.0 - rate) * warp[_POSITIVE] + rate * max(target, 1e-150)
    warp[_NEGATIVE] = (1.0 - rate) * warp[_NEGATIVE] + rate * max(-target, 1e-150)
    width = _KNEE * max(warp[_POSITIVE], warp[_NEGATIVE]) + _STRAIGHTENING * min(warp[_POSITIVE], warp[_NEGATIVE])
    is_due = count <= _SETTLED and int(count) & (int(count) - 1) == 0
    if not is_due and warp[WIDTH] / _OUTGROWN < width < warp[WIDTH] * _OUTGROWN:
        return False
    warp[WIDTH], warp[CENTRE] = width, math.asinh((warp[_POSITIVE] - warp[_NEGATIVE]) / width)
    warp[EPOCH] += 1.0
    return True


@inline_kernel
def logarithms(probabilities: Floats, scores: Floats) -> None:
    for c in range(len(scores)):
        scores[c] = log_of_positive(probabilities[c] + _LEAST_CHANCE)


@inline_kernel
def softmax(scores: Floats, probabilities: Floats) -> None:
    top = -np.inf
    for score in scores:
        top = max(top, score)
    for c in range(len(scores)):
        probabilities[c] = exp_of_negative(max(scores[c] - top, -40.0))
    normalise(probabilities)


@inline_kernel
def slopes(scores: Floats, truth: float, unit: float, pulls: Floats) -> tuple[float, float]:
    """Fill `pulls` with the loss's downhill slope at each score. Returns the loss, and its curvature.

    `unit` is 0 for classes, whose loss is log-loss. For a target it is the typical error, in which all three are
    measured. The loss is then the absolute error, whose curvature is taken from the parabola that touches it.
    """
    if unit:
        error = (truth - scores[0]) / unit
        curvature = 1.0 / max(abs(error), 0.3)
        pulls[0] = error * curvature
        return abs(error), curvature
    softmax(scores, pulls)
    chance, pulls[int(truth)], miss = pulls[int(truth)], 0.0, 1e-30
    for c in range(len(pulls)):
        miss, pulls[c] = miss + pulls[c], -pulls[c]
    pulls[int(truth)] = miss  # One less the chance would round to 0.
    # The true curvature vanishes at a confident mistake, which would then throw the weights far.
    return -log_of_positive(chance + _LEAST_CHANCE), miss * max(chance, 0.1 * miss)
