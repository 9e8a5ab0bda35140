"""How far the latest targets are still to be trusted, given their age.

Experts are judged on labelled rows, so their weights suit the age that labels usually have. Only an age well beyond
that costs trust, and only if a target has been seen to resemble the one before it more, or less, than a distant one.
"""

import math

import numpy as np

from tideturn.learners.base import Records
from tideturn.learners.compiling import inline_kernel

_DISTANT = 128  # In labelled rows.
_FADING = 1.0 - 1 / 1000
_SIGNIFICANT = 5.0  # In standard errors.
_GAPS_REMEMBERED = 50.0
_GRACE = 4.0  # In usual gaps between labels.
_SHORTEST_LIFE, _LONGEST_LIFE = 4.0, 256.0  # In usual gaps between labels: trust falls by a factor of e.

_RECENCY = np.dtype(
    [
        ("n_targets", "i8"),
        ("n_gaps", "f8"),
        ("usual_age", "f8"),
        ("votes", "f8"),  # A sign test: +1 where the last target was nearer than a distant one, and -1 where further.
        ("vote_variance", "f8"),
        ("near", "f8"),  # Fading sums of the distances from the last target and from a distant one.
        ("distant", "f8"),
        ("targets", "f8", (_DISTANT,)),  # A ring.
    ]
)


def new_recency() -> Records:
    return np.zeros(1, _RECENCY)


@inline_kernel
def note_age(recencies: Records, age: int, late: bool) -> None:
    """Count the age at a labelled row. Late labels may come in bursts, and then the wait for a burst is what counts."""
    recency = recencies[0]
    if recency["n_targets"] and (age or not late):
        recency["n_gaps"] = min(recency["n_gaps"] + 1.0, _GAPS_REMEMBERED)
        # One outage must not pass for the usual gap.
        gap = min(age, 16.0 * (recency["usual_age"] + 4.0)) - recency["usual_age"]
        usual = recency["usual_age"] + gap / recency["n_gaps"]
        recency["usual_age"] = usual if usual > 1e-9 else 0.0


@inline_kernel
def note_target(recencies: Records, target: float, limit: float) -> None:
    """`limit` is the most that one distance counts for."""
    recency = recencies[0]
    n, ring = recency["n_targets"], recency["targets"]
    if n >= 4:
        near = abs(target - ring[(n - 1) % _DISTANT])
        distant = abs(target - ring[(n - min(n // 2, _DISTANT)) % _DISTANT])
        if near != distant:
            recency["votes"] = recency["votes"] * _FADING + (1.0 if near < distant else -1.0)
            recency["vote_variance"] = recency["vote_variance"] * _FADING**2 + 1.0
            recency["near"] = recency["near"] * _FADING + min(near, limit) + 1e-200
            recency["distant"] = recency["distant"] * _FADING + min(distant, limit) + 1e-200
    ring[n % _DISTANT] = target
    recency["n_targets"] = n + 1


@inline_kernel
def trust(recencies: Records, age: int) -> float:
    """From exactly 1, for labels as fresh as usual or targets in no order, down to 0."""
    recency = recencies[0]
    overdue = age / (recency["usual_age"] + 1.0) - _GRACE
    if overdue <= 0 or recency["votes"] ** 2 <= _SIGNIFICANT**2 * recency["vote_variance"]:
        return 1.0
    # For an autoregression, the squared ratio is the number of rows for which a deviation lasts.
    ratio = min(recency["distant"] / recency["near"], _LONGEST_LIFE)
    return math.exp(-overdue / min(_SHORTEST_LIFE + 2.0 * ratio**2, _LONGEST_LIFE))
