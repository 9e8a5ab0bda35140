"""Small numeric steps that learners share.

A call to the C library's exp or log stops a loop from vectorising and costs as much as the rest
of a row. These have no branch and are right to about ten digits.
"""

import functools
import math

import numpy as np

from tideturn.learners.base import Floats
from tideturn.learners.compiling import inline_kernel, vector_kernel

_LN2 = math.log(2.0)
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_HALF_ROOT_TWO_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(9))


@inline_kernel
def exp_of_negative(x: float) -> float:
    """exp(x) for x up to 0; exactly 0 under -600, so that no product of it is a slow subnormal."""
    clipped = max(x, -600.0)
    twos = np.floor(clipped * (1 / _LN2) + 0.5)
    r, a = clipped - twos * _LN2, _EXP_SERIES
    r2 = r * r
    series = (a[0] + a[1] * r) + r2 * (a[2] + a[3] * r)
    series += r2 * r2 * ((a[4] + a[5] * r) + r2 * (a[6] + a[7] * r + a[8] * r2))
    scale = np.int64(np.int64(np.int32(twos) + _EXPONENT_BIAS) << _MANTISSA_BITS).view(np.float64)
    return series * float(scale) if x > -600.0 else 0.0


@inline_kernel
def log_of_positive(x: float) -> float:
    """log(x) for a normal, finite x. Zero gives a large negative number, so that 0 * log(0) is 0."""
    bits = np.float64(x).view(np.int64)
    twos = (bits - _HALF_ROOT_TWO_BITS) >> _MANTISSA_BITS
    mantissa = np.int64(bits - (twos << _MANTISSA_BITS)).view(np.float64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    s2 = s * s
    series = (2.0 + s2 * (2 / 3)) + s2 * s2 * ((2 / 5 + s2 * (2 / 7)) + s2 * s2 * (2 / 9 + s2 * (2 / 11)))
    return float(np.int32(twos) * _LN2 + s * series)


@inline_kernel
def n_log_n(weight: float) -> float:
    """In bits: the term of which entropies are made."""
    return weight * log_of_positive(abs(weight)) * (1 / _LN2)


@functools.lru_cache(maxsize=32)
def n_log_n_table(size: int) -> Floats:
    """For the whole numbers under `size`."""
    counts = np.arange(float(size))
    terms: Floats = counts * np.log2(np.maximum(counts, 1.0))
    return terms


@inline_kernel
def argmax(values: Floats) -> int:
    """The first position of the greatest value."""
    best, top = 0, values[0]
    for i in range(1, len(values)):
        best = i if values[i] > top else best
        top = max(top, values[i])
    return best


@vector_kernel
def normalise(weights: Floats) -> None:
    """Scale to a sum of 1; with no weight at all, share it equally."""
    total = 0.0
    for i in range(len(weights)):
        total += weights[i]
    for i in range(len(weights)):
        weights[i] = weights[i] / total if total > 0 else 1.0 / len(weights)
