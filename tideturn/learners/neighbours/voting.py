"""One scan a row; a vote for every memory and k; and the running errors that choose among the votes."""

import math
from typing import NamedTuple

import numpy as np

from tideturn.learners.arithmetic import exp_of_negative
from tideturn.learners.base import Floats, Ints
from tideturn.learners.compiling import entry_kernel, inline_kernel, kernel
from tideturn.learners.neighbours.distances import WEIGHTED, Singles, measure, true_distance
from tideturn.learners.neighbours.relevance import gather_evidence
from tideturn.learners.neighbours.selecting import Keys, least, make_keys
from tideturn.learners.neighbours.window import FIRST, REACH, Window, coordinate, n_held, place_of, remember
from tideturn.learners.recency import Recency, fade_answer, freshness, note_label, stale_error
from tideturn.learners.scaling import CLIP, INVERSE, standardised, tamed

_TRUTH, _WEIGHT = range(2)
_FADING = 0.004
_SHARPNESS = 20.0  # A memory with 5% more error than the best gets 1/e of the best one's share.
_YOUNG, _LABELS_PER_STUDY = 2048, 4
_SOFTENING = 0.1  # Of the furthest neighbour's distance, added to each so that a duplicate cannot outvote all.


class Ballot(NamedTuple):
    memories: Ints  # Their lengths, rising.
    ks: Ints  # Rising.
    errors: Floats  # [memory, k]
    recency: Recency
    spans: Ints  # [memory]: its place among the spans of `recency`.
    # The rest is scratch.
    stale: Floats  # [class or 1]
    shares: Floats  # [memory]
    votes: Floats  # [memory, k, class or 1]
    neighbours: Floats  # [memory, truth or weight, neighbour]; a weight of 0 is no neighbour.
    memo: Floats  # The same numbers, flat.
    places: Ints  # Of the longest memory's neighbours.
    disagreements: Floats
    evidence: Floats
    query: Singles
    sums: Singles
    keys: Keys
    found: Keys


@inline_kernel
def _tamed(window: Window, truth: float) -> float:
    """Targets are held as they came and limited when used, since later ones may show that they were real."""
    return truth if window.header[0]["classifying"] else tamed(window.scales, len(window.weights), truth)


@kernel
def _find(window: Window, ballot: Ballot, row: Floats) -> int:
    """Fill `neighbours` and `places`, and return how many places there are."""
    header, most, n_found = window.header[0], ballot.ks[-1], 0
    n, age_mask = min(n_held(window), window.span[REACH]), 1
    while age_mask < header["window"] - 1:
        age_mask = 2 * age_mask + 1
    for f in range(len(row)):
        ballot.query[f] = coordinate(window, f, row[f])
    first = window.span[FIRST]
    measure(header["metric"], window.points, first, ballot.query, window.categorical, window.weights, ballot.sums, n)
    make_keys(ballot.sums[0, :n], age_mask, ballot.keys)
    ballot.memo.fill(0)
    newest = place_of(window, 0)
    for memory in range(len(ballot.memories) if n else 0):
        length = min(ballot.memories[memory], n)
        n_found = min(most, length)
        least(ballot.keys, length, n_found, ballot.found)
        truths, weights = ballot.neighbours[memory, _TRUTH], ballot.neighbours[memory, _WEIGHT]
        for i in range(n_found):
            age = ballot.found[i] & age_mask
            ballot.places[i] = newest - age + (header["window"] if age > newest else 0)
            truths[i], weights[i] = _tamed(window, window.truths[ballot.places[i]]), ballot.sums[0, age]
        furthest = true_distance(header["metric"], weights[n_found - 1])
        for i in range(n_found):
            softened = true_distance(header["metric"], weights[i]) + _SOFTENING * furthest
            weights[i] = 1.0 if header["equal_votes"] or furthest == 0 else furthest / softened
    return int(n_found)


@kernel
def _vote(ballot: Ballot, classifying: bool) -> None:
    """Weighted class shares or means. With no neighbours: equal shares, or NaN."""
    width = ballot.votes.shape[2]
    for memory in range(len(ballot.memories)):
        truths, weights = ballot.neighbours[memory, _TRUTH], ballot.neighbours[memory, _WEIGHT]
        sums, total, start = ballot.votes[memory, -1], 0.0, 0
        sums.fill(0)
        for j in range(len(ballot.ks)):
            for i in range(start, ballot.ks[j]):
                total += weights[i]
                if classifying:
                    sums[int(truths[i])] += weights[i]
                else:
                    sums[0] += weights[i] * truths[i]
            start, vote, inverse = ballot.ks[j], ballot.votes[memory, j], 1.0 / total
            for c in range(width):
                vote[c] = sums[c] * inverse if total > 0 else 1.0 / width if classifying else np.nan


@inline_kernel
def best_k(errors: Floats) -> int:
    """A position in `ks`."""
    best = 0
    for j in range(1, len(errors)):
        best = j if errors[j] < errors[best] else best
    return best


