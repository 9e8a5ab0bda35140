"""A mixer moves a row's scores towards, or away from, several experts'. A Kalman filter learns how far."""

from typing import NamedTuple

import numpy as np

from tideturn.learners.base import Floats
from tideturn.learners.boosting.links import slopes
from tideturn.learners.compiling import inner_kernel

_PRIOR_VARIANCE, _RENEWAL = 0.1, 1e-4
_WIDEST_GAP = 20.0  # In typical errors.


class Mixers(NamedTuple):
    weights: Floats  # [mixer, expert]
    covariances: Floats  # [mixer, expert, expert]: the doubt about the weights.
    contrast: Floats  # Scratch, [expert].
    gain: Floats  # Scratch, [expert].


MIXER_STATE = ("weights", "covariances")


def new_mixers(n_mixers: int, n_experts: int) -> Mixers:
    covariances = np.tile(_PRIOR_VARIANCE * np.eye(n_experts), (n_mixers, 1, 1))
    return Mixers(np.zeros((n_mixers, n_experts)), covariances, np.zeros(n_experts), np.zeros(n_experts))


@inner_kernel
def start_again(mixers: Mixers) -> None:
    mixers.weights.fill(0.0)
    mixers.covariances.fill(0.0)
    for e in range(len(mixers.gain)):
        mixers.covariances[:, e, e] = _PRIOR_VARIANCE


@inner_kernel
def mix(mixers: Mixers, mixer: int, base: Floats, experts: Floats, unit: float, gaps: Floats, out: Floats) -> None:
    """experts: [expert, class or 1]. `gaps` gets their distances from the base. `unit` is as for `slopes`."""
    for c in range(len(out)):
        out[c] = base[c]
        for e in range(len(experts)):
            gap = experts[e, c] - base[c]
            gaps[e, c] = min(max(gap / unit, -_WIDEST_GAP), _WIDEST_GAP) if unit else gap
            out[c] += mixers.weights[mixer, e] * gaps[e, c] * (unit or 1.0)


@inner_kernel
def learn_mix(
    mixers: Mixers, mixer: int, gaps: Floats, mixed: Floats, truth: float, unit: float, weight: float, pulls: Floats
) -> None:
    """From what `mix` gave. Taking the label against all other classes as one keeps the cost that of two classes."""
    covariance, contrast, gain = mixers.covariances[mixer], mixers.contrast, mixers.gain
    curvature = weight * slopes(mixed, truth, unit, pulls)[1]
    miss = pulls[0 if unit else int(truth)]
    if abs(miss) < 1e-9:
        return
    for e in range(len(gaps)):
        contrast[e] = 0.0
        for c in range(len(pulls)):
            contrast[e] += gaps[e, c] * pulls[c] / miss
    doubt = 0.0
    for e in range(len(gaps)):
        gain[e] = 0.0
        for other in range(len(gaps)):
            gain[e] += covariance[e, other] * contrast[other]
        doubt += gain[e] * contrast[e]
    damping, renewal = 1.0 / (1.0 + curvature * doubt), _RENEWAL * abs(miss)
    for e in range(len(gaps)):
        mixers.weights[mixer, e] += weight * miss * damping * gain[e]
        for other in range(len(gaps)):
            covariance[e, other] = (covariance[e, other] - curvature * damping * (gain[e] * gain[other])) * (
                1 - renewal
            )
        covariance[e, e] += renewal * _PRIOR_VARIANCE
