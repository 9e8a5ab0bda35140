"""How far the latest labels foretell the next, and what is left of that once they are old.

Where labels come in runs, an expert with a short memory errs little only because it echoes the
present run. Its *lean* is what the mean of that many labels gains over the long-run mean, in squared
error. Once the run is over, the echo costs as much as it used to gain, so the expert's error on
stale labels is taken to be its present error plus twice its lean.

A label is a vector here: a class is one-hot, and a target, or a steady model's error on it, is its z-score.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tideturn.learners.arithmetic import exp_of_negative, normalise
from tideturn.learners.base import Arrays, Floats, Ints, Records, resized
from tideturn.learners.compiling import inline_kernel, kernel

SPANS = (2, 8, 32, 128, 512, 2048, 8192)  # In labels.
# Lines of `means` and `gains`. A line of `gains` is for each span, and the last is for a guess from the caller.
LONG_RUN = GUESS = len(SPANS)
_GAIN, _DOUBT = range(2)
_ANY_ORDER = -1  # The span of a memory of 0, which stands for an expert that also uses the guess.

_LONG_RUN_MEMORY = 1e5
# Long, so that one recent shift counts for little: it is more likely a new concept than a run.
_GAIN_MEMORY = 1e4
_SPACING_MEMORY = 256.0
# To count as serial dependence, a gain must be this many standard errors and this share of the labels' variance.
_SIGNIFICANCE, _LEAST_GAIN = 6.0, 0.05
_GRACE = 3.0  # Labels are fresh for this many of the usual waits.
_WAIT_FADE = 0.9
_SHARPNESS = 10.0  # An expert with 10% more error than the best gets 1/e of the best one's share.
_MOST_SUPPORT = 10.0
_TINY = 1e-30  # Keeps fading numbers from becoming slow subnormals.

_HEADER = np.dtype(
    [
        ("n_labels", "f8"),
        ("spacing", "f8"),  # Rows from one label to the next, on average.
        ("wait", "f8"),  # The age of the labels at which the experts are usually judged.
        ("last_gap", "f8"),
    ]
)


class Recency(NamedTuple):
    header: Records  # [1] of _HEADER
    means: Floats  # [span or LONG_RUN, class or 1]
    gains: Floats  # [span or GUESS, _GAIN or _DOUBT]: the running mean, and its variance.


def new_recency(width: int = 0) -> Recency:
    return Recency(np.zeros(1, _HEADER), np.zeros((LONG_RUN + 1, width)), np.zeros((GUESS + 1, 2)))


def resized_recency(old: Recency, width: int) -> Recency:
    return old._replace(means=resized(old.means, LONG_RUN + 1, width))


def recency_state(recency: Recency) -> Arrays:
    """To be merged into a learner's state. Every name starts with `recency_`."""
    return {f"recency_{name}": array for name, array in recency._asdict().items()}


def recency_from(arrays: Arrays) -> Recency:
    return Recency(*(arrays[f"recency_{name}"] for name in Recency._fields))


def spans_of(memories: Sequence[float]) -> Ints:
    """For memories of so many labels, the longest span that each covers, or else `_ANY_ORDER` or `LONG_RUN`."""
    return np.searchsorted([1, *SPANS[1:], 4 * SPANS[-1]], memories, side="right").astype(np.int64) - 1


@inline_kernel
def squared_error(guess: Floats, place: int, value: float) -> float:
    """From the vector that has `value` at `place`, and zeros elsewhere."""
    total = value * (value - 2.0 * guess[place])
    for c in range(len(guess)):
        total += guess[c] * guess[c]
    return float(max(total, _TINY))


@inline_kernel
def note_gain(recency: Recency, line: int, guess: Floats, place: int, value: float) -> None:
    """Score a guess at a label against the long-run mean. This comes before `note_label`."""
    gain = squared_error(recency.means[LONG_RUN], place, value) - squared_error(guess, place, value)
    rate, own = 1.0 / min(recency.header[0]["n_labels"] + 1.0, _GAIN_MEMORY), recency.gains[line]
    own[_GAIN] += rate * (gain + _TINY - own[_GAIN])
    own[_DOUBT] = (1.0 - rate) ** 2 * own[_DOUBT] + (rate * gain) ** 2 + _TINY