@kernel
def share_out(errors: Floats, shares: Floats) -> None:
    """Each memory's part in the answer."""
    lowest = np.inf
    for memory in range(len(shares)):
        shares[memory] = errors[memory, best_k(errors[memory])]
        lowest = min(lowest, shares[memory])
    for memory in range(len(shares)):
        shares[memory] = exp_of_negative(_SHARPNESS * (lowest - shares[memory]) / (lowest + 1e-12))
    total = sum(shares)
    for memory in range(len(shares)):
        shares[memory] /= total


@kernel
def _answer(ballot: Ballot, output: Floats, opinions: Floats) -> None:
    share_out(ballot.errors, ballot.shares)
    output.fill(0)
    for memory in range(len(ballot.memories)):
        vote = ballot.votes[memory, best_k(ballot.errors[memory])]
        for c in range(len(output)):
            output[c] += ballot.shares[memory] * vote[c]
            opinions[memory, c] = vote[c]


@kernel
def _fade(ballot: Ballot, classifying: bool, fresh: float, output: Floats, opinions: Floats) -> None:
    """Take their say from the memories that only echo labels which are now stale."""
    for memory in range(len(ballot.memories)):
        error = ballot.errors[memory, best_k(ballot.errors[memory])]
        squared = error if classifying else 0.5 * math.pi * error * error  # As for normal errors.
        ballot.shares[memory] = stale_error(ballot.recency, squared, ballot.spans[memory])
    fade_answer(ballot.recency, fresh, ballot.shares, opinions, ballot.stale, output)


@inline_kernel
def _note_truth(window: Window, ballot: Ballot, truth: float, age: int, late: bool) -> None:
    if window.header[0]["classifying"]:
        note_label(ballot.recency, int(truth), 1.0, age, late)
    else:
        # The running scale follows a trend, which therefore does not pass for a run that will end.
        note_label(ballot.recency, 0, standardised(window.scales, len(window.weights), truth), age, late)


@kernel
def _judge(window: Window, ballot: Ballot, truth: float) -> None:
    """By the Brier score, or by the absolute error in standard deviations."""
    for memory in range(len(ballot.memories)):
        for j in range(len(ballot.ks)):
            vote = ballot.votes[memory, j]
            if window.header[0]["classifying"]:
                error = 1.0 - 2.0 * vote[int(truth)]
                for c in range(len(vote)):
                    error += vote[c] * vote[c]
            else:
                error = min(abs(vote[0] - truth) * window.scales[INVERSE, -1], CLIP)
            # The floor keeps a faultless run from fading into slow subnormal numbers.
            ballot.errors[memory, j] += _FADING * (max(error, 1e-30) - ballot.errors[memory, j])


@kernel
def _study(window: Window, ballot: Ballot, row: Floats, truth: float, n_found: int) -> None:
    places, disagreements = ballot.places[:n_found], ballot.disagreements[:n_found]
    for i in range(n_found):
        gap = abs(_tamed(window, window.truths[places[i]]) - _tamed(window, truth))
        disagreements[i] = min(gap, 1.0) if window.header[0]["classifying"] else gap
    inverses = window.scales[INVERSE]
    gather_evidence(
        window.relevance, row, window.rows, places, disagreements, inverses, window.categorical, ballot.evidence
    )


@entry_kernel
def run_rows(
    window: Window,
    ballot: Ballot,
    rows: Floats,
    labels: Ints,
    targets: Floats,
    ages: Ints,
    outputs: Floats,
    opinions: Floats,
    memos: Floats,
    start: int,
) -> int:
    """Returns the row at which the window must grow, or the number of rows.

    One of `labels` and `targets` is empty. `memos` is empty unless labels are late, and `opinions`
    has a single scratch row if they are not wanted. `ages` is empty if the age of labels is not to count.
    """
    header, late = window.header[0], len(memos) > 0
    for i in range(start, len(rows)):
        truth = (labels[i] if labels[i] >= 0 else np.nan) if header["classifying"] else targets[i]
        if truth == truth and n_held(window) == len(window.rows) < header["window"]:
            return i
        # A late label brings its neighbours with it, so a new scan would serve only the feature weights.
        is_known = late and truth == truth and header["n_learned"] > _YOUNG and header["n_learned"] % _LABELS_PER_STUDY
        n_found = 0 if is_known else _find(window, ballot, rows[i])
        for j in range(memos.shape[1] if late else 0):
            if truth == truth:
                ballot.memo[j] = memos[i, j]
            else:
                memos[i, j] = ballot.memo[j]
        _vote(ballot, header["classifying"])
        said = opinions[min(i, len(opinions) - 1)]
        _answer(ballot, outputs[i], said)
        if len(ages):
            fresh = freshness(ballot.recency, ages[i], header["classifying"])
            if fresh < 1.0:
                _fade(ballot, header["classifying"], fresh, outputs[i], said)
            if truth == truth:
                _note_truth(window, ballot, truth, ages[i], late)
        for c in range(outputs.shape[1] if header["classifying"] else 0):
            outputs[i, c] = min(outputs[i, c], 1.0)  # Rounding can take the sum of unanimous votes just over 1.
        if truth == truth:
            if ballot.neighbours[0, _WEIGHT, 0] > 0:
                _judge(window, ballot, truth)
            if header["metric"] == WEIGHTED and n_found > 1:
                _study(window, ballot, rows[i], truth, n_found)
            remember(window, rows[i], truth)
    return len(rows)