@kernel
def note_label(recency: Recency, place: int, value: float, age: int, late: bool) -> None:
    """Learn a label that came `age` rows after the one before."""
    header = recency.header[0]
    for line in range(len(SPANS)):
        note_gain(recency, line, recency.means[line], place, value)
    header["n_labels"] += 1.0
    for line in range(LONG_RUN + 1):
        rate = 1.0 / min(header["n_labels"], _LONG_RUN_MEMORY if line == LONG_RUN else (SPANS[line] + 1) / 2)
        mean = recency.means[line]
        for c in range(len(mean)):
            mean[c] = mean[c] * (1.0 - rate) + _TINY
        mean[place] += rate * value
    # One long silence must not pass for the rule.
    spacing = min(age + 1.0, 8.0 * max(header["spacing"], 1.0))
    header["spacing"] += (spacing - header["spacing"]) / min(header["n_labels"], _SPACING_MEMORY)
    if not late:
        header["wait"] = header["spacing"] - 1.0
    elif age > 0:
        # Late labels come in batches, and judge predictions that were made at every age between two of them.
        header["wait"] = max(min(age, header["last_gap"]), _WAIT_FADE * header["wait"])
        header["last_gap"] = age


@inline_kernel
def freshness(recency: Recency, age: int, classifying: bool) -> float:
    """The chance that the latest labels still hold. Exactly 1 at their usual age, or if they never foretold any."""
    overdue = age - _GRACE * recency.header[0]["wait"]
    return _fading(recency, overdue, classifying) if overdue > 0 else 1.0


@kernel
def _fading(recency: Recency, overdue: float, classifying: bool) -> float:
    variance, top = 1.0, 0.0
    for share in recency.means[LONG_RUN]:
        variance -= share * share if classifying else 0.0
    for line in range(GUESS + 1):
        gain, doubt = recency.gains[line, _GAIN], recency.gains[line, _DOUBT]
        if gain > _LEAST_GAIN * max(variance, 0.0) and gain * gain > _SIGNIFICANCE**2 * doubt:
            top = max(top, gain)
    if top == 0:
        return 1.0
    # A span keeps its gain while it is shorter than a run, so the gains add up to about half a run's length.
    horizon = 0.1
    for line in range(len(SPANS)):
        added = SPANS[line] - (SPANS[line - 1] if line else 0)
        horizon += 0.5 * added * min(max(recency.gains[line, _GAIN] / top, 0.0), 1.0)
    return exp_of_negative(-overdue / (horizon * recency.header[0]["spacing"]))


@inline_kernel
def stale_error(recency: Recency, error: float, span: int) -> float:
    """Of an expert that has this squared error on fresh labels, and whose memory covers this span."""
    lean = max(recency.gains[GUESS, _GAIN], 0.0) if span == _ANY_ORDER else 0.0
    for line in range(max(span, 0), len(SPANS)):  # A memory can echo whatever a longer one can.
        lean = max(lean, recency.gains[line, _GAIN])
    return float(error + 2.0 * lean)


@kernel
def fade_answer(recency: Recency, fresh: float, errors: Floats, opinions: Floats, stale: Floats, out: Floats) -> None:
    """Move the answer in `out` towards the opinions with the least errors on stale labels.

    fresh: from `freshness`. errors: [expert], overwritten. opinions: [expert or more, class or 1]. stale: scratch.
    """
    lowest = np.inf
    for error in errors:
        lowest = min(lowest, error)
    for e in range(len(errors)):
        errors[e] = exp_of_negative(_SHARPNESS * (lowest - errors[e]) / (lowest + 1e-12))
    normalise(errors)
    stale.fill(0.0)
    for e in range(len(errors)):
        for c in range(len(out)):
            stale[c] += errors[e] * opinions[e, c]
    if len(out) > 1:
        # The row itself is evidence: a run is likely over if the features speak against its class.
        support = 1e-3
        for c in range(len(out)):
            support += out[c] * stale[c] / (recency.means[LONG_RUN, c] + 1e-9)
        odds = fresh * min(support, _MOST_SUPPORT)
        fresh = odds / (odds + 1.0 - fresh)
    for c in range(len(out)):
        out[c] = fresh * out[c] + (1.0 - fresh) * stale[c]
